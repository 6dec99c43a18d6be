"""Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021) for Keras 3 and TensorFlow."""

import keras

if keras.config.backend() != "tensorflow":
    raise ImportError(
        f"gpm_tf needs Keras' TensorFlow backend, but Keras is using {keras.config.backend()}. Set "
        "KERAS_BACKEND=tensorflow before Python starts."
    )

from gpm_tf.adapters import Adapter, Call, Part, Site, register_adapter
from gpm_tf.classes import IncrementalHead, learn_classes
from gpm_tf.memory import (
    AnchoredRule,
    CovarianceRule,
    ProjectionMemory,
    ProtectionWarning,
    Rule,
    ScaledRule,
    UpdateReport,
    export,
    merge_lora,
    widen,
)
from gpm_tf.optimizer import GPMOptimizer, UpdateMemory

__version__ = "0.1.0"

__all__ = [
    "Adapter",
    "AnchoredRule",
    "Call",
    "CovarianceRule",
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
    "merge_lora",
    "register_adapter",
    "widen",
]
