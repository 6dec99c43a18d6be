"""The report of an update."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from gpm_tf.core.messages import join_names, warn
from gpm_tf.core.subspace import Moment, Subspace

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
        positions: Whether it is a table whose rows are used ever less, as positions are. Every
            task uses those, so such a table fills up under any setting.
        anchored: Whether it is pulled, and not projected. Its rank is then only the number of
            eigenvectors that describe its inputs.
    """

    name: str
    rank: int
    added: int
    dim: int
    protected: float
    capped: bool
    filled: float
    filled_before: float
    positions: bool
    anchored: bool = False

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
        """Compares a matrix's subspaces. `moment` is that of the inputs that were recorded."""
        ranks = new.ranks
        rank = int(ranks.sum())
        is_at_cap = cap is not None and bool(ranks.max() >= cap)
        return cls(
            name=name,
            rank=rank,
            added=rank - int(old.ranks.sum()),
            dim=len(ranks) * new.dim,
            protected=new.share(moment),
            capped=is_at_cap and Subspace(new.basis).share(moment) < threshold - 1e-6,
            filled=float(new.importances().sum()),
            filled_before=float(old.importances().sum()),
            positions=moment.form == "counts" and bool((np.diff(moment.values) <= 0).all()),
        )


@dataclasses.dataclass(frozen=True)
class UpdateReport:
    """What `update_memory` returns. Printing it gives a row for each projected matrix.

    Args:
        examples: The number of examples that were read.
        matrices: A row for each matrix, with its `name`, `rank`, the directions `added` to it, its
            number of inputs `dim`, and the share of their energy that is `protected`.
        rehearsal: Under the anchored rule, what later training will rehearse, or why nothing.
        left_out: The most inputs that a matrix left out, and so does not protect, because they are
            so unlike the others that the memory would give them away.
        name: The task's name.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2, name="out")])
    >>> gpm_tf.ProjectionMemory().update(model, np.eye(8)[:3], threshold=1.0).ranks
    {'out/kernel': 3}
    """

    examples: int
    matrices: tuple[SiteReport, ...]
    rehearsal: str = ""
    left_out: int = 0
    name: str = ""

    @property
    def ranks(self) -> dict[str, int]:
        """The number of protected directions in each matrix, by name."""
        return {row.name: row.rank for row in self.matrices}

    def __str__(self) -> str:
        rows = [
            (row.name, f"{row.rank} of {row.dim}", f"{row.added:+d}", f"{row.protected:.2%}")
            for row in self.matrices
            if not row.anchored
        ]
        lines = []
        if rows:
            lines.append(format_table(("Matrix", "Rank", "Added", "Energy protected"), rows))
        if anchored := len(self.matrices) - len(rows):
            lines.append(
                f"Task '{self.name}' is anchored, from {self.examples:,} examples. Anchored "
                f"matrices ({anchored}) do not fill up. To keep more of the old tasks, or to learn "
                "more of the next, change the rule's `strength`."
            )
        if self.left_out:
            lines.append(f"Inputs that are left out, as no others are like them: {self.left_out}.")
        return "\n".join(filter(None, [*lines, self.rehearsal]))


def _has_filled_up(row: SiteReport) -> bool:
    """Whether this update has made a matrix saturated, or has taken the last of its room."""
    if row.positions:
        return False
    became_saturated = row.filled_before < SATURATED * row.dim <= row.filled
    return became_saturated or row.filled_before < row.dim == row.filled


def warn_of_limits(rows: Sequence[SiteReport]) -> None:
    """Warns of the matrices that have filled up, and of those that `max_rank` has cut short."""
    full = [f"{row.name} ({row.filled:.0f} of {row.dim})" for row in rows if _has_filled_up(row)]
    if full:
        warn(
            f"The memory is saturated, and little or no room is left "
            f"to learn, in: {join_names(full)}. "
            "Use a lower threshold, `max_rank` or a softer `rule`, or call `memory.release(layer)`."
        )
    capped = [f"{row.name} ({row.protected:.1%})" for row in rows if row.capped]
    if capped:
        warn(f"`max_rank` keeps the protected energy below the threshold in: {join_names(capped)}.")


def format_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """Lays out text in columns that are aligned to the left."""
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in [header, *rows])
