"""Additive Parameter Decomposition (Yoon et al., ICLR 2020)."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import scipy.cluster.vq
import tensorflow as tf

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.parts import checks, kernels
from gpm_tf.methods.parts.substitution import PerTask, Substitutes, call_with, variable
from gpm_tf.training import Step, Trainer
from gpm_tf.training.step import cross_entropy


class APD(PerTask):
    """Task t's kernel is shared * sigmoid(mask_t) + own_t, with a sparse own_t.

    Earlier tasks' own parts keep training, to cancel the drift of the shared one. From time to
    time, tasks are clustered, and what a cluster agrees on moves to a frozen tensor for the group.

    Unlike the paper's, it has no biases, chooses among the last five epochs by validation loss and
    not accuracy, and starts each k-means afresh.

    Args:
        l1: The weight of ‖own‖₁. Entries no larger than this are dropped for testing and counting.
        drift: The weight of ½ ‖change of an earlier task's kernel‖².
        decay: The weight of ½ ‖own_t‖² + ½ ‖mask_t‖², and on the first task of ½ ‖shared‖².
        cluster_every: The tasks between clusterings. Each one has two more clusters.
        cluster_range: An entry moves to the group if its members' values span at most this.
        options: Those of `Finetune`.

    Attributes:
        masks: By task and layer.
        own: Likewise.
        groups: By layer, the frozen tensors.
        group_of: By task and layer, an index into them, or `None`.
    """

    name = "apd"

    def __init__(
        self,
        l1: float = 6e-4,
        drift: float = 100,
        decay: float = 1e-4,
        cluster_every: int = 5,
        cluster_range: float = 0.01,
        **options: Any,
    ) -> None:
        super().__init__(**options)
        self.l1, self.drift = checks.amount("l1", l1), checks.amount("drift", drift)
        self.decay = checks.amount("decay", decay)
        self.cluster_every = checks.count("cluster_every", cluster_every, 3)
        self.cluster_range = checks.amount("cluster_range", cluster_range)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        checks.own_heads("APD", specs)
        super().build(architecture, specs, seed)
        self.shared = [layer.kernel for layer in kernels.kernel_layers(self.network.body, "APD")]
        self.masks: list[list[keras.Variable]] = []
        self.own: list[list[keras.Variable]] = []
        self.groups: list[list[keras.Variable]] = [[] for _ in self.shared]
        self.group_of: list[list[int | None]] = []

    def _group(self, index: int, layer: int) -> list[keras.Variable]:
        group = self.group_of[index][layer]
        return [] if group is None else [self.groups[layer][group]]

    def _pruned(self, part: Any) -> tf.Tensor:
        return tf.where(tf.abs(part) > self.l1, part, 0.0)

    def kernel(self, index: int, layer: int, pruned: bool = False, grouped: bool = True) -> Any:
        parts = [self.own[index][layer], *(self._group(index, layer) if grouped else ())]
        shared = tf.convert_to_tensor(self.shared[layer]) * tf.sigmoid(self.masks[index][layer])
        return sum(map(self._pruned if pruned else tf.convert_to_tensor, parts), shared)

    def substitutes(self, index: int, pruned: bool = True) -> Substitutes:
        return [(w, self.kernel(index, layer, pruned)) for layer, w in enumerate(self.shared)]

    def reads(self, index: int) -> list[keras.Variable]:
        groups = [one for layer in range(len(self.shared)) for one in self._group(index, layer)]
        return [*self.masks[index], *self.own[index], *groups]

    def step(self, task: Task) -> Step:
        self.masks.append([variable(np.zeros(weight.shape[-1])) for weight in self.shared])
        self.own.append([variable(weight.numpy()) for weight in self.shared])
        self.group_of.append([None] * len(self.shared))
        return _Step(self, task.spec.index)

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        rounds, waiting = divmod(len(self.own), self.cluster_every)
        if not waiting:
            with self.moving_statistics(task, trainer):  # Grouping changes each task's kernels.
                self._regroup(task, trainer, rounds)

    def _regroup(self, task: Task, trainer: Trainer, rounds: int) -> None:
        for layer in range(len(self.shared)):
            parts = np.stack([own[layer].numpy() for own in self.own])
            for index, part in enumerate(parts):
                part += sum(group.numpy() for group in self._group(index, layer))
            found = _clusters(parts, 2 * rounds, trainer.random(task, 2, layer))
            labels, self.groups[layer] = np.array(trainer.cluster.agreed(found)), []
            for label in np.unique(labels):
                members, group = np.flatnonzero(labels == label), None
                if len(members) > 1:
                    low, high = parts[members].min(axis=0), parts[members].max(axis=0)
                    agreed, group = high - low <= self.cluster_range, len(self.groups[layer])
                    self.groups[layer].append(variable(agreed * (low + high) / 2, trainable=False))
                    parts[members] *= ~agreed
                for index in members.tolist():
                    self.group_of[index][layer] = group
                    self.own[index][layer].assign(parts[index])

    def get_state(self) -> dict[str, Any]:
        values = {"masks": self.masks, "own": self.own, "groups": self.groups}
        arrays = keras.tree.map_structure(lambda one: one.numpy(), values)
        return {**super().get_state(), **arrays, "group_of": [list(row) for row in self.group_of]}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.masks, self.own = keras.tree.map_structure(variable, (state["masks"], state["own"]))
        self.groups = keras.tree.map_structure(lambda a: variable(a, False), state["groups"])
        self.group_of = [list(row) for row in state["group_of"]]

    def footprint(self) -> dict[str, int]:
        parts = keras.tree.flatten([self.own, self.groups])
        sparse = sum(int(np.count_nonzero(self._pruned(part))) for part in parts)
        masks = sum(mask.shape[0] for mask in keras.tree.flatten(self.masks))
        return {**super().footprint(), "added_weights": sparse + masks}


def _clusters(parts: np.ndarray, count: int, random: np.random.RandomState) -> np.ndarray:
    """Runs k-means on points in few dimensions that lie as far apart as the tensors do."""
    flat = parts.reshape(len(parts), -1)
    energies, vectors = np.linalg.eigh((flat @ flat.T).astype(np.float64))
    points = vectors * np.sqrt(np.maximum(energies, 0))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # An empty cluster does no harm.
        return scipy.cluster.vq.kmeans2(points, count, 30, minit="++", seed=random)[1]


class _Step(Step):
    fuses_update = True

    def __init__(self, method: APD, index: int) -> None:
        super().__init__(method.network.model(index), validating=method.network.validating)
        self._method, self._index = method, index
        self._further = [*method.masks[index], *keras.tree.flatten(method.own)]
        self._learning = method.network.learning(index)
        self._targets = {
            (earlier, layer): method.kernel(earlier, layer, grouped=False)
            for earlier in range(index)
            for layer in range(len(method.shared))
        }

    @property
    def trainable_variables(self) -> list[Any]:
        return [*self._learning, *self._further]

    @property
    def variables(self) -> list[Any]:
        return [*super().variables, *self._further]

    def loss(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        substitutes = self._method.substitutes(self._index, pruned=False)
        return cross_entropy(y, call_with(self.model, substitutes, x, True))

    def penalty(self) -> tf.Tensor:
        method, index = self._method, self._index
        decayed = [*method.own[index], *method.masks[index], *([] if index else method.shared)]
        terms = [method.decay * tf.nn.l2_loss(weight) for weight in decayed]
        terms += [method.l1 * tf.reduce_sum(tf.abs(own)) for own in keras.tree.flatten(method.own)]
        for place, target in self._targets.items():
            change = method.kernel(*place, grouped=False) - target
            terms.append(method.drift * tf.nn.l2_loss(change))
        return tf.add_n(terms)

    def predict(self, x: Any) -> tf.Tensor:
        with self.validating():
            return call_with(self.model, self._method.substitutes(self._index), x, False)
