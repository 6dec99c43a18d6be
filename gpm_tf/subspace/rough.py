"""The leading part of a second moment, summed in float32 and in little RAM."""

from __future__ import annotations

import numpy as np

from gpm_tf.subspace.moments import Accumulator, Moment
from gpm_tf.subspace.spectrum import eigen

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
        self._kept = None if sums_in_full(dim, rank) else 2 * rank
        self._sum = np.zeros((groups, 0, dim + bias), np.float32)
        self._weights: list[np.ndarray] = []
        self._lost, self._matched = np.zeros((2, groups))

    def _add_rows(self, rows: np.ndarray, weight: float) -> None:
        block = max(BLOCK_ROWS, self._kept or 0)
        step = block if self._kept else max(1, rows.shape[1])
        for start in range(0, rows.shape[1], step):
            part = rows[:, start : start + step].astype(np.float32, copy=False)
            self._waiting.append(part)
            self._weights.append(np.full(part.shape[1], weight**0.5, np.float32))
            self._waiting_rows += part.shape[1]
            if self._waiting_rows >= block:
                self._fold_waiting()

    def match(self, rows: np.ndarray) -> None:
        """Adds rows, scaled to the energy of all that `add` has had since the last call.

        They have their own entry for the bias, and do not raise `count`.
        """
        self._fold_waiting()
        energy, own = self.moment().energy(), Moment("rows", rows).energy()
        wanted = np.maximum(energy - self._matched, 0) * (own > 0)
        scale = np.sqrt(wanted / np.where(own > 0, own, 1))
        self._fold_in((rows * scale[:, None, None]).astype(np.float32))
        self._matched = energy + wanted

    def moment(self) -> Moment:
        if not self._sum.size and self._waiting_rows < self._dim:  # Then the rows are smaller.
            rows = self._take_waiting(self._bias)
            self._waiting, self._waiting_rows = [rows[:, :, : self._dim]], rows.shape[1]
            return Moment("rows", rows * self._row_weights())
        self._fold_waiting()
        return Moment("rows" if self._kept else "gram", self._sum, self._lost)

    def _fold_waiting(self) -> None:
        rows = self._take_waiting(self._bias)
        rows *= self._row_weights()
        self._weights = []
        self._fold_in(rows)

    def _row_weights(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self._weights])[:, None]

    def _fold_in(self, rows: np.ndarray) -> None:
        if self._kept:
            rows = np.concatenate([self._sum, rows], axis=1)
        with np.errstate(invalid="ignore", over="ignore"):
            product = rows @ rows.mT if self._kept else rows.mT @ rows
        if not np.isfinite(np.einsum("gdd->", product)):
            raise FloatingPointError
        if self._kept:
            energies, weights = eigen(product)
            self._sum = np.ascontiguousarray(weights[:, :, : self._kept].mT) @ rows
            self._lost = self._lost + energies[:, self._kept :].sum(axis=1)
        else:
            self._sum = np.add(product, self._sum, out=product) if self._sum.size else product
