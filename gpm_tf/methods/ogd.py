"""Orthogonal Gradient Descent (Farajtabar et al., AISTATS 2020), on the true class's logit."""

from __future__ import annotations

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
from gpm_tf.training import Batch, Step, Trainer
from gpm_tf.training.step import Gradients

# Combinations of the stored gradients with less than this share of the largest energy are rounding.
NOISE = 1e-10


class OGD(Finetune):
    """Steps along g - S Sᵀ g, where S spans the gradients of some old examples' true logits.

    One example's gradient in a dense layer is x δᵀ, so x and δ are stored in its place. That gives
    the same projection from 1,194 numbers a gradient on the paper's MLP, rather than 89,400.

    Args:
        gradients_per_task: The random examples whose gradients are kept.
        options: Those of `Finetune`.
    """

    name = "ogd"

    def __init__(self, gradients_per_task: int = 200, **options: Any) -> None:
        super().__init__(**options)
        self.gradients_per_task = checks.count("gradients_per_task", gradients_per_task)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.layers = kernels.kernel_layers(self.network.shared(), "OGD")
        if self.network.norms or not all(len(layer.input.shape) == 2 for layer in self.layers):
            raise ValueError(
                "OGD runs on MLP alone: in a convolutional network each stored gradient is as "
                "large as the network. Bind Experiment.architecture=@architectures.MLP."
            )
        self.factors = [
            [np.zeros((0, size), np.float32) for size in layer.kernel.shape]
            for layer in self.layers
        ]

    def step(self, task: Task) -> Step:
        model = self.network.model(task.spec.index)
        return _Step(model, self.layers, self.factors) if task.spec.index else Step(model)

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        chosen = trainer.random(task, 1).permutation(len(task.train))[: self.gradients_per_task]
        x, y = task.train.take(chosen)
        model = self.network.model(task.spec.index)
        wanted = [[layer.input, layer.output] for layer in self.layers]
        with tf.GradientTape() as tape:
            logits, seen = keras.Model(model.input, [model.output, wanted])(x)
            true_logits = tf.gather(logits, y, batch_dims=1)
        errors = tape.gradient(true_logits, [outputs for _, outputs in seen])
        for stored, (inputs, _), error in zip(self.factors, seen, errors, strict=True):
            new = (np.asarray(factor, np.float32) for factor in (inputs, error))
            stored[:] = [np.concatenate(pair) for pair in zip(stored, new, strict=True)]

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "factors": [list(pair) for pair in self.factors]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.factors = [list(pair) for pair in state["factors"]]

    def footprint(self) -> dict[str, int]:
        size = sum(factor.size for pair in self.factors for factor in pair)
        return {**super().footprint(), "gradients": size}


class _Step(Step):
    def __init__(self, model: keras.Model, layers: list[Any], factors: list[Any]) -> None:
        super().__init__(model)
        self._places = [kernels.position(one.kernel, self.trainable_variables) for one in layers]
        self._factors = [(tf.constant(x), tf.constant(errors)) for x, errors in factors]
        exact = [[factor.astype(np.float64) for factor in pair] for pair in factors]
        energies, vectors = np.linalg.eigh(sum((x @ x.T) * (d @ d.T) for x, d in exact))
        kept = energies > NOISE * energies[-1]
        # The stored gradients times this matrix are S.
        self._to_basis = tf.constant(vectors[:, kept] / np.sqrt(energies[kept]), tf.float32)

    def gradients(self, batch: Batch) -> tuple[tf.Tensor, Gradients]:
        loss, gradients = super().gradients(batch)
        layers = list(zip(self._places, self._factors, strict=True))
        products = tf.add_n([_products(x, d, gradients[i]) for i, (x, d) in layers])
        inside = products[None] @ self._to_basis
        weights = tf.matmul(self._to_basis, inside, transpose_b=True)
        for i, (x, d) in layers:
            gradients[i] -= tf.matmul(x, weights * d, transpose_a=True)
        return loss, gradients


def _products(inputs: tf.Tensor, errors: tf.Tensor, gradient: tf.Tensor) -> tf.Tensor:
    """Returns the inner product of `gradient` with each stored x δᵀ."""
    if factors := outer_factors(gradient):
        left, right = (
            tf.matmul(a, b, False, True) for a, b in zip((inputs, errors), factors, strict=True)
        )
        return tf.reduce_sum(left * right, 1)
    return tf.reduce_sum(inputs @ gradient * errors, 1)
