"""All that the head keeps about its examples: sums, which add up in any order."""

from __future__ import annotations

import dataclasses

import numpy as np
from scipy.linalg import blas, lapack

from gpm_tf.classes import labels


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """Sums over lifted features φ, in double precision. They are replaced, never changed.

    Attributes:
        classes: The sorted labels.
        counts: The number of examples of each class.
        totals: The sum of φ over each class, `[classes, columns]`.
        products: The sum of φφᵀ over all examples: its upper triangle, column after column.
    """

    classes: np.ndarray
    counts: np.ndarray
    totals: np.ndarray
    products: np.ndarray

    def __add__(self, other: Sums) -> Sums:
        classes = labels.union(self.classes, other.classes)
        counts = np.zeros(len(classes), np.int64)
        totals = np.zeros((len(classes), self.totals.shape[1]))
        for part in self, other:
            rows = np.searchsorted(classes, part.classes)
            counts[rows] += part.counts
            totals[rows] += part.totals
        return Sums(classes, counts, totals, self.products + other.products)

    def upper(self, columns: int | None = None) -> np.ndarray:
        """Returns a new matrix with the upper triangle of the first columns' products."""
        n = columns or self.totals.shape[1]
        return lapack.dtpttr(n, self.products[: n * (n + 1) // 2])[0]

    def squares(self) -> np.ndarray:
        """Returns the mean square of each column."""
        diagonal = np.cumsum(np.arange(1, self.totals.shape[1] + 1)) - 1
        return self.products[diagonal] / self.counts.sum()


class RunningSums:
    """Adds up chunks of examples, in RAM that does not depend on their number."""

    def __init__(self, columns: int) -> None:
        self._upper = np.zeros((columns, columns), order="F")
        self._classes, self._counts = np.zeros(0), np.zeros(0, np.int64)
        self._totals = np.zeros((0, columns))

    def add(self, lifted: np.ndarray, y: np.ndarray) -> None:
        """Adds the rows of `lifted`, whose labels are `y`."""
        classes = labels.union(self._classes, y)
        if len(classes) > len(self._classes):
            known = np.isin(classes, self._classes)
            counts = np.zeros(len(classes), np.int64)
            totals = np.zeros((len(classes), lifted.shape[1]))
            counts[known], totals[known] = self._counts, self._totals
            self._classes, self._counts, self._totals = classes, counts, totals
        rows = np.searchsorted(classes, y)
        for row, count in zip(*np.unique(rows, return_counts=True), strict=True):
            self._counts[row] += count
            self._totals[row] += lifted[rows == row].sum(axis=0)
        self._upper = add_products(self._upper, lifted)

    def result(self) -> Sums:
        """Returns the sums so far."""
        return Sums(self._classes, self._counts.copy(), self._totals.copy(), packed(self._upper))


def add_products(upper: np.ndarray, rows: np.ndarray, weight: float = 1.0) -> np.ndarray:
    """Adds `weight` times rowsᵀ rows to an upper triangle, in place, and returns it."""
    return blas.dsyrk(weight, rows.T, beta=1.0, c=upper, overwrite_c=True)


def packed(upper: np.ndarray) -> np.ndarray:
    """Returns a matrix's upper triangle in the form of `Sums.products`."""
    return lapack.dtrttp(upper)[0]
