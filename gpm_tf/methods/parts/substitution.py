"""Runs a network with computed values in place of some of its weights."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.benchmarks import Task
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.network import Network
from gpm_tf.training import Trainer
from gpm_tf.training.step import cross_entropy

# Pairs of a weight and the value to use for it.
Substitutes = list[tuple[keras.Variable, Any]]


def variable(value: Any, trainable: bool = True) -> keras.Variable:
    """Returns a float32 variable outside any layer, which mixed precision leaves alone."""
    return keras.Variable(
        np.asarray(value, np.float32), dtype="float32", trainable=trainable, autocast=False
    )


def call_with(model: keras.Model, substitutes: Substitutes, x: Any, training: bool) -> Any:
    """Calls `model`. What the call does to other variables, such as random streams, is kept."""
    with keras.StatelessScope(substitutes) as scope:
        outputs = model(x, training=training)
    replaced = {id(weight) for weight, _ in substitutes}
    for other in model.variables:
        if id(other) not in replaced and (value := scope.get_current_value(other)) is not None:
            other.assign(value)
    return outputs


def loss_gradients(model: keras.Model, weights: Sequence[Any], x: Any, y: Any) -> list[tf.Tensor]:
    """Returns the gradients on a batch in training mode, between fits and under any strategy."""
    values = [tf.convert_to_tensor(weight) for weight in weights]
    with tf.GradientTape() as tape:
        tape.watch(values)
        loss = cross_entropy(y, call_with(model, list(zip(weights, values, strict=True)), x, True))
    return [tf.convert_to_tensor(gradient) for gradient in tape.gradient(loss, values)]


class Substituted(keras.Model):
    """`model` with the values that `compute` returns at each call.

    Args:
        model: From inputs to logits.
        compute: Returns the substitutes.
        reads: The variables that `compute` reads beside `model`'s. They become this model's too.
    """

    def __init__(
        self, model: keras.Model, compute: Callable[[], Substitutes], reads: Sequence[Any] = ()
    ) -> None:
        super().__init__(dtype="float32", autocast=False)
        self.model, self.compute, self.reads = model, compute, list(reads)
        self.built = True

    def call(self, inputs: Any, training: bool = False) -> Any:
        return call_with(self.model, self.compute(), inputs, training)


@dataclasses.dataclass(frozen=True)
class TaskViews:
    """A shared network as each task sees it, through values of its own.

    Attributes:
        substitutes: Gives the values that a task is tested with.
        reads: Gives the variables outside the network that those are computed from.
    """

    network: Network
    substitutes: Callable[[int], Substitutes]
    reads: Callable[[int], list[keras.Variable]]

    def measure_statistics(self, task: Task, trainer: Trainer) -> None:
        substitutes = self.substitutes(task.spec.index)
        self.network.measure_statistics(task, trainer.evaluation_batch_size, substitutes)

    def for_testing(self, index: int) -> keras.Model:
        return self._seen_by(index, self.network.for_testing(index))

    def for_serving(self) -> dict[str, keras.Model]:
        return {
            self.network.name_of(index): self._seen_by(index, self.network.stored(index))
            for index in range(len(self.network.specs))
        }

    def _seen_by(self, index: int, model: keras.Model) -> keras.Model:
        return Substituted(model, lambda: self.substitutes(index), self.reads(index))


class PerTask(Finetune):
    """The base of methods in which each task sees the shared network through values of its own."""

    needs_identity = True

    @abc.abstractmethod
    def substitutes(self, index: int) -> Substitutes:
        """Returns the values that a task is tested with."""

    @abc.abstractmethod
    def reads(self, index: int) -> list[keras.Variable]:
        """Returns the variables outside the network that `substitutes` reads."""

    @property
    def _views(self) -> TaskViews:
        return TaskViews(self.network, self.substitutes, self.reads)

    def measure_statistics(self, task: Task, trainer: Trainer) -> None:
        self._views.measure_statistics(task, trainer)

    def model_for(self, index: int) -> keras.Model:
        return self._views.for_testing(index)

    def for_serving(self) -> dict[str, keras.Model]:
        return self._views.for_serving()
