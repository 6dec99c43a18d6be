"""Hard Attention to the Task (Serrà et al., ICML 2018)."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.network import Network
from gpm_tf.methods.parts import checks, kernels
from gpm_tf.methods.parts.gates import Gate, gates_around
from gpm_tf.methods.parts.masking import MaskedStep
from gpm_tf.methods.parts.substitution import PerTask, Substitutes, call_with, variable
from gpm_tf.training import Batch, Step
from gpm_tf.training.step import Gradients, cross_entropy

MAX_EMBEDDING, MAX_COSH_INPUT = 6.0, 50.0


class HAT(PerTask):
    """Each task learns a gate on every unit, and weights between units in use stop changing.

    A gate is sigmoid(s e), with an embedding e per task. Within each epoch s rises linearly from
    1 / `max_sharpness` to `max_sharpness`, where it stays for testing.

    Unlike the paper's, the mask multiplies the weights' change and not the gradient, which is right
    under Adam too. Batch norm's scale and offset are masked with their unit. In ResNet18 a gate
    follows every ReLU. The schedule is the benchmark's.

    Args:
        max_sharpness: The largest s.
        sparsity: The weight of a penalty on the share of the free units that a task opens.
        options: Those of `Finetune`.
    """

    name = "hat"

    def __init__(self, max_sharpness: float = 400, sparsity: float = 0.75, **options: Any) -> None:
        super().__init__(**options)
        self.max_sharpness = checks.amount("max_sharpness", max_sharpness, zero=False)
        self.sparsity = checks.amount("sparsity", sparsity)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        checks.own_heads("HAT", specs)
        self.gates: list[Gate] = []

        def tap(block: int, x: Any) -> Any:
            self.gates.append(Gate(name=f"gate{len(self.gates) + 1}"))
            return self.gates[-1](x)

        self.network = Network(architecture, specs, seed, self.statistics, tap=tap)
        self.embeddings: list[list[keras.Variable]] = []

    def opened(self, index: int, sharpness: Any) -> Substitutes:
        pairs = zip(self.gates, self.embeddings[index], strict=True)
        return [
            (gate.opening, tf.sigmoid(sharpness * tf.convert_to_tensor(e))) for gate, e in pairs
        ]

    def substitutes(self, index: int) -> Substitutes:
        return self.opened(index, self.max_sharpness)

    def reads(self, index: int) -> list[keras.Variable]:
        return self.embeddings[index]

    def step(self, task: Task) -> Step:
        index = task.spec.index
        random = np.random.RandomState(self.network.seed_for(index))
        self.embeddings.append([variable(random.normal(size=g.opening.shape)) for g in self.gates])
        used = {gate.name: np.zeros(gate.opening.shape, np.float32) for gate in self.gates}
        for earlier in range(index):
            for gate, (_, opening) in zip(self.gates, self.substitutes(earlier), strict=True):
                used[gate.name] = np.maximum(used[gate.name], opening)
        masks = []
        for layer, before, after in gates_around(self.network.body):
            for weight in layer.trainable_weights:
                held = used[after]
                if before is not None and len(weight.shape) > 1:
                    # A flattened map repeats the channels at each position.
                    inputs = np.resize(used[before], weight.shape[-2])
                    held = np.minimum(inputs[:, None], held)
                masks.append((weight, 1 - held))
        return _Step(self, index, masks, [1 - opening for opening in used.values()])

    def get_state(self) -> dict[str, Any]:
        embeddings = [[e.numpy() for e in own] for own in self.embeddings]
        return {**super().get_state(), "embeddings": embeddings}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.embeddings = [list(map(variable, own)) for own in state["embeddings"]]

    def footprint(self) -> dict[str, int]:
        units = sum(math.prod(gate.opening.shape) for gate in self.gates)
        counts = super().footprint()
        counts["weights"] -= units
        return {**counts, "added_weights": units * len(self.embeddings)}


class _Step(MaskedStep):
    def __init__(self, method: HAT, index: int, masks: list[Any], free: list[np.ndarray]) -> None:
        super().__init__(method.network.model(index), masks, validating=method.network.validating)
        self._method, self._index, self._embeddings = method, index, method.embeddings[index]
        total = max(sum(float(units.sum()) for units in free), 1e-6)
        self._prices = [tf.constant(method.sparsity * units / total) for units in free]

    @property
    def trainable_variables(self) -> list[Any]:
        return [*super().trainable_variables, *self._embeddings]

    @property
    def variables(self) -> list[Any]:
        return [*super().variables, *self._embeddings]

    def gradients(self, batch: Batch) -> tuple[tf.Tensor, Gradients]:
        most = self._method.max_sharpness
        done = tf.cast(batch.step % batch.epoch_steps / batch.epoch_steps, tf.float32)
        sharpness = 1 / most + (most - 1 / most) * done

        def compute() -> tf.Tensor:
            gates = self._method.opened(self._index, sharpness)
            costs = [tf.reduce_sum(a * p) for (_, a), p in zip(gates, self._prices, strict=True)]
            return cross_entropy(batch.y, call_with(self.model, gates, batch.x, True)) + sum(costs)

        loss, gradients = batch.differentiate(compute)
        for embedding in self._embeddings:  # Makes up for the sigmoid's changing slope.
            e = tf.convert_to_tensor(embedding)
            sharp = tf.cosh(tf.clip_by_value(sharpness * e, -MAX_COSH_INPUT, MAX_COSH_INPUT))
            place = kernels.position(embedding, self.trainable_variables)
            gradients[place] *= most / sharpness * (sharp + 1) / (tf.cosh(e) + 1)
        return loss, gradients

    def update(self, apply: Callable[[], None]) -> None:
        super().update(apply)
        for embedding in self._embeddings:
            embedding.assign(tf.clip_by_value(embedding, -MAX_EMBEDDING, MAX_EMBEDDING))

    def predict(self, x: Any) -> tf.Tensor:
        with self.validating():
            return call_with(self.model, self._method.substitutes(self._index), x, False)
