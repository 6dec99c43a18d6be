"""Finds where a task's stand-ins can enter a model, and proves that on real inputs."""

from __future__ import annotations

import json
from typing import Any

import keras
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.adapters.layers import is_stateful
from gpm_tf.core.anchored import answers
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Arrays, Leaf, Place
from gpm_tf.core.backend import backend, internals

# A sample has no room for enough examples of more numbers than this.
MAX_WIDTH = 2**20


class NoStandIns(Exception):
    """A task can have none. The message gives the cause and the fix."""


class Entrance:
    """Takes batches through a model's frozen layers, and gives what comes out of those.

    Args:
        chain: The model.
        layer: The first one that stand-ins must meet.

    Attributes:
        start: The stage where they enter.
    """

    def __init__(self, chain: Chain, layer: keras.Layer) -> None:
        self.chain = chain
        self.start = chain.start(layer) or 0
        self._layer = layer
        self._at_inputs = False

    def take(self, batch: Any) -> tuple[Place, Arrays]:
        """Returns what enters the stage for a batch of the model's inputs, and its description."""
        with backend.in_step(), internals.stateless_scope({}):
            values = self.chain.entering(batch, self.start)
        tensors = tree.flatten(values)
        if not all(map(_is_dense_numbers, tensors)):
            raise NoStandIns(
                f"the inputs of '{self._layer.name}' are not all dense numbers. Make them so "
                "before the model, or in the first layers of a Sequential or Functional one"
            )
        leaves = tuple(
            Leaf(tuple(tensor.shape[1:]), keras.backend.standardize_dtype(tensor.dtype))
            for tensor in tensors
        )
        structure = json.dumps(tree.pack_sequence_as(values, list(range(len(tensors)))))
        place = Place(str(id(self._layer)), leaves, structure, self._at_inputs)
        if place.width > MAX_WIDTH:
            raise NoStandIns(
                f"an example has over {MAX_WIDTH:,} numbers at '{self._layer.name}'. Freeze the "
                "layers up to one that takes fewer"
            )
        pairs = zip(map(backend.to_numpy, tensors), leaves, strict=True)
        return place, tuple(array.astype(leaf.storage, copy=False) for array, leaf in pairs)

    def prove(self, batch: Any, results: Any) -> None:
        """Makes stand-ins of a real batch, which must give the `results` that the model gave it.

        If they do not, something passes the stage unseen, and they enter at the model's inputs.
        """
        if is_stateful(self.chain.model) or self._reproduces(batch, results):
            return
        if self.start:
            self.start = 0
            self._at_inputs = True
            self.prove(batch, results)
            return
        raise NoStandIns(
            "the model gives other outputs for copies of its inputs than for those themselves. "
            "Pass all that it reads, such as a mask, as an input"
        )

    def _reproduces(self, batch: Any, results: Any) -> bool:
        """Whether copies of a batch give its results. A random model always passes."""
        place, arrays = self.take(batch)
        with backend.in_step(), internals.stateless_scope({}):
            actual = _scored(self.chain.outputs(place.nest(arrays), self.start, {}))
            if answers.agree(_scored(results), actual, self.chain):
                return True
            again = _scored(self.chain.outputs(place.nest(arrays), self.start, {}))
        return not answers.agree(actual, again, self.chain)


def _scored(results: Any) -> list[Any]:
    return list(filter(outputs.is_scored, tree.flatten(results)))


def _is_dense_numbers(value: Any) -> bool:
    return backend.is_dense(value) and ops.is_tensor(value) and "string" not in str(value.dtype)
