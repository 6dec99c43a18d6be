"""Elastic Weight Consolidation (Kirkpatrick et al., 2017), with one anchor as in HAT's code."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.substitution import loss_gradients
from gpm_tf.training import Step, Trainer
from gpm_tf.training.scoring import mixed_batches


class EWC(Finetune):
    """Adds `strength / 2 * Σ F (θ - θ*)²` to the loss, where θ* ended the previous task.

    F is the mean over tasks of the squared gradient, taken per batch of training examples. Under
    SGD, `strength * F` is capped at 1 / rate, where one step takes a weight all the way back: from
    twice that on, training would diverge.

    Args:
        strength: λ. It goes with `fisher_batch_size`: batches of 1 make F about 20 times larger.
        fisher_batch_size: Examples behind each gradient that is squared.
        options: Those of `Finetune`.
    """

    name = "ewc"

    def __init__(self, strength: float = 1000, fisher_batch_size: int = 20, **options: Any) -> None:
        super().__init__(**options)
        self.strength = checks.amount("strength", strength)
        self.fisher_batch_size = checks.count("fisher_batch_size", fisher_batch_size)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.fisher = [np.zeros(w.shape, np.float32) for w in self._weights()]

    def _weights(self) -> list[keras.Variable]:
        return self.network.shared().trainable_variables

    def train(self, task: Task, trainer: Trainer) -> None:
        plain = isinstance(trainer.new_optimizer(), keras.optimizers.SGD)
        trainer.fit(self.step(task, 1 / trainer.learning_rate if plain else math.inf), task)

    def step(self, task: Task, most: float = math.inf) -> Step:
        stiffness = [np.minimum(self.strength * fisher, most) for fisher in self.fisher]
        return _Step(super().step(task), self._weights(), stiffness)

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        weights, done = self._weights(), task.spec.index
        model = self.network.model(done)

        @tf.function(reduce_retracing=True, autograph=False)
        def add(sums: list[tf.Tensor], x: tf.Tensor, y: tf.Tensor) -> list[tf.Tensor]:
            share = tf.cast(tf.size(y), tf.float32) / len(task.train)
            gradients = loss_gradients(model, weights, x, y)
            return [s + share * tf.square(g) for s, g in zip(sums, gradients, strict=True)]

        sums = [tf.zeros(weight.shape) for weight in weights]
        statistics = [norm.get_weights() for norm in self.network.norms]
        for x, y in mixed_batches(task.train, self.fisher_batch_size):
            sums = add(sums, x, y)
        pairs = zip(self.fisher, sums, strict=True)
        self.fisher = [(done * old + new.numpy()) / (done + 1) for old, new in pairs]
        for norm, values in zip(self.network.norms, statistics, strict=True):
            norm.set_weights(values)  # Training mode moved them.

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "fisher": self.fisher}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.fisher = list(state["fisher"])

    def footprint(self) -> dict[str, int]:
        size = sum(fisher.size for fisher in self.fisher)
        return {**super().footprint(), "fisher": size, "anchor": size}


class _Step(Step):
    fuses_update = True

    def __init__(self, plain: Step, weights: list[Any], stiffness: list[np.ndarray]) -> None:
        super().__init__(plain.model, validating=plain.validating)
        self._springs = [
            (weight, tf.constant(weight.numpy()), tf.constant(k))
            for weight, k in zip(weights, stiffness, strict=True)
        ]

    def penalty(self) -> tf.Tensor:
        terms = [tf.reduce_sum(k * tf.square(w - anchor)) for w, anchor, k in self._springs]
        return tf.add_n(terms) / 2
