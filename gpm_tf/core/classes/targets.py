"""Gives `fit` and `evaluate` the places of labels, where they were passed the labels themselves.

One rule holds for arrays and for every kind of data set. Labels that are all among the head's
classes are those classes, unless they are the very array that `head.indices` returned. Other whole
numbers below the number of classes are places already.
"""

from __future__ import annotations

import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import keras
import numpy as np

from gpm_tf.core.backend import internals
from gpm_tf.core.classes import labels
from gpm_tf.core.classes.head import IncrementalHead
from gpm_tf.core.recording.batches import MAX_UNKNOWN_BATCHES, Batches, is_stream, read_ahead

# How many batches of a data set are read to see what its labels are.
PEEKED_BATCHES = 8
_FIX = "Pass the head's own labels, which `head.classes` lists, or `head.indices(y)`."
# Turns a batch's labels into what a loss takes.
_Change: TypeAlias = Callable[[Any], np.ndarray]


def for_keras(model: keras.Model, head: IncrementalHead, x: Any, y: Any) -> tuple[Any, Any]:
    """Returns `x` and `y` with places for labels, or refuses labels that a loss would misread."""
    ends = internals.last_operations(model)
    if ends and head not in ends:
        return x, y
    if y is not None:
        key = _key(model, head, y)
        own = _part(y, key)
        if head.multi_label:
            lists = isinstance(own, list) and all(isinstance(r, list | tuple | set) for r in own)
            rows = lists and all(len(r) == len(head.classes) and set(r) <= {0, 1} for r in own)
            return x, _changed(head.indices, key, y) if lists and not rows else y
        if head.gave(own) or not _are_classes(head, iter([own]), sure=bool(ends)):
            return x, y
        return x, _changed(functools.partial(_places, head.classes), key, y)
    given = labels.class_names(x) if head.classes.dtype.kind == "U" else None
    if head.multi_label or not is_stream(x) or not _differ_from_places(head.classes):
        return x, y

    # Places can look like classes for many batches, so read on if the user has asked for any.
    peeked, steps = x, MAX_UNKNOWN_BATCHES if head.gave_any else PEEKED_BATCHES
    if isinstance(x, Iterator) or not head.gave_any:
        peeked, x = read_ahead(x, PEEKED_BATCHES)
    found = (some for _, some in Batches(model, peeked, steps=steps).labelled())
    key = _key(model, head, sample := next(found, None))
    if given is not None:
        places = labels.places(head.classes, given, _FIX)
        if np.array_equal(places, np.arange(len(head.classes))):
            return x, y
        change = functools.partial(_renumbered, places, len(head.classes))
    elif _are_classes(head, (_part(s, key) for s in itertools.chain([sample], found)), bool(ends)):
        change = functools.partial(_places, head.classes)
    else:
        return x, y
    return _mapped(x, change, key, sample), y


def _are_classes(head: IncrementalHead, batches: Iterator[Any], sure: bool) -> bool:
    """Reads batches of labels until they show themselves to be classes or places.

    `sure` is whether they are known to be for the head, which a subclassed model does not say.
    """
    classes = head.classes
    if not _differ_from_places(classes):
        return False
    for y in batches:
        try:
            y = labels.as_labels(y)
        except ValueError:  # They are one-hot, or are not for the head.
            return False
        y, strings = y[~_ignored(classes, y)], y.dtype.kind == "U"
        known = strings == (classes.dtype.kind == "U") and np.isin(y, classes).all()
        places = not strings and np.isin(y, np.arange(len(classes))).all()
        if known != places:
            return bool(known)
        if not known:
            if sure:
                labels.places(classes, y, _FIX)  # This names the label that is neither.
            return False
    if head.gave_any:
        warnings.warn(
            "These labels could be the head's classes, or places from `head.indices`, and are read "
            "as classes. If they are places, pass the labels themselves.",
            stacklevel=7,
        )
    return True


def _ignored(classes: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Negative numbers pass, as a loss's `ignore_class`, unless they are classes."""
    if y.dtype.kind == "U":
        return np.zeros(len(y), bool)
    return (y < 0) & (classes.dtype.kind == "U" or ~np.isin(y, classes))


def _differ_from_places(classes: np.ndarray) -> bool:
    return classes.tolist() != list(range(len(classes)))


def _places(classes: np.ndarray, y: Any) -> np.ndarray:
    y = labels.as_labels(y)
    found, ignored = np.zeros(len(y), np.int64), _ignored(classes, y)
    found[ignored], found[~ignored] = y[ignored], labels.places(classes, y[~ignored], _FIX)
    return found


def _renumbered(places: np.ndarray, classes: int, y: Any) -> np.ndarray:
    """Makes labels count the head's classes, and not their data set's own `class_names`."""
    y = np.asarray(y)
    if y.dtype.kind == "f" and y.shape[1:] == (len(places),):  # They are one-hot.
        return y @ np.eye(classes, dtype=y.dtype)[places]
    return places[y.astype(int)]


def _key(model: keras.Model, head: IncrementalHead, y: Any) -> Any:
    """Returns where the head's labels are among those of several outputs, or `None` for all `y`."""
    ends = internals.last_operations(model)
    if ends and isinstance(y, Mapping):
        keys = sorted(model.output) if isinstance(model.output, Mapping) else [e.name for e in ends]
        return key if len(keys) == len(ends) and (key := keys[ends.index(head)]) in y else None
    return ends.index(head) if isinstance(y, list | tuple) and len(y) == len(ends) > 1 else None


def _part(y: Any, key: Any) -> Any:
    return y if key is None else y[key]


def _changed(change: _Change, key: Any, y: Any) -> Any:
    if key is None:
        return change(y)
    if isinstance(y, Mapping):
        return {**y, key: change(y[key])}
    return type(y)([*y[:key], change(y[key]), *y[key + 1 :]])


def _changed_batch(change: _Change, key: Any, batch: Any) -> tuple[Any, ...]:
    return batch[0], _changed(change, key, batch[1]), *batch[2:]


def _mapped(data: Any, change: _Change, key: Any, sample: Any) -> Any:
    """Returns a data set of the same kind, whose labels are changed. `sample` is one batch's."""
    each = functools.partial(_changed_batch, change, key)
    if isinstance(data, keras.utils.PyDataset):
        return _MappedPyDataset(data, each)
    if hasattr(data, "element_spec") and hasattr(data, "map"):
        tf, result = sys.modules["tensorflow"], change(_part(sample, key))

        def in_graph(y: Any) -> Any:
            found = tf.numpy_function(change, [y], tf.as_dtype(result.dtype), stateful=False)
            return tf.ensure_shape(found, [y.shape[0], *result.shape[1:]])

        return data.map(lambda *batch: _changed_batch(in_graph, key, batch))
    if hasattr(data, "element_spec"):
        raise ValueError(
            "A distributed data set's labels cannot be turned into places among the head's "
            "classes. Pass the `tf.data.Dataset` itself, and Keras will distribute it."
        )
    if isinstance(data, Iterator):
        return (each(batch) for batch in data)

    class Loader(type(data)):  # type: ignore[misc]  # PyTorch's `DataLoader`, or a subclass.
        def __init__(self) -> None:
            self.__dict__ = dict(vars(data))

        def __iter__(self) -> Iterator[Any]:
            return map(each, data)

    return Loader()


class _MappedPyDataset(keras.utils.PyDataset):
    def __init__(self, data: keras.utils.PyDataset, each: Callable[[Any], Any]) -> None:
        options = "workers", "use_multiprocessing", "max_queue_size"
        super().__init__(**{name: getattr(data, name) for name in options})
        self._data, self._each = data, each
        self.on_epoch_begin, self.on_epoch_end = data.on_epoch_begin, data.on_epoch_end

    @property
    def num_batches(self) -> int | None:
        return self._data.num_batches

    def __getitem__(self, index: int) -> Any:
        return self._each(self._data[index])
