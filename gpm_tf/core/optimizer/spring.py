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

# Conjugate-gradient iterations for LoRA's second factor, which attention shares among its heads, so
# that it has no closed form. The next pull goes on where they stop.
ITERATIONS = 32
# An eigenvalue below this share of the largest may be rounding, and is too small to divide by.
ROUNDING = 1e-6

product = functools.partial(projection.product, exact=False)
Hold = Callable[[np.ndarray], Any]
Filter = Callable[[Tensor], Tensor]


class _Side:
    """Multiplies by a function of a `Factor`, from the left or from the right."""

    def __init__(self, factor: Factor, left: bool, hold: Hold) -> None:
        self.rank = 0 if factor.vectors is None else factor.vectors.shape[2]
        self.has_rest = 0 < self.rank < factor.dim
        self._values, self._rest = hold(factor.values), hold(factor.rest)
        self._vectors = None if factor.vectors is None else hold(factor.vectors)
        self._left = left

    @property
    def values(self) -> Tensor:
        return backend.read(self._values)

    @property
    def rest(self) -> Tensor:
        return backend.read(self._rest)

    @property
    def shapes(self) -> tuple[int, bool]:
        return self.rank, self._vectors is None

    def joined(self, others: Sequence[_Side]) -> _Side:
        side, sides = copy.copy(self), [self, *others]
        side._values = ops.concatenate([one.values for one in sides])
        side._rest = ops.concatenate([one.rest for one in sides])
        if self._vectors is not None:
            side._vectors = ops.concatenate([backend.read(one._vectors) for one in sides])
        return side

    def into(self, matrix: Tensor) -> Tensor:
        """Returns the matrix's coordinates along the eigenvectors."""
        return self._turned(matrix, transpose=self._left)

    def back(self, matrix: Tensor) -> Tensor:
        return self._turned(matrix, transpose=not self._left)

    def times(self, matrix: Tensor, function: Filter = lambda values: values) -> Tensor:
        if not self.has_rest:
            return self.back(self.into(matrix) * function(self.values))
        rest = function(self.rest)
        return matrix * rest + self.back(self.into(matrix) * (function(self.values) - rest))

    def _turned(self, matrix: Tensor, transpose: bool) -> Tensor:
        if self._vectors is None:
            return matrix
        vectors = ops.cast(backend.read(self._vectors), matrix.dtype)
        if self._left:
            return product(vectors, matrix, ta=transpose)
        return product(matrix, vectors, tb=transpose)


class Spring:
    """Minimises ‖W' - W‖² / (2 gain) + tr(Dᵀ A D G) / 2 over W', with D = W' - anchor.

    `gain` is how far the optimizer moved W, for a unit of gradient, since the last pull, times the
    penalty's weight. So W comes to rest where the new loss and the penalty together are least.

    Args:
        curvature: Gives A, G and the anchor.
        hold: Puts an array where a step can read it.

    Attributes:
        variables: All that `hold` returned.
        anchor: One of those.
        cost: The multiply-adds of one pull.
        shapes: Is equal for springs that can be `joined`.
    """

    def __init__(self, curvature: Curvature, hold: Hold) -> None:
        self.variables: list[Any] = []

        def held(array: np.ndarray) -> Any:
            self.variables.append(hold(array))
            return self.variables[-1]

        self.anchor, dtype = held(curvature.anchor), curvature.anchor.dtype
        inputs, outputs = curvature.for_steps
        self._inputs, self._outputs = _Side(inputs, True, held), _Side(outputs, False, held)
        self.cost = 2 * curvature.anchor.size * (self._inputs.rank + self._outputs.rank)
        self.shapes = curvature.anchor.shape, dtype, self._inputs.shapes, self._outputs.shapes

    def joined(self, others: Sequence[Spring]) -> Spring:
        """Returns what pulls on the groups of this spring and of `others`, in the present step."""
        if not others:
            return self
        spring = copy.copy(self)
        spring._inputs = self._inputs.joined([one._inputs for one in others])
        spring._outputs = self._outputs.joined([one._outputs for one in others])
        return spring

    def pull(self, distance: Tensor, gain: Tensor) -> Tensor:
        """Returns what to take away from a matrix that is `distance` from the anchor."""
        inputs, outputs = self._inputs, self._outputs

        def share(a: Tensor, g: Tensor) -> Tensor:
            stiffness = ops.minimum(a * g * gain, 1e30)
            return stiffness / (1 + stiffness)

        inside = inputs.into(distance)
        if not inputs.has_rest:
            return inputs.back(outputs.times(inside, lambda g: share(inputs.values, g)))
        more = outputs.times(inside, lambda g: share(inputs.values, g) - share(inputs.rest, g))
        return outputs.times(distance, lambda g: share(inputs.rest, g)) + inputs.back(more)

    def pull_left(self, distance: Tensor, right: Tensor, gain: Tensor) -> Tensor:
        """Returns what to take away from L, for a matrix that contains the product L @ right."""
        curved = self._outputs.times(right)
        values, axes = ops.eigh(product(curved, right, tb=True))
        values = ops.maximum(values, ROUNDING * values[:, -1:])[:, None, :]
        along = product(product(distance, curved, tb=True), axes)
        change = self._inputs.times(along, lambda a: gain * a / (1 + gain * a * values))
        return product(change, axes, tb=True)

    def pull_right(
        self, distance: Tensor, left: Tensor, gain: Tensor, spread: Filter, fold: Filter
    ) -> Tensor:
        """Likewise for each matrix R in left @ spread(R). `fold` is the transpose of `spread`."""
        curved = self._inputs.times(left)
        small = product(curved, left, ta=True)
        slope = fold(self._outputs.times(product(curved, distance, ta=True)))
        return _solved(
            lambda x: gain * fold(self._outputs.times(product(small, spread(x)))), gain * slope
        )


def _solved(hessian: Filter, target: Tensor) -> Tensor:
    """Solves x + hessian(x) = target by conjugate gradients, for each of a stack of matrices."""
    total = functools.partial(ops.sum, axis=(1, 2), keepdims=True)

    def largest(stack: Tensor) -> Tensor:
        return ops.max(ops.abs(stack), axis=(1, 2), keepdims=True)

    def step(x: Tensor, residual: Tensor, direction: Tensor) -> tuple[Tensor, ...]:
        image, size = direction + hessian(direction), total(residual**2)
        length = ops.divide_no_nan(size, total(direction * image))
        length = length * ops.cast(largest(residual) > ROUNDING, length.dtype)
        residual = residual - length * image
        turn = ops.divide_no_nan(total(residual**2), size)
        return x + length * direction, residual, residual + turn * direction

    scale = largest(target)  # Keeps the squares within float32's range.
    unit = ops.divide_no_nan(target, scale)
    start = ops.zeros_like(unit), unit, unit

    def unsolved(x: Tensor, residual: Tensor, direction: Tensor) -> Tensor:
        return ops.max(ops.abs(residual)) > ROUNDING

    x, _, _ = ops.while_loop(unsolved, step, start, maximum_iterations=ITERATIONS)
    return scale * x
