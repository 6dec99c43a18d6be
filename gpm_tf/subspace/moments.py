"""The second moment XᵀX of a stream of input rows, in float64."""

from __future__ import annotations

import dataclasses
from typing import Literal

import numpy as np

MAX_BYTES = 2**31

Form = Literal["rows", "gram", "counts"]


class TooLargeError(ValueError):
    """One matrix's statistics would pass `MAX_BYTES`."""


def _check_size(groups: int, rows: int, dim: int) -> None:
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
    """

    form: Form
    values: np.ndarray

    def energy(self) -> np.ndarray:
        """Returns the trace, one per group."""
        if self.form == "rows":
            return np.einsum("gnd,gnd->g", self.values, self.values)
        if self.form == "gram":
            return np.einsum("gdd->g", self.values)
        return self.values.sum(axis=1)

    def times(self, matrix: np.ndarray) -> np.ndarray:
        """Returns XᵀX @ matrix, for a matrix `[groups, d, out]`."""
        if self.form == "rows":
            return self.values.mT @ (self.values @ matrix)
        if self.form == "gram":
            return self.values @ matrix
        return self.values[:, :, None] * matrix

    def scaled(self, factor: float) -> Moment:
        return Moment(self.form, self.values * (factor**0.5 if self.form == "rows" else factor))

    def expanded(self) -> Moment:
        """Returns the form whose shape does not depend on the number of rows."""
        if self.form != "rows":
            return self
        groups, _, dim = self.values.shape
        _check_size(groups, dim, dim)
        return Moment("gram", self.values.mT @ self.values)

    def anonymous(self) -> Moment:
        """Returns the same XᵀX with the rows rotated onto its axes, so that none is an example."""
        if self.form != "rows":
            return self
        _, rotation = np.linalg.eigh(self.values @ self.values.mT)
        return Moment("rows", rotation.mT @ self.values)

    def __add__(self, other: Moment) -> Moment:
        if self.form == other.form == "rows":
            groups, count, dim = self.values.shape
            count += other.values.shape[1]
            _check_size(groups, count, dim)
            if count <= dim:
                return Moment("rows", np.concatenate([self.values, other.values], axis=1))
        left, right = self.expanded(), other.expanded()
        return Moment(left.form, left.values + right.values)


class Accumulator:
    """Sums a `Moment` over batches of rows, in RAM that is bounded by the rows' width.

    Args:
        groups: Independent matrices.
        dim: Inputs of each, without the bias.
        bias: Whether to append an input that is always 1.
        lookup: Whether rows arrive as the indices of one-hot vectors.
    """

    def __init__(self, groups: int, dim: int, bias: bool = False, lookup: bool = False) -> None:
        self.count = 0.0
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
        rows = np.asarray(rows, np.float64)
        rows = rows[None] if rows.ndim == 2 else rows
        if rows.ndim != 3 or (rows.shape[0], rows.shape[2]) != (self._groups, self._dim):
            raise ValueError(
                f"Expected rows of shape [{self._groups}, n, {self._dim}]. Received: {rows.shape}"
            )
        self.count += weight * rows.shape[1]
        _check_size(self._groups, int(self.count), self._dim)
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
        rows = self._take_waiting()
        if self._gram is not None:
            self._fold(rows)
            return Moment("gram", self._gram)
        self._waiting, self._waiting_rows = [rows], rows.shape[1]
        if self._bias:
            rows = np.concatenate([rows, np.ones((*rows.shape[:2], 1))], axis=2)
        return Moment("rows", rows)

    def _count(self, counts: np.ndarray, indices: np.ndarray) -> None:
        if not np.isfinite(indices).all():
            raise FloatingPointError
        indices = indices.astype(np.int64)
        if indices.size and not -self._dim <= indices.min() <= indices.max() < self._dim:
            raise ValueError(f"An index is outside the table's {self._dim} rows.")
        np.add.at(counts, indices, 1.0)
        self.count += indices.size

    def _take_waiting(self) -> np.ndarray:
        rows = np.concatenate([np.zeros((self._groups, 0, self._dim)), *self._waiting], axis=1)
        self._waiting, self._waiting_rows = [], 0
        return rows

    def _fold(self, rows: np.ndarray, weight: float = 1.0) -> None:
        dim = self._dim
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
