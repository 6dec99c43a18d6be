"""Gradient Episodic Memory (Lopez-Paz and Ranzato, NeurIPS 2017)."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import scipy.optimize
import tensorflow as tf

from gpm_tf.benchmarks import Task
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.episodes import Episodic, whole_gradient
from gpm_tf.methods.parts.pooling import JointStep
from gpm_tf.training import Batch, Step, Trainer
from gpm_tf.training.step import Gradients

RIDGE = 1e-3


class GEM(Episodic):
    """Steps along the vector nearest to the gradient that opposes no old task's gradient.

    With the old tasks' gradients as the rows of A, that is g + Aᵀv, where v minimises
    ½ vᵀ(A Aᵀ + RIDGE I) v + (A g)ᵀ v subject to v ≥ `margin`. Unlike the paper's, a task's
    examples are a class-balanced random draw, made when it ends.

    Args:
        margin: Above 0, it favours steps that improve the old tasks.
        options: `examples_per_task`, and those of `Finetune`.
    """

    name = "gem"

    def __init__(self, margin: float = 0.5, **options: Any) -> None:
        super().__init__(**options)
        self.margin = checks.amount("margin", margin)

    def constrained_step(self, task: Task, trainer: Trainer) -> Step:
        return _Step(self, task)


def multipliers(gram: np.ndarray, products: np.ndarray, margin: float) -> np.ndarray:
    """Solves for v, given A Aᵀ and A g. Where g opposes no task, v is 0."""
    if not (np.isfinite(gram).all() and (products < 0).any()):
        return np.zeros(len(products), np.float32)
    values, vectors = np.linalg.eigh(gram.astype(np.float64))
    root = np.sqrt(np.maximum(values, 0) + RIDGE)[:, None] * vectors.T
    # With H = rootᵀ root and u = v - margin, the programme is least squares over u ≥ 0.
    target = -np.linalg.solve(root.T, products) - margin * root.sum(axis=1)
    return (scipy.optimize.nnls(root, target, maxiter=1000)[0] + margin).astype(np.float32)


class _Step(JointStep):
    allows_xla = False

    def __init__(self, method: GEM, task: Task) -> None:
        super().__init__(method.network, task.spec.index)
        self._episodes = [(tf.constant(x), tf.constant(y)) for x, y in method.episodes]
        self._margin = method.margin

    def gradients(self, batch: Batch) -> tuple[tf.Tensor, Gradients]:
        loss, new = whole_gradient(self, batch, batch.x, batch.y)
        old = tf.stack([_flat(whole_gradient(self, batch, x, y)[1]) for x, y in self._episodes])
        flat = _flat(new)
        problem = [tf.matmul(old, old, transpose_b=True), tf.linalg.matvec(old, flat)]
        v = tf.numpy_function(
            functools.partial(multipliers, margin=self._margin), problem, tf.float32, stateful=False
        )
        flat += (tf.reshape(v, [1, -1]) @ old)[0]
        shapes = [weight.shape for weight in self.trainable_variables]
        pieces = tf.split(flat, [int(np.prod(shape)) for shape in shapes])
        return loss, batch.part(list(map(tf.reshape, pieces, shapes)))


def _flat(gradients: Gradients) -> tf.Tensor:
    return tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], axis=0)
