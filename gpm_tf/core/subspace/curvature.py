"""How much each change of a matrix would move the old tasks' outputs.

As in K-FAC, this curvature is a Kronecker product of two factors: the second moment of the matrix's
inputs, and that of the gradients at its outputs.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np

from gpm_tf.core.subspace.moments import Moment, as_divisor, insert_zeros
from gpm_tf.core.subspace.span import Subspace
from gpm_tf.core.subspace.spectra import eigendecompose, iterate_subspace

# Up to this width, all eigenvectors cost no more than the leading ones.
EXACT_MAX_DIM = 1024
# An eigenvalue below this share of the largest is the rounding of float32 sums.
ROUNDING = 2e-7
# The pull spreads this share of the output side's curvature over all outputs, since the recorded
# gradients are few, and the later layers that shape them will move. It was tuned on permuted MNIST.
BLEND = 0.1


@dataclasses.dataclass(frozen=True, eq=False)
class Factor:
    """A second moment, as its leading eigenvectors and one eigenvalue for all other directions.

    Attributes:
        vectors: `[groups, d, k]`, or `None` for a diagonal matrix.
        values: Their eigenvalues `[groups, k]`, or the diagonal `[groups, d]`.
        rest: The eigenvalue of the other d - k directions, `[groups]`.
    """

    vectors: np.ndarray | None
    values: np.ndarray
    rest: np.ndarray

    @classmethod
    def of(cls, moment: Moment, scale: np.ndarray, rank: int, old: Factor | None = None) -> Factor:
        """Returns `old` plus `moment` times each group's `scale`, with `rank` eigenvectors."""
        if moment.form == "counts" and (old is None or old.vectors is None):
            diagonal = scale[:, None] * moment.values
            if old:
                diagonal = diagonal + old.values
            return cls(None, diagonal, 0 * scale)

        dim = moment.dim
        trace = scale * moment.energy()
        if old:
            trace = trace + old.trace()
        # The sum is decomposed with a trace of 1, which keeps float32 products in range.
        unit = as_divisor(trace)
        weight = (scale / unit).astype(np.float32)[:, None, None]
        # The energy that the moment has lost is spread evenly over all directions.
        floor = (scale * moment.lost / unit / dim).astype(np.float32)[:, None, None]
        earlier = old.scaled(1 / unit) if old else None

        def multiply(matrix: np.ndarray) -> np.ndarray:
            product = weight * _multiply_in_float32(moment, matrix) + floor * matrix
            if earlier:
                return product + earlier.times(matrix)
            return product

        rank = min(rank, dim)
        if dim <= max(EXACT_MAX_DIM, 2 * rank):
            values, vectors = eigendecompose(multiply(np.eye(dim, dtype=np.float32)[None]))
        else:  # The last vectors are the least accurate, so it looks for some more.
            shape = len(moment.values), dim, rank + 32
            values, vectors = iterate_subspace(multiply, shape)
        values = values[:, :rank].astype(np.float64)
        vectors = np.array(vectors[:, :, :rank], np.float32, order="C")
        # The other directions, if there are any, share what is left of the trace of 1.
        remaining = np.maximum((trace > 0) - values.sum(axis=1), 0)
        rest = remaining / max(dim - rank, 1) * (rank < dim)
        least = ROUNDING * values[:, :1]
        return cls(vectors, values * (values > least), rest * (rest > least[:, 0])).scaled(unit)

    @property
    def dim(self) -> int:
        return self.arrays[0].shape[1]

    @property
    def arrays(self) -> list[np.ndarray]:
        if self.vectors is None:
            return [self.values]
        return [self.vectors, self.values]

    def __add__(self, other: Factor) -> Factor:
        """Returns the sum, with as many eigenvectors as the larger of the two has."""
        moment = Moment("counts", other.values)
        if other.vectors is not None:
            lengths = np.sqrt(np.maximum(other.values - other.rest[:, None], 0))
            moment = Moment("rows", (other.vectors * lengths[:, None]).mT, other.rest * other.dim)
        rank = max(self.values.shape[1], other.values.shape[1])
        return Factor.of(moment, np.ones(len(self.rest)), rank, self)

    def trace(self) -> np.ndarray:
        return self.values.sum(axis=1) + self.rest * (self.dim - self.values.shape[1])

    def scaled(self, scale: np.ndarray) -> Factor:
        return Factor(self.vectors, self.values * scale[:, None], self.rest * scale)

    def normalised(self) -> Factor:
        """Returns it with a trace of 1, unless it is all zeros."""
        return self.scaled(1 / as_divisor(self.trace()))

    def blend(self, share: float) -> Factor:
        """Spreads `share` of the trace evenly over all directions."""
        mean = share * self.trace() / self.dim
        values = (1 - share) * self.values + mean[:, None]
        rest = (1 - share) * self.rest + mean
        return Factor(self.vectors, values, rest)

    def times(self, matrix: np.ndarray) -> np.ndarray:
        """Multiplies a matrix `[groups, d, n]` from the left."""
        values = self.values.astype(matrix.dtype)
        rest = self.rest.astype(matrix.dtype)[:, None]
        if self.vectors is None:
            return values[:, :, None] * matrix
        inside = (values - rest)[:, :, None] * (self.vectors.mT @ matrix)
        return self.vectors @ inside + rest[:, :, None] * matrix

    def add_inputs(self, old: np.ndarray) -> Factor:
        """Adds directions that no recorded data has used, where `old` is False."""
        if self.vectors is None:
            return Factor(None, insert_zeros(self.values, old, 1), self.rest)
        return Factor(insert_zeros(self.vectors, old, 1), self.values, self.rest)


def _multiply_in_float32(moment: Moment, matrix: np.ndarray) -> np.ndarray:
    """As `Moment.times`, in float32."""
    values = moment.values.astype(np.float32, copy=False)
    if moment.form == "counts":
        return values[:, :, None] * matrix
    if moment.form == "rows":
        return values.mT @ (values @ matrix)
    return values @ matrix


def compute_drift(squared_change: float, squared_size: float) -> float:
    """Returns the root-mean-square change of some responses, relative to their size."""
    if squared_size > 0:
        return (squared_change / squared_size) ** 0.5
    return float("inf") if squared_change > 0 else 0.0


@dataclasses.dataclass(frozen=True, eq=False)
class Curvature:
    """The penalty tr(Dᵀ A D G) / 2 on the distance D of a matrix from its anchor.

    A and G are sums over all recorded tasks. `tasks.weights` says how much the penalty counts.

    Attributes:
        inputs: A, up to its scale: it is used with a trace of 1.
        outputs: G, which carries the scale.
        anchor: The matrix at the last update, `[groups, d, out]`.
        uses: How many rows one example sends through the matrix, which tells a step's cost.
    """

    inputs: Factor
    outputs: Factor
    anchor: np.ndarray
    uses: float

    @functools.cached_property
    def for_steps(self) -> tuple[Factor, Factor]:
        """A and G as a step reads them: in the anchor's type, and with three axes like it."""

        def reshape(side: Factor, axis: int) -> Factor:
            values = np.expand_dims(side.values, axis).astype(self.anchor.dtype)
            rest = side.rest[:, None, None].astype(self.anchor.dtype)
            return Factor(side.vectors, values, rest)

        return reshape(self.inputs.normalised(), 2), reshape(self.outputs.blend(BLEND), 1)

    @property
    def arrays(self) -> list[np.ndarray]:
        return [*self.inputs.arrays, *self.outputs.arrays, self.anchor]

    def scaled(self, share: float) -> Curvature:
        """Returns it as if each of its tasks had added only `share` of what it did."""
        scale = np.full(len(self.anchor), share)
        return dataclasses.replace(
            self, inputs=self.inputs.scaled(scale), outputs=self.outputs.scaled(scale)
        )

    def subspace(self) -> Subspace:
        """Returns the input factor as a subspace with importances, for reports and plots.

        A direction's importance is e / (e + the mean of all e), for its eigenvalue e.
        """
        values = self.inputs.normalised().values * self.inputs.dim
        used = values > 0
        importance = values / (1 + values)
        if self.inputs.vectors is None:
            return Subspace(used.astype(np.float32), importance)
        rank = int(used.sum(axis=1).max())
        basis = self.inputs.vectors[:, :, :rank]
        if not used.all():
            basis = basis * used[:, None, :rank]
        return Subspace(basis, importance[:, :rank])

    def drift(self, weights: np.ndarray) -> float:
        """Returns how far the responses to the recorded inputs have moved from the anchor's."""
        inputs = self.inputs.normalised()

        def measure_response(matrix: np.ndarray) -> float:
            return max(0.0, float((matrix * inputs.times(matrix)).sum(dtype=np.float64)))

        return compute_drift(measure_response(weights - self.anchor), measure_response(self.anchor))
