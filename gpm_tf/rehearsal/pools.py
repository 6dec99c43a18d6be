"""Pools of inputs to rehearse on. An input is one flat row, however many tensors it has."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any

import numpy as np

# The most numbers that one pool's moments take, and its kept rows: 32 and 128 MiB.
MOMENTS_BUDGET, KEPT_BUDGET = 2**23, 2**25


@dataclasses.dataclass(frozen=True)
class Leaf:
    """One of the tensors of an input.

    Attributes:
        shape: That of one example.
        discrete: Whether it holds categories, so that only values that were seen may be drawn.
        padded: Whether its zeros always come last, as a sequence's padding does.
        gaps: Whether some of its values are missing, as NaN.
    """

    shape: tuple[int, ...]
    dtype: str
    discrete: bool = False
    padded: bool = False
    gaps: bool = False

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

    def spans(self) -> list[tuple[Leaf, slice]]:
        ends = np.cumsum([leaf.size for leaf in self.leaves]).tolist()
        return [
            (one, slice(end - one.size, end)) for one, end in zip(self.leaves, ends, strict=True)
        ]


@dataclasses.dataclass(frozen=True, eq=False)
class Pool:
    """Groups of inputs, of which a step picks some at random.

    Attributes:
        kind: `"drawn"` groups are Gaussians. A `"kept"` group is one example, and a `"sampled"`
            one is a text that a language model wrote.
        shares: `[groups]`. Those of one recording add up to 1.
        means: `[groups, d]`. For an example or a text that is all there is.
        directions: `[groups, rank, d]`, each as long as the deviation along it.
        margins: `[groups, 3, d]`: the deviation that the directions leave, and the least and the
            greatest value to draw.
        tables: `[groups, discrete columns, steps]`, evenly spaced quantiles.
        gaps: `[groups, d]`, the share of each column's values that are missing, if a leaf has gaps.
    """

    kind: str
    layout: Layout
    shares: np.ndarray
    means: np.ndarray
    directions: np.ndarray | None = None
    margins: np.ndarray | None = None
    tables: np.ndarray | None = None
    gaps: np.ndarray | None = None

    @property
    def arrays(self) -> dict[str, np.ndarray]:
        return {name: one for name, one in vars(self).items() if isinstance(one, np.ndarray)}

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

    def __add__(self, other: Pool) -> Pool:
        pairs = self.arrays.items()
        return self.with_arrays({k: np.concatenate([a, other.arrays[k]]) for k, a in pairs})

    def __str__(self) -> str:
        what = {
            "drawn": "inputs drawn from the moments of {} groups",
            "kept": "{} kept inputs",
            "sampled": "{} of the model's own samples",
        }
        return what[self.kind].format(len(self.shares))


@dataclasses.dataclass(frozen=True)
class Answer:
    """An output that was recorded, and that rehearsal holds.

    Attributes:
        kind: One of `outputs.KINDS`.
        weight: That of its loss, against the heaviest output's.
        width: The length of its last axis then, unless that varies by itself.
        tasks: How many tasks it has answered.
    """

    kind: str
    weight: float
    width: int | None
    tasks: int = 1


def thinned(pool: Pool, rng: np.random.Generator) -> Pool:
    """Drops rows at random until the pool is within its budget. The others take their shares."""
    count = max(1, KEPT_BUDGET // pool.means.shape[1])
    if len(pool.shares) <= count:
        return pool
    running = np.cumsum(pool.shares, dtype=np.float64)
    levels = (np.arange(count) + rng.random()) * running[-1] / count
    rows, times = np.unique(np.searchsorted(running, levels), return_counts=True)
    return pool.only(rows).with_arrays({"shares": (times * running[-1] / count).astype("f4")})
