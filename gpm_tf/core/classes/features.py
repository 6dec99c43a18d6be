"""Runs a model up to its head, and returns the features that the head is given."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import numpy as np
from keras import tree

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.recording.batches import take

# Pairs of a weight and the value to use in its place.
WeightValues: TypeAlias = Sequence[tuple[keras.Variable, np.ndarray]]


class _HiddenCallError(Exception):
    """The head did not run in the graph that is being traced."""


class FeatureExtractor:
    """A function from a batch to the head's input. It changes no weight.

    Args:
        model: A model that ends in `head`.
        head: Its head.
        values: Those of some weights, for this function alone.
    """

    def __init__(self, model: keras.Layer, head: keras.Layer, values: WeightValues = ()) -> None:
        self._model = model
        self._head = head
        self._scope = keras.StatelessScope(values) if values else contextlib.nullcontext()
        self._traced = backend.compiled(self._run)
        self._is_eager = model is head or getattr(model, "run_eagerly", False)

    def __call__(self, batch: Any) -> np.ndarray:
        if not self._is_eager:
            try:
                return backend.to_numpy(self._traced(batch))
            except _HiddenCallError:  # The model has a `tf.function` of its own around the head.
                self._is_eager = True
        with backend.eagerly():
            return backend.to_numpy(self._run(batch))

    def _run(self, batch: Any) -> Tensor:
        with self._head.watch_calls() as calls, self._scope:
            outputs = self._model(batch, training=False)
        if graph := getattr(tree.flatten(batch)[0], "graph", None):  # TensorFlow is tracing.
            calls = [(features, answer) for features, answer in calls if answer.graph is graph]
            if not calls:
                raise _HiddenCallError
        final_features = [
            features
            for features, answer in calls
            if any(answer is output for output in tree.flatten(outputs))
        ]
        if len(final_features) != 1:
            raise ValueError(
                f"Model '{self._model.name}' must end in its IncrementalHead, and call it once. "
                "Remove what follows the head: it gives probabilities already."
            )
        return final_features[0]


def build_model(model: keras.Layer, head: keras.Layer, batch: Any) -> None:
    """Builds a model that has not run yet, without tying it to this batch's size."""
    if not model.built and isinstance(model, keras.Sequential) and keras.ops.is_tensor(batch):
        model.build((None, *batch.shape[1:]))
    if not (model.built and head.built):
        with backend.eagerly(), head.watch_calls():
            model(tree.map_structure(lambda leaf: take(leaf, slice(0, 1)), batch), training=False)
