"""Pools, from which stand-ins are drawn. An input is one flat row, however many tensors it has."""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from typing import Any

import ml_dtypes
import numpy as np
import scipy.special
from keras import ops, tree

from gpm_tf.backend.base import Tensor
from gpm_tf.subspace.moments import spread

# Refined stand-ins are kept in this type, where its rounding is too small to matter.
FLOAT8 = ml_dtypes.float8_e4m3fn
# Its multiples, modulo 1, are spread more evenly than those of any other number.
GOLDEN_RATIO = (5**0.5 - 1) / 2
# Outside a step, rows go through a model in batches of about this many numbers. A token counts as
# many, since it has a vector in each layer.
BATCH_NUMBERS, TOKEN_NUMBERS = 2**19, 2**10


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One of the tensors of an input.

    Attributes:
        shape: That of one example.
        discrete: Whether it holds categories, so that only values that were seen may be drawn.
        padded: Whether its zeros always come last, as a sequence's padding does.
        gaps: Whether some of its values are missing, as NaN.
        choices: The start and the end of each run of columns that is one-hot, in a table's row. A
            run of one column is 0 or 1.
    """

    shape: tuple[int, ...]
    dtype: str
    discrete: bool = False
    padded: bool = False
    gaps: bool = False
    choices: tuple[tuple[int, int], ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclasses.dataclass(frozen=True)
class Layout:
    """The tensors in a row. `structure` nests their numbers as a model takes them."""

    leaves: tuple[Leaf, ...]
    structure: Any

    @property
    def width(self) -> int:
        return sum(leaf.size for leaf in self.leaves)

    def resembles(self, other: Layout) -> bool:
        """Whether the two differ at most in the lengths of their axes."""
        kinds = ([(len(leaf.shape), leaf.dtype) for leaf in one.leaves] for one in (self, other))
        return self.structure == other.structure and next(kinds) == next(kinds)

    def holding(self, other: Layout) -> Layout:
        """Returns the least layout that holds both this one's examples and those of `other`."""
        pairs = zip(self.leaves, other.leaves, strict=True)
        return self.with_shapes([list(map(max, a.shape, b.shape)) for a, b in pairs])

    def with_shapes(self, shapes: list[list[int]]) -> Layout:
        pairs = zip(shapes, self.leaves, strict=True)
        return Layout(tuple(Leaf(tuple(shape), one.dtype) for shape, one in pairs), self.structure)

    def unpacked(self, rows: Tensor) -> Any:
        """Cuts a tensor of rows into the tensors that a model takes."""
        leaves = [
            ops.cast(ops.reshape(rows[:, span], [-1, *leaf.shape]), leaf.dtype)
            for leaf, span in self.spans()
        ]
        return tree.map_structure(leaves.__getitem__, self.structure)

    def batches(self, rows: np.ndarray) -> list[np.ndarray]:
        """Cuts rows into batches that a model can take at once."""
        tokens = (one.size for one in self.leaves if one.size > 1 and "float" not in one.dtype)
        numbers = max(self.width, TOKEN_NUMBERS * min(max(tokens, default=0), 64))
        size = 2 ** int(math.log2(max(1, BATCH_NUMBERS // numbers)))
        starts = range(0, len(rows), size)
        return [rows[start : start + size].astype(np.float32, copy=False) for start in starts]

    def spans(self) -> list[tuple[Leaf, slice]]:
        ends = np.cumsum([leaf.size for leaf in self.leaves]).tolist()
        return [
            (one, slice(end - one.size, end)) for one, end in zip(self.leaves, ends, strict=True)
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """Groups of a task's inputs, as they enter one layer.

    Attributes:
        kind: `"drawn"` groups are Gaussians. A `"kept"` group is one example, a `"sampled"` one
            is a text that a language model wrote, and a `"refined"` one is a stand-in from
            `refining`. A `"held out"` one is a stand-in that is never rehearsed.
        shares: `[groups]`, each group's share of the task. Over a task's pools they add up to 1.
        means: `[groups, d]`. For any kind but `"drawn"` that is all there is.
        directions: `[groups, rank, d]`, each as long as the deviation along it.
        margins: `[groups, 3, d]`: the deviation that the directions leave, and the least and the
            greatest value to draw.
        tables: `[groups, discrete columns, steps]`, evenly spaced quantiles.
        gaps: `[groups, d]`, the share of each column's values that are missing, if a leaf has gaps.
        entry: The name that the memory has for the layer.
    """

    kind: str
    layout: Layout
    shares: np.ndarray
    means: np.ndarray
    directions: np.ndarray | None = None
    margins: np.ndarray | None = None
    tables: np.ndarray | None = None
    gaps: np.ndarray | None = None
    entry: str = dataclasses.field(default="", kw_only=True)

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}

    @property
    def place(self) -> tuple[str, bool, str]:
        """Is equal for pools whose rows can be mixed in one batch."""
        leaves = [(leaf.shape, leaf.dtype) for leaf in self.layout.leaves]
        return self.entry, self.kind == "sampled", repr((leaves, self.layout.structure))

    @functools.cached_property
    def missed(self) -> float:
        """The share of the groups' variance that their directions leave to independent noise."""
        assert self.directions is not None and self.margins is not None
        parts = self.directions, self.margins[:, :1]
        along, rest = (
            self.shares @ np.square(one, dtype=np.float64).sum(axis=(1, 2)) for one in parts
        )
        return float(rest / (along + rest)) if rest else 0.0

    def with_arrays(self, arrays: dict[str, Any]) -> Pool:
        return dataclasses.replace(self, **arrays)

    def only(self, groups: Any) -> Pool:
        return self.with_arrays({name: array[groups] for name, array in self.arrays.items()})

    def longer(self, number: int, axis: int, old: np.ndarray) -> Pool:
        """Lengthens an axis of one leaf by columns of zeros, where `old` is False."""
        leaves, kept = list(self.layout.leaves), [np.ones(x.size, bool) for x in self.layout.leaves]
        grown = spread(kept[number].reshape(leaves[number].shape), old, axis)
        places = np.flatnonzero(old).tolist()
        runs = ((places[a], places[b - 1] + 1, b - a) for a, b in leaves[number].choices)
        choices = tuple((start, end) for start, end, size in runs if end - start == size)
        leaves[number] = dataclasses.replace(leaves[number], shape=grown.shape, choices=choices)
        kept[number] = grown.ravel()
        wide = [name for name in self.arrays if name not in ("shares", "tables")]
        arrays: dict[str, Any] = {k: spread(self.arrays[k], np.concatenate(kept), -1) for k in wide}
        if self.tables is not None and leaves[number].discrete:
            discrete = [one for one, leaf in zip(kept, leaves, strict=True) if leaf.discrete]
            arrays["tables"] = spread(self.tables, np.concatenate(discrete), 1)
        return self.with_arrays(arrays | {"layout": Layout(tuple(leaves), self.layout.structure)})

    def __add__(self, other: Pool) -> Pool:
        pairs = self.arrays.items()
        return self.with_arrays({k: np.concatenate([a, other.arrays[k]]) for k, a in pairs})

    def drawn(self, group: int, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns `count` rows from one group."""
        if self.directions is None or self.margins is None or self.tables is None:
            return np.tile(self.means[group], (count, 1))
        directions, (rest, low, high) = self.directions[group], self.margins[group]
        change = rng.standard_normal((count, len(directions)), np.float32) @ directions
        change += rest * rng.standard_normal(change.shape, np.float32)
        rows, tables = np.clip(self.means[group] + change, low, high), self.tables[group]
        for leaf, span in self.layout.spans():
            values = rows[:, span]
            if leaf.discrete:
                spread = np.sqrt(np.square(directions[:, span]).sum(axis=0) + rest[span] ** 2)
                scores = change[:, span] / np.where(spread > 0, spread, 1)
                values, tables = _categories(tables[: leaf.size], scores), tables[leaf.size :]
            for start, end in leaf.choices:
                run = slice(span.start + start, span.start + end)
                values[:, start:end] = _chosen(self.means[group, run], change[:, run], high[run])
            if leaf.gaps and self.gaps is not None:
                values = np.where(rng.random(values.shape) < self.gaps[group, span], np.nan, values)
            if leaf.padded:
                values = np.take_along_axis(values, np.argsort(values == 0, 1, kind="stable"), 1)
            rows[:, span] = values if "float" in leaf.dtype else np.round(values)
        return rows


def of_rows(kind: str, layout: Layout, rows: np.ndarray) -> Pool:
    """Returns a pool with a group for each row. Stand-ins take half the room, if that is enough."""
    if kind in ("refined", "held out") and rows.itemsize > 2:
        with np.errstate(over="ignore", invalid="ignore"):
            halved = rows.astype(np.float16)
            error = np.abs(halved - rows).max(axis=0)
            whole = (rows == np.round(rows)).all(axis=0)
            fine = (error == 0) | (~whole & (error <= 0.05 * rows.std(axis=0) + 1e-7))
        rows = halved if fine.all() else rows
    return Pool(kind, layout, np.full(len(rows), 1 / len(rows), np.float32), rows)


def _chosen(shares: np.ndarray, change: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Turns Gaussian draws for columns of 0 and 1 into such columns, which keep their correlations.

    Of several columns exactly one is on: that which lies furthest in the tail that its share gives.
    """
    spread = np.sqrt(np.maximum(shares * (1 - shares), 1e-12))
    tails = scipy.special.ndtr(-change / spread)
    if len(shares) == 1:
        return tails < shares
    waits = np.where(high > 0, -np.log1p(-0.999999 * tails) / np.maximum(shares, 1e-12), np.inf)
    return waits.argmin(axis=1)[:, None] == np.arange(len(shares))


def _categories(tables: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Turns standard normal scores into categories, which so keep their order and correlation."""
    steps = tables.shape[1]
    places = np.minimum((scipy.special.ndtr(scores) * steps).astype(int), steps - 1)
    return tables[np.arange(len(tables)), places]


def draw(weighted: list[tuple[Pool, float]], count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` rows from pools of one `place`, each pool in proportion to its weight.

    The groups follow the golden ratio's sequence, so that each has its share of any run of rows.
    """
    groups = [(pool, group) for pool, _ in weighted for group in range(len(pool.shares))]
    ends = np.cumsum(
        np.concatenate([weight * pool.shares for pool, weight in weighted]), dtype="f8"
    )
    levels = (rng.random() + GOLDEN_RATIO * np.arange(count)) % 1
    chosen = np.searchsorted(ends[:-1], levels * ends[-1], side="right")
    rows = np.empty((count, weighted[0][0].layout.width), np.float32)
    for number in np.unique(chosen):
        (pool, group), places = groups[number], np.flatnonzero(chosen == number)
        rows[places] = pool.drawn(group, len(places), rng)
    return rows


def described(pools: list[Pool]) -> str:
    """Says what is rehearsed from these pools, with a line for each layer where some enter."""
    words = {
        "drawn": "inputs drawn from the moments of {} groups",
        "refined": "{} stand-ins that were refined from moments",
        "kept": "{} kept inputs",
        "sampled": "{} of the model's own samples",
    }
    counts = collections.Counter[tuple[str, str]]()
    for pool in pools:
        counts[pool.entry, pool.kind] += len(pool.shares)
    return "\n".join(
        f"Rehearses {words[kind].format(count)}, from '{entry}' on."
        for (entry, kind), count in counts.items()
    )
