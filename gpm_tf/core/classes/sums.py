"""All that the head keeps about its examples: sums, which add up in any order."""

from __future__ import annotations

import dataclasses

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
        products: The sum of φφᵀ over all examples: its upper triangle, column after column. The
            examples of a removed class are in it as their deviations from that class's mean.
        examples: The number of examples in `products`.
        overall: Where an example may have several labels, the sum of φ over all examples.
        together: And then, for each two classes, the number of examples that have both.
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
    def means(self) -> np.ndarray:
        """The mean of each class."""
        return self.totals / self.counts[:, None]

    def plus(self, other: Sums, sign: int = 1) -> Sums:
        """Adds other sums, or takes them away. The result has the columns that both have."""
        n = min(self.columns, other.columns)  # A head of format 1 has no waves, which come last.
        size, first, second = n * (n + 1) // 2, self.overall, other.overall
        stacked = Sums(
            np.concatenate(labels.aligned(self.classes, other.classes)),
            np.concatenate([self.counts, sign * other.counts]),
            np.concatenate([self.totals[:, :n], sign * other.totals[:, :n]]),
            np.concatenate([self.sketches, sign * other.sketches]),
            (np.add if sign > 0 else np.subtract)(self.products[:size], other.products[:size]),
            self.examples + sign * other.examples,
        )
        if first is not None and second is not None and other.together is not None:
            together = scipy.linalg.block_diag(self.together, sign * other.together)
            stacked = dataclasses.replace(stacked, overall=first + sign * second, together=together)
        return stacked.renamed(stacked.classes)

    def renamed(self, names: np.ndarray) -> Sums:
        """Gives each class a new label. Those that get the same one become one class."""
        classes, places = np.unique(names, return_inverse=True)
        ones, shape = np.ones(len(names), np.int64), (len(classes), len(names))
        join = scipy.sparse.csr_array((ones, (places, np.arange(len(names)))), shape)
        return dataclasses.replace(
            self,
            classes=classes,
            counts=join @ self.counts,
            totals=join @ self.totals,
            sketches=join @ self.sketches,
            together=None if self.together is None else join @ (join @ self.together).T,
        )

    def only(self, kept: np.ndarray) -> Sums:
        """Drops the classes where `kept` is false, and takes their means out of the products."""
        products, gone = self.products, ~kept & (self.counts > 0)
        if self.overall is None and gone.any():
            rows = self.totals[gone] / np.sqrt(self.counts[gone])[:, None]
            products = packed(add_products(self.upper(), rows, -1.0))
        return dataclasses.replace(
            self,
            classes=self.classes[kept],
            counts=self.counts[kept],
            totals=self.totals[kept],
            sketches=self.sketches[kept],
            products=products,
            together=None if self.together is None else self.together[np.ix_(kept, kept)],
        )

    def counts_only(self) -> Sums:
        """Returns the classes and their counts, with sums over no columns."""
        none = self.totals[:, :0]
        overall = None if self.overall is None else np.zeros(0)
        return Sums(self.classes, self.counts, none, none, np.zeros(0), self.examples, overall)

    def upper(self, columns: int | None = None) -> np.ndarray:
        """Returns a new matrix with the upper triangle of the first columns' products."""
        n = columns or self.columns
        return lapack.dtpttr(n, self.products[: n * (n + 1) // 2])[0]

    def rows(self, rows: np.ndarray) -> np.ndarray:
        """Returns some whole rows of the products."""
        pairs = rows[:, None], np.arange(self.columns)
        low, high = np.minimum(*pairs), np.maximum(*pairs)
        return self.products[high * (high + 1) // 2 + low]

    def squares(self) -> np.ndarray:
        """Returns the diagonal of the products."""
        return self.products[np.cumsum(np.arange(1, self.columns + 1)) - 1]

    def groups(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns the sizes and means of groups that share no example: the classes, or just one."""
        if self.overall is None:
            return self.counts, self.means
        return np.array([self.examples]), self.overall[None] / self.examples

    def within(self, columns: np.ndarray) -> np.ndarray:
        """Returns the upper triangle of the covariance within `groups`, for ascending columns."""
        found, (sizes, means) = self.upper(columns[-1] + 1), self.groups()
        if len(columns) < len(found):
            found = np.asfortranarray(found[np.ix_(columns, columns)])
        found = add_products(found, means[:, columns] * np.sqrt(sizes)[:, None], -1.0)
        found /= self.examples
        return found

    def moments(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns each column's mean, its variance within `groups`, and its whole variance."""
        sizes, means = self.groups()
        mean = sizes @ means / sizes.sum()
        within = np.maximum(self.squares() - sizes @ means**2, 0) / self.examples
        return mean, within, within + sizes @ (means - mean) ** 2 / sizes.sum()


class RunningSums:
    """Adds up chunks of examples, in RAM that does not depend on their number."""

    def __init__(self, lift: Lift, multi_label: bool) -> None:
        self._lift, self._multi_label = lift, multi_label
        self._upper = np.zeros((lift.columns, lift.columns), order="F")
        self._sums: Sums | None = None

    def add(self, lifted: np.ndarray, y: np.ndarray) -> None:
        """Adds the rows of `lifted`, whose labels are `y`."""
        classes, members = labels.membership(y)
        rows = scipy.sparse.csr_array(members.T, dtype=np.int64)
        sketches = rows @ copies.sketch(lifted[:, self._lift.random])
        several = (lifted.sum(axis=0), (rows @ rows.T).toarray()) if self._multi_label else ()
        new = Sums(classes, members.sum(0), rows @ lifted, sketches, np.zeros(0), len(y), *several)
        self._sums = new if self._sums is None else self._sums.plus(new)
        self._upper = add_products(self._upper, lifted)

    def result(self) -> Sums:
        """Returns the sums so far, of at least one example."""
        assert self._sums is not None
        return dataclasses.replace(self._sums, products=packed(self._upper))


def add_products(upper: np.ndarray, rows: np.ndarray, weight: float = 1.0) -> np.ndarray:
    """Adds `weight` times rowsᵀ rows to an upper triangle, in place, and returns it."""
    return blas.dsyrk(weight, rows.T, beta=1.0, c=upper, overwrite_c=True)


def packed(upper: np.ndarray) -> np.ndarray:
    """Returns a matrix's upper triangle in the form of `Sums.products`."""
    return lapack.dtrttp(upper)[0]
