"""The second moment XᵀX of some input rows, in whichever form is smallest."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Literal

import numpy as np
import numpy.typing as npt
import scipy.linalg

# Work on a large array goes in chunks of this many entries, which bounds the RAM of its copies.
CHUNK_ENTRIES = 2**21


def _slice_into_chunks(*arrays: np.ndarray) -> Iterator[slice]:
    """Yields slices of the long axis that tall arrays `[groups, d, k]` share."""
    groups, dim, _ = arrays[0].shape
    widest = max(array.shape[2] for array in arrays)
    step = max(256, CHUNK_ENTRIES // max(1, groups * widest))
    return (slice(start, start + step) for start in range(0, dim, step))


def inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns leftᵀ right in float64, for two tall arrays `[groups, d, k]`."""
    total = np.zeros((len(left), left.shape[2], right.shape[2]))
    for rows in _slice_into_chunks(left, right):
        left_chunk = left[:, rows].astype(np.float64, copy=False)
        if right is left:
            total += left_chunk.mT @ left_chunk
        else:
            total += left_chunk.mT @ right[:, rows].astype(np.float64, copy=False)
    return total


def sum_products(
    *terms: tuple[np.ndarray, np.ndarray], dtype: npt.DTypeLike = np.float64
) -> np.ndarray:
    """Returns the sum of `tall @ small` over the terms. It is computed in float64."""
    tall, small = terms[0]
    out = np.empty((*tall.shape[:2], small.shape[2]), dtype)
    sum_products_into(out, *terms)
    return out


def sum_products_into(out: np.ndarray, *terms: tuple[np.ndarray, np.ndarray]) -> None:
    """As `sum_products`, written to `out`, which may be one of the tall arrays."""
    for rows in _slice_into_chunks(out, *(tall for tall, _ in terms)):
        out[:, rows] = sum(
            tall[:, rows].astype(np.float64, copy=False) @ small for tall, small in terms
        )


def as_divisor(sizes: np.ndarray) -> np.ndarray:
    """Puts 1 in place of each size that is not above 0, so that it is safe to divide by."""
    return np.where(sizes > 0, sizes, 1)


def insert_zeros(array: np.ndarray, old: np.ndarray, axis: int) -> np.ndarray:
    """Lengthens an axis: its entries go where `old` is True, and zeros go between them."""
    shape = list(array.shape)
    shape[axis] = len(old)
    longer = np.zeros(shape, array.dtype)
    np.moveaxis(longer, axis, 0)[old] = np.moveaxis(array, axis, 0)
    return longer


# The sums for one matrix may take at most this many bytes of RAM.
MAX_BYTES = 2**31
# From this width on, a moment is stored as its Cholesky factor in float32, which is smaller.
ROOT_MIN_DIM = 512

Form = Literal["rows", "gram", "counts"]


class TooLargeError(ValueError):
    """One matrix's statistics would pass `MAX_BYTES`."""


def check_size(groups: int, rows: int, dim: int) -> None:
    """Refuses the statistics of a matrix with `dim` inputs that would pass `MAX_BYTES`."""
    if groups * min(rows, dim) * dim * 8 > MAX_BYTES:
        raise TooLargeError(
            f"{rows:,} rows of {dim:,} inputs need more than the limit of "
            f"{MAX_BYTES / 2**30:g} GiB of statistics"
        )


@dataclasses.dataclass(frozen=True)
class Moment:
    """XᵀX for each group, in whichever form is smallest.

    Attributes:
        form: `rows` holds X itself, `[groups, n, d]`, while n is at most d. `gram` holds XᵀX,
            `[groups, d, d]`. `counts` holds its diagonal, `[1, d]`, for one-hot rows.
        values: The array in that form.
        lost: The energy that a low-rank approximation left out of `values`, per group.
    """

    form: Form
    values: np.ndarray
    lost: np.ndarray | float = 0.0

    @classmethod
    def of(cls, rows: np.ndarray) -> Moment:
        """Returns the moment of rows `[n, d]`, as one group."""
        if len(rows) < rows.shape[1]:
            return cls("rows", rows[None])
        return cls("gram", (rows.T @ rows)[None])

    @property
    def dim(self) -> int:
        return self.values.shape[-1]

    def diagonal(self) -> np.ndarray:
        """Returns each input's energy, `[groups, d]`."""
        if self.form == "rows":
            return np.einsum("gnd,gnd->gd", self.values, self.values, dtype=np.float64)
        if self.form == "gram":
            return np.einsum("gdd->gd", self.values)
        return self.values

    def energy(self) -> np.ndarray:
        """Returns the trace, one per group."""
        return self.diagonal().sum(axis=1, dtype=np.float64) + self.lost

    def times(self, matrix: np.ndarray) -> np.ndarray:
        """Returns XᵀX @ matrix, for a matrix `[groups, d, out]`."""
        if self.form == "rows":
            return sum_products((self.values.mT, inner(self.values.mT, matrix)))
        if self.form == "gram":
            return self.values @ matrix
        return self.values[:, :, None] * matrix

    def along(self, matrix: np.ndarray) -> np.ndarray:
        """Returns ‖X m‖² for each column m of a matrix `[groups, d, out]`."""
        if self.form == "rows":
            return np.square(inner(self.values.mT, matrix)).sum(axis=1)
        return (matrix * self.times(matrix)).sum(axis=1)

    def scaled(self, factor: float) -> Moment:
        """Returns XᵀX times `factor`."""
        multiplier = factor**0.5 if self.form == "rows" else factor
        return Moment(self.form, self.values * float(multiplier), self.lost * factor)

    def add_inputs(self, old: np.ndarray) -> Moment:
        """Adds inputs that were always 0, where `old` is False."""
        values = insert_zeros(self.values, old, -1)
        if self.form == "gram":
            values = insert_zeros(values, old, 1)
        return Moment(self.form, values, self.lost)

    def expanded(self) -> Moment:
        """Returns the form whose shape does not depend on the number of rows."""
        if self.form != "rows":
            return self
        check_size(len(self.values), self.dim, self.dim)
        return Moment("gram", inner(self.values, self.values), self.lost)

    def compact(self, factor: float = 1.0) -> Moment:
        """Returns XᵀX times `factor` in a small form to keep, whose rows are not X's."""
        if self.form == "rows":
            columns = self.values.mT
            _, rotation = np.linalg.eigh(inner(columns, columns))
            rows = sum_products((columns, rotation * factor**0.5), dtype=columns.dtype).mT
            return Moment("rows", rows, self.lost * factor)
        if self.form == "counts" or self.dim < ROOT_MIN_DIM or len(self.values) > 1:
            return self.scaled(factor)
        # This is a pivoted Cholesky factorisation, with all inputs scaled to the same energy.
        lengths = np.sqrt(self.diagonal()[0])
        unit = as_divisor(lengths)
        root, order, rank, _ = scipy.linalg.lapack.dpstrf(self.values[0] / unit / unit[:, None])
        rows = np.zeros((1, rank, self.dim), np.float32)
        rows[0][:, order - 1] = np.triu(root[:rank]) * (lengths[order - 1] * factor**0.5)
        return Moment("rows", rows, self.lost * factor)

    def __add__(self, other: Moment) -> Moment:
        lost = self.lost + other.lost
        if self.form == other.form == "rows":
            groups, count, dim = self.values.shape
            count += other.values.shape[1]
            check_size(groups, count, dim)
            if count <= dim:
                return Moment("rows", np.concatenate([self.values, other.values], axis=1), lost)
        expanded = self.expanded()
        return Moment(expanded.form, expanded.values + other.expanded().values, lost)
