"""A `Curvature` in TensorFlow, and the proximal steps that it gives."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gpm_tf.subspace.curvature import Curvature, Factor

# This share of the output side's curvature is spread over all outputs. The recorded gradients are
# few, and the later layers that shape them will move.
BLEND = 0.1
# Conjugate-gradient iterations for LoRA's second factor, which attention shares among its heads, so
# that it has no closed form. The next pull goes on where they stop.
ITERATIONS = 32
# An eigenvalue below this share of the largest may be rounding, and is too small to divide by.
ROUNDING = 1e-6

Hold = Callable[[np.ndarray], Any]
Filter = Callable[[tf.Tensor], tf.Tensor]


class _Side:
    """Multiplies by a function of a `Factor`, from the left or from the right."""

    def __init__(self, factor: Factor, left: bool, dtype: np.dtype, hold: Hold) -> None:
        self.rank = 0 if factor.vectors is None else factor.vectors.shape[2]
        self.has_rest = 0 < self.rank < factor.dim
        self.values = tf.constant(np.expand_dims(factor.values, 2 if left else 1), dtype)
        self.rest = tf.constant(factor.rest[:, None, None], dtype)
        self._vectors = None if factor.vectors is None else hold(factor.vectors)
        self._left = left

    def into(self, matrix: tf.Tensor) -> tf.Tensor:
        """Returns the matrix's coordinates along the eigenvectors."""
        return self._turned(matrix, transpose=self._left)

    def back(self, matrix: tf.Tensor) -> tf.Tensor:
        return self._turned(matrix, transpose=not self._left)

    def times(self, matrix: tf.Tensor, function: Filter = lambda values: values) -> tf.Tensor:
        if not self.has_rest:
            return self.back(self.into(matrix) * function(self.values))
        rest = function(self.rest)
        return matrix * rest + self.back(self.into(matrix) * (function(self.values) - rest))

    def _turned(self, matrix: tf.Tensor, transpose: bool) -> tf.Tensor:
        if self._vectors is None:
            return matrix
        vectors = tf.cast(tf.convert_to_tensor(self._vectors), matrix.dtype)
        single = vectors.shape[0] == 1
        if single:  # Plain products are faster than batches of one.
            vectors, matrix = tf.squeeze(vectors, 0), tf.squeeze(matrix, 0)
        if self._left:
            result = tf.matmul(vectors, matrix, transpose_a=transpose)
        else:
            result = tf.matmul(matrix, vectors, transpose_b=transpose)
        return tf.expand_dims(result, 0) if single else result


class Spring:
    """Minimises ‖W' - W‖² / (2 gain) + weight / 2 · tr(Dᵀ A D G) over W', with D = W' - anchor.

    `gain` is how far the optimizer moved W, for a unit of gradient, since the last pull. So the
    weights come to rest where the new loss and the penalty together are least.

    Args:
        curvature: Gives A, G, the anchor and the weight.
        hold: Puts an array where TensorFlow can read it.

    Attributes:
        anchor: As `hold` returned it.
        cost: The multiply-adds of one pull.
    """

    def __init__(self, curvature: Curvature, hold: Hold) -> None:
        self.anchor, dtype = hold(curvature.anchor), curvature.anchor.dtype
        outputs = curvature.outputs.blended(BLEND)
        outputs = outputs.scaled(np.full(len(outputs.rest), curvature.weight))
        self._inputs = _Side(curvature.inputs.normalised(), True, dtype, hold)
        self._outputs = _Side(outputs, False, dtype, hold)
        self.cost = 2 * curvature.anchor.size * (self._inputs.rank + self._outputs.rank)

    def pull(self, distance: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
        """Returns what to take away from a matrix that is `distance` from the anchor."""
        inputs, outputs = self._inputs, self._outputs

        def share(a: tf.Tensor, g: tf.Tensor) -> tf.Tensor:
            stiffness = tf.minimum(a * g * gain, 1e30)
            return stiffness / (1 + stiffness)

        inside = inputs.into(distance)
        if not inputs.has_rest:
            return inputs.back(outputs.times(inside, lambda g: share(inputs.values, g)))
        more = outputs.times(inside, lambda g: share(inputs.values, g) - share(inputs.rest, g))
        return outputs.times(distance, lambda g: share(inputs.rest, g)) + inputs.back(more)

    def pull_left(self, distance: tf.Tensor, right: tf.Tensor, gain: tf.Tensor) -> tf.Tensor:
        """Returns what to take away from L, for a matrix that contains the product L @ right."""
        felt = self._outputs.times(right)
        values, axes = tf.linalg.eigh(tf.matmul(felt, right, transpose_b=True))
        values = tf.maximum(values, ROUNDING * values[:, -1:])[:, None, :]
        along = tf.matmul(distance, felt, transpose_b=True) @ axes
        change = self._inputs.times(along, lambda a: gain * a / (1 + gain * a * values))
        return tf.matmul(change, axes, transpose_b=True)

    def pull_right(
        self, distance: tf.Tensor, left: tf.Tensor, gain: tf.Tensor, spread: Filter, fold: Filter
    ) -> tf.Tensor:
        """Likewise for R in left @ spread(R). `spread` is linear, and `fold` is its transpose."""
        felt = self._inputs.times(left)
        small = tf.matmul(felt, left, transpose_a=True)
        slope = fold(self._outputs.times(tf.matmul(felt, distance, transpose_a=True)))
        return _solved(lambda x: gain * fold(self._outputs.times(small @ spread(x))), gain * slope)


def _solved(hessian: Filter, target: tf.Tensor) -> tf.Tensor:
    """Solves x + hessian(x) = target by conjugate gradients."""

    def step(x: tf.Tensor, residual: tf.Tensor, direction: tf.Tensor) -> list[tf.Tensor]:
        image, size = direction + hessian(direction), tf.reduce_sum(residual**2)
        length = tf.math.divide_no_nan(size, tf.reduce_sum(direction * image))
        residual -= length * image
        turn = tf.math.divide_no_nan(tf.reduce_sum(residual**2), size)
        return [x + length * direction, residual, residual + turn * direction]

    scale = tf.reduce_max(tf.abs(target))  # Keeps the squares within float32's range.
    unit = tf.math.divide_no_nan(target, scale)
    start = [tf.zeros_like(unit), unit, unit]

    def unsolved(x: tf.Tensor, residual: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        return tf.reduce_max(tf.abs(residual)) > ROUNDING

    x, _, _ = tf.while_loop(unsolved, step, start, maximum_iterations=ITERATIONS)
    return scale * x
