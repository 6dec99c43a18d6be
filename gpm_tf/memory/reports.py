"""What the memory tells people: the report of an update, and the summary."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Sequence

import keras

from gpm_tf.adapters import internals
from gpm_tf.memory.records import Entries, Entry, some, warn
from gpm_tf.subspace import Moment, Subspace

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
    """The outcome of an update: the number of examples read, and a row for each matrix."""

    examples: int
    matrices: tuple[SiteReport, ...]

    @property
    def ranks(self) -> dict[str, int]:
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
            f"The memory is saturated, and little or no room is left to learn, in: {some(full)}. "
            "Use a lower threshold, `max_rank` or a softer `rule`, or call `memory.release(layer)`."
        )
    capped = [f"{row.name} ({row.protected:.1%})" for row in rows if row.capped]
    if capped:
        warn(f"`max_rank` keeps the protected energy below the threshold in: {some(capped)}.")


def summary(entries: Entries, others: Iterable[tuple[str, keras.Variable]], tasks: int) -> str:
    """Lists every recorded weight, then the named weights in `others` that have no record."""
    rows = [row for entry in entries.values() for row in _rows(entry)]
    listed = {
        internals.variable_key(weight)
        for entry in entries.values()
        for weight in internals.own_weights(entry.layer).values()
    }
    for name, weight in others:
        if internals.variable_key(weight) not in listed:
            listed.add(internals.variable_key(weight))
            rows.append((name, "free", "new since the last update" if tasks else "no memory yet"))
    states = [state for entry in entries.values() for state in entry.record.states.values()]
    bases = sum(state.subspace.nbytes for state in states)
    statistics = sum(state.history.nbytes for state in states if state.history)
    return (
        _table(("Weight", "Treatment", "Why"), rows)
        + f"\nTasks recorded: {tasks}. Bases: {bases:,} bytes. Statistics: {statistics:,} bytes."
    )


def _rows(entry: Entry) -> Iterable[tuple[str, str, str]]:
    weights = internals.own_weights(entry.layer)
    for key, (treatment, reason) in entry.treatment().items():
        if treatment == "projected":
            spaces = [
                state.subspace
                for site, state in entry.sites()
                if any(part.variable is weights[key] for part in site.parts)
            ]
            rank = sum(int(space.ranks.sum()) for space in spaces)
            dim = sum(len(space.ranks) * space.dim for space in spaces)
            filled = sum(float(space.importances().sum()) for space in spaces) / dim
            treatment = f"projected ({rank} of {dim})"
            reason = f"{filled:.0%} full" + (", saturated" if filled >= SATURATED else "")
            reason += ", soft" if any(space.importance is not None for space in spaces) else ""
        yield f"{entry.record.name}/{key}", treatment, reason


def _table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows])
