"""Projection of LoRA factors, such that their product A B does not change within the memory.

A changes only outside the memory. B may change only where the memory's inputs do not reach it
through A. While B is still zero, A has no effect on any output, so the first step drops A's part
inside the memory, and all of B is free from then on.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from gpm_tf.adapters.sites import LowRank
from gpm_tf.subspace import Moment, Projector, Subspace

# Under hard protection, less than 1 / this of A's energy within the memory is rounding.
HARD_ODDS = 1e7


class LowRankProjector:
    """Protects one layer's factors.

    Args:
        lora: The factors.
        projector: For the rows of A.
        hold: Puts an array where TensorFlow can read it.
    """

    def __init__(
        self, lora: LowRank, projector: Projector, hold: Callable[[np.ndarray], Any]
    ) -> None:
        self.lora, self._projector, subspace = lora, projector, projector.subspace
        self._soft = subspace.importance is not None
        weights = np.sqrt(np.minimum(subspace.odds(), HARD_ODDS))
        self._weights = hold(weights[:, :, None].astype(subspace.basis.dtype))

    def started(self, down: tf.Tensor, up_before: tf.Tensor, up_after: tf.Tensor) -> tf.Tensor:
        """Returns A, without its part inside the memory if B was zero before this step."""
        fresh = tf.reduce_all(up_before == 0)
        if self._soft:  # A soft projection must not be repeated while B stays zero.
            fresh &= tf.reduce_any(up_after != 0)
        part = self.lora.down
        return tf.where(
            fresh, part.from_matrix(self._projector.columns(part.to_matrix(down))), down
        )

    def allowed(self, down: Any, change: tf.Tensor) -> tf.Tensor:
        """Returns what may stay of a gradient or change of B. A step applies this twice."""
        matrix = self.lora.down.to_matrix(tf.convert_to_tensor(down))
        inside = matrix if self._projector.subspace.lookup else self._projector.coordinates(matrix)
        inside = tf.cast(inside, tf.float64) * tf.cast(self._weights, tf.float64)
        inside = tf.reshape(inside, [-1, self.lora.rank])
        size = tf.reduce_sum(tf.square(tf.cast(matrix, tf.float64))) / self.lora.rank
        odds, axes = tf.linalg.eigh(tf.math.divide_no_nan(tf.matmul(inside, inside, True), size))
        kept = tf.math.rsqrt(1 + tf.abs(odds)) if self._soft else tf.cast(odds < 1, tf.float64)
        along = kept[:, None] * tf.matmul(axes, tf.cast(change, tf.float64), transpose_a=True)
        return tf.cast(axes @ along, change.dtype)


def reached_through(lora: LowRank, inputs: Subspace) -> Subspace:
    """Returns the directions of B's rows that the protected `inputs` reach through A."""
    empty = Subspace.empty(1, lora.rank, False, inputs.basis.dtype.name)
    down = lora.down.to_matrix(tf.convert_to_tensor(lora.down.variable)).numpy().astype(np.float64)
    inside = down * inputs.basis[:, :, None] if inputs.lookup else inputs.basis.mT @ down
    inside = inside.reshape(1, -1, lora.rank)
    if not np.any(lora.up) or HARD_ODDS * np.square(inside).sum() < np.square(down).sum():
        return empty
    return empty.grown(Moment("gram", inside.mT @ inside), 1.0)
