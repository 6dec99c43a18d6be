"""The base of methods that keep some examples of each task, to check gradients against."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.pooling import JointStep, Pooled
from gpm_tf.training import Batch, Step, Trainer
from gpm_tf.training.step import Gradients

# The examples are a random draw from at most this many, balanced over the classes.
CANDIDATES = 10_000


class Episodic(Finetune):
    """Keeps `examples_per_task` random examples of each task, as many of each class as it can.

    Attributes:
        episodes: Each task's inputs, and its labels as `JointStep` takes them.
    """

    def __init__(self, examples_per_task: int = 100, **options: Any) -> None:
        super().__init__(**options)
        self.examples_per_task = checks.count("examples_per_task", examples_per_task)

    @abc.abstractmethod
    def constrained_step(self, task: Task, trainer: Trainer) -> Step:
        """Returns the step of any task but the first."""

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.episodes: list[list[np.ndarray]] = []

    def train(self, task: Task, trainer: Trainer) -> None:
        train = Pooled([task.train], [self.network.offset(task.spec.index)])
        step = self.constrained_step(task, trainer) if self.episodes else self.step(task)
        trainer.fit(step, Task(task.spec, train, task.validation))

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        order = trainer.random(task, 1).permutation(len(task.train))
        order = order[: max(CANDIDATES, self.examples_per_task)]
        chunks = np.array_split(order, -(-len(order) // 256))
        labels = np.concatenate([task.train.take(chunk)[1] for chunk in chunks])
        turn = np.zeros(len(order), int)  # Each example's place among those of its class.
        for label in np.unique(labels):
            turn[labels == label] = np.arange(np.sum(labels == label))
        x, y = task.train.take(order[np.argsort(turn, kind="stable")[: self.examples_per_task]])
        self.episodes.append([x, y + np.int32(self.network.offset(task.spec.index))])

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "episodes": list(self.episodes)}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.episodes = list(state["episodes"])

    def footprint(self) -> dict[str, int]:
        return {**super().footprint(), "examples": sum(x.size for x, _ in self.episodes)}


def whole_gradient(step: JointStep, batch: Batch, x: Any, y: Any) -> tuple[tf.Tensor, Gradients]:
    """Returns this replica's share of the loss on `x`, and the gradient over all replicas."""
    loss, gradients = batch.differentiate(lambda: step.loss(x, y))
    return loss, batch.total(gradients)


def dot(first: Gradients, second: Gradients) -> tf.Tensor:
    return tf.add_n([tf.reduce_sum(a * b) for a, b in zip(first, second, strict=True)])
