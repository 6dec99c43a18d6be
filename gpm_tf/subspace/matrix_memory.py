"""The two values between which a rule works: what a task showed, and what is remembered."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from gpm_tf.subspace.curvature import Curvature
from gpm_tf.subspace.history import History
from gpm_tf.subspace.moments import Moment
from gpm_tf.subspace.span import Subspace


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
        matrices: How many matrices that train the update records, with this one.
        shared: The part of the inputs' energy that is their mean's.
        left_out: How many inputs are not in `inputs`, which would have given them away.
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
        return 1 - (1 - threshold) * max(1e-9, 1 - self.shared / energy) if energy else threshold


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
        found = [self.subspace.basis, self.subspace.importance]
        found += self.curvature.arrays if self.curvature else []
        return [array for array in found if array is not None]

    @property
    def large_arrays(self) -> list[np.ndarray]:
        """Those of `arrays` that a training step reads from variables."""
        if self.curvature is None:
            return [self.subspace.basis]
        found = [self.subspace.basis, *self.curvature.arrays]
        return [array for array in found if array.ndim == 3 or array is self.subspace.basis]

    @property
    def is_vector(self) -> bool:
        """Whether this anchors a vector, such as a normalisation layer's scale."""
        return self.curvature is not None and self.subspace.lookup and self.subspace.dim == 1

    def drift(self, weights: np.ndarray) -> float | None:
        """Returns the relative change of the recorded responses, if that can be known."""
        source = self.history or self.curvature
        return source.drift(weights[:, :, : self.outputs]) if source else None

    def longer(self, dim: int) -> MatrixMemory:
        """Returns the memory of a lookup table that has gained free rows."""
        curvature = self.curvature
        if curvature:
            anchor = np.pad(curvature.anchor, [(0, 0), (0, dim - self.subspace.dim), (0, 0)])
            curvature = dataclasses.replace(
                curvature, inputs=curvature.inputs.longer(dim), anchor=anchor
            )
        return MatrixMemory(
            self.subspace.longer(dim), self.history and self.history.longer(dim), curvature
        )

    def covering(self, weights: np.ndarray) -> MatrixMemory:
        """Extends the memory to the columns that `weights` has gained."""
        if self.outputs is None:
            return self
        curvature = self.curvature
        if curvature:
            anchor = np.dstack([curvature.anchor, weights[:, :, self.outputs :]])
            outputs = curvature.outputs.longer(weights.shape[2])
            curvature = dataclasses.replace(curvature, outputs=outputs, anchor=anchor)
        history = self.history and self.history.wider(weights, self.outputs)
        return MatrixMemory(self.subspace, history, curvature)
