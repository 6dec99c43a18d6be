"""The memory of a model: recording, growing, binding, reports, files and export."""

from gpm_tf.adapters.internals import variable_key
from gpm_tf.memory.lookup import memory_of
from gpm_tf.memory.memory import ProjectionMemory
from gpm_tf.memory.plan import Plan
from gpm_tf.memory.records import ProtectionWarning
from gpm_tf.memory.reports import UpdateReport
from gpm_tf.memory.saved_model import export
from gpm_tf.memory.surgery import merge_lora, widen
from gpm_tf.subspace import AnchoredRule, CovarianceRule, Rule, ScaledRule

__all__ = [
    "AnchoredRule",
    "CovarianceRule",
    "Plan",
    "ProjectionMemory",
    "ProtectionWarning",
    "Rule",
    "ScaledRule",
    "UpdateReport",
    "export",
    "memory_of",
    "merge_lora",
    "variable_key",
    "widen",
]
