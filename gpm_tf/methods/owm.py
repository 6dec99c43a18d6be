"""Orthogonal Weights Modification (Zeng et al., Nature Machine Intelligence, 2019)."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.core.backend.tensorflow import outer_factors
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.parts import checks, kernels
from gpm_tf.training import Batch, Step
from gpm_tf.training.step import Gradients, cross_entropy


class OWM(Finetune):
    """Multiplies each layer's gradient by a matrix P that shrinks along every batch's mean input x.

    P starts as I, and each step takes P x xᵀ P / (alpha + xᵀ P x) from it; a convolution does so
    for every patch of x. Batch norm's scale and offset learn on the first task only. P is kept in
    float64, and a convolution's patches follow its own stride.

    Args:
        final_alpha: Within each task, alpha falls geometrically from 1 to this. One number, or
            one per layer.
        options: Those of `Finetune`.
    """

    name = "owm"

    def __init__(self, final_alpha: float | Sequence[float] = 1.0, **options: Any) -> None:
        super().__init__(**options)
        self.final_alpha = final_alpha

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.layers = kernels.kernel_layers(self.network.shared(), "OWM")
        alphas = checks.per_layer("final_alpha", self.final_alpha, len(self.layers))
        self.alphas = [checks.amount("final_alpha", alpha, zero=False) for alpha in alphas]
        # In float32, P soon stops being positive along the directions that it has nearly closed.
        self.projectors = [
            keras.Variable(
                np.eye(math.prod(layer.kernel.shape[:-1])), dtype="float64", trainable=False
            )
            for layer in self.layers
        ]

    def step(self, task: Task) -> Step:
        return _Step(self, task.spec.index)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "projectors": [p.numpy() for p in self.projectors]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        for projector, value in zip(self.projectors, state["projectors"], strict=True):
            projector.assign(value)

    def footprint(self) -> dict[str, int]:
        size = sum(math.prod(projector.shape) for projector in self.projectors)
        return {**super().footprint(), "projectors": size}


def shrunk(projector: tf.Tensor, rows: tf.Tensor, alpha: tf.Tensor) -> tf.Tensor:
    """Returns P after one update for each row. Woodbury's identity makes them all at once."""
    count, dim = rows.shape
    if count >= dim:
        gram = tf.matmul(rows, rows, transpose_a=True) / alpha
        return tf.linalg.solve(tf.eye(dim, dtype=rows.dtype) + projector @ gram, projector)
    k = rows @ projector
    inner = tf.matmul(k, rows, transpose_b=True) + alpha * tf.eye(count, dtype=rows.dtype)
    if count == 1:
        return projector - tf.transpose(k) * (k / inner)
    return projector - tf.matmul(k, tf.linalg.solve(inner, k), transpose_a=True)


class _Step(Step):
    def __init__(self, method: OWM, index: int) -> None:
        super().__init__(method.network.model(index), validating=method.network.validating)
        self._method, self._watched = method, kernels.with_inputs(self.model, method.layers)
        self._learning = method.network.learning(index)

    @property
    def trainable_variables(self) -> list[Any]:
        return self._learning

    @property
    def variables(self) -> list[Any]:
        return [*super().variables, *self._method.projectors]

    def gradients(self, batch: Batch) -> tuple[tf.Tensor, Gradients]:
        inputs: list[tf.Tensor] = []

        def compute() -> tf.Tensor:
            logits, *inputs[:] = self._watched(batch.x, training=True)
            return cross_entropy(batch.y, logits)

        loss, gradients = batch.differentiate(compute)
        means = [tf.reduce_mean(tf.cast(x, tf.float32), 0, keepdims=True) for x in inputs]
        means, method = batch.total(batch.part(means)), self._method
        progress = batch.step / (batch.epoch_steps * batch.epochs)
        for layer, mean, variable, alpha in zip(
            method.layers, means, method.projectors, method.alphas, strict=True
        ):
            rows = tf.cast(kernels.rows(layer, mean), tf.float64)
            projector = shrunk(tf.convert_to_tensor(variable), rows, alpha**progress)
            variable.assign(projector)
            place = kernels.position(layer.kernel, self.trainable_variables)
            gradients[place] = _times(projector, gradients[place])
        return loss, gradients


def _times(projector: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    if factors := outer_factors(gradient):  # P Xᵀ Δ, with the batch on the cheap side.
        inputs = tf.cast(tf.cast(factors[0], projector.dtype) @ projector, gradient.dtype)
        return tf.matmul(inputs, factors[1], transpose_a=True)
    product = projector @ tf.cast(kernels.matrix(gradient), projector.dtype)
    return tf.reshape(tf.cast(product, gradient.dtype), gradient.shape)
