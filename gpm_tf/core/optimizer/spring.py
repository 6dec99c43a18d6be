"""The maths of the pull: the proximal step that a `Curvature` gives a matrix or its factors."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from keras import ops

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.optimizer import projection
from gpm_tf.core.subspace.curvature import Curvature, Factor

# Attention shares LoRA's second factor among its heads, so its proximal step has no closed form. It
# gets at most this many conjugate-gradient iterations, and the next pull goes on where they stop.
ITERATIONS = 32
# An eigenvalue below this share of the largest may be rounding, and is too small to divide by.
ROUNDING = 1e-6

multiply = functools.partial(projection.multiply, exact=False)
Hold = Callable[[np.ndarray], Any]
Filter = Callable[[Tensor], Tensor]


class _Side:
    """One Kronecker factor, as tensors. It multiplies from the left or from the right.

    Attributes:
        rank: The number of its eigenvectors, or 0 if it is diagonal.
        has_rest: Whether those leave some directions over, which share the eigenvalue `rest`.
    """

    def __init__(self, factor: Factor, left: bool, hold: Hold) -> None:
        self._left = left
        self._values = hold(factor.values)
        self._rest = hold(factor.rest)
        self._vectors = None
        self.rank = 0
        if factor.vectors is not None:
            self._vectors = hold(factor.vectors)
            self.rank = factor.vectors.shape[2]
        self.has_rest = 0 < self.rank < factor.dim

    @property
    def values(self) -> Tensor:
        return backend.read(self._values)

    @property
    def rest(self) -> Tensor:
        return backend.read(self._rest)

    @property
    def shapes(self) -> tuple[int, bool]:
        return self.rank, self._vectors is None

    def join(self, others: Sequence[_Side]) -> _Side:
        """Returns a side that has the groups of this one, and then those of `others`."""
        sides = [self, *others]
        joined = copy.copy(self)
        joined._values = ops.concatenate([side.values for side in sides])
        joined._rest = ops.concatenate([side.rest for side in sides])
        if self._vectors is not None:
            joined._vectors = ops.concatenate([backend.read(side._vectors) for side in sides])
        return joined

    def to_eigenbasis(self, matrix: Tensor) -> Tensor:
        return self._rotate(matrix, transpose=self._left)

    def from_eigenbasis(self, matrix: Tensor) -> Tensor:
        return self._rotate(matrix, transpose=not self._left)

    def times(self, matrix: Tensor, function: Filter = lambda values: values) -> Tensor:
        """Multiplies by the factor, with `function` applied to each of its eigenvalues."""
        inside = self.to_eigenbasis(matrix)
        if not self.has_rest:
            return self.from_eigenbasis(inside * function(self.values))
        rest = function(self.rest)
        return matrix * rest + self.from_eigenbasis(inside * (function(self.values) - rest))

    def _rotate(self, matrix: Tensor, transpose: bool) -> Tensor:
        if self._vectors is None:
            return matrix
        vectors = ops.cast(backend.read(self._vectors), matrix.dtype)
        if self._left:
            return multiply(vectors, matrix, ta=transpose)
        return multiply(matrix, vectors, tb=transpose)


class Spring:
    """Minimises ‖W' - W‖² / (2 gain) + tr(Dᵀ A D G) / 2 over W', with D = W' - anchor.

    `gain` is how far the optimizer moved W, for a unit of gradient, since the last pull, times the
    penalty's weight. So W comes to rest where the new loss and the penalty together are least.

    Args:
        curvature: Gives A, G and the anchor.
        hold: Puts an array where a step can read it.

    Attributes:
        anchor: The anchor, as `hold` returned it.
        cost: The multiply-adds of one pull.
        shapes: A key that is equal for springs that `join` can combine.
    """

    def __init__(self, curvature: Curvature, hold: Hold) -> None:
        anchor = curvature.anchor
        inputs, outputs = curvature.for_steps
        self.anchor = hold(anchor)
        self._inputs = _Side(inputs, left=True, hold=hold)
        self._outputs = _Side(outputs, left=False, hold=hold)
        self.cost = 2 * anchor.size * (self._inputs.rank + self._outputs.rank)
        self.shapes = anchor.shape, anchor.dtype, self._inputs.shapes, self._outputs.shapes

    def join(self, others: Sequence[Spring]) -> Spring:
        """Returns a spring for the groups of this one and of `others`. It lasts for one step."""
        if not others:
            return self
        joined = copy.copy(self)
        joined._inputs = self._inputs.join([other._inputs for other in others])
        joined._outputs = self._outputs.join([other._outputs for other in others])
        return joined

    def pull(self, distance: Tensor, gain: Tensor) -> Tensor:
        """Returns what to take away from a matrix that is `distance` from the anchor.

        In the eigenbases of A and G, each entry of the distance shrinks by itself.
        """
        inputs = self._inputs
        outputs = self._outputs

        def share(a: Tensor, g: Tensor) -> Tensor:
            """Returns the share that an entry loses, for the eigenvalues a of A and g of G."""
            stiffness = ops.minimum(a * g * gain, 1e30)
            return stiffness / (1 + stiffness)

        inside = inputs.to_eigenbasis(distance)
        if not inputs.has_rest:
            return inputs.from_eigenbasis(outputs.times(inside, lambda g: share(inputs.values, g)))
        # All directions get the pull of A's `rest`, and its eigenvectors get the excess on top.
        excess = outputs.times(inside, lambda g: share(inputs.values, g) - share(inputs.rest, g))
        everywhere = outputs.times(distance, lambda g: share(inputs.rest, g))
        return everywhere + inputs.from_eigenbasis(excess)

    def pull_left(self, distance: Tensor, right: Tensor, gain: Tensor) -> Tensor:
        """Returns what to take away from L, for a matrix that contains the product L @ right."""
        curved = self._outputs.times(right)
        # For L, the output factor is right G rightᵀ, which is small enough to decompose.
        values, axes = ops.eigh(multiply(curved, right, tb=True))
        values = ops.maximum(values, ROUNDING * values[:, -1:])[:, None, :]
        along = multiply(multiply(distance, curved, tb=True), axes)
        change = self._inputs.times(along, lambda a: gain * a / (1 + gain * a * values))
        return multiply(change, axes, tb=True)

    def pull_right(
        self, distance: Tensor, left: Tensor, gain: Tensor, spread: Filter, fold: Filter
    ) -> Tensor:
        """Returns what to take away from R, for a matrix that contains left @ spread(R).

        `spread` is linear, and `fold` is its transpose.
        """
        curved = self._inputs.times(left)
        input_factor = multiply(curved, left, ta=True)
        gradient = fold(self._outputs.times(multiply(curved, distance, ta=True)))

        def apply_hessian(change: Tensor) -> Tensor:
            return gain * fold(self._outputs.times(multiply(input_factor, spread(change))))

        return _solve(apply_hessian, gain * gradient)


def _solve(hessian: Filter, target: Tensor) -> Tensor:
    """Solves x + hessian(x) = target by conjugate gradients, for each of a stack of matrices."""
    total = functools.partial(ops.sum, axis=(1, 2), keepdims=True)

    def find_largest(stack: Tensor) -> Tensor:
        return ops.max(ops.abs(stack), axis=(1, 2), keepdims=True)

    def is_unsolved(solution: Tensor, residual: Tensor, direction: Tensor) -> Tensor:
        return ops.max(ops.abs(residual)) > ROUNDING

    def iterate(solution: Tensor, residual: Tensor, direction: Tensor) -> tuple[Tensor, ...]:
        image = direction + hessian(direction)
        squared_residual = total(residual**2)
        length = ops.divide_no_nan(squared_residual, total(direction * image))
        # A matrix that is solved stands still, while the others in the stack go on.
        length = length * ops.cast(find_largest(residual) > ROUNDING, length.dtype)
        residual = residual - length * image
        momentum = ops.divide_no_nan(total(residual**2), squared_residual)
        return solution + length * direction, residual, residual + momentum * direction

    scale = find_largest(target)  # Dividing by this keeps the squares within float32's range.
    unit = ops.divide_no_nan(target, scale)
    start = ops.zeros_like(unit), unit, unit
    solution, _, _ = ops.while_loop(is_unsolved, iterate, start, maximum_iterations=ITERATIONS)
    return scale * solution
