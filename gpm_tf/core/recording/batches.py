"""Turns whatever `fit` accepts into a finite stream of batches."""

from __future__ import annotations

import itertools
import math
import sys
from collections.abc import Iterable, Iterator, Mapping
from operator import attrgetter
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import tree

from gpm_tf.core import messages
from gpm_tf.core.adapters import hub
from gpm_tf.core.adapters.batch_sizes import MOST_EXAMPLES, choose_batch_size
from gpm_tf.core.backend import backend, internals

# Arrays (in a list or dict for several inputs), a list or iterator of batches, a batched
# `tf.data.Dataset`, a `PyDataset` or a `DataLoader`. In a tuple `(x, y)`, y holds the labels.
Data: TypeAlias = Any

# A stream of unknown length may never end, so it is read up to this many batches.
MAX_UNKNOWN_BATCHES = 10_000

# Types of packages that need not be installed: a module, and the way to the type within it.
_DATASET = "tensorflow:data.Dataset"
_DISTRIBUTED = "tensorflow:distribute.DistributedDataset"
_SPARSE = "tensorflow:SparseTensor"
_LOADER = "torch:utils.data.DataLoader"
_ITERABLE = "torch:utils.data.IterableDataset"


def _is(data: Any, kind: str) -> bool:
    """Whether `data` is of one of the types above. It imports nothing."""
    module, name = kind.split(":")
    return module in sys.modules and isinstance(data, attrgetter(name)(sys.modules[module]))


def is_stream(data: Data) -> bool:
    """Whether `data` brings its own batches, so that any labels must be in them."""
    foreign = any(_is(data, kind) for kind in (_DATASET, _DISTRIBUTED, _LOADER))
    return foreign or isinstance(data, keras.utils.PyDataset | Iterator)


def can_be_looked_at(data: Data) -> bool:
    """Whether reading a batch surely leaves all of `data` to the next reader."""
    if _is(data, _DATASET):
        return internals.can_be_read_again(data)
    if _is(data, _LOADER):
        return not _is(data.dataset, _ITERABLE)
    return not isinstance(data, Iterator) and not _is(data, _DISTRIBUTED)


def read_ahead(data: Data, count: int) -> tuple[Data, Data]:
    """Returns the first `count` batches of a stream, and a stream that still has them all.

    Data that `can_be_looked_at` is returned twice, and so is any that cannot be put together again.
    """
    if isinstance(data, Iterator):
        first = list(itertools.islice(data, count))
        return iter(first), (batch for batch in itertools.chain(first, data))
    if not _is(data, _DATASET) or can_be_looked_at(data):
        return data, data
    ahead, first_pass = read_ahead(iter(data), count)
    passes = itertools.chain([first_pass], itertools.repeat(data))
    whole = data.from_generator(lambda: next(passes), output_signature=data.element_spec)
    return ahead, whole


class Batches:
    """The batches of `data`, as the model takes them.

    Args:
        model: Tells inputs from labels, and may have a preprocessor.
        data: See `Data`.
        batch_size: For arrays. By default chosen from the size of an example.
        steps: The most batches to read.
        largest: The most examples in a batch of the default size.
        is_raw: Whether the inputs still need the model's preprocessor, if it has one.

    Attributes:
        count: The number of batches, if it is known.
        repeatable: Whether the data can be read more than once.
        cut_short: Whether a stream of unknown length went on past `MAX_UNKNOWN_BATCHES`.
    """

    def __init__(
        self,
        model: keras.Layer,
        data: Data,
        batch_size: int | None = None,
        steps: int | None = None,
        largest: int = MOST_EXAMPLES,
        is_raw: bool = True,
    ) -> None:
        for name, value in ("batch_size", batch_size), ("steps", steps):
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise ValueError(f"`{name}` must be a positive integer. Received: {value!r}")
        self.repeatable = not isinstance(data, Iterator)
        self.cut_short = False
        self._model = model
        self._data = data
        self._batch_size = batch_size
        self._largest = largest
        self._is_raw = is_raw
        # The pairs that have been read ahead of a stream, and the rest of that reading.
        self._begun: tuple[list[Any], Iterator[Any]] | None = None
        # Pairs of inputs and labels, unless the data is a stream.
        self._arrays: list[tuple[Any, Any]] | None = None
        if is_stream(data):
            count = _count_batches(data)
        else:
            self._arrays = _to_array_pairs(model, data)
            count = sum(len(self._find_starts(inputs)) for inputs, _ in self._arrays)
        if count == math.inf and steps is None:
            raise ValueError(
                "The data never ends, and all that is given is read. Pass one pass over it, such "
                "as `dataset.take(n)`, or say how many batches to read with `steps`."
            )
        self.count = steps
        if count is not None:
            self.count = int(min(count, steps or count))

    @property
    def examples(self) -> int:
        """The number of examples, if the data is arrays. Otherwise 0."""
        return sum(self._find_starts(inputs).stop for inputs, _ in self._arrays or ())

    def leading(self, examples: int) -> list[Any]:
        """Returns the first batches' inputs, with so many examples. The next read has them too."""
        ahead, rest = self._begun or ([], self._read_pairs(with_labels=False))
        if self._arrays is None:
            self._begun = ahead, rest
        batches = [inputs for inputs, _ in self._convert(ahead)]
        while sum(map(size_of, batches)) < examples and len(ahead) != self.count:
            pair = next(rest, None)
            if pair is None:
                break
            ahead.append(pair)
            batches += [inputs for inputs, _ in self._convert([pair])]
        return batches

    def inputs(self, progress: str | None = None) -> Iterator[Any]:
        """Yields each batch's inputs as tensors. A long read shows a bar named `progress`."""
        return (inputs for inputs, _ in self._read(False, progress))

    def labelled(self, progress: str | None = None) -> Iterator[tuple[Any, Any]]:
        """Yields each batch's inputs with its labels, or with `None` if it has none."""
        return self._read(True, progress)

    def _read(self, with_labels: bool, progress: str | None) -> Iterator[tuple[Any, Any]]:
        if self._begun is None:
            pairs = self._read_pairs(with_labels)
        else:
            pairs = itertools.chain(*self._begun)
            self._begun = None
        limit = MAX_UNKNOWN_BATCHES if self.count is None else self.count
        limited = itertools.islice(pairs, limit)
        with messages.progress(limited, progress, bool(progress), self.count) as shown:
            yield from self._convert(shown)
        self.cut_short = self.count is None and next(pairs, None) is not None

    def _convert(self, pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        """Turns the inputs into the tensors that the model takes, and skips empty batches."""
        for inputs, labels in pairs:
            inputs = tree.map_structure(_to_tensor, inputs)
            first = tree.flatten(inputs)[0]
            if not len(first.shape):
                raise ValueError("The data has no batch axis. Batch it, as for `fit`.")
            if first.shape[0] == 0:
                continue
            if self._is_raw:
                inputs = hub.preprocess(self._model, inputs)
            yield inputs, labels

    def _read_pairs(self, with_labels: bool) -> Iterator[tuple[Any, Any]]:
        """Starts a reading of the data, as pairs of a batch's inputs and its labels."""
        if self._arrays is not None:
            return self._cut_arrays(self._arrays, with_labels)
        data = self._data
        elements = data
        if _is(data, _DISTRIBUTED):
            elements = _yield_local_batches(data)
        elif _is(data, _LOADER):
            elements = map(_restore_tuple, data)
        elif isinstance(data, keras.utils.PyDataset):
            elements = (data[index] for index in range(self.count or 0))
        return (_split_labels(self._model, element) for element in elements)

    def _cut_arrays(
        self, arrays: list[tuple[Any, Any]], with_labels: bool
    ) -> Iterator[tuple[Any, Any]]:
        for inputs, labels in arrays:
            starts = self._find_starts(inputs)
            has_labels = with_labels and labels is not None
            if has_labels:
                labels = to_host(labels)
                if len(labels) != starts.stop:
                    raise ValueError(f"There are {starts.stop} inputs and {len(labels)} labels.")
            for start in starts:
                rows = slice(start, start + starts.step)
                batch_labels = labels[rows] if has_labels else None
                yield slice_batch(inputs, rows), batch_labels

    def _find_starts(self, inputs: Any) -> range:
        """Returns the index of each batch's first example. The range's step is the batch size."""
        leaves = tree.flatten(inputs)
        lengths = set(map(_count_rows, leaves))
        if len(lengths) > 1:
            raise ValueError(f"The inputs must have equal lengths. Received: {sorted(lengths)}")
        length = max(lengths, default=0)
        size = self._batch_size or _find_fixed_size(self._model)
        if not size:
            size = min(self._largest, _choose_size(self._model, leaves))
        return range(0, length, size)


def size_of(batch: Any) -> int:
    """Returns the number of examples in a batch."""
    return int(tree.flatten(batch)[0].shape[0])


def take(array: Any, rows: slice) -> Any:
    """Returns some of the examples in an array or tensor."""
    if not _is(array, _SPARSE):
        return array[rows]
    start = rows.start or 0
    rest = list(array.shape[1:])
    cut = sys.modules["tensorflow"].sparse.slice
    return cut(array, [start, *[0] * len(rest)], [rows.stop - start, *rest])


def slice_batch(batch: Any, rows: slice) -> Any:
    """Returns some of the examples in each of a batch's arrays."""
    return tree.map_structure(lambda leaf: take(leaf, rows), batch)


def _count_rows(array: Any) -> int:
    if not len(array.shape):
        return 0
    return int(array.shape[0])


def _count_batches(stream: Data) -> float | None:
    """Returns a stream's length: infinite if it never ends, and `None` if it is unknown."""
    if _is(stream, _DISTRIBUTED):
        never_ends = stream.cardinality == -1
    elif _is(stream, _LOADER):
        return len(stream) if hasattr(stream.dataset, "__len__") else None
    elif _is(stream, _DATASET):
        cardinality = int(stream.cardinality())
        if cardinality >= 0:
            return cardinality
        never_ends = internals.never_ends(stream)
    elif isinstance(stream, keras.utils.PyDataset):
        if stream.num_batches is not None:
            return stream.num_batches
        never_ends = True
    else:
        never_ends = isinstance(stream, itertools.cycle)
    return math.inf if never_ends else None


def _restore_tuple(element: Any) -> Any:
    """A DataLoader makes a list of each `(x, y)`."""
    if isinstance(element, list):
        return tuple(element)
    return element


def _yield_local_batches(data: Any) -> Iterator[Any]:
    """Yields the batch of each local replica, from a distributed dataset."""
    for element in data:
        parts = [getattr(leaf, "values", (leaf,)) for leaf in tree.flatten(element)]
        for replica in zip(*parts, strict=True):
            yield tree.pack_sequence_as(element, list(replica))


def _symbolic_inputs(model: keras.Layer) -> list[Any]:
    """Returns the inputs that the data must match, if they are known."""
    if hub.has_preprocessor(model):
        return []
    return list(getattr(model, "inputs", None) or [])


def _split_labels(model: keras.Layer, element: Any) -> tuple[Any, Any]:
    """Returns inputs and labels. A tuple is `(x, y, ...)`, unless it is one array per input."""
    if not isinstance(element, tuple) or not element:
        return element, None
    is_flat = not any(map(tree.is_nested, element))
    if is_flat and len(element) == len(_symbolic_inputs(model)) > 1:
        return element, None
    if len(element) > 3:
        raise ValueError(
            f"A tuple is `(x, y)` or `(x, y, sample_weight)`, but this one has {len(element)} "
            "items. Pass several batches as a list."
        )
    if len(element) == 1:
        return element[0], None
    return element[0], element[1]


def _to_array_pairs(model: keras.Layer, data: Data) -> list[tuple[Any, Any]]:
    """Returns data that is no stream as pairs of inputs and labels, to be cut into batches."""
    if not hasattr(data, "shape") and not isinstance(data, Mapping | list | tuple):
        raise TypeError(
            "`data` must be an array, a list or dict of arrays, a tf.data.Dataset, a PyDataset,"
            f" a DataLoader or an iterator of batches. Received: {type(data).__name__}"
        )
    if not _is_list_of_batches(model, data):
        data = [data]
    pairs = (_split_labels(model, element) for element in data)
    return [(_fit_to_inputs(model, _to_arrays(inputs)), labels) for inputs, labels in pairs]


def _is_list_of_batches(model: keras.Layer, data: Data) -> bool:
    """Whether `data` is a list in which each element has all of the model's inputs."""
    ranks = sorted(len(symbolic.shape) for symbolic in _symbolic_inputs(model))

    def is_batch(element: Any) -> bool:
        leaves = tree.flatten(_split_labels(model, element)[0])
        return sorted(len(getattr(leaf, "shape", ())) for leaf in leaves) == ranks

    return bool(ranks) and isinstance(data, list) and all(map(is_batch, data))


def _to_arrays(data: Any) -> Any:
    """Turns lists of numbers and data frames into arrays, and keeps the structure around them."""
    if isinstance(data, Mapping):
        return {key: _to_arrays(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        if data and all(hasattr(part, "shape") or isinstance(part, Mapping) for part in data):
            return type(data)(map(_to_arrays, data))
        return np.asarray(data)
    if hasattr(data, "to_numpy"):
        return data.to_numpy()
    return data


def to_host(values: Any) -> np.ndarray:
    """Returns a NumPy array, also for a tensor on an accelerator."""
    if keras.ops.is_tensor(values):
        return backend.to_numpy(values)
    return np.asarray(values)


def _fit_to_inputs(model: keras.Layer, arrays: Any) -> Any:
    """Stacks a list of single examples, and refuses any other list of too many arrays."""
    wanted = _symbolic_inputs(model)
    if not isinstance(arrays, list | tuple) or not wanted or len(arrays) <= len(wanted):
        return arrays
    if len(wanted) == 1 and set(map(np.ndim, arrays)) == {len(wanted[0].shape) - 1}:
        return np.stack(list(map(to_host, arrays)))
    raise ValueError(
        f"The data is a list of {len(arrays)} items, and the model has {len(wanted)} inputs. Pass "
        "one array for each input, or a list of batches that each have all inputs."
    )


def _find_fixed_size(model: keras.Layer) -> int | None:
    """Returns the batch size that the model was built for, if there is one."""
    for symbolic in _symbolic_inputs(model):
        if symbolic.shape[0]:
            return int(symbolic.shape[0])
    return None


def _choose_size(model: keras.Layer, leaves: list[Any]) -> int:
    """Returns the default size of a batch. Raw texts count as the tokens that they will become."""
    specs = [(tuple(leaf.shape[1:]), str(leaf.dtype)) for leaf in leaves]
    if hub.has_preprocessor(model):
        length = getattr(model.preprocessor, "sequence_length", None)
        specs.append(((length,), "int32"))
    return choose_batch_size(model, specs)


def _to_tensor(leaf: Any) -> Any:
    if keras.ops.is_tensor(leaf):
        return leaf
    if hasattr(leaf, "toarray"):  # A sparse matrix of SciPy's.
        leaf = leaf.toarray()
    array = np.asarray(leaf)
    if array.dtype == np.float64:  # As `fit` does.
        array = array.astype(keras.config.floatx())
    return backend.to_tensor(array)
