"""Removes the protected part of a matrix, by the cheapest of several equal routes."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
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


@contextlib.contextmanager
def without_tf32() -> Iterator[None]:
    """Makes float32 products exact to 24 bits, so that rounding is not taken for input."""
    before = tf.config.experimental.tensor_float_32_execution_enabled()
    tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        tf.config.experimental.enable_tensor_float_32_execution(before)


class Projector:
    """Multiplies by P = I - M diag(importance) Mᵀ.

    Args:
        subspace: Gives M and the importances.
        hold: Puts an array where TensorFlow can read it.

    Attributes:
        basis: M, as `hold` returned it.
        route: `nothing` if P is I, `full` if P is 0, `rows` for a lookup table, `dense` to use
            P itself, `basis` to use M, or `complement` to use a basis of the free directions.
    """

    def __init__(self, subspace: Subspace, hold: Callable[[np.ndarray], Any]) -> None:
        self.subspace, self.basis = subspace, hold(subspace.basis)
        self._factor, self.route, self._hold = self.basis, _route(subspace), hold
        dtype, soft = subspace.basis.dtype, subspace.importance is not None
        if self.route == "rows":
            self._factor = hold((1 - subspace.importances()).astype(dtype))
        elif self.route == "complement":
            self._factor = hold(subspace.complement())
        elif self.route == "basis" and soft:
            scaled = subspace.basis * np.sqrt(subspace.importances())[:, None, :]
            self._factor = hold(scaled.astype(dtype))
        elif self.route == "dense":
            basis = subspace.polished()
            free = np.eye(subspace.dim) - (basis * subspace.importances()[:, None, :]) @ basis.mT
            has_room = soft | (subspace.ranks < subspace.dim)
            self._factor = hold((free * has_room[:, None, None]).astype(dtype))

    @functools.cached_property
    def root(self) -> Projector:
        """The projector that gives this one if applied twice. A hard one is its own."""
        if self.subspace.importance is None:
            return self
        with tf.init_scope():
            return Projector(self.subspace.root(), self._hold)

    @property
    def rounds(self) -> bool:
        """Whether a float32 product that follows the projection would undo its precision."""
        return rounds_to_tf32()

    def columns(self, matrix: tf.Tensor) -> tf.Tensor:
        """Returns P @ matrix, for a matrix `[groups, d, out]`."""
        if self.route == "rows":
            return _scaled(matrix, self._factor[:, :, None])
        return self._apply(matrix, left=True)

    def rows(self, matrix: tf.Tensor) -> tf.Tensor:
        """Returns matrix @ P, for a matrix `[groups, n, d]`."""
        return self._apply(matrix, left=False)

    def coordinates(self, matrix: tf.Tensor) -> tf.Tensor:
        """Returns Mᵀ @ matrix, for a matrix `[groups, d, out]`. Not for a lookup table."""
        basis, x = _operands(self.basis, matrix)
        return _grouped(tf.matmul(basis, x, transpose_a=True))

    def slices(self, gradient: tf.IndexedSlices) -> tf.IndexedSlices:
        """Projects a lookup table's sparse gradient."""
        values = _scaled(gradient.values, tf.gather(self._factor[0], gradient.indices)[:, None])
        return tf.IndexedSlices(values, gradient.indices, gradient.dense_shape)

    def _apply(self, matrix: tf.Tensor, left: bool) -> tf.Tensor:
        if self.route in ("nothing", "full"):
            return matrix if self.route == "nothing" else tf.zeros_like(matrix)
        factor, x = _operands(self._factor, matrix)
        if self.route == "dense":
            result = factor @ x if left else x @ factor
        elif left:
            result = factor @ tf.matmul(factor, x, transpose_a=True)
        else:
            result = tf.matmul(x @ factor, factor, transpose_b=True)
        if self.route == "basis":
            result = x - result
        return tf.cast(_grouped(result), matrix.dtype)


def _operands(factor: Any, matrix: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Casts both for an exact product, and drops a single group: plain products are faster."""
    dtype = tf.float64 if rounds_to_tf32() else factor.dtype
    factor, matrix = tf.cast(tf.convert_to_tensor(factor), dtype), tf.cast(matrix, dtype)
    if factor.shape[0] == 1:
        return tf.squeeze(factor, 0), tf.squeeze(matrix, 0)
    return factor, matrix


def _grouped(product: tf.Tensor) -> tf.Tensor:
    """Gives back the axis that `_operands` dropped."""
    return tf.expand_dims(product, 0) if product.shape.rank == 2 else product


def _route(subspace: Subspace) -> str:
    ranks, dim, soft = subspace.ranks, subspace.dim, subspace.importance is not None
    if not ranks.any():
        return "nothing"
    if (ranks == dim).all() and (subspace.importances() == 1).all():
        return "full"
    if subspace.lookup:
        return "rows"
    share = ranks.mean() / dim
    cached = dim <= DENSE_MAX_CACHED_DIM and DENSE_SHARES[0] <= share <= DENSE_SHARES[1]
    if dim <= DENSE_MAX_DIM or cached or (soft and share > 0.5):
        return "dense"
    return "complement" if ranks.min() == ranks.max() and share > 0.55 else "basis"


def _scaled(values: tf.Tensor, factors: tf.Tensor) -> tf.Tensor:
    """A factor of 0 gives 0 even for a value that is not finite."""
    return tf.math.multiply_no_nan(values, tf.cast(factors, values.dtype))
