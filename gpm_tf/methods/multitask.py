"""Training on all tasks at once: the upper bound for one network."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import keras
import numpy as np

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Examples, Task, TaskSpec
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.network import Network
from gpm_tf.methods.parts.pooling import JointStep, Pooled
from gpm_tf.training import Score, Trainer, score


class Multitask(Finetune):
    """Waits for the last task, and then trains a new network on the examples of all, mixed.

    Earlier rows of the accuracy matrix, and so BWT, are undefined.
    """

    name = "multitask"

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self._recipe, self._trained = (architecture, specs, seed, self.statistics), False

    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        count = len(self.network.specs)
        self._trained = task.spec.index == count - 1
        if not self._trained:
            return
        self.network = network = Network(*self._recipe)
        tasks = [past(index) for index in range(count)]
        offsets = [network.offset(index) for index in range(count)]
        train = Pooled([one.train for one in tasks], offsets)
        validation = Pooled([one.validation for one in tasks], offsets)
        trainer.fit(_Step(network, tasks), Task(task.spec, train, validation))
        for one in tasks:  # Batches were mixed in training, so the statistics must be too.
            mixed = Task(one.spec, train, validation)
            network.measure_statistics(mixed, trainer.evaluation_batch_size)

    def model_for(self, index: int) -> keras.Model | None:
        return super().model_for(index) if self._trained else None

    def set_state(self, state: dict[str, object]) -> None:
        super().set_state(state)
        self._trained = bool(state["trained"])

    def get_state(self) -> dict[str, object]:
        return {**super().get_state(), "trained": self._trained}


class _Step(JointStep):
    def __init__(self, network: Network, tasks: list[Task]) -> None:
        super().__init__(network, len(tasks) - 1)
        self._sets = [(network.model(one.spec.index), one.validation) for one in tasks]

    def validate(self, examples: Examples, batch_size: int) -> Score:
        """Returns the mean over tasks."""
        with self.validating():
            scores = [score(model, own, batch_size) for model, own in self._sets if len(own)]
        return Score(*np.mean(scores, axis=0).tolist())
