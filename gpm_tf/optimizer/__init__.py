"""GPMOptimizer, its protected step, and its part in `fit`."""

from gpm_tf.optimizer.fitting import UpdateMemory
from gpm_tf.optimizer.optimizer import GPMOptimizer

__all__ = ["GPMOptimizer", "UpdateMemory"]
