"""The base of methods that classify from sums over a body's features, and keep no examples."""

from __future__ import annotations

import abc
import dataclasses
import math
import pathlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec, adds_classes
from gpm_tf.methods.base import Method
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.parts import checks, serving
from gpm_tf.training import Trainer
from gpm_tf.training.scoring import mixed_batches

# Inputs and their labels.
Stream = Iterator[tuple[np.ndarray, np.ndarray]]


class ReadOut(Method):
    """Lets the body learn on the first tasks, and then adds each task's classes to a read-out.

    While the body learns it has a softmax head for that task alone, which testing never uses.

    Args:
        learning_tasks: On how many tasks the body learns, from the first on. 0 keeps it as it was
            made, which suits a pretrained one.
        feature_layer: The name of the body's layer whose output is read; by default its last.
            `"inputs"` reads the examples themselves.

    Attributes:
        learner: The method that trains the body.
        model: From inputs to one score for each class so far.
    """

    only_adds_classes = True
    model: keras.Model

    def __init__(self, learning_tasks: int = 1, feature_layer: str | None = None) -> None:
        self.learning_tasks = checks.count("learning_tasks", learning_tasks, least=0)
        self.feature_layer = feature_layer

    def new_learner(self) -> Finetune:
        """Returns the method that trains the body."""
        return Finetune()

    @abc.abstractmethod
    def add(self, batches: Stream, classes: int) -> None:
        """Adds a task's examples to the read-out, which then has this many classes."""

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        if not adds_classes(specs):
            raise ValueError(
                f"{self.name} is for benchmarks whose tasks add classes to one head. Choose "
                "split_mnist.gin, cifar100_incremental.gin or own_data_incremental.gin."
            )
        self.specs, self.learner = list(specs), self.new_learner()
        # A head for each task. Calling one "shared" gives all tasks the same batch norm.
        heads = [
            dataclasses.replace(spec, head=f"task_{spec.index}" if spec.index else "shared")
            for spec in specs
        ]
        self.learner.build(architecture, heads, seed)
        body = self.learner.network.body
        outputs = {layer.name: layer.output for layer in body.layers[1:]}
        outputs = {"inputs": body.input, **outputs}
        if self.feature_layer is not None and self.feature_layer not in outputs:
            raise ValueError(
                f"`feature_layer` must be None or one of {list(outputs)}. "
                f"Received: {self.feature_layer!r}"
            )
        features = body.output if self.feature_layer is None else outputs[self.feature_layer]
        flat = keras.layers.Flatten(dtype="float32", name="read_out_features")(features)
        self.features = keras.Model(body.input, flat)

    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        if self._learns(task.spec.index):
            self.learner.learn(task, past, trainer)
            if self._learns(task.spec.index + 1):
                self.learner.consolidate(task, trainer)

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        self.add(mixed_batches(task.train, trainer.evaluation_batch_size), task.spec.classes)

    def _learns(self, index: int) -> bool:
        return index < self.learning_tasks and bool(self.features.weights)

    def model_for(self, index: int) -> keras.Model:
        return self.model

    def get_state(self) -> dict[str, Any]:
        return {"learner": self.learner.get_state()}

    def set_state(self, state: dict[str, Any]) -> None:
        self.learner.set_state(state["learner"])

    def footprint(self) -> dict[str, int]:
        weights = sum(math.prod(weight.shape) for weight in self.features.weights)
        return {**self.learner.footprint(), "weights": weights}

    def ranks(self) -> dict[str, int]:
        return self.learner.ranks()

    def export(self, path: pathlib.Path) -> None:
        serving.export(self.model, self.specs[0], path)
