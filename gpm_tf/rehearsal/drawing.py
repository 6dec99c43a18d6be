"""Draws a batch from a pool, within a training step."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
from gpm_tf.rehearsal.pools import Pool


class _Seed(keras.random.SeedGenerator):
    """A seed that is computed in the step. It has no variable, which JAX would have to be given."""

    def __init__(self, step: Tensor, stream: Any) -> None:
        dtype = "uint32" if backend.stateless else "int32"
        # PyTorch adds the two numbers up, so streams must lie far apart.
        self._seed = ops.stack([ops.cast(step, dtype), ops.cast(stream, dtype) * 1_000_003])

    def next(self, ordered: bool = True) -> Tensor:
        return self._seed


class Drawer:
    """A pool as a step reads it. `hold` puts an array there."""

    def __init__(self, pool: Pool, hold: Callable[[np.ndarray], Any]) -> None:
        self.pool, self.share = pool, float(pool.shares.sum())
        self._arrays = {name: hold(array) for name, array in pool.arrays.items() if array.size}

    def __call__(self, count: Any, step: Tensor, stream: Any) -> Any:
        """Returns `count` inputs, which are the same for the same `step` and `stream`."""

        def random(draw: Callable[..., Tensor], number: int, *shape: Any) -> Tensor:
            return draw(shape, dtype="float32", seed=_Seed(step, 4 * stream + number))

        def of(name: str) -> Tensor:
            return ops.take(backend.read(self._arrays[name]), groups, axis=0)

        # Evenly spaced levels give each task, and each group, its share of every batch.
        levels = ops.arange(count, dtype="float32") + random(keras.random.uniform, 0, count)
        levels = levels * (self.share / ops.cast(count, "float32"))
        ends = ops.cumsum(backend.read(self._arrays["shares"]))[:-1]
        groups = ops.sum(ops.cast(levels[:, None] >= ends, "int32"), axis=1)
        rows = means = of("means")
        if self.pool.directions is not None:
            directions, (rest, low, high) = of("directions"), ops.unstack(of("margins"), 3, axis=1)
            along = random(keras.random.normal, 1, count, 1, self.pool.directions.shape[1])
            noise = random(keras.random.normal, 2, count, self.pool.means.shape[1])
            change = backend.matmul(along, directions, exact=False)[:, 0] + rest * noise
            rows = ops.clip(means + change, low, high)
        leaves, column = [], 0
        for leaf, span in self.pool.layout.spans():
            values = rows[:, span]
            if leaf.discrete:
                variances = ops.sum(directions[:, :, span] ** 2, axis=1) + rest[:, span] ** 2
                scores = ops.divide_no_nan(change[:, span], ops.sqrt(variances))
                values = _looked_up(of("tables")[:, column : column + leaf.size], scores)
                column += leaf.size
            if leaf.gaps:
                missing = random(keras.random.uniform, 3, count, self.pool.means.shape[1])
                values = ops.where((missing < of("gaps"))[:, span], np.nan, values)
            if leaf.padded:
                places = ops.cast(values == 0, "int32") * leaf.size + ops.arange(
                    leaf.size, dtype="int32"
                )
                values = ops.take_along_axis(values, ops.argsort(places, axis=1), axis=1)
            values = values if "float" in leaf.dtype else ops.round(values)
            leaves.append(ops.cast(ops.reshape(values, [-1, *leaf.shape]), leaf.dtype))
        return tree.map_structure(leaves.__getitem__, self.pool.layout.structure)


def _looked_up(tables: Tensor, scores: Tensor) -> Tensor:
    """Turns standard normal scores into categories, which so keep their order and correlation."""
    steps = tables.shape[2]
    places = ops.clip(ops.cast((1 + ops.erf(scores / 2**0.5)) * steps / 2, "int32"), 0, steps - 1)
    return ops.take_along_axis(tables, places[:, :, None], axis=2)[:, :, 0]
