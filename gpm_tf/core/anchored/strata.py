"""Sorts a task's examples by the model's own classes, so that a rare class keeps its share."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection

import numpy as np
import scipy.special

from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.stand_ins import interleave
from gpm_tf.core.outputs import SOFTMAX
from gpm_tf.core.privacy.limits import MIN_EXAMPLES
from gpm_tf.core.privacy.screening import find_unexposed

# The class of an example to which the model gives none with a probability of over a half.
NO_CLASS = -1
# The model is sure of a class above this probability.
SURE = 0.9

# The indices of some rows, and their share of the draws.
Stratum = tuple[np.ndarray, float]


class Census:
    """Counts the classes that one of a model's outputs gives to a task's examples.

    An example with several labels belongs to the rarest of them, and those with none are a class.

    Args:
        kind: That of the output.
        known: The classes that were common in earlier tasks. A few examples of those are only the
            model's mistakes.

    Attributes:
        counts: The examples of each class, and last those of `NO_CLASS`.
        is_sure: For each class, whether the model was sure of it for some example.
    """

    def __init__(self, kind: str, known: Collection[int]) -> None:
        self.counts: np.ndarray = np.zeros(1, int)
        self.is_sure: np.ndarray = np.zeros(1, bool)
        self._kind = kind
        self._known = known

    def add(self, scores: np.ndarray) -> np.ndarray:
        """Counts a batch, and returns the class for each row of its scores."""
        scores = scores.reshape(len(scores), -1)
        if self._kind in SOFTMAX:
            chances = scipy.special.softmax(scores, axis=1)
        elif scores.shape[1] == 1:
            chances = scipy.special.expit(np.hstack([-scores, scores]))
        else:
            chances = scipy.special.expit(np.c_[scores, -scores.max(axis=1)])
        is_on = chances > 0.5
        self.is_sure = self.is_sure | (chances > SURE).any(axis=0)
        if len(self.counts) == 1:
            self.counts = np.zeros(is_on.shape[1] + 1, int)
        rarest = np.where(is_on, self.counts[:-1], np.inf).argmin(axis=1)
        classes = np.where(is_on.any(axis=1), rarest, NO_CLASS)
        np.add.at(self.counts, classes, 1)
        return classes

    @property
    def common(self) -> tuple[int, ...]:
        is_common = self.counts[:-1] >= objective.TUNING.rare_below * self._typical
        return tuple(np.flatnonzero(is_common).tolist())

    @property
    def rare(self) -> list[int]:
        return sorted({*np.flatnonzero(self.counts[:-1]).tolist()} - {*self.common, *self._known})

    @property
    def _typical(self) -> float:
        """The size of the class that an example has on average."""
        counts = self.counts[:-1].astype(float)
        return max(1.0, counts @ counts / max(1, self.counts.sum()))

    def shares(self) -> np.ndarray:
        """Returns each class's share of the stand-ins.

        A rare class gets as many as a typical one, and all rare ones together at most half.
        """
        weights = self.counts.astype(float)
        if rare := self.rare:
            weights[rare] += min(self._typical, weights.sum() / len(rare))
        return weights / weights.sum()


@dataclasses.dataclass(frozen=True)
class Sample:
    """The class of each example in a sample, and `Census.shares`."""

    classes: np.ndarray
    shares: np.ndarray

    def fair_order(self) -> np.ndarray:
        """Orders the examples, so that any first part has each class's share."""
        present, sizes = np.unique_counts(self.classes)
        return np.argsort(self.classes, kind="stable")[interleave(sizes, self.shares[present])]

    def strata(self, rows: np.ndarray) -> list[Stratum]:
        """Returns a stratum for each class, without the rows that its moments would show.

        The classes that are too small share one, which the largest other class joins if need be.
        """
        large: dict[int, np.ndarray] = {}
        present, sizes = np.unique_counts(self.classes)
        for label in present[sizes >= MIN_EXAMPLES]:
            usable = self._usable(rows, [label])
            if len(usable) >= MIN_EXAMPLES:
                large[label] = usable
        pool = [label for label in present if label not in large]
        pooled = np.zeros(0, int)
        if pool:
            pooled = self._usable(rows, pool)
        while pool and large and len(pooled) < MIN_EXAMPLES:
            pool.append(max(large, key=self.shares.__getitem__))
            del large[pool[-1]]
            pooled = self._usable(rows, pool)
        strata = [(usable, float(self.shares[label])) for label, usable in large.items()]
        if len(pooled) >= MIN_EXAMPLES:
            strata.append((pooled, float(self.shares[pool].sum())))
        return strata

    def _usable(self, rows: np.ndarray, labels: list[int]) -> np.ndarray:
        members = np.flatnonzero(np.isin(self.classes, labels))
        return members[find_unexposed(rows[members])]
