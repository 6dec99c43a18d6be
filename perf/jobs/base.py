"""What every job has. The defaults are those of a classifier with one softmax for all tasks."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

import gpm_tf

# Inputs and their labels.
Pair = tuple[np.ndarray, np.ndarray]
ACCURACY = "accuracy, %"


@dataclasses.dataclass(frozen=True)
class Data:
    """A pair for each task, in each split. The training examples are in random order."""

    train: list[Pair]
    validation: list[Pair]
    test: list[Pair]


class Settings(NamedTuple):
    """Adam's learning rate, and the epochs of each task."""

    rate: float
    epochs: int


@dataclasses.dataclass(frozen=True, kw_only=True)
class Job:
    """Tasks that one model learns in turn. No way is told a held-out example's task.

    Attributes:
        name: What picks it on the command line.
        title: What the tables call it.
        files: What it reads in the data's folder.
        settings: The anchored rule's. The rivals' search starts from this rate.
        epochs: Those that a rival may choose from, the fewest first.
        replayed: How many old examples replay mixes in for each new one.
        decays: Whether the rate falls to 0 in the second half of each task.
        pretrained: Whether the network has features before its first task.
        holds_backbone: Whether the rule is given the backbone before the first task.
        joint_like: Another job with the same examples, whose joint training is this one's too.
        most_seeds: A costly job runs with fewer than the others.
        steps_per_call: Keras' `steps_per_execution`, which pays only for a small network.
    """

    name: str
    title: str
    files: tuple[str, ...]
    settings: Settings
    epochs: tuple[int, ...]
    batch_size: int = 64
    replayed: float = 1.0
    decays: bool = False
    pretrained: bool = False
    holds_backbone: bool = False
    joint_like: str | None = None
    most_seeds: int | None = None
    steps_per_call: int = 1

    is_classifier = True
    # How many of the first tasks the network knows before the job starts.
    known_tasks = 0
    # Whether `memory.check` has anything to go by.
    can_be_checked = True
    # Whether a task's held-out examples are scored just after it, and not at the end.
    scores_each_release = False

    def read(self, folder: pathlib.Path) -> Data:
        raise NotImplementedError

    def network(self, data: Data) -> keras.Model:
        """Returns a new model, whose last layer is its head."""
        raise NotImplementedError

    def loss(self) -> Any:
        return keras.losses.SparseCategoricalCrossentropy(from_logits=True)

    def rule(self) -> gpm_tf.AnchoredRule:
        return gpm_tf.AnchoredRule()

    def inputs(self, x: np.ndarray) -> Any:
        """Returns examples as the model takes them."""
        return x

    def weights(self, y: np.ndarray) -> np.ndarray | None:
        """Returns each example's weight in the loss, unless all count alike."""
        return None

    def grown(self, model: keras.Model, task: Pair) -> keras.Model:
        """Returns the model with room for a task's classes or ids."""
        return model

    def compile(self, model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
        model.compile(optimizer, self.loss(), steps_per_execution=self.steps_per_call)

    def fit(
        self, model: keras.Model, task: Pair, weights: np.ndarray | None, settings: Settings
    ) -> None:
        def rate(epoch: int) -> float:
            return settings.rate * min(1.0, 2 - (2 * epoch + 1) / settings.epochs)

        model.fit(
            self.inputs(task[0]),
            task[1],
            sample_weight=weights,
            batch_size=self.batch_size,
            epochs=settings.epochs,
            callbacks=[keras.callbacks.LearningRateScheduler(rate)] if self.decays else [],
            verbose=0,
        )

    def backbone(self, model: keras.Model) -> keras.Model | None:
        """Returns the layers before the head, if the rule holds them from the first task on."""
        if not self.holds_backbone:
            return None
        return keras.Model(model.inputs, model.layers[-1].input)

    def record(self, model: keras.Model, task: Pair, validation: Pair | None = None) -> None:
        held_out = self.inputs(validation[0]) if validation and len(validation[0]) else None
        options = {"include": "trainable", "validation": held_out, "verbose": False}
        model.optimizer.update_memory(model, self.inputs(task[0]), **options)

    def predict(self, model: keras.Model, x: np.ndarray) -> np.ndarray:
        batch_size = 64 if self.pretrained else 1024
        return model.predict(self.inputs(x), batch_size=batch_size, verbose=0)

    def scores(self, outputs: Sequence[np.ndarray], held_out: Sequence[Pair]) -> dict[str, float]:
        """Scores each task's outputs. Rivals are tuned by the first score."""
        answers = np.concatenate(outputs).argmax(axis=1)
        return {ACCURACY: 100 * float(np.mean(answers == joined(held_out)[1]))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Regression(Job):
    """A job whose score is an error, so that lower is better."""

    steps_per_call: int = 16

    is_classifier = False

    def loss(self) -> Any:
        return "mse"


def joined(pairs: Sequence[Pair]) -> Pair:
    return np.concatenate([x for x, _ in pairs]), np.concatenate([y for _, y in pairs])


def shuffled(x: np.ndarray, y: np.ndarray) -> Pair:
    order = np.random.default_rng(0).permutation(len(y))
    return x[order], y[order]


def by_class(pair: Pair, classes: int, count: int) -> list[Pair]:
    """Deals so many classes out to `count` tasks, in their order."""
    x, y = pair
    tasks = y * count // classes
    return [(x[tasks == task], y[tasks == task]) for task in range(count)]


def classes_of(data: Data) -> int:
    return 1 + max(int(y.max()) for _, y in data.train)


def dense_network(shape: tuple[int, ...], widths: Sequence[int], outputs: int) -> keras.Model:
    hidden = [keras.layers.Dense(width, "relu") for width in widths]
    layers = [keras.layers.Flatten(), *hidden, keras.layers.Dense(outputs)]
    return keras.Sequential([keras.Input(shape), *layers])
