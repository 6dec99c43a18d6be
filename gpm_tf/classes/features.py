"""Runs a model up to its head, with today's weights or with earlier ones."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import keras
import numpy as np
from keras import tree

from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
from gpm_tf.recording.batches import take

if TYPE_CHECKING:
    from gpm_tf.classes.head import IncrementalHead

# Pairs of a weight and the value to use in its place.
Values: TypeAlias = Sequence[tuple[keras.Variable, np.ndarray]]


class _HiddenCallError(Exception):
    """The head did not run in the graph that is being traced."""


class Features:
    """A function from a batch to the head's input. It changes no weight.

    Args:
        model: A model that ends in `head`.
        head: Its head.
        values: Those of some weights, for this function alone.
    """

    def __init__(self, model: keras.Layer, head: IncrementalHead, values: Values = ()) -> None:
        self._model, self._head = model, head
        self._scope = keras.StatelessScope(values) if values else contextlib.nullcontext()
        self._traced = backend.compiled(self._run)
        self._eager = model is head or getattr(model, "run_eagerly", False)

    def __call__(self, batch: Any) -> np.ndarray:
        if not self._eager:
            try:
                return backend.to_numpy(self._traced(batch))
            except _HiddenCallError:  # The model has a `tf.function` of its own around the head.
                self._eager = True
        with backend.eagerly():
            return backend.to_numpy(self._run(batch))

    def _run(self, batch: Any) -> Tensor:
        with self._head.watched() as calls, self._scope:
            outputs = self._model(batch, training=False)
        if graph := getattr(tree.flatten(batch)[0], "graph", None):  # TensorFlow is tracing.
            calls = [call for call in calls if call[1].graph is graph]
            if not calls:
                raise _HiddenCallError
        ends = [x for x, output in calls if any(output is one for one in tree.flatten(outputs))]
        if len(ends) != 1:
            raise ValueError(
                f"Model '{self._model.name}' must end in its IncrementalHead, and call it once. "
                "Remove what follows the head: it gives probabilities already."
            )
        return ends[0]


def build(model: keras.Layer, head: IncrementalHead, batch: Any) -> None:
    """Builds a model that has not run yet, without tying it to this batch's size."""
    if not model.built and isinstance(model, keras.Sequential) and keras.ops.is_tensor(batch):
        model.build((None, *batch.shape[1:]))
    if not (model.built and head.built):
        with backend.eagerly(), head.watched():
            model(tree.map_structure(lambda leaf: take(leaf, slice(0, 1)), batch), training=False)
