"""Progressive networks (Rusu et al., 2016), with plain lateral links."""

from __future__ import annotations

from collections.abc import Sequence

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.growing import Growing, Stack
from gpm_tf.training import Trainer


class PGN(Growing):
    """Freezes all that there is, and adds a column for each task.

    Each of the column's layers reads the layer before, in its own and in every earlier column.

    Args:
        column: The units in each layer of a new column: one number, or one per layer.
    """

    name = "pgn"

    def __init__(self, column: int | Sequence[int] = 10) -> None:
        self.column = column

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        widths = checks.per_layer("column", self.column, len(architecture.widths))
        self._added = [checks.count("column", width) for width in widths]

    def grow(self, task: Task, trainer: Trainer) -> Stack:
        stack = self.widened(task, self._added)
        return self.train(stack, stack.newer_than(self.stamps[-1]), task, trainer)
