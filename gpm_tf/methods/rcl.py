"""Reinforced Continual Learning (Xu and Zhu, NeurIPS 2018)."""

from __future__ import annotations

import concurrent.futures
import functools
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.growing import Growing, Stack
from gpm_tf.training import Trainer, score


class RCL(Growing):
    """A controller proposes how many units to add to each layer, and learns from how they do.

    Each trial trains the new weights and the head alone. Its reward is the validation accuracy, as
    a fraction, less a cost for each new unit. The best trial's network is kept.

    Args:
        max_units: The most to add to a layer: one number, or one per layer.
        trials: Proposals for each task, and so trainings.
        unit_cost: What each new unit takes from the reward.
    """

    name = "rcl"

    def __init__(
        self, max_units: int | Sequence[int] = 29, trials: int = 50, unit_cost: float = 1e-4
    ) -> None:
        self.max_units, self.trials = max_units, checks.count("trials", trials)
        self.unit_cost = checks.amount("unit_cost", unit_cost)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        counts = checks.per_layer("max_units", self.max_units, len(architecture.widths))
        self._most = [checks.count("max_units", count, 0) for count in counts]

    def grow(self, task: Task, trainer: Trainer) -> Stack:
        judged = task.validation if len(task.validation) else task.train
        best: tuple[float, Any] = (-math.inf, None)
        # In a thread of its own the controller is outside the strategy, and so is not replicated.
        with concurrent.futures.ThreadPoolExecutor(1) as local:
            controller = local.submit(Controller, self._most, trainer.random(task, 2)).result()
            for _ in range(self.trials):
                added = [
                    int(n)
                    for n in trainer.cluster.agreed(local.submit(controller.propose).result())
                ]
                stack = self.widened(task, added)
                masks = [np.ones(array.shape, bool) for array in stack.arrays]
                for mask, old in zip(masks, self.layers, strict=False):
                    mask[:, : old.shape[1], : old.shape[2]] = False
                stack = self.train(stack, masks, task, trainer)
                model = self.assemble(stack, task).model
                accuracy = score(model, judged, trainer.evaluation_batch_size).accuracy / 100
                (reward,) = trainer.cluster.agreed([accuracy - self.unit_cost * sum(added)])
                local.submit(controller.reinforce, added, reward).result()
                best = max(best, (reward, stack), key=lambda trial: trial[0])
        return best[1]


class Controller:
    """Two LSTM layers that take a step per layer of the network, trained by REINFORCE.

    Args:
        most: The largest count that it may propose for each layer.
        random: For its weights and its proposals.
    """

    def __init__(self, most: Sequence[int], random: np.random.RandomState) -> None:
        self._most, self._random, choices = most, random, max(most) + 1
        self._start = tf.constant(random.uniform(size=(1, choices)), tf.float32)

        def seeded(name: str = "GlorotUniform", **config: Any) -> Any:
            return getattr(keras.initializers, name)(**config, seed=random.randint(2**31 - 1))

        dense = functools.partial(keras.layers.Dense, dtype="float32")
        self._cells = [
            keras.layers.LSTMCell(
                100, kernel_initializer=seeded(), recurrent_initializer=seeded(), dtype="float32"
            )
            for _ in range(2)
        ]
        self._choice = dense(choices, kernel_initializer=seeded("RandomNormal", stddev=0.01))
        self._baseline = dense(1, kernel_initializer="zeros")
        self._optimizers = keras.optimizers.Adam(1e-3), keras.optimizers.Adam(5e-3)

    def log_probabilities(self) -> list[tf.Tensor]:
        """Returns, for each layer, those of adding 0, 1, 2, ... units."""
        x, states, found = self._start, [[tf.zeros([1, 100])] * 2] * 2, []
        for most in self._most:
            for depth, cell in enumerate(self._cells):
                x, states[depth] = cell(x, states[depth])
            logits = self._choice(x)
            found.append(tf.nn.log_softmax(logits[0, : most + 1]))
            x = tf.nn.softmax(logits)
        return found

    def propose(self) -> list[int]:
        logs = self.log_probabilities()
        return [int(np.argmax(one + self._random.gumbel(size=len(one)))) for one in logs]

    def reinforce(self, added: Sequence[int], reward: float) -> None:
        with tf.GradientTape(persistent=True) as tape:
            advantage = reward - self._baseline(self._start)[0, 0]
            logs = [one[n] for one, n in zip(self.log_probabilities(), added, strict=True)]
            losses = -tf.add_n(logs) * tf.stop_gradient(advantage), tf.square(advantage)
        learners = [*self._cells, self._choice], [self._baseline]
        for loss, layers, optimizer in zip(losses, learners, self._optimizers, strict=True):
            weights = [weight for layer in layers for weight in layer.trainable_weights]
            optimizer.apply(tape.gradient(loss, weights), weights)
