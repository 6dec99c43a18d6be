"""Sums arrays over the workers of the `tf.distribute` strategy that a model lives in."""

from __future__ import annotations

import contextlib
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters import internals


def strategy_of(weight: keras.Variable) -> tf.distribute.Strategy | None:
    return getattr(internals.tf_variable(weight), "distribute_strategy", None)


def variable_beside(weight: keras.Variable, value: np.ndarray) -> tf.Variable:
    """Creates a non-trainable variable with a copy wherever `weight` has one."""
    strategy = None if tf.distribute.has_strategy() else strategy_of(weight)
    with tf.init_scope(), strategy.scope() if strategy else contextlib.nullcontext():
        return tf.Variable(value, trainable=False, name="gpm_basis")


class Workers:
    """With one worker, every method returns its argument."""

    def __init__(self, weight: keras.Variable) -> None:
        self._strategy: Any = strategy_of(weight) or tf.distribute.get_strategy()
        self._local = len(self._strategy.extended.worker_devices) if strategy_of(weight) else 0
        self.several = self._strategy.num_replicas_in_sync > self._local > 0

    def sum(self, array: Any) -> np.ndarray:
        return self._reduce(np.asarray(array, np.float64), self._local) if self.several else array

    def from_chief(self, array: np.ndarray) -> np.ndarray:
        """Returns the first worker's array, whose shape may differ from the others'."""
        if not self.several:
            return array
        everyone = self._strategy.num_replicas_in_sync
        shape = tuple(self._reduce(np.array(array.shape, np.float64), everyone).astype(int))
        own = array if array.shape == shape else np.zeros(shape, array.dtype)
        return self._reduce(own, everyone) if own.size else own

    def _reduce(self, array: np.ndarray, every: int) -> np.ndarray:
        """Sums the arrays of each `every`-th replica."""

        def value(context: Any) -> tf.Tensor:
            speaks = context.replica_id_in_sync_group % every == 0
            return tf.constant(array if speaks else np.zeros_like(array))

        values = self._strategy.experimental_distribute_values_from_function(value)
        return self._strategy.reduce("SUM", values, axis=None).numpy()
