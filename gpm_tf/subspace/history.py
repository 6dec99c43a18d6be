"""What must be kept of old inputs to measure, without them, how far their responses moved."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.subspace.moments import Moment


@dataclasses.dataclass(frozen=True)
class History:
    """Sums over tasks t, each with its mean second moment C_t and its weights W_t at the time.

    The squared change of the responses to all recorded inputs is a quadratic in today's W:

        Σ_t tr((W - W_t)ᵀ C_t (W - W_t)) = tr(Dᵀ C D) + 2 tr(Dᵀ B) + s,   D = W - A

    so its size does not grow with the number of tasks.

    Attributes:
        moment: C = Σ C_t.
        anchor: A, the newest W_t.
        cross: B = Σ C_t (A - W_t).
        offset: s, the quadratic's value at A.
        response: Σ tr(W_tᵀ C_t W_t), the squared size of the recorded responses.
    """

    moment: Moment
    anchor: np.ndarray
    cross: np.ndarray
    offset: float
    response: float

    @classmethod
    def of(cls, moment: Moment, weights: np.ndarray, earlier: History | None = None) -> History:
        """Returns the history with one more task."""
        response = float((weights * moment.times(weights)).sum())
        if earlier is None:
            return cls(moment.anonymous(), weights, np.zeros_like(weights), 0.0, response)
        cross = earlier.cross + earlier.moment.times(weights - earlier.anchor)
        return cls(
            (earlier.moment + moment).anonymous(),
            weights,
            cross.astype(weights.dtype),
            earlier._squared_change(weights),
            earlier.response + response,
        )

    @property
    def nbytes(self) -> int:
        return self.moment.values.nbytes + self.anchor.nbytes + self.cross.nbytes

    def drift(self, weights: np.ndarray) -> float:
        """Returns the responses' root-mean-square change, relative to their recorded size."""
        change = self._squared_change(weights)
        if self.response > 0:
            return (change / self.response) ** 0.5
        return float("inf") if change > 0 else 0.0

    def _squared_change(self, weights: np.ndarray) -> float:
        moved = weights.astype(np.float64) - self.anchor
        quadratic = (moved * (self.moment.times(moved) + 2 * self.cross)).sum()
        return max(0.0, float(quadratic) + self.offset)
