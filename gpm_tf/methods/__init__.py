"""Continual-learning algorithms, one per file."""

from gpm_tf.methods.base import Method
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.gpm import GPM

__all__ = ["GPM", "Finetune", "Method"]
