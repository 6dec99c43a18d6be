"""Projection of LoRA factors, such that their product A B does not change within the memory.

A changes only outside the memory. B may change only where the memory's inputs do not reach it
through A. While B is still zero, A has no effect on any output, so the first step drops A's part
inside the memory, and all of B is free from then on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from gpm_tf.adapters.sites import LowRank
from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
from gpm_tf.subspace import Projector
from gpm_tf.subspace.projector import product
from gpm_tf.subspace.span import HARD_ODDS


class LowRankProjector:
    """Protects one layer's factors.

    Args:
        lora: The factors.
        projector: For the rows of A.
        hold: Puts an array where a step can read it.
    """

    def __init__(
        self, lora: LowRank, projector: Projector, hold: Callable[[np.ndarray], Any]
    ) -> None:
        self.lora, self._projector, subspace = lora, projector, projector.subspace
        self._soft = subspace.importance is not None
        weights = np.sqrt(np.minimum(subspace.odds(), HARD_ODDS))
        self._weights = hold(weights[:, :, None].astype(subspace.basis.dtype))
        self._basis = None if subspace.lookup else hold(subspace.basis)

    def started(self, down: Tensor, up_before: Tensor, up_after: Tensor) -> Tensor:
        """Returns A, without its part inside the memory if B was zero before this step."""
        fresh = ops.all(up_before == 0)
        if self._soft:  # A soft projection must not be repeated while B stays zero.
            fresh = fresh & ops.any(up_after != 0)
        part = self.lora.down
        outside = part.from_matrix(self._projector.columns(part.to_matrix(down)))
        return ops.where(fresh, outside, down)

    def allowed(self, down: Any, change: Tensor) -> Tensor:
        """Returns what may stay of a gradient or change of B. A step applies this twice."""
        inside = matrix = self.lora.down.to_matrix(backend.read(down))
        if self._basis is not None:
            inside = product(ops.cast(backend.read(self._basis), matrix.dtype), matrix, ta=True)
        inside = inside * ops.cast(backend.read(self._weights), matrix.dtype)
        size = ops.sqrt(ops.sum(ops.square(matrix)) / self.lora.rank)
        inside = ops.reshape(ops.divide_no_nan(inside, size), [-1, self.lora.rank])
        odds, axes = backend.principal_axes(inside)
        kept = ops.rsqrt(1 + odds) if self._soft else ops.cast(odds < 1, odds.dtype)
        return backend.matmul(axes, kept[:, None] * backend.matmul(axes, change, ta=True))
