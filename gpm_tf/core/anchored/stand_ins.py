"""Stand-ins: the rows of a task's small data set, and the place where they enter a model."""

from __future__ import annotations

import collections
import dataclasses
import json
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import ml_dtypes
import numpy as np
from keras import ops, tree

from gpm_tf.core.adapters.batch_sizes import choose_batch_size
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.subspace.moments import insert_zeros

FLOAT8 = ml_dtypes.float8_e4m3fn
# Stand-ins are stored in a shorter type if that rounds them by under this share of their deviation.
ROUNDING = 0.05

# An array for each tensor of an input, with the examples along the first axis.
Arrays = tuple[np.ndarray, ...]
# Names an output: the layer that makes it, and its position among that layer's outputs.
OutputKey = tuple[str, int]


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One of the tensors of an input. The `shape` is that of one example."""

    shape: tuple[int, ...]
    dtype: str

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def storage(self) -> type:
        """The type that holds its values. Float32 would turn a large id into another one."""
        if self.dtype.endswith(("int32", "int64")):
            return np.int64
        return np.float32


@dataclasses.dataclass(frozen=True)
class Place:
    """Where stand-ins enter a model. Those of one place can share a batch.

    Attributes:
        entry: The memory's name for the first layer that trains. They enter the stage that has it.
        leaves: Their tensors.
        structure: JSON that nests the tensors' numbers as the model takes them.
        at_inputs: Whether they enter at the model's inputs instead.
    """

    entry: str
    leaves: tuple[Leaf, ...]
    structure: str
    at_inputs: bool = False

    @property
    def width(self) -> int:
        """The count of numbers in an example."""
        return sum(leaf.size for leaf in self.leaves)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [leaf.shape for leaf in self.leaves]

    def with_shapes(self, shapes: Iterable[Iterable[int]]) -> Place:
        pairs = zip(shapes, self.leaves, strict=True)
        leaves = tuple(Leaf(tuple(shape), leaf.dtype) for shape, leaf in pairs)
        return dataclasses.replace(self, leaves=leaves)

    def holding(self, other: Place) -> Place:
        """Lengthens the axes to hold the examples of `other` too, if only their lengths differ."""
        ranks = [len(shape) for shape in self.shapes]
        if ranks != [len(shape) for shape in other.shapes] or self.structure != other.structure:
            return self
        return self.with_shapes(
            map(max, *pair) for pair in zip(self.shapes, other.shapes, strict=True)
        )

    def nest(self, values: Sequence[Any]) -> Any:
        """Returns a batch as the model takes it, from an array or a tensor for each leaf."""
        pairs = zip(values, self.leaves, strict=True)
        tensors = [ops.cast(value, leaf.dtype) for value, leaf in pairs]
        return tree.map_structure(tensors.__getitem__, json.loads(self.structure))

    def split(self, rows: Tensor) -> list[Tensor]:
        """Cuts flat rows, in an array or a tensor, into the values of each leaf."""
        reshape = np.reshape if isinstance(rows, np.ndarray) else ops.reshape
        values = []
        for leaf in self.leaves:
            values.append(reshape(rows[:, : leaf.size], [-1, *leaf.shape]))
            rows = rows[:, leaf.size :]
        return values

    def batches(self, model: keras.Layer, count: int) -> list[slice]:
        """Cuts so many rows into batches that a model can take at once."""
        size = choose_batch_size(model, [(leaf.shape, leaf.dtype) for leaf in self.leaves])
        return [slice(start, start + size) for start in range(0, count, size)]


@dataclasses.dataclass(frozen=True, eq=False)
class StandIns:
    """Inputs that take the place of a task's examples. Any first part of them is a fair sample.

    Attributes:
        origin: They were `"drawn"` from moments, `"refined"` after that, `"written"` by a language
            model, or are real inputs that the user has `"kept"`. Rows of `"features"` stand for
            what enters the head: see `Task`.
        place: Where they enter.
        arrays: Their values, perhaps in a shorter type.
        share: Their part of the task's weight.
        scores: What the model gave them at the update. An output that is too large is left out, and
            the anchor answers for it. It is `None` for an older file's, until the anchor has done
            so. Of rows that are held out for the check, only the decisions are kept.
    """

    origin: str
    place: Place
    arrays: Arrays
    share: float = 1.0
    scores: Mapping[OutputKey, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.arrays[0])

    @property
    def stored(self) -> list[np.ndarray]:
        """All arrays that go into a file."""
        return [*self.arrays, *(self.scores or {}).values()]

    def values(self, rows: Any) -> list[np.ndarray]:
        """Returns some of the inputs, in each leaf's `storage`."""
        pairs = zip(self.arrays, self.place.leaves, strict=True)
        return [array[rows].astype(leaf.storage, copy=False) for array, leaf in pairs]

    def take(self, indices: np.ndarray) -> StandIns:
        arrays = tuple(array[indices] for array in self.arrays)
        scores = self.scores
        if scores:
            scores = {key: array[indices] for key, array in scores.items()}
        return dataclasses.replace(self, arrays=arrays, scores=scores)

    def on_layers(self, names: Mapping[str, str]) -> StandIns:
        """Gives its layers new `names`, and drops the scores of heads that have none."""
        place = dataclasses.replace(self.place, entry=names[self.place.entry])
        scores = self.scores
        if scores:
            scores = {
                (names[head], position): array
                for (head, position), array in scores.items()
                if head in names
            }
        return dataclasses.replace(self, place=place, scores=scores)

    def lengthen(self, leaf: int, axis: int, is_old: np.ndarray) -> StandIns:
        """Adds zeros along an axis of one leaf, where `is_old` is False."""
        arrays = list(self.arrays)
        arrays[leaf] = insert_zeros(arrays[leaf], is_old, axis + 1)
        place = self.place.with_shapes(array.shape[1:] for array in arrays)
        return dataclasses.replace(self, place=place, arrays=tuple(arrays))


def flatten(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Joins each example's values into one row. `Place.split` undoes it."""
    return np.hstack([array.reshape(len(array), -1) for array in arrays])


def shorten(array: np.ndarray) -> np.ndarray:
    """Returns made-up numbers in the shortest type that serves. Whole ones stay exact."""
    if array.dtype.kind == "i":
        return array.astype(np.min_scalar_type(-1 - int(np.abs(array).max())))
    known = np.nan_to_num(array)
    is_whole = (known == np.round(known)).all(axis=0)
    variances = known.var(axis=0) + 1e-30
    for dtype in FLOAT8, np.float16:
        with np.errstate(over="ignore", invalid="ignore"):
            errors = np.square(known.astype(dtype).astype(np.float32) - known).mean(axis=0)
            is_close = np.mean(errors / variances) <= ROUNDING**2
        if is_close and not errors[is_whole].any():
            return array.astype(dtype)
    return array


def apportion(weights: Sequence[float], count: int, rng: np.random.Generator) -> np.ndarray:
    """Splits `count` into whole parts in proportion to `weights`, and rounds them at random."""
    ends = np.cumsum(weights, dtype=np.float64)
    return np.diff(np.floor(count * ends / ends[-1] + rng.random()).astype(int), prepend=0)


def interleave(counts: Iterable[int], weights: Iterable[float]) -> np.ndarray:
    """Orders groups of rows that lie end to end, so that any run has them by their weights."""
    pairs = zip(counts, weights, strict=True)
    turns = [(np.arange(count) + 0.5) / (weight or 1) for count, weight in pairs]
    return np.argsort(np.concatenate(turns), kind="stable")


def describe(sets: Iterable[StandIns]) -> str:
    """Says what is rehearsed, with a line for each origin and each layer where some enter."""
    phrases = {
        "drawn": "inputs drawn from moments, from '{}' on",
        "refined": "inputs refined by the network, from '{}' on",
        "kept": "kept inputs, from '{}' on",
        "written": "of the model's own samples, from '{}' on",
        "features": "rows of features drawn from moments, at the head after '{}'",
    }
    counts = collections.Counter[tuple[str, str]]()
    distinct = {id(rows.arrays[0]): rows for rows in sets}  # Tasks may share their arrays.
    for rows in distinct.values():
        counts[rows.place.entry, rows.origin] += len(rows)
    return "\n".join(
        f"Rehearses {count:,} {phrases[origin].format(entry)}."
        for (entry, origin), count in counts.items()
    )
