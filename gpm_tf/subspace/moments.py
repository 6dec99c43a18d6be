"""The second moment XᵀX of a stream of input rows, in float64."""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np
import scipy.linalg

from gpm_tf.subspace.products import inner, mixed

MAX_BYTES = 2**31
# From this width on, a moment that is kept for good is kept as a float32 square root.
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

    @property
    def dim(self) -> int:
        return self.values.shape[-1]

    def diagonal(self) -> np.ndarray:
        """Returns each input's energy, `[groups, d]`."""
        if self.form == "rows":
            return np.einsum("gnd,gnd->gd", self.values, self.values, dtype=np.float64)
        return np.einsum("gdd->gd", self.values) if self.form == "gram" else self.values

    def energy(self) -> np.ndarray:
        """Returns the trace, one per group."""
        return self.diagonal().sum(axis=1, dtype=np.float64) + self.lost

    def times(self, matrix: np.ndarray) -> np.ndarray:
        """Returns XᵀX @ matrix, for a matrix `[groups, d, out]`."""
        if self.form == "rows":
            return mixed((self.values.mT, inner(self.values.mT, matrix)))
        if self.form == "gram":
            return self.values @ matrix
        return self.values[:, :, None] * matrix

    def along(self, matrix: np.ndarray) -> np.ndarray:
        """Returns ‖X m‖² for each column m of a matrix `[groups, d, out]`."""
        if self.form == "rows":
            return np.square(inner(self.values.mT, matrix)).sum(axis=1)
        return (matrix * self.times(matrix)).sum(axis=1)

    def scaled(self, factor: float) -> Moment:
        values = self.values * float(factor**0.5 if self.form == "rows" else factor)
        return Moment(self.form, values, self.lost * factor)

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
            rows = mixed((columns, rotation * factor**0.5), dtype=columns.dtype).mT
            return Moment("rows", rows, self.lost * factor)
        if self.form == "counts" or self.dim < ROOT_MIN_DIM or len(self.values) > 1:
            return self.scaled(factor)
        lengths = np.sqrt(self.diagonal()[0])
        unit = np.where(lengths > 0, lengths, 1)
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
        left, right = self.expanded(), other.expanded()
        return Moment(left.form, left.values + right.values, lost)


class Accumulator:
    """Sums a `Moment` over batches of rows, in RAM that is bounded by the rows' width.

    Args:
        groups: Independent matrices.
        dim: Inputs of each, without the bias.
        bias: Whether to append an input that is always 1.
        lookup: Whether rows arrive as the indices of one-hot vectors.

    Attributes:
        count: The number of rows.
        total: Their sum, `[groups, dim]` and then that of any bias. It stays 0 for indices.
    """

    def __init__(self, groups: int, dim: int, bias: bool = False, lookup: bool = False) -> None:
        self.count, self.total = 0.0, np.zeros((groups, dim + bias))
        self._groups, self._dim, self._bias = groups, dim, bias
        self._counts = np.zeros(dim) if lookup else None
        self._gram: np.ndarray | None = None
        self._waiting: list[np.ndarray] = []
        self._waiting_rows = 0

    def add(self, rows: np.ndarray, weight: float = 1.0) -> None:
        """Adds rows `[groups, n, dim]` or `[n, dim]`, or indices of any shape.

        Each row counts `weight` times.

        Raises:
            FloatingPointError: A value is NaN or infinite.
        """
        if self._counts is not None:
            self._count(self._counts, np.ravel(rows))
            return
        rows = np.asarray(rows)
        rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
        rows = rows[None] if rows.ndim == 2 else rows
        if rows.ndim != 3 or (rows.shape[0], rows.shape[2]) != (self._groups, self._dim):
            raise ValueError(
                f"Expected rows of shape [{self._groups}, n, {self._dim}]. Received: {rows.shape}"
            )
        self.count += weight * rows.shape[1]
        self._add_rows(rows, weight)
        self.total[:, : self._dim] += weight * (np.ones(rows.shape[1], rows.dtype) @ rows)
        self.total[:, self._dim :] = self.count

    def _add_rows(self, rows: np.ndarray, weight: float) -> None:
        check_size(self._groups, int(self.count), self._dim)
        if rows.shape[1] > self._dim or weight != 1:
            self._fold(rows, weight)
            return
        if not np.isfinite(rows).all():
            raise FloatingPointError
        self._waiting.append(rows)
        self._waiting_rows += rows.shape[1]
        if self._waiting_rows > self._dim:
            self._fold(self._take_waiting())

    def moment(self) -> Moment:
        """Returns the sum so far."""
        if self._counts is not None:
            return Moment("counts", self._counts[None])
        if self._gram is not None:
            self._fold(self._take_waiting())
            return Moment("gram", self._gram)
        rows = self._take_waiting(self._bias)
        self._waiting, self._waiting_rows = [rows[:, :, : self._dim]], rows.shape[1]
        return Moment("rows", rows)

    def _count(self, counts: np.ndarray, indices: np.ndarray) -> None:
        if not np.isfinite(indices).all():
            raise FloatingPointError
        indices = indices.astype(np.int64)
        if indices.size and not -self._dim <= indices.min() <= indices.max() < self._dim:
            raise ValueError(f"An index is outside the table's {self._dim} rows.")
        np.add.at(counts, indices, 1.0)
        self.count += indices.size

    def _take_waiting(self, bias: bool = False) -> np.ndarray:
        """Joins the waiting rows, letting go of each batch as soon as it is copied."""
        dtype = np.result_type(np.float32, *{rows.dtype for rows in self._waiting})
        joined = np.empty((self._groups, self._waiting_rows, self._dim + bias), dtype)
        while self._waiting:
            rows, end = self._waiting.pop(), self._waiting_rows
            self._waiting_rows -= rows.shape[1]
            joined[:, self._waiting_rows : end, : self._dim] = rows
            joined[:, self._waiting_rows : end, self._dim :] = 1
        return joined

    def _fold(self, rows: np.ndarray, weight: float = 1.0) -> None:
        dim, rows = self._dim, rows.astype(np.float64, copy=False)
        if self._gram is None:
            self._gram = np.zeros((self._groups, dim + self._bias, dim + self._bias))
        with np.errstate(invalid="ignore", over="ignore"):
            product = rows.mT @ rows
        if not np.isfinite(np.einsum("gdd->", product)):
            raise FloatingPointError
        product *= weight
        self._gram[:, :dim, :dim] += product
        if self._bias:
            total = weight * rows.sum(axis=1)
            self._gram[:, dim, :dim] += total
            self._gram[:, :dim, dim] += total
            self._gram[:, dim, dim] += weight * rows.shape[1]
