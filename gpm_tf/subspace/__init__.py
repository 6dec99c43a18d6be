"""Linear algebra on arrays: second moments, growth rules, projection and the anchored pull."""

from gpm_tf.subspace.anchored import AnchoredRule
from gpm_tf.subspace.curvature import Curvature, Factor
from gpm_tf.subspace.history import History
from gpm_tf.subspace.matrix_memory import MatrixMemory, Statistics
from gpm_tf.subspace.moments import Accumulator, Moment, TooLargeError
from gpm_tf.subspace.projector import Projector
from gpm_tf.subspace.rough import RoughAccumulator
from gpm_tf.subspace.rules import Rule, ScaledRule
from gpm_tf.subspace.span import Subspace
from gpm_tf.subspace.spring import Spring

__all__ = [
    "Accumulator",
    "AnchoredRule",
    "Curvature",
    "Factor",
    "History",
    "MatrixMemory",
    "Moment",
    "Projector",
    "RoughAccumulator",
    "Rule",
    "ScaledRule",
    "Spring",
    "Statistics",
    "Subspace",
    "TooLargeError",
]
