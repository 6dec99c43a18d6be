"""Gives `fit` and `evaluate` the indices of labels, where they were passed the labels themselves.

One rule holds for arrays and for every kind of data set. Labels that are all among the head's
classes are those classes, unless they are the very array that `head.indices` returned. Other whole
numbers below the number of classes are indices already.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from gpm_tf.core.backend import internals
from gpm_tf.core.classes import labels, naming
from gpm_tf.core.classes.head import IncrementalHead
from gpm_tf.core.recording.batches import MAX_UNKNOWN_BATCHES, Batches, is_stream, read_ahead

# How many batches of a data set are read to see what its labels are.
PEEKED_BATCHES = 8
_ADVICE = "Pass the head's own labels, which `head.classes` lists, or `head.indices(y)`."
# Turns a batch's labels into what a loss takes.
_Encoder: TypeAlias = Callable[[Any], np.ndarray]


def encode_labels(model: keras.Model, head: IncrementalHead, x: Any, y: Any) -> tuple[Any, Any]:
    """Returns `x` and `y` with indices for labels, or refuses labels that a loss would misread."""
    output_layers = internals.last_operations(model)
    if output_layers and head not in output_layers:
        return x, y
    # A subclassed model does not say which layers give its outputs.
    is_output = bool(output_layers)
    if y is None:
        return _encode_stream(model, head, x, is_output), None
    return x, _encode_arrays(model, head, y, is_output)


def _encode_arrays(model: keras.Model, head: IncrementalHead, y: Any, is_output: bool) -> Any:
    key = _find_output_key(model, head, y)
    head_labels = _select_output(y, key)
    if head.multi_label:
        if _are_label_lists(head_labels, len(head.classes)):
            return _encode_output(head.indices, key, y)
    elif not head.gave_indices(head_labels) and _are_classes(head, [head_labels], is_output):
        return _encode_output(functools.partial(_to_indices, head.classes), key, y)
    return y


def _encode_stream(model: keras.Model, head: IncrementalHead, data: Any, is_output: bool) -> Any:
    classes = head.classes
    if head.multi_label or not is_stream(data) or _equal_their_indices(classes):
        return data

    class_names = naming.read_class_names(data)  # Before `read_ahead` replaces the data.
    # Indices can look like classes for many batches, so read on if the user has asked for any.
    steps = MAX_UNKNOWN_BATCHES if head.gave_any_indices else PEEKED_BATCHES
    peeked = data
    if isinstance(data, Iterator) or not head.gave_any_indices:
        peeked, data = read_ahead(data, PEEKED_BATCHES)
    label_batches = (y for _, y in Batches(model, peeked, steps=steps).labelled())
    first_labels = next(label_batches, None)
    key = _find_output_key(model, head, first_labels)
    if class_names is not None and labels.are_strings(classes):
        indices = labels.find_indices(classes, class_names, _ADVICE)
        if np.array_equal(indices, np.arange(len(classes))):
            return data
        encode = functools.partial(_renumber, indices, len(classes))
    else:
        all_labels = itertools.chain([first_labels], label_batches)
        if not _are_classes(head, (_select_output(y, key) for y in all_labels), is_output):
            return data
        encode = functools.partial(_to_indices, classes)
    return _map_labels(data, encode, key, first_labels)


def _are_label_lists(y: Any, classes: int) -> bool:
    """Whether `y` lists each example's labels, and is not multi-hot rows already."""
    if not (isinstance(y, list) and all(isinstance(row, list | tuple | set) for row in y)):
        return False
    return not all(len(row) == classes and set(row) <= {0, 1} for row in y)


def _are_classes(head: IncrementalHead, batches: Iterable[Any], is_output: bool) -> bool:
    """Reads batches of labels until they show themselves to be classes or indices.

    If the head is known to be an output of the model, labels that are neither are refused.
    """
    classes = head.classes
    if _equal_their_indices(classes):
        return False
    for y in batches:
        try:
            y = labels.as_labels(y)
        except ValueError:  # They are one-hot, or are not for the head.
            return False
        y = y[~_are_ignored(classes, y)]
        are_strings = labels.are_strings(y)
        may_be_classes = are_strings == labels.are_strings(classes) and np.isin(y, classes).all()
        may_be_indices = not are_strings and np.isin(y, np.arange(len(classes))).all()
        if may_be_classes != may_be_indices:
            return bool(may_be_classes)
        if not may_be_classes:
            if is_output:
                labels.find_indices(classes, y, _ADVICE)  # This names the label that is neither.
            return False
    if head.gave_any_indices:
        warnings.warn(
            "These labels could be the head's classes, or places from `head.indices`, and are read "
            "as classes. If they are places, pass the labels themselves.",
            stacklevel=8,
        )
    return True


def _are_ignored(classes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Marks the negative numbers that are not classes, which pass as a loss's `ignore_class`."""
    if labels.are_strings(y):
        return np.zeros(len(y), bool)
    if labels.are_strings(classes):
        return y < 0
    return (y < 0) & ~np.isin(y, classes)


def _equal_their_indices(classes: np.ndarray) -> bool:
    return classes.tolist() == list(range(len(classes)))


def _to_indices(classes: np.ndarray, y: Any) -> np.ndarray:
    y = labels.as_labels(y)
    is_ignored = _are_ignored(classes, y)
    indices = np.zeros(len(y), np.int64)
    indices[~is_ignored] = labels.find_indices(classes, y[~is_ignored], _ADVICE)
    indices[is_ignored] = y[is_ignored]
    return indices


def _renumber(indices: np.ndarray, classes: int, y: Any) -> np.ndarray:
    """Makes labels index the head's classes, and not their data set's `class_names`."""
    y = np.asarray(y)
    if y.dtype.kind == "f" and y.shape[1:] == (len(indices),):  # They are one-hot.
        return y @ np.eye(classes, dtype=y.dtype)[indices]
    return indices[y.astype(int)]


def _find_output_key(model: keras.Model, head: IncrementalHead, y: Any) -> Any:
    """Returns where the head's labels are among those of several outputs, or `None` for all `y`."""
    output_layers = internals.last_operations(model)
    if output_layers and isinstance(y, Mapping):
        if isinstance(model.output, Mapping):
            keys = sorted(model.output)
        else:
            keys = [layer.name for layer in output_layers]
        if len(keys) == len(output_layers):
            key = keys[output_layers.index(head)]
            if key in y:
                return key
    elif isinstance(y, list | tuple) and len(y) == len(output_layers) > 1:
        return output_layers.index(head)
    return None


def _select_output(y: Any, key: Any) -> Any:
    return y if key is None else y[key]


def _encode_output(encode: _Encoder, key: Any, y: Any) -> Any:
    """Returns `y` with the head's labels encoded, and those of other outputs as they are."""
    if key is None:
        return encode(y)
    if isinstance(y, Mapping):
        return {**y, key: encode(y[key])}
    return type(y)([*y[:key], encode(y[key]), *y[key + 1 :]])


def _encode_batch(encode: _Encoder, key: Any, batch: Any) -> tuple[Any, ...]:
    return batch[0], _encode_output(encode, key, batch[1]), *batch[2:]


def _map_labels(data: Any, encode: _Encoder, key: Any, first_labels: Any) -> Any:
    """Returns a data set of the same kind, whose labels are encoded."""
    encode_batch = functools.partial(_encode_batch, encode, key)
    if isinstance(data, keras.utils.PyDataset):
        return _MappedPyDataset(data, encode_batch)
    if hasattr(data, "element_spec"):
        return _map_tf_dataset(data, encode, key, first_labels)
    if isinstance(data, Iterator):
        return (encode_batch(batch) for batch in data)

    class Loader(type(data)):  # type: ignore[misc]  # PyTorch's `DataLoader`, or a subclass.
        def __init__(self) -> None:
            self.__dict__ = dict(vars(data))

        def __iter__(self) -> Iterator[Any]:
            return map(encode_batch, data)

    return Loader()


def _map_tf_dataset(data: Any, encode: _Encoder, key: Any, first_labels: Any) -> Any:
    if not hasattr(data, "map"):
        raise ValueError(
            "A distributed data set's labels cannot be turned into places among the head's "
            "classes. Pass the `tf.data.Dataset` itself, and Keras will distribute it."
        )
    tf = sys.modules["tensorflow"]
    sample = encode(_select_output(first_labels, key))  # It shows the result's type and shape.

    def encode_in_graph(y: Any) -> Any:
        encoded = tf.numpy_function(encode, [y], tf.as_dtype(sample.dtype), stateful=False)
        return tf.ensure_shape(encoded, [y.shape[0], *sample.shape[1:]])

    return data.map(lambda *batch: _encode_batch(encode_in_graph, key, batch))


class _MappedPyDataset(keras.utils.PyDataset):
    def __init__(self, data: keras.utils.PyDataset, encode_batch: Callable[[Any], Any]) -> None:
        options = "workers", "use_multiprocessing", "max_queue_size"
        super().__init__(**{name: getattr(data, name) for name in options})
        self._data = data
        self._encode_batch = encode_batch
        self.on_epoch_begin = data.on_epoch_begin
        self.on_epoch_end = data.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._data.num_batches

    def __getitem__(self, index: int) -> Any:
        return self._encode_batch(self._data[index])
