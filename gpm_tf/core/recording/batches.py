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
from gpm_tf.core.backend import backend, internals

# Arrays (in a list or dict for several inputs), a list or iterator of batches, a batched
# `tf.data.Dataset`, a `PyDataset` or a `DataLoader`. In a tuple `(x, y)`, y holds the labels.
Data: TypeAlias = Any

# A stream of unknown length may never end, so it is read up to this many batches.
MAX_UNKNOWN_BATCHES = 10_000
# A batch that is cut from arrays has at most this many examples, and this many numbers. Examples
# beyond the usual count may only fill it up to the lower number, as the rows of a table do.
MAX_EXAMPLES, USUAL_EXAMPLES, MAX_NUMBERS, USUAL_NUMBERS = 1024, 256, 2**20, 2**15
# A small batch has this many examples, or this many numbers if that is more.
SMALL_EXAMPLES, SMALL_NUMBERS = 32, 2**17
# A batch's tokens, whose activations decide the peak RAM: the more weights, the fewer.
BATCH_TOKENS, TOKENS_BY_WEIGHTS = (256, 1024), 2**35
_ENDLESS = (
    "The data never ends, and all that is given is read. Pass one pass over it, such as "
    "`dataset.take(n)`, or say how many batches to read with `steps`."
)


# Types of packages that need not be installed: a module, and the way to the type within it.
_DATASET, _DISTRIBUTED = "tensorflow:data.Dataset", "tensorflow:distribute.DistributedDataset"
_LOADER, _SPARSE = "torch:utils.data.DataLoader", "tensorflow:SparseTensor"
_ITERABLE = "torch:utils.data.IterableDataset"


def _is(data: Any, kind: str) -> bool:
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
        small: Whether to prefer many batches, where an example costs more than a call does.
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
        largest: int = MAX_EXAMPLES,
        small: bool = False,
        is_raw: bool = True,
    ) -> None:
        for name, value in ("batch_size", batch_size), ("steps", steps):
            if value is not None and (not isinstance(value, int | np.integer) or value < 1):
                raise ValueError(f"`{name}` must be a positive integer. Received: {value!r}")
        self.repeatable, self.cut_short = not isinstance(data, Iterator), False
        self._model, self._data, self._steps = model, data, steps
        self._batch_size, self._largest, self._small = batch_size, largest, small
        self._is_raw = is_raw
        # The pairs that have been read ahead of a stream, and the rest of that reading.
        self._begun: tuple[list[Any], Iterator[Any]] | None = None
        self._arrays: list[tuple[Any, Any]] | None = None
        count = self._count()
        if count == math.inf and steps is None:
            raise ValueError(_ENDLESS)
        self.count = steps if count is None else int(min(count, steps or count))

    def _count(self) -> float | None:
        data = self._data
        if _is(data, _DISTRIBUTED):
            return math.inf if data.cardinality == -1 else None
        if _is(data, _LOADER):
            return len(data) if hasattr(data.dataset, "__len__") else None
        if _is(data, _DATASET):
            known = int(data.cardinality())
            return known if known >= 0 else math.inf if internals.never_ends(data) else None
        if isinstance(data, keras.utils.PyDataset):
            return math.inf if data.num_batches is None else data.num_batches
        if isinstance(data, Iterator):
            return math.inf if isinstance(data, itertools.cycle) else None
        if not hasattr(data, "shape") and not isinstance(data, Mapping | list | tuple):
            raise TypeError(
                "`data` must be an array, a list or dict of arrays, a tf.data.Dataset, a PyDataset,"
                f" a DataLoader or an iterator of batches. Received: {type(data).__name__}"
            )
        pairs = (_split(self._model, item) for item in _listed_batches(self._model, data))
        self._arrays = [(_as_arrays(self._model, x), y) for x, y in pairs]
        return sum(len(self._starts(x)) for x, _ in self._arrays)

    @property
    def examples(self) -> int:
        """The number of examples, if the data is arrays. Otherwise 0."""
        return sum(self._starts(x).stop for x, _ in self._arrays or ())

    def leading(self, examples: int) -> list[Any]:
        """Returns the first batches' inputs, with so many examples. The next read has them too."""
        ahead, rest = self._begun or ([], iter(self._pairs(False)))
        if self._arrays is None:
            self._begun = ahead, rest
        batches = [inputs for inputs, _ in self._converted(ahead)]
        while sum(map(size_of, batches)) < examples and len(ahead) != self.count:
            if (pair := next(rest, None)) is None:
                break
            ahead.append(pair)
            batches += [inputs for inputs, _ in self._converted([pair])]
        return batches

    def inputs(self, progress: str | None = None) -> Iterator[Any]:
        """Yields each batch's inputs as tensors. A long read shows a bar named `progress`."""
        return (inputs for inputs, _ in self._read(False, progress))

    def labelled(self, progress: str | None = None) -> Iterator[tuple[Any, Any]]:
        """Yields each batch's inputs with its labels, or with `None` if it has none."""
        return self._read(True, progress)

    def _read(self, labels: bool, progress: str | None) -> Iterator[tuple[Any, Any]]:
        pairs = itertools.chain(*(self._begun or [self._pairs(labels)]))
        self._begun = None
        limited = itertools.islice(pairs, MAX_UNKNOWN_BATCHES if self.count is None else self.count)
        with messages.progress(limited, progress, bool(progress), self.count) as shown:
            yield from self._converted(shown)
        self.cut_short = self.count is None and next(pairs, None) is not None

    def _converted(self, pairs: Iterable[tuple[Any, Any]]) -> Iterator[tuple[Any, Any]]:
        for inputs, labels in pairs:
            inputs = tree.map_structure(_to_tensor, inputs)
            first = tree.flatten(inputs)[0]
            if not len(first.shape):
                raise ValueError("The data has no batch axis. Batch it, as for `fit`.")
            if first.shape[0] == 0:
                continue
            if self._is_raw:
                inputs = hub.preprocessed(self._model, inputs)
            yield inputs, labels

    def _pairs(self, labels: bool) -> Iterable[tuple[Any, Any]]:
        data, elements = self._data, self._data
        if self._arrays is not None:
            return (
                pair for x, y in self._arrays for pair in self._slices(x, y if labels else None)
            )
        if _is(data, _DISTRIBUTED):
            elements = _local_batches(data)
        elif _is(data, _LOADER):  # It makes a list of each tuple.
            elements = (tuple(one) if isinstance(one, list) else one for one in data)
        elif isinstance(data, keras.utils.PyDataset):
            elements = (data[index] for index in range(self.count or 0))
        return (_split(self._model, element) for element in elements)

    def _slices(self, inputs: Any, labels: Any) -> Iterator[tuple[Any, Any]]:
        starts = self._starts(inputs)
        if labels is not None and len(labels := np.asarray(labels)) != starts.stop:
            raise ValueError(f"There are {starts.stop} inputs and {len(labels)} labels.")
        for start in starts:
            rows = slice(start, start + starts.step)
            batch = tree.map_structure(lambda leaf, rows=rows: take(leaf, rows), inputs)
            yield batch, None if labels is None else labels[rows]

    def _starts(self, inputs: Any) -> range:
        leaves = tree.flatten(inputs)
        lengths = {int(leaf.shape[0]) if len(leaf.shape) else 0 for leaf in leaves}
        if len(lengths) > 1:
            raise ValueError(f"The inputs must have equal lengths. Received: {sorted(lengths)}")
        length, fixed = max(lengths, default=0), _fixed_size(self._model)
        if not (size := self._batch_size or fixed):
            size = _default_size(self._model, leaves, self._largest, self._small)
            size = size if self._steps else _evened(size, length)
        return range(0, length, size)


def size_of(batch: Any) -> int:
    """Returns the number of examples in a batch."""
    return int(tree.flatten(batch)[0].shape[0])


def take(array: Any, rows: slice) -> Any:
    """Returns some of the examples in an array or tensor."""
    if not _is(array, _SPARSE):
        return array[rows]
    start, rest = rows.start or 0, list(array.shape[1:])
    cut = sys.modules["tensorflow"].sparse.slice
    return cut(array, [start, *[0] * len(rest)], [rows.stop - start, *rest])


def _local_batches(data: Any) -> Iterator[Any]:
    for element in data:
        parts = [getattr(leaf, "values", (leaf,)) for leaf in tree.flatten(element)]
        for replica in zip(*parts, strict=True):
            yield tree.pack_sequence_as(element, list(replica))


def _symbolic_inputs(model: keras.Layer) -> list[Any]:
    """Returns the inputs that the data must match, if they are known."""
    return [] if hub.has_preprocessor(model) else list(getattr(model, "inputs", None) or [])


def _split(model: keras.Layer, element: Any) -> tuple[Any, Any]:
    """Returns inputs and labels. A tuple is `(x, y, ...)`, unless it is one array per input."""
    if not isinstance(element, tuple) or not element:
        return element, None
    flat = not any(tree.is_nested(item) for item in element)
    if flat and len(element) == len(_symbolic_inputs(model)) > 1:
        return element, None
    if len(element) > 3:
        raise ValueError(
            f"A tuple is `(x, y)` or `(x, y, sample_weight)`, but this one has {len(element)} "
            "items. Pass several batches as a list."
        )
    return element[0], element[1] if len(element) > 1 else None


def _listed_batches(model: keras.Layer, data: Data) -> list[Any]:
    """A list is a list of batches if each of its items has all of the model's inputs."""
    ranks = sorted(len(symbolic.shape) for symbolic in _symbolic_inputs(model))

    def is_batch(item: Any) -> bool:
        leaves = tree.flatten(_split(model, item)[0])
        return sorted(len(getattr(leaf, "shape", ())) for leaf in leaves) == ranks

    return data if ranks and isinstance(data, list) and all(map(is_batch, data)) else [data]


def _as_arrays(model: keras.Layer, data: Any) -> Any:
    def convert(data: Any) -> Any:
        if isinstance(data, Mapping):
            return {key: convert(value) for key, value in data.items()}
        if isinstance(data, list | tuple):
            if data and all(hasattr(item, "shape") or isinstance(item, Mapping) for item in data):
                return type(data)(map(convert, data))
            return np.asarray(data)
        return data.to_numpy() if hasattr(data, "to_numpy") else data

    arrays, wanted = convert(data), _symbolic_inputs(model)
    if not isinstance(arrays, list | tuple) or not wanted or len(arrays) <= len(wanted):
        return arrays
    if len(wanted) == 1 and {np.ndim(one) for one in arrays} == {len(wanted[0].shape) - 1}:
        return np.stack(arrays)  # A list of examples.
    raise ValueError(
        f"The data is a list of {len(arrays)} items, and the model has {len(wanted)} inputs. Pass "
        "one array for each input, or a list of batches that each have all inputs."
    )


def _fixed_size(model: keras.Layer) -> int | None:
    return next((int(one.shape[0]) for one in _symbolic_inputs(model) if one.shape[0]), None)


def _evened(size: int, length: int) -> int:
    """Returns a size near `size` that leaves no short last batch, if there is one.

    A short batch takes as many calls as a whole one, and JAX compiles each of them again for it.
    """
    fewest = max(1, math.ceil(length / size - 0.25))
    counts = (count for count in range(fewest, 2 * fewest) if length % count == 0)
    return next((length // n for n in counts), 0) or size


def _default_size(model: keras.Layer, leaves: list[Any], largest: int, small: bool) -> int:
    """Takes large batches of small examples, and small ones of images and token sequences."""
    entries = sum(math.prod(n or 1 for n in leaf.shape[1:]) for leaf in leaves)
    largest = min(largest, max(USUAL_EXAMPLES, USUAL_NUMBERS // max(1, entries)))
    if small:
        largest = min(largest, max(SMALL_EXAMPLES, SMALL_NUMBERS // max(1, entries)))
    if all("float" in str(leaf.dtype) or len(leaf.shape) > 3 for leaf in leaves):
        return max(1, min(largest, MAX_NUMBERS // max(1, entries)))
    # Each token has activations, and in a language model a score for every word.
    length = max(math.prod(n or 1 for n in leaf.shape[1:]) for leaf in leaves)
    if hub.has_preprocessor(model):
        length = getattr(model.preprocessor, "sequence_length", None) or length
    weights = sum(math.prod(weight.shape) for weight in model.weights)
    tokens = int(np.clip(TOKENS_BY_WEIGHTS // max(1, weights), *BATCH_TOKENS))
    return max(1, min(largest, tokens // length))


def _to_tensor(leaf: Any) -> Any:
    if keras.ops.is_tensor(leaf):
        return leaf
    array = leaf.toarray() if hasattr(leaf, "toarray") else np.asarray(leaf)
    if array.dtype == np.float64:  # As `fit` does.
        array = array.astype(keras.config.floatx())
    return backend.to_tensor(array)
