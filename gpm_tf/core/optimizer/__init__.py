"""GPMOptimizer, its protected step, and its part in `fit`."""

from gpm_tf.core.optimizer.fitting import UpdateMemory
from gpm_tf.core.optimizer.optimizer import GPMOptimizer

__all__ = ["GPMOptimizer", "UpdateMemory"]
