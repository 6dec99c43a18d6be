"""Keeps a rare whole number, such as an id, apart from the example that has it."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.core.privacy import tokens
from gpm_tf.core.privacy.limits import MIN_HOLDERS


@dataclasses.dataclass(frozen=True)
class Ids:
    """What a recording has learned of the whole numbers in a model's inputs.

    Attributes:
        known: For each table of the model, the ids that the memory shows in any case.
        in_sequences: Whether an example has several tokens of some table.
        as_they_are: Whether the user has asked to conceal nothing.
    """

    known: list[np.ndarray]
    in_sequences: bool = False
    as_they_are: bool = False

    @property
    def are_looked_up(self) -> bool:
        return bool(self.known)

    def conceal(self, values: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Returns one tensor's whole numbers `[n, d]` with others in the place of the rare ones.

        Each column may have a range of its own, so what is put there comes from that column. In a
        sequence that must not show where a rare word stood.
        """
        if self.as_they_are:
            return values
        in_sequences = self.in_sequences and values.shape[1] > 1
        is_rare = tokens.mark_rare_entries(values, in_sequences) & (values != 0)
        zeros = values == 0
        is_padding = zeros & (zeros[:, 1:] >= zeros[:, :-1]).all()
        all_tokens = np.unique(values[~zeros]) if in_sequences else None
        values = values.copy()
        for column in np.flatnonzero(is_rare.any(axis=0)):
            rare = is_rare[:, column]
            donors = values[~rare & ~is_padding[:, column], column]
            is_mostly_rare = rare.sum() > max(len(donors), 4 * MIN_HOLDERS)
            seen = self._find_known(values[~zeros[:, column], column], all_tokens)
            if len(seen) and (is_mostly_rare or not in_sequences):
                values[rare, column] = rng.choice(seen, rare.sum())
            elif is_mostly_rare and self.are_looked_up:
                values[rare, column] = rng.permutation(np.sort(_blur(values[rare, column])))
            elif is_mostly_rare:
                values[rare, column] = _blur(values[rare, column])
            elif len(donors):
                values[rare, column] = rng.choice(donors, rare.sum())
            elif column and is_padding.any():  # Only a few sequences are so long.
                values[rare, column] = values[rare, column - 1]
            else:
                values[rare, column] = 0
        return values

    def _find_known(self, column: np.ndarray, candidates: np.ndarray | None) -> np.ndarray:
        """Returns the `candidates` that are `known` in each table that the column is looked up in.

        The candidates are by default the column's own ids. A column of no table gives none.
        """
        if candidates is None:
            candidates = np.unique(column)
        tables = [ids for ids in self.known if np.isin(column, ids).mean() > 0.5]
        if not tables:
            return candidates[:0]
        for ids in tables:
            candidates = np.intersect1d(candidates, ids)
        return candidates


def _blur(values: np.ndarray) -> np.ndarray:
    """Replaces each value by the mean of at least twice `MIN_HOLDERS` that are next in size."""
    blurred = np.empty_like(values)
    for indices in np.array_split(np.argsort(values), len(values) // (2 * MIN_HOLDERS)):
        blurred[indices] = np.round(values[indices].mean(dtype=np.float64))
    return blurred
