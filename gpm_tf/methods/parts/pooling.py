"""Batches that mix tasks, with each example scored by its own head."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.benchmarks import Examples
from gpm_tf.methods.network import Network
from gpm_tf.training import Step
from gpm_tf.training.step import cross_entropy


class Pooled(Examples):
    """Several sets of examples, one after another, each with a number added to its labels."""

    def __init__(self, parts: Sequence[Examples], offsets: Sequence[int]) -> None:
        self._parts, self._offsets = parts, offsets
        self._starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self._starts[-1])

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        owners = np.searchsorted(self._starts, indices, side="right") - 1
        xs, ys = [], []
        for owner in np.unique(owners):
            x, y = self._parts[owner].take(indices[owners == owner] - self._starts[owner])
            xs.append(x)
            ys.append(y + np.int32(self._offsets[owner]))
        back = np.argsort(np.argsort(owners, kind="stable"))
        return np.concatenate(xs)[back], np.concatenate(ys)[back]


class JointStep(Step):
    """Trains the body with the heads of all tasks up to `last`, and validates on `last`.

    Its labels number the classes of all heads together: add `network.offset(task)` to a task's.
    """

    def __init__(self, network: Network, last: int) -> None:
        models = {spec.head: network.model(spec.index) for spec in network.specs[: last + 1]}
        outputs = [model.output for model in models.values()]
        joint = keras.Model(network.body.input, keras.ops.concatenate(outputs, axis=1))
        super().__init__(joint, validating=network.validating)
        owners = np.repeat(np.arange(len(outputs)), [output.shape[-1] for output in outputs])
        self._owners = tf.constant(owners, tf.int32)
        self._current = network.model(last)

    def loss(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        own = tf.gather(self._owners, y)[:, None] == self._owners
        return cross_entropy(y, tf.where(own, self.model(x, training=True), -1e9))

    def predict(self, x: tf.Tensor) -> tf.Tensor:
        with self.validating():
            return self._current(x, training=False)
