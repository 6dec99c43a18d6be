"""Removes the protected part of a matrix, by the cheapest of several equal routes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gpm_tf.subspace.span import Subspace

# Up to this width one product with I - M Mᵀ beats two thin products.
DENSE_MAX_DIM = 128
# It does up to this width too, while these shares of the directions are protected.
DENSE_MAX_CACHED_DIM, DENSE_SHARES = 1024, (0.3, 0.75)


def rounds_to_tf32() -> bool:
    """Whether float32 products may keep only 10 bits, as on NVIDIA GPUs from Ampere on.

    That would leave about 1e-3 of each step inside the memory, a thousand times the usual.
    """
    if not tf.config.experimental.tensor_float_32_execution_enabled():
        return False
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    return any(detail.get("compute_capability", (8, 0)) >= (8, 0) for detail in details)


class Projector:
    """Multiplies by P = I - M Mᵀ.

    Args:
        subspace: Gives M.
        hold: Puts an array where TensorFlow can read it.

    Attributes:
        basis: M, as `hold` returned it.
        route: `nothing` if P is I, `full` if P is 0, `rows` for a lookup table, `dense` to use
            P itself, `basis` to use M, or `complement` to use a basis of the free directions.
    """

    def __init__(self, subspace: Subspace, hold: Callable[[np.ndarray], Any]) -> None:
        ranks, dim = subspace.ranks, subspace.dim
        self.basis = self._factor = hold(subspace.basis)
        if not ranks.any():
            self.route = "nothing"
        elif (ranks == dim).all():
            self.route = "full"
        elif subspace.lookup:
            self.route = "rows"
        elif dim <= DENSE_MAX_DIM or (
            dim <= DENSE_MAX_CACHED_DIM and DENSE_SHARES[0] <= ranks.mean() / dim <= DENSE_SHARES[1]
        ):
            self.route = "dense"
            basis = subspace.basis.astype(np.float64)
            free = (np.eye(dim) - basis @ basis.mT) * (ranks < dim)[:, None, None]
            self._factor = hold(free.astype(subspace.basis.dtype))
        elif ranks.min() == ranks.max() > 0.55 * dim:
            self.route = "complement"
            self._factor = hold(subspace.complement())
        else:
            self.route = "basis"

    def columns(self, matrix: tf.Tensor) -> tf.Tensor:
        """Returns P @ matrix, for a matrix `[groups, d, out]`."""
        if self.route == "rows":
            return tf.where(self._factor[:, :, None] > 0, tf.zeros_like(matrix), matrix)
        return self._apply(matrix, left=True)

    def rows(self, matrix: tf.Tensor) -> tf.Tensor:
        """Returns matrix @ P, for a matrix `[groups, n, d]`."""
        return self._apply(matrix, left=False)

    def slices(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        """Zeroes the protected rows of a lookup table's sparse gradient."""
        protected = tf.gather(self.basis[0], gradient.indices)[:, None] > 0
        values = tf.where(protected, tf.zeros_like(gradient.values), gradient.values)
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

    def _apply(self, matrix: tf.Tensor, left: bool) -> tf.Tensor:
        if self.route in ("nothing", "full"):
            return matrix if self.route == "nothing" else tf.zeros_like(matrix)
        dtype = tf.float64 if rounds_to_tf32() else self._factor.dtype
        factor, x = tf.cast(tf.convert_to_tensor(self._factor), dtype), tf.cast(matrix, dtype)
        single = factor.shape[0] == 1
        if single:  # Plain products are faster than batches of one.
            factor, x = tf.squeeze(factor, 0), tf.squeeze(x, 0)
        if self.route == "dense":
            result = factor @ x if left else x @ factor
        elif left:
            result = factor @ tf.matmul(factor, x, transpose_a=True)
        else:
            result = tf.matmul(x @ factor, factor, transpose_b=True)
        if self.route == "basis":
            result = x - result
        return tf.cast(tf.expand_dims(result, 0) if single else result, matrix.dtype)
