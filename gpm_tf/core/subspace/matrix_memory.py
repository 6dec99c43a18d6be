"""What a task showed of one matrix (`Statistics`), and what is remembered of it (`MatrixMemory`).

A rule turns the first into the second.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from gpm_tf.core.subspace.curvature import Curvature, compute_drift
from gpm_tf.core.subspace.moments import Moment, insert_zeros
from gpm_tf.core.subspace.span import Subspace

# The history of a matrix with this many entries is a random sketch, if that halves its columns.
SKETCH_MIN_ENTRIES = 2**19
# A sketch has this many random combinations of the columns. It gives drift to within about a tenth.
SKETCH_WIDTH = 128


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
        if earlier is None:
            sketched = weights.size >= SKETCH_MIN_ENTRIES and weights.shape[2] > 2 * SKETCH_WIDTH
        else:
            sketched = earlier.sketched
        if sketched:
            weights = _sketch(weights)
        response = float(moment.along(weights).sum()) / rows
        if earlier is None:
            pooled = pooled or moment.compact(1 / rows)
            return cls(pooled, weights, np.zeros_like(weights), 0.0, response, sketched)
        cross = earlier.cross + earlier.moment.times(weights - earlier.anchor)
        return cls(
            pooled or (earlier.moment + moment.scaled(1 / rows)).compact(),
            weights,
            cross.astype(weights.dtype),
            earlier._measure_squared_change(weights),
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
        if self.sketched:
            weights = _sketch(weights)
        return compute_drift(self._measure_squared_change(weights), self.response)

    def widen(self, weights: np.ndarray, outputs: int) -> History:
        """Starts to follow the columns of `weights` from `outputs` on."""
        added = weights[:, :, outputs:]
        if self.sketched:
            anchor = self.anchor + _sketch(np.pad(added, [(0, 0), (0, 0), (outputs, 0)]))
            return dataclasses.replace(self, anchor=anchor)
        anchor = np.dstack([self.anchor, added])
        cross = np.dstack([self.cross, 0 * added])
        return dataclasses.replace(self, anchor=anchor, cross=cross)

    def add_inputs(self, old: np.ndarray) -> History:
        """Adds inputs that no task has used, where `old` is False."""
        anchor = insert_zeros(self.anchor, old, 1)
        cross = insert_zeros(self.cross, old, 1)
        return dataclasses.replace(
            self, moment=self.moment.add_inputs(old), anchor=anchor, cross=cross
        )

    def _measure_squared_change(self, weights: np.ndarray) -> float:
        moved = weights.astype(np.float64) - self.anchor
        quadratic = self.moment.along(moved).sum() + 2 * (moved * self.cross).sum()
        # What the moment has lost is taken to lie evenly in the directions that it lacks.
        lacking = (self.moment.dim - self.moment.values.shape[1]) or self.moment.dim
        quadratic += (self.moment.lost * np.square(moved).sum(axis=(1, 2))).sum() / lacking
        return max(0.0, float(quadratic) + self.offset)


def _sketch(weights: np.ndarray) -> np.ndarray:
    """Projects the columns with random signs, which keeps squared lengths on average."""
    # Stored memories rely on these signs, and NumPy never changes `RandomState`'s stream.
    signs = np.random.RandomState(0).random_sample((weights.shape[2], SKETCH_WIDTH)) < 0.5
    return weights @ ((2 * signs - 1) / SKETCH_WIDTH**0.5).astype(weights.dtype)


@dataclasses.dataclass(frozen=True, eq=False)
class Statistics:
    """What one task's data showed of one matrix.

    Attributes:
        inputs: The sum of x xᵀ over its inputs. Matrices with the same inputs share the object.
        rows: The number of those inputs.
        examples: The number of examples that they came from.
        weights: The matrix `[groups, d, out]`, or `None` if it is quantized.
        errors: The mean over examples of ∇ᵀ∇, for the matrix's gradient ∇ under random errors at
            the model's outputs. `None` if the rule does not need it, or no gradient arrives.
        mass: The trace of `errors`, summed over the matrices that share `inputs`.
        matrices: The number of trainable matrices that the update records, including this one.
        shared: The energy of the inputs' mean. The rest of their energy is their variance.
        left_out: How many inputs were kept out of `inputs`, since it would have revealed them.
    """

    inputs: Moment
    rows: float
    examples: int
    weights: np.ndarray | None
    errors: Moment | None = None
    mass: np.ndarray | None = None
    matrices: int = 1
    shared: float = 0.0
    left_out: int = 0

    def about_the_mean(self, threshold: float) -> float:
        """Turns a share of the variance into the share of all energy that leaves as much out."""
        energy = float(self.inputs.energy().sum())
        if not energy:
            return threshold
        return 1 - (1 - threshold) * max(1e-9, 1 - self.shared / energy)


@dataclasses.dataclass(frozen=True, eq=False)
class MatrixMemory:
    """What is remembered of one matrix.

    Attributes:
        subspace: The input directions that steps are projected away from.
        history: What `drift` and `set_threshold` need, if it is kept.
        curvature: What pulls the matrix back to its anchor, under the anchored rule.
        outputs: If the matrix has gained columns since it was recorded, the number that it had.
            Only those are protected.
    """

    subspace: Subspace
    history: History | None = None
    curvature: Curvature | None = None
    outputs: int | None = None

    @functools.cached_property
    def directions(self) -> Subspace:
        """The input directions to report: the subspace, or without one, the curvature's."""
        if self.curvature is None or self.subspace.ranks.any():
            return self.subspace
        return self.curvature.subspace()

    @property
    def arrays(self) -> list[np.ndarray]:
        """The arrays that protection needs. Other matrices may hold some of them too."""
        arrays = [self.subspace.basis]
        if self.subspace.importance is not None:
            arrays.append(self.subspace.importance)
        if self.curvature:
            arrays += self.curvature.arrays
        return arrays

    @property
    def pull_arrays(self) -> list[np.ndarray]:
        """The arrays that the pull reads from variables."""
        if not self.curvature:
            return []
        arrays = [self.curvature.anchor]
        for side in self.curvature.for_steps:
            arrays += [*side.arrays, side.rest]
        return arrays

    @property
    def trace(self) -> float:
        """The size of its curvature, or 0 without one."""
        if not self.curvature:
            return 0.0
        return float(self.curvature.outputs.trace().sum())

    @property
    def is_vector(self) -> bool:
        """Whether this anchors a vector, such as a normalisation layer's scale."""
        return self.curvature is not None and self.subspace.lookup and self.subspace.dim == 1

    def drift(self, weights: np.ndarray) -> float | None:
        """Returns the relative change of the recorded responses, if that can be known."""
        source = self.history or self.curvature
        if not source:
            return None
        return source.drift(weights[:, :, : self.outputs])

    def add_inputs(self, old: np.ndarray) -> MatrixMemory:
        """Returns the memory of a matrix that has gained free rows, where `old` is False."""
        history = self.history.add_inputs(old) if self.history else None
        curvature = self.curvature
        if curvature:
            inputs = curvature.inputs.add_inputs(old)
            anchor = insert_zeros(curvature.anchor, old, 1)
            curvature = dataclasses.replace(curvature, inputs=inputs, anchor=anchor)
        return MatrixMemory(self.subspace.add_inputs(old), history, curvature, self.outputs)

    def cover_new_outputs(self, weights: np.ndarray) -> MatrixMemory:
        """Extends the memory to the columns that `weights` has gained."""
        if self.outputs is None:
            return self
        curvature = self.curvature
        if curvature:
            anchor = np.dstack([curvature.anchor, weights[:, :, self.outputs :]])
            outputs = curvature.outputs.add_inputs(np.arange(weights.shape[2]) < self.outputs)
            curvature = dataclasses.replace(curvature, outputs=outputs, anchor=anchor)
        history = self.history.widen(weights, self.outputs) if self.history else None
        return MatrixMemory(self.subspace, history, curvature)
