"""Pads batches to a few sizes, for a backend that compiles each operation anew for each shape."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.backend import backend, internals

# A size is rounded up to so many binary digits, which adds less than a quarter to it.
SIZE_DIGITS = 3


class BatchPadding:
    """Adds copies of a batch's last example, whose results the caller drops with `first_examples`.

    A batch is padded only where that cannot change the results of the other examples.

    Attributes:
        is_on: Whether it pads this model's batches.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.is_on = backend.compiles_operations and _keeps_examples_apart(model)

    def pad(self, batch: Any, previous: Any = None) -> Any:
        """Returns the batch at the next round size.

        It is no smaller than a `previous` batch whose examples have the same shapes. Longer
        sequences may come in smaller batches, to fit into RAM.
        """
        leaves = tree.flatten(batch)
        if not self.is_on or not all(map(backend.is_dense, leaves)):
            return batch
        size = leaves[0].shape[0]
        if any(leaf.shape[0] != size for leaf in leaves):
            return batch
        unit = 2 ** max(0, size.bit_length() - SIZE_DIGITS)
        padded_size = size + -size % unit
        if previous is not None and _example_shapes(previous) == _example_shapes(batch):
            padded_size = max(padded_size, tree.flatten(previous)[0].shape[0])
        if size == padded_size:
            return batch
        rows = np.minimum(np.arange(padded_size), size - 1)
        return tree.map_structure(
            lambda leaf: backend.to_tensor(backend.to_numpy(leaf)[rows]), batch
        )


def first_examples(values: Any, count: int) -> Any:
    """Cuts each array in a structure down to its first examples."""

    def cut(value: Any) -> Any:
        if not len(getattr(value, "shape", ())):
            return value
        if backend.compiles_operations and backend.is_dense(value):
            value = backend.to_numpy(value)  # A slice would be compiled for each count.
        return value[:count]

    return tree.map_structure(cut, values)


def _example_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(leaf.shape[1:]) for leaf in tree.flatten(batch)]


def _keeps_examples_apart(model: keras.Layer) -> bool:
    """Whether every tensor in the model has one row for each example, which no other one affects.

    That is known only for graphs of Keras' own layers. The user's code may do anything to a batch.
    """
    return takes_any_batch(model) and all(map(_is_plain, internals.all_layers(model)))


def _is_plain(layer: keras.Layer) -> bool:
    if isinstance(layer, keras.Model):
        nodes = internals.nodes_of(layer)
        return bool(nodes) and all(map(_keeps_the_batch_axis, nodes))
    is_built_in = type(layer).__module__.startswith("keras.src.layers.")
    return is_built_in and not isinstance(layer, keras.layers.Lambda)


def _keeps_the_batch_axis(node: Any) -> bool:
    has_batch_axis = all(tensor.shape[:1] == (None,) for tensor in node.outputs)
    return has_batch_axis and isinstance(node.operation, keras.Layer)
