"""Linear algebra on arrays: second moments, growth rules, and projection."""

from gpm_tf.subspace.history import History
from gpm_tf.subspace.moments import Accumulator, Moment, TooLargeError
from gpm_tf.subspace.projector import Projector
from gpm_tf.subspace.rules import CovarianceRule, Rule, ScaledRule
from gpm_tf.subspace.span import Subspace

__all__ = [
    "Accumulator",
    "CovarianceRule",
    "History",
    "Moment",
    "Projector",
    "Rule",
    "ScaledRule",
    "Subspace",
    "TooLargeError",
]
