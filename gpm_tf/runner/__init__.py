"""The task loop, its checkpoints, and the choice of `tf.distribute` strategy."""

from gpm_tf.runner.folder import RunError
from gpm_tf.runner.run import run
from gpm_tf.runner.strategy import choose_strategy

__all__ = ["RunError", "choose_strategy", "run"]
