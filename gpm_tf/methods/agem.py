"""Averaged Gradient Episodic Memory (Chaudhry et al., ICLR 2019)."""

from __future__ import annotations

from typing import Any

import numpy as np
import tensorflow as tf

from gpm_tf.benchmarks import Task
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.episodes import Episodic, dot, whole_gradient
from gpm_tf.methods.parts.pooling import JointStep
from gpm_tf.training import Batch, Step, Trainer
from gpm_tf.training.step import Gradients


class AGEM(Episodic):
    """Where the gradient g opposes r, that of some stored examples, steps along g - (gᵀr / rᵀr) r.

    Args:
        reference_batch_size: How many of all stored examples r is taken on, anew in each step.
        options: `examples_per_task`, and those of `Finetune`.
    """

    name = "agem"

    def __init__(self, reference_batch_size: int = 256, **options: Any) -> None:
        super().__init__(**options)
        self.reference_batch_size = checks.count("reference_batch_size", reference_batch_size)

    def constrained_step(self, task: Task, trainer: Trainer) -> Step:
        return _Step(self, task, trainer.random(task, 2).randint(2**31 - 1))


class _Step(JointStep):
    def __init__(self, method: AGEM, task: Task, seed: int) -> None:
        super().__init__(method.network, task.spec.index)
        x, y = (np.concatenate(arrays) for arrays in zip(*method.episodes, strict=True))
        self._x, self._y, self._seed = tf.constant(x), tf.constant(y), seed
        self._size = min(method.reference_batch_size, len(y))

    def gradients(self, batch: Batch) -> tuple[tf.Tensor, Gradients]:
        loss, new = whole_gradient(self, batch, batch.x, batch.y)
        seed = tf.stack([self._seed, batch.step])
        lots = tf.random.stateless_uniform(self._y.shape, seed, alg="philox")
        chosen = tf.math.top_k(lots, self._size).indices
        _, old = whole_gradient(self, batch, tf.gather(self._x, chosen), tf.gather(self._y, chosen))
        opposed = tf.math.divide_no_nan(tf.minimum(dot(new, old), 0.0), dot(old, old))
        return loss, batch.part([g - opposed * r for g, r in zip(new, old, strict=True)])
