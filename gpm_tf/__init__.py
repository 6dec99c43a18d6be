"""Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021) for Keras 3, on any backend."""

from gpm_tf.core import hooks  # noqa: F401  # It makes Keras save and load the memory.
from gpm_tf.core.adapters import Adapter, Call, Part, Site, register_adapter
from gpm_tf.core.classes import IncrementalHead, learn_classes, unlearn_examples
from gpm_tf.core.memory.reports import UpdateReport
from gpm_tf.core.memory.surgery import merge_lora, widen
from gpm_tf.core.merging import merge
from gpm_tf.core.messages import ProtectionWarning
from gpm_tf.core.optimizer import GPMOptimizer, UpdateMemory
from gpm_tf.core.projection_memory import ProjectionMemory
from gpm_tf.core.saved_model import export
from gpm_tf.core.subspace import AnchoredRule, Rule, ScaledRule

__version__ = "0.3.0"

__all__ = [
    "Adapter",
    "AnchoredRule",
    "Call",
    "GPMOptimizer",
    "IncrementalHead",
    "Part",
    "ProjectionMemory",
    "ProtectionWarning",
    "Rule",
    "ScaledRule",
    "Site",
    "UpdateMemory",
    "UpdateReport",
    "export",
    "learn_classes",
    "merge",
    "merge_lora",
    "register_adapter",
    "unlearn_examples",
    "widen",
]
