"""Variables and sums in the `tf.distribute` strategy that a model lives in."""

from __future__ import annotations

import concurrent.futures
import dataclasses
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.subspace import Factor, MatrixMemory, Subspace


def strategy_of(weight: keras.Variable) -> tf.distribute.Strategy | None:
    return getattr(internals.tf_variable(weight), "distribute_strategy", None)


def variable_beside(weight: keras.Variable, value: np.ndarray) -> tf.Variable:
    """Creates a non-trainable variable with a copy wherever `weight` has one."""
    strategy, own = strategy_of(weight), internals.tf_variable(weight)

    def create() -> tf.Variable:
        with strategy.scope() if strategy else tf.device(own.device):
            return tf.Variable(value, trainable=False, name="gpm_basis")

    # A new thread is outside the trace, and the replica, that this may be called from.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        return thread.submit(create).result()


class Workers:
    """With one worker, every method returns its argument."""

    def __init__(self, weight: keras.Variable) -> None:
        self._strategy: Any = strategy_of(weight) or tf.distribute.get_strategy()
        self._local = len(self._strategy.extended.worker_devices) if strategy_of(weight) else 0
        self.several = self._strategy.num_replicas_in_sync > self._local > 0

    def sum(self, array: Any) -> np.ndarray:
        return self._reduce(np.asarray(array, np.float64), self._local) if self.several else array

    def agreed(self, matrix: MatrixMemory) -> MatrixMemory:
        """Returns the first worker's result. Rounding may differ, and workers would drift apart."""
        if not self.several:
            return matrix

        def each(*arrays: np.ndarray | None) -> list[Any]:
            return [None if array is None else self.from_chief(array) for array in arrays]

        subspace, curvature = matrix.subspace, matrix.curvature
        if curvature:
            sides = curvature.inputs, curvature.outputs
            inputs, outputs = (Factor(*each(one.vectors, one.values, one.rest)) for one in sides)
            curvature = dataclasses.replace(curvature, inputs=inputs, outputs=outputs)
        subspace = Subspace(*each(subspace.basis, subspace.importance))
        return dataclasses.replace(matrix, subspace=subspace, curvature=curvature)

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
