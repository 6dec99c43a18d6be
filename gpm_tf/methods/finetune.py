"""Plain training on one task after another: the lower bound, and the base of fixed-size methods."""

from __future__ import annotations

import contextlib
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.base import Method
from gpm_tf.methods.network import STATISTICS, Network
from gpm_tf.methods.parts import serving
from gpm_tf.training import Step, Trainer


class Finetune(Method):
    """Does nothing against forgetting.

    Args:
        statistics: What batch norm uses at test time: `per_task` or `test_batch`.
    """

    name = "finetune"
    # Whether training leaves the layers' responses to old inputs alone, but not to new ones.
    shields_inputs = False

    def __init__(self, statistics: str = "per_task") -> None:
        if statistics not in STATISTICS:
            raise ValueError(f"`statistics` must be one of {STATISTICS}. Received: {statistics!r}")
        self.statistics = statistics

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        self.network = Network(architecture, specs, seed, self.statistics)

    def step(self, task: Task) -> Step:
        """Returns the task's training step. Most methods override only this."""
        return Step(self.network.model(task.spec.index), validating=self.network.validating)

    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        with self.moving_statistics(task, trainer):
            self.train(task, trainer)
        self.measure_statistics(task, trainer)

    def train(self, task: Task, trainer: Trainer) -> None:
        """Changes the weights. `learn` sees to batch norm's statistics around it."""
        trainer.fit(self.step(task), task)

    def moving_statistics(
        self, task: Task, trainer: Trainer
    ) -> contextlib.AbstractContextManager[None]:
        substitutes = getattr(self, "substitutes", None)
        size = trainer.evaluation_batch_size
        return self.network.moving_statistics(task, size, substitutes, self.shields_inputs)

    def measure_statistics(self, task: Task, trainer: Trainer) -> None:
        self.network.measure_statistics(task, trainer.evaluation_batch_size)

    def model_for(self, index: int) -> keras.Model | None:
        return self.network.for_testing(index)

    def for_serving(self) -> keras.Model | dict[str, keras.Model]:
        return self.network.for_serving()

    def get_state(self) -> dict[str, Any]:
        return {"network": self.network.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.network.set_state(state["network"])

    def footprint(self) -> dict[str, int]:
        return self.network.footprint()

    def ceiling(self) -> int:
        return self.network.ceiling()

    def export(self, path: pathlib.Path) -> None:
        serving.export(self.for_serving(), self.network.specs[0], path)
