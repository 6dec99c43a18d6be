"""GPMOptimizer and its callback."""

from gpm_tf.optimizer import hooks
from gpm_tf.optimizer.callback import UpdateMemory
from gpm_tf.optimizer.optimizer import GPMOptimizer

__all__ = ["GPMOptimizer", "UpdateMemory", "hooks"]
