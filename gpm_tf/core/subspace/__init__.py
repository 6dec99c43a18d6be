"""Linear algebra in NumPy: second moments, bases, curvatures, and the rules that grow them."""

from gpm_tf.core.subspace.accumulators import Accumulator, RoughAccumulator
from gpm_tf.core.subspace.curvature import Curvature, Factor
from gpm_tf.core.subspace.matrix_memory import History, MatrixMemory, Statistics
from gpm_tf.core.subspace.moments import Moment, TooLargeError
from gpm_tf.core.subspace.rules import AnchoredRule, Rule, ScaledRule
from gpm_tf.core.subspace.span import Subspace

__all__ = [
    "Accumulator",
    "AnchoredRule",
    "Curvature",
    "Factor",
    "History",
    "MatrixMemory",
    "Moment",
    "RoughAccumulator",
    "Rule",
    "ScaledRule",
    "Statistics",
    "Subspace",
    "TooLargeError",
]
