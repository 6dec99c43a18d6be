"""Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021) for Keras 3 and TensorFlow."""

from gpm_tf.adapters import Adapter, Call, Part, Site, register_adapter
from gpm_tf.memory import (
    CovarianceRule,
    ProjectionMemory,
    ProtectionWarning,
    ScaledRule,
    UpdateReport,
    export,
)
from gpm_tf.optimizer import GPMOptimizer, UpdateMemory

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "Call",
    "CovarianceRule",
    "GPMOptimizer",
    "Part",
    "ProjectionMemory",
    "ProtectionWarning",
    "ScaledRule",
    "Site",
    "UpdateMemory",
    "UpdateReport",
    "export",
    "register_adapter",
]
