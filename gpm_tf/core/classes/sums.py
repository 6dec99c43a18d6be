"""All that the head keeps about its examples: sufficient statistics, which add up in any order."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import scipy.linalg
import scipy.sparse
from scipy.linalg import blas, lapack

from gpm_tf.core.classes import copies, labels
from gpm_tf.core.classes.lift import Lift


@dataclasses.dataclass(frozen=True, eq=False)
class Sums:
    """Sums over lifted features φ, in double precision. They are replaced, never changed.

    Attributes:
        classes: The sorted labels.
        counts: The number of examples of each class.
        totals: The sum of φ over each class, `[classes, columns]`.
        sketches: The sum of `copies.sketch` over each class. NaN is what an older file lacked.
        products: The Gram matrix, which is the sum of φφᵀ over all examples. It is packed: its
            upper triangle, column after column. The examples of a removed class are in it as their
            deviations from that class's mean.
        examples: The number of examples in `products`.
        overall: In a multi-label head, the sum of φ over all examples.
        together: In a multi-label head, the number of examples that each two classes share.
    """

    classes: np.ndarray
    counts: np.ndarray
    totals: np.ndarray
    sketches: np.ndarray
    products: np.ndarray
    examples: int
    overall: np.ndarray | None = None
    together: np.ndarray | None = None

    @property
    def columns(self) -> int:
        return int(self.totals.shape[1])

    @property
    def multi_label(self) -> bool:
        return self.overall is not None

    @property
    def means(self) -> np.ndarray:
        """The mean of each class."""
        return self.totals / self.counts[:, None]

    def plus(self, other: Sums, sign: int = 1) -> Sums:
        """Adds other sums, or subtracts them. The result has the columns that both have."""
        # A head of format 1 has no waves, which are the last columns.
        columns = min(self.columns, other.columns)
        size = count_packed_entries(columns)
        combine = np.add if sign > 0 else np.subtract  # A product with `sign` would take a copy.
        stacked = Sums(
            np.concatenate(labels.align(self.classes, other.classes)),
            np.concatenate([self.counts, sign * other.counts]),
            np.concatenate([self.totals[:, :columns], sign * other.totals[:, :columns]]),
            np.concatenate([self.sketches, sign * other.sketches]),
            combine(self.products[:size], other.products[:size]),
            self.examples + sign * other.examples,
        )
        if self.overall is not None and other.overall is not None and other.together is not None:
            stacked = dataclasses.replace(
                stacked,
                overall=combine(self.overall, other.overall),
                together=scipy.linalg.block_diag(self.together, sign * other.together),
            )
        return stacked.rename_classes(stacked.classes)  # This joins the classes that both have.

    def rename_classes(self, names: np.ndarray) -> Sums:
        """Gives each class a new label. Those that get the same one become one class."""
        classes, indices = np.unique(names, return_inverse=True)
        ones = np.ones(len(names), np.int64)
        join = scipy.sparse.csr_array(
            (ones, (indices, np.arange(len(names)))), shape=(len(classes), len(names))
        )
        together = self.together
        if together is not None:
            together = join @ (join @ together).T
        return dataclasses.replace(
            self,
            classes=classes,
            counts=join @ self.counts,
            totals=join @ self.totals,
            sketches=join @ self.sketches,
            together=together,
        )

    def keep_classes(self, is_kept: np.ndarray) -> Sums:
        """Drops the other classes, and takes their means out of the products."""
        products = self.products
        is_dropped = ~is_kept & (self.counts > 0)
        if not self.multi_label and is_dropped.any():
            weighted_means = self.totals[is_dropped] / np.sqrt(self.counts[is_dropped])[:, None]
            products = pack_triangle(add_products(self.unpack_products(), weighted_means, -1.0))
        together = self.together
        if together is not None:
            together = together[np.ix_(is_kept, is_kept)]
        return dataclasses.replace(
            self,
            classes=self.classes[is_kept],
            counts=self.counts[is_kept],
            totals=self.totals[is_kept],
            sketches=self.sketches[is_kept],
            products=products,
            together=together,
        )

    def keep_counts_only(self) -> Sums:
        """Returns the classes and their counts, with sums over no columns."""
        empty = self.totals[:, :0]
        overall = np.zeros(0) if self.multi_label else None
        return Sums(self.classes, self.counts, empty, empty, np.zeros(0), self.examples, overall)

    def unpack_products(self, columns: int | None = None) -> np.ndarray:
        """Returns a new matrix with the upper triangle of the first columns' products."""
        columns = columns or self.columns
        return lapack.dtpttr(columns, self.products[: count_packed_entries(columns)])[0]

    def get_squares(self) -> np.ndarray:
        """Returns the diagonal of the products."""
        return self.products[np.cumsum(np.arange(1, self.columns + 1)) - 1]

    def get_groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sizes and means of groups that share no example.

        These are the classes. A multi-label head's classes overlap, so it has a single group.
        """
        if self.overall is None:
            return self.counts, self.means
        return np.array([self.examples]), self.overall[None] / self.examples

    def weigh_group_means(self) -> np.ndarray:
        """Returns a row for each group. Their products are what the means add to `products`."""
        sizes, means = self.get_groups()
        return means * np.sqrt(sizes)[:, None]

    def compute_covariance(self, columns: np.ndarray) -> np.ndarray:
        """Returns the upper triangle of the covariance within groups, for ascending columns."""
        upper = self.unpack_products(columns[-1] + 1)
        if len(columns) < len(upper):
            upper = np.asfortranarray(upper[np.ix_(columns, columns)])
        upper = add_products(upper, self.weigh_group_means()[:, columns], -1.0)
        upper /= self.examples
        return upper

    def compute_moments(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns each column's mean, and its variance: that within groups plus that between."""
        sizes, means = self.get_groups()
        mean = sizes @ means / sizes.sum()
        within = np.maximum(self.get_squares() - sizes @ means**2, 0) / self.examples
        return mean, within + sizes @ (means - mean) ** 2 / sizes.sum()


class RunningSums:
    """Adds up chunks of examples, in RAM that does not depend on their number."""

    def __init__(self, lift: Lift, multi_label: bool) -> None:
        self._lift = lift
        self._multi_label = multi_label
        # The products are added up in place here, so `_sums` goes without them until the end.
        self._upper = np.zeros((lift.columns, lift.columns), order="F")
        self._sums: Sums | None = None

    def add(self, lifted: np.ndarray, y: np.ndarray) -> None:
        """Adds the rows of `lifted`, whose labels are `y`."""
        classes, members = labels.tabulate_members(y)
        by_class = scipy.sparse.csr_array(members.T, dtype=np.int64)
        sketches = by_class @ copies.sketch(lifted[:, self._lift.random])
        sums = Sums(classes, members.sum(0), by_class @ lifted, sketches, np.zeros(0), len(y))
        if self._multi_label:
            together = (by_class @ by_class.T).toarray()
            sums = dataclasses.replace(sums, overall=lifted.sum(axis=0), together=together)
        if self._sums is not None:
            sums = self._sums.plus(sums)
        self._sums = sums
        self._upper = add_products(self._upper, lifted)

    def result(self) -> Sums:
        """Returns the sums so far, of at least one example."""
        assert self._sums is not None
        return dataclasses.replace(self._sums, products=pack_triangle(self._upper))


def add_products(upper: np.ndarray, rows: np.ndarray, weight: float = 1.0) -> np.ndarray:
    """Adds `weight` times rowsᵀ rows to an upper triangle, in place, and returns it."""
    return blas.dsyrk(weight, rows.T, beta=1.0, c=upper, overwrite_c=True)


def pack_triangle(upper: np.ndarray) -> np.ndarray:
    """Returns a matrix's upper triangle in the form of `Sums.products`."""
    return lapack.dtrttp(upper)[0]


def count_packed_entries(columns: Any) -> Any:
    """Returns how many entries the first columns of a packed triangle have. It takes arrays too."""
    return columns * (columns + 1) // 2
