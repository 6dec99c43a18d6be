"""One subspace per protected matrix: recording, summary, drift, files and export."""

from gpm_tf.adapters.internals import variable_key
from gpm_tf.memory.lookup import memory_of
from gpm_tf.memory.memory import ProjectionMemory
from gpm_tf.memory.plan import Plan
from gpm_tf.memory.records import ProtectionWarning
from gpm_tf.memory.reports import UpdateReport
from gpm_tf.memory.saved_model import export
from gpm_tf.subspace import CovarianceRule, ScaledRule

__all__ = [
    "CovarianceRule",
    "Plan",
    "ProjectionMemory",
    "ProtectionWarning",
    "ScaledRule",
    "UpdateReport",
    "export",
    "memory_of",
    "variable_key",
]
