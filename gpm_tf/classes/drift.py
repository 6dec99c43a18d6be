"""Carries old sums over to a backbone that has learned since they were taken.

The old examples are gone, so the new ones stand in: they go through the backbone as it was and as
it is, and a linear map D is fitted from their old lifted features to their new ones. The old sums
then become Dᵀ S D and Q D. Fitting such a map is the idea of DPCR (He et al., 2025).
"""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy.linalg
from scipy.linalg import blas

from gpm_tf.classes.sums import Sums, add_products, packed, symmetric

# Pulls the map towards "no change", as a share of each column's mean square.
PENALTY = 0.01


class Drift:
    """Sums over pairs of lifted features, before and after the backbone moved."""

    def __init__(self, columns: int) -> None:
        self.examples = 0
        self._before, self._cross, self._change = (
            np.zeros((columns, columns), order="F") for _ in range(3)
        )

    def add(self, before: np.ndarray, after: np.ndarray) -> None:
        """Adds a chunk of examples, as both backbones see them."""
        change = after - before
        self.examples += len(before)
        self._before = add_products(self._before, before)
        self._change = add_products(self._change, change)
        self._cross = blas.dgemm(
            1.0, before.T, change.T, beta=1.0, c=self._cross, trans_b=True, overwrite_c=True
        )

    def corrected(self, sums: Sums) -> Sums:
        """Returns an estimate of what `sums` would be, had today's backbone made them."""
        squares = sums.squares() + self._before.diagonal() / self.examples
        penalty = PENALTY * self.examples * np.where(squares > 0, squares, 1.0)
        factor = scipy.linalg.cho_factor(self._before + np.diag(penalty), overwrite_a=True)
        shift = scipy.linalg.cho_solve(factor, self._cross)
        del factor
        # The change that the map does not explain is taken for noise, which old examples have too.
        noise = symmetric(self._change) - shift.T @ (self._cross + penalty[:, None] * shift)
        noise *= sums.counts.sum() / self.examples
        shift[np.diag_indices_from(shift)] += 1
        noise += shift.T @ (symmetric(sums.upper()) @ shift)
        return dataclasses.replace(sums, totals=sums.totals @ shift, products=packed(noise))
