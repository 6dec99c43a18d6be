"""Soft projection by the inverse covariance of the old inputs, and of the old tasks' errors."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf

from gpm_tf import Rule, ScaledRule
from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.gpm import GPM
from gpm_tf.methods.parts import checks, kernels
from gpm_tf.methods.parts.scaling import scale_gradients
from gpm_tf.methods.parts.substitution import call_with
from gpm_tf.training import Step, Trainer
from gpm_tf.training.step import cross_entropy


@dataclasses.dataclass(frozen=True)
class CovarianceRule(ScaledRule):
    """Multiplies each gradient by (I + C / alpha)⁻¹, so that no layer ever stops learning.

    C sums the second moments of the tasks' inputs, each scaled to a mean eigenvalue of 1. So the
    basis is C's eigenvectors, and an eigenvalue c has the importance c / (c + alpha). A stored
    memory keeps those importances, and the library would grow it on by `"sgp"`.
    """

    threshold: ClassVar[float] = 1.0
    alpha: Any = 0.1

    def grown(
        self, old: Any, moment: Any, threshold: float, cap: int | None, tasks: int = 1
    ) -> Any:
        span = Rule.grown(self, old, moment, threshold, cap)
        energy = moment.energy()
        scale = tasks * old.dim / self.alpha / np.where(energy > 0, energy, 1)
        odds = old.odds(span.basis.shape[-1])
        if span.lookup:
            odds += scale * moment.values * span.basis
            return dataclasses.replace(span, importance=odds / (1 + odds))
        basis = span.polish()
        inside = scale[:, None, None] * (basis.mT @ moment.times(basis))
        inside += odds[:, :, None] * np.eye(odds.shape[1])
        return span.along(inside)

    def get_config(self) -> dict[str, Any]:
        return ScaledRule().get_config()


class Covariance(GPM):
    """GPM with `CovarianceRule`, and optionally the same idea on each layer's outputs.

    The rule makes a change small where it would move old responses. `output_weight` also steers it
    to the outputs that old predictions depend on least: a hidden layer's gradient is multiplied
    from the right by (I + output_weight E)⁻¹. E is the mean over tasks of the second moment of the
    layer's errors, for labels drawn from the network's own predictions. E and that inverse are
    each scaled to a mean eigenvalue of 1.

    Args:
        alpha: See the rule.
        output_weight: Above 0, it stores a further out² numbers for each layer.
        options: Those of `GPM`.

    Attributes:
        errors: Each hidden layer's E.
    """

    name = "covariance"

    def __init__(
        self, alpha: float | Sequence[float] = 0.1, output_weight: float = 0, **options: Any
    ) -> None:
        super().__init__(**{"threshold": 1.0, **options})
        self.alpha, self.rule = alpha, CovarianceRule(alpha)
        self.output_weight = checks.amount("output_weight", output_weight)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        body = self.network.body
        layers = kernels.kernel_layers(body, "`output_weight`") if self.output_weight else []
        self._layers, self.kernels = layers, [layer.kernel for layer in layers]
        self.errors = [np.zeros((kernel.shape[-1],) * 2, np.float32) for kernel in self.kernels]

    def step(self, task: Task) -> Step:
        step = super().step(task)
        if task.spec.index:
            damped = [np.eye(len(e)) + self.output_weight * e for e in self.errors]
            inverses = [_scaled(np.linalg.inv(matrix)) for matrix in damped]
            scale_gradients(step, list(zip(self.kernels, inverses, strict=True)))
        return step

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        super().consolidate(task, trainer)
        if self.kernels:
            done = task.spec.index
            pairs = zip(self.errors, self._moments(task, trainer), strict=True)
            self.errors = [(done * old + _scaled(new)) / (done + 1) for old, new in pairs]

    def _moments(self, task: Task, trainer: Trainer) -> list[np.ndarray]:
        model, random = self.network.model(task.spec.index), trainer.random(task, 3)
        dense = [layer for layer in self._layers if isinstance(layer, keras.layers.Dense)]
        watched = keras.Model(model.input, [model.output, *(layer.output for layer in dense)])

        @tf.function(reduce_retracing=True, autograph=False)
        def add(sums: list[tf.Tensor], x: tf.Tensor, noise: tf.Tensor) -> list[tf.Tensor]:
            values = [tf.convert_to_tensor(kernel) for kernel in self.kernels]
            with tf.GradientTape() as tape, self.network.validating():
                tape.watch(values)
                substitutes = list(zip(self.kernels, values, strict=True))
                logits, *outputs = keras.tree.flatten(call_with(watched, substitutes, x, False))
                loss = cross_entropy(tf.argmax(tf.cast(logits, noise.dtype) + noise, 1), logits)
                loss *= tf.cast(tf.shape(x)[0], loss.dtype)
            # A convolution's gradient stands for its errors: it sums them, weighted by inputs.
            at_outputs = dict(zip(map(id, dense), outputs, strict=True))
            sources = [
                at_outputs.get(id(one), v) for one, v in zip(self._layers, values, strict=True)
            ]
            found = [tf.cast(errors, tf.float32) for errors in tape.gradient(loss, sources)]
            pairs = zip(sums, map(kernels.matrix, found), strict=True)
            return [total + tf.matmul(e, e, transpose_a=True) for total, e in pairs]

        chosen = random.permutation(len(task.train))[: np.max(self.examples)]
        sums = [tf.zeros_like(old) for old in self.errors]
        for batch in np.array_split(chosen, -(-len(chosen) // 64)):
            noise = random.gumbel(size=(len(batch), task.spec.classes)).astype(np.float32)
            sums = add(sums, task.train.take(batch)[0], noise)
        return [total.numpy() for total in sums]

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "errors": self.errors}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.errors = list(state["errors"])

    def footprint(self) -> dict[str, int]:
        return {**super().footprint(), "error_moments": sum(one.size for one in self.errors)}


def _scaled(matrix: np.ndarray) -> np.ndarray:
    """Returns it with a mean eigenvalue of 1, unless it is all zeros."""
    return (matrix / (np.trace(matrix) or 1) * len(matrix)).astype(np.float32)
