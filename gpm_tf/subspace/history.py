"""What must be kept of old inputs to measure, without them, how far their responses moved."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.subspace.moments import Moment

# A matrix with this many entries, and over twice `SKETCH_WIDTH` outputs, is followed through
# `SKETCH_WIDTH` random combinations of its outputs. That estimates drift to within about a tenth.
SKETCH_MIN_ENTRIES, SKETCH_WIDTH = 2**19, 128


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
        sketched: Whether each W above stands for random combinations of W's columns.
    """

    moment: Moment
    anchor: np.ndarray
    cross: np.ndarray
    offset: float
    response: float
    sketched: bool = False

    @classmethod
    def of(
        cls,
        moment: Moment,
        weights: np.ndarray,
        earlier: History | None = None,
        rows: float = 1.0,
        pooled: Moment | None = None,
    ) -> History:
        """Returns the history with one more task.

        Args:
            moment: The task's inputs.
            weights: The matrix at the end of the task.
            earlier: The history so far.
            rows: The number of inputs in `moment`.
            pooled: The new C, if another matrix with the same inputs has it already.
        """
        large = weights.size >= SKETCH_MIN_ENTRIES and weights.shape[2] > 2 * SKETCH_WIDTH
        sketched = large if earlier is None else earlier.sketched
        weights = _sketch(weights) if sketched else weights
        response = float(moment.along(weights).sum()) / rows
        if earlier is None:
            pooled = pooled or moment.compact(1 / rows)
            return cls(pooled, weights, np.zeros_like(weights), 0.0, response, sketched)
        cross = earlier.cross + earlier.moment.times(weights - earlier.anchor)
        return cls(
            pooled or (earlier.moment + moment.scaled(1 / rows)).compact(),
            weights,
            cross.astype(weights.dtype),
            earlier._squared_change(weights),
            earlier.response + response,
            sketched,
        )

    @property
    def arrays(self) -> list[np.ndarray]:
        return [self.moment.values, self.anchor, self.cross]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.arrays)

    def drift(self, weights: np.ndarray) -> float:
        """Returns the responses' root-mean-square change, relative to their recorded size."""
        change = self._squared_change(_sketch(weights) if self.sketched else weights)
        if self.response > 0:
            return (change / self.response) ** 0.5
        return float("inf") if change > 0 else 0.0

    def wider(self, weights: np.ndarray, outputs: int) -> History:
        """Starts to follow the columns of `weights` from `outputs` on."""
        added = weights[:, :, outputs:]
        if self.sketched:
            anchor = self.anchor + _sketch(np.pad(added, [(0, 0), (0, 0), (outputs, 0)]))
            return dataclasses.replace(self, anchor=anchor)
        anchor, cross = np.dstack([self.anchor, added]), np.dstack([self.cross, 0 * added])
        return dataclasses.replace(self, anchor=anchor, cross=cross)

    def longer(self, dim: int) -> History:
        """Returns the history of a lookup table that has gained rows, which no input has used."""
        rows = [(0, 0), (0, dim - self.moment.dim)]
        anchor, cross = (np.pad(array, [*rows, (0, 0)]) for array in (self.anchor, self.cross))
        moment = Moment("counts", np.pad(self.moment.values, rows))
        return dataclasses.replace(self, moment=moment, anchor=anchor, cross=cross)

    def _squared_change(self, weights: np.ndarray) -> float:
        moved = weights.astype(np.float64) - self.anchor
        quadratic = self.moment.along(moved).sum() + 2 * (moved * self.cross).sum()
        # What the moment has lost is taken to lie evenly in the directions that it lacks.
        lacking = self.moment.dim - self.moment.values.shape[1] or self.moment.dim
        quadratic += (self.moment.lost * np.square(moved).sum(axis=(1, 2))).sum() / lacking
        return max(0.0, float(quadratic) + self.offset)


def _sketch(weights: np.ndarray) -> np.ndarray:
    # Stored memories rely on these signs, and NumPy never changes `RandomState`'s stream.
    signs = np.random.RandomState(0).random_sample((weights.shape[2], SKETCH_WIDTH)) < 0.5
    return weights @ ((2 * signs - 1) / SKETCH_WIDTH**0.5).astype(weights.dtype)
