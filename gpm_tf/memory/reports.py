"""What the memory tells people: the report of an update, and the summary."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import keras
import numpy as np

from gpm_tf.adapters import internals
from gpm_tf.memory.records import BoundLayer, Layers, current, listed, warn
from gpm_tf.subspace import MatrixMemory, Moment, Rule, Subspace

# From this share of its directions on, a matrix counts as saturated.
SATURATED = 0.95


@dataclasses.dataclass(frozen=True)
class SiteReport:
    """One matrix after an update. A grouped convolution's counts are sums over its groups.

    Attributes:
        name: The layer's path and the weight.
        rank: Protected directions.
        added: Those among them that this update added.
        dim: Directions in all.
        protected: The share of the inputs' energy that is inside the memory, weighted by any
            importances.
        capped: Whether `max_rank` kept that share below the threshold.
        filled: The sum of the importances. Under hard protection it is the rank.
        filled_before: The same before this update.
    """

    name: str
    rank: int
    added: int
    dim: int
    protected: float
    capped: bool
    filled: float
    filled_before: float

    @classmethod
    def of(
        cls,
        name: str,
        old: Subspace,
        new: Subspace,
        moment: Moment,
        threshold: float,
        cap: int | None,
    ) -> SiteReport:
        ranks, share = new.ranks, new.share(moment)
        capped = cap is not None and bool(ranks.max() >= cap)
        capped = capped and Subspace(new.basis).share(moment) < threshold - 1e-6
        rank, filled = int(ranks.sum()), (float(one.importances().sum()) for one in (new, old))
        added, dim = rank - int(old.ranks.sum()), len(ranks) * new.dim
        return cls(name, rank, added, dim, share, capped, *filled)


@dataclasses.dataclass(frozen=True)
class UpdateReport:
    """What `update_memory` returns. Printing it gives a table with a row for each matrix.

    Args:
        examples: The number of examples that were read.
        matrices: A row for each matrix, with its `name`, `rank`, the directions `added` to it, its
            number of inputs `dim`, and the share of their energy that is `protected`.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2, name="out")])
    >>> gpm_tf.ProjectionMemory().update(model, np.eye(8)[:3], threshold=1.0).ranks
    {'out/kernel': 3}
    """

    examples: int
    matrices: tuple[SiteReport, ...]

    @property
    def ranks(self) -> dict[str, int]:
        """The number of protected directions in each matrix, by name."""
        return {row.name: row.rank for row in self.matrices}

    def __str__(self) -> str:
        rows = [
            (row.name, f"{row.rank} of {row.dim}", f"{row.added:+d}", f"{row.protected:.2%}")
            for row in self.matrices
        ]
        return _table(("Matrix", "Rank", "Added", "Energy protected"), rows)


def warn_of_limits(rows: Sequence[SiteReport]) -> None:
    full = [
        f"{row.name} ({row.filled:.0f} of {row.dim})"
        for row in rows
        if row.filled >= SATURATED * row.dim > row.filled_before
        or row.filled == row.dim > row.filled_before
    ]
    if full:
        warn(
            f"The memory is saturated, and little or no room is left to learn, in: {listed(full)}. "
            "Use a lower threshold, `max_rank` or a softer `rule`, or call `memory.release(layer)`."
        )
    capped = [f"{row.name} ({row.protected:.1%})" for row in rows if row.capped]
    if capped:
        warn(f"`max_rank` keeps the protected energy below the threshold in: {listed(capped)}.")


def sizes(matrices: Iterable[MatrixMemory]) -> tuple[int, int]:
    """Returns the bytes of protection and of statistics. An array that is shared counts once."""
    protection: dict[int, np.ndarray] = {}
    statistics: dict[int, np.ndarray] = {}
    for matrix in matrices:
        protection.update((id(array), array) for array in matrix.arrays)
        statistics.update((id(a), a) for a in (matrix.history.arrays if matrix.history else []))
    return sum(a.nbytes for a in protection.values()), sum(a.nbytes for a in statistics.values())


def summary(
    layers: Layers, others: Iterable[tuple[str, keras.Variable]], tasks: int, rule: Rule
) -> str:
    """Lists every recorded weight, then the named weights in `others` that have no record."""
    rows = [row for bound in current(layers) for row in _rows(bound, rule)]
    known = {
        internals.variable_key(weight)
        for bound in layers.values()
        for weight in internals.own_weights(bound.layer).values()
    }
    for name, weight in others:
        if internals.variable_key(weight) not in known:
            known.add(internals.variable_key(weight))
            rows.append((name, "free", "new since the last update" if tasks else "no memory yet"))
    bases, statistics = sizes(m for b in current(layers) for m in b.memory.matrices.values())
    return (
        _table(("Weight", "Treatment", "Why"), rows)
        + f"\nTasks recorded: {tasks}. Bases: {bases:,} bytes. Statistics: {statistics:,} bytes."
    )


def _rows(bound: BoundLayer, rule: Rule) -> Iterable[tuple[str, str, str]]:
    weights, sites = internals.own_weights(bound.layer), list(bound.sites())
    for key, (treatment, reason) in bound.treatment().items():
        if treatment == "protected":
            own = [m for site, m in sites if any(v is weights[key] for v in site.variables)]
            treatment, reason = _described([rule.adopted(matrix) for matrix in own])
        yield f"{bound.memory.name}/{key}", treatment, reason


def _described(matrices: list[MatrixMemory]) -> tuple[str, str]:
    first, spaces = matrices[0], [matrix.directions for matrix in matrices]
    rank = sum(int(space.ranks.sum()) for space in spaces)
    dim = sum(len(space.ranks) * space.dim for space in spaces)
    filled = sum(float(space.importances().sum()) for space in spaces) / dim
    notes = [f"the first {first.outputs} outputs"] if first.outputs else []
    notes += [f"anchored at strength {first.curvature.strength:g}"] if first.curvature else []
    if first.directions is not first.subspace:
        treatment = "anchored" if first.is_vector else f"anchored ({rank} of {dim})"
        return treatment, ", ".join(notes).replace("anchored at ", "")
    words = [f"{filled:.0%} full"] + ["saturated"] * (filled >= SATURATED)
    words += ["soft"] * any(space.importance is not None for space in spaces)
    return f"projected ({rank} of {dim})", ", ".join(words + notes)


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows])
