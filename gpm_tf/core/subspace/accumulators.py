"""Sums a second moment over a stream of rows, in bounded RAM."""

from __future__ import annotations

import numpy as np

from gpm_tf.core.subspace.moments import Moment, check_size
from gpm_tf.core.subspace.spectra import eigendecompose


class Accumulator:
    """Sums a `Moment` over batches of rows, in RAM that is bounded by the rows' width.

    Args:
        groups: Independent matrices.
        dim: Inputs of each, without the bias.
        bias: Whether to append an input that is always 1.
        lookup: Whether rows arrive as the indices of one-hot vectors.

    Attributes:
        count: The number of rows.
        total: Their sum, `[groups, dim]`, with one more column for a bias. It stays 0 for indices.
    """

    def __init__(self, groups: int, dim: int, bias: bool = False, lookup: bool = False) -> None:
        self.count = 0.0
        self.total = np.zeros((groups, dim + bias))
        self._groups = groups
        self._dim = dim
        self._bias = bias
        self._counts = np.zeros(dim) if lookup else None
        self._gram: np.ndarray | None = None
        # Batches wait here for as long as their rows take less RAM than the Gram matrix.
        self._waiting: list[np.ndarray] = []
        self._waiting_rows = 0

    def add(self, rows: np.ndarray, weight: float = 1.0) -> None:
        """Adds rows `[groups, n, dim]` or `[n, dim]`, or indices of any shape.

        Each row counts `weight` times.

        Raises:
            FloatingPointError: A value is NaN or infinite.
        """
        if self._counts is not None:
            self._count_indices(self._counts, np.ravel(rows))
            return
        rows = np.asarray(rows)
        rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
        if rows.ndim == 2:
            rows = rows[None]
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
            self._add_to_gram(rows, weight)
            return
        if not np.isfinite(rows).all():
            raise FloatingPointError
        self._waiting.append(rows)
        self._waiting_rows += rows.shape[1]
        if self._waiting_rows > self._dim:
            self._add_to_gram(self._take_waiting())

    def moment(self) -> Moment:
        """Returns the sum so far."""
        if self._counts is not None:
            return Moment("counts", self._counts[None])
        if self._gram is not None:
            self._add_to_gram(self._take_waiting())
            return Moment("gram", self._gram)
        return Moment("rows", self._peek_at_waiting())

    def _count_indices(self, counts: np.ndarray, indices: np.ndarray) -> None:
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
            rows = self._waiting.pop()
            end = self._waiting_rows
            self._waiting_rows -= rows.shape[1]
            joined[:, self._waiting_rows : end, : self._dim] = rows
            joined[:, self._waiting_rows : end, self._dim :] = 1
        return joined

    def _peek_at_waiting(self) -> np.ndarray:
        """Returns the waiting rows with any bias, and lets them wait on as one batch."""
        rows = self._take_waiting(self._bias)
        self._waiting = [rows[:, :, : self._dim]]
        self._waiting_rows = rows.shape[1]
        return rows

    def _add_to_gram(self, rows: np.ndarray, weight: float = 1.0) -> None:
        dim = self._dim
        if self._gram is None:
            self._gram = np.zeros((self._groups, dim + self._bias, dim + self._bias))
        product = _compute_gram(rows.astype(np.float64, copy=False))
        product *= weight
        self._gram[:, :dim, :dim] += product
        if self._bias:
            total = weight * rows.sum(axis=1, dtype=np.float64)
            self._gram[:, dim, :dim] += total
            self._gram[:, :dim, dim] += total
            self._gram[:, dim, dim] += weight * rows.shape[1]


def _compute_gram(rows: np.ndarray) -> np.ndarray:
    """Returns XᵀX, or raises `FloatingPointError` if that is not finite."""
    with np.errstate(invalid="ignore", over="ignore"):
        gram = rows.mT @ rows
    if not np.isfinite(np.einsum("gdd->", gram)):  # Any NaN or infinity shows on the diagonal.
        raise FloatingPointError
    return gram


# Up to this width, summing the whole of XᵀX is faster than keeping only its leading part.
GRAM_MAX_DIM = 4096
# Rows wait until there are this many, since one large product is faster than many small ones.
BLOCK_ROWS = 1024


def sums_in_full(dim: int, rank: int) -> bool:
    """Whether a `RoughAccumulator` holds the whole `[d, d]` matrix."""
    return dim <= max(GRAM_MAX_DIM, 8 * rank)


class RoughAccumulator(Accumulator):
    """An `Accumulator` for rules that keep only `rank` directions, and need no exact zeros.

    A wide matrix keeps twice `rank` of its strongest directions as it goes, and only the sum of
    the energy in all others.
    """

    def __init__(self, groups: int, dim: int, bias: bool, rank: int) -> None:
        super().__init__(groups, dim, bias)
        # The number of directions that `_sum` holds as rows, or `None` if it is the Gram matrix.
        self._kept = None if sums_in_full(dim, rank) else 2 * rank
        self._sum = np.zeros((groups, 0, dim + bias), np.float32)
        # The square root of each waiting row's weight.
        self._row_scales: list[np.ndarray] = []
        self._lost = np.zeros(groups)

    def _add_rows(self, rows: np.ndarray, weight: float) -> None:
        block = max(BLOCK_ROWS, self._kept or 0)
        step = block if self._kept else max(1, rows.shape[1])
        for start in range(0, rows.shape[1], step):
            part = rows[:, start : start + step].astype(np.float32, copy=False)
            self._waiting.append(part)
            self._row_scales.append(np.full(part.shape[1], weight**0.5, np.float32))
            self._waiting_rows += part.shape[1]
            if self._waiting_rows >= block:
                self._sum_waiting()

    def moment(self) -> Moment:
        if not self._sum.size and self._waiting_rows < self._dim:  # Then the rows are smaller.
            return Moment("rows", self._peek_at_waiting() * self._join_row_scales())
        self._sum_waiting()
        if self._kept:
            return Moment("rows", self._sum, self._lost)
        return Moment("gram", self._sum, self._lost)

    def _join_row_scales(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self._row_scales])[:, None]

    def _sum_waiting(self) -> None:
        rows = self._take_waiting(self._bias)
        rows *= self._join_row_scales()
        self._row_scales = []
        if self._kept:
            self._keep_strongest(np.concatenate([self._sum, rows], axis=1))
            return
        gram = _compute_gram(rows)
        if self._sum.size:
            gram += self._sum
        self._sum = gram

    def _keep_strongest(self, rows: np.ndarray) -> None:
        """Replaces the sum by a truncated singular value decomposition of `rows`."""
        energies, combinations = eigendecompose(_compute_gram(rows.mT))
        self._sum = np.ascontiguousarray(combinations[:, :, : self._kept].mT) @ rows
        self._lost = self._lost + energies[:, self._kept :].sum(axis=1)
