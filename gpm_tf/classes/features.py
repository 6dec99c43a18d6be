"""Runs a model up to its head, with today's weights or with earlier ones."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from gpm_tf.adapters.batches import take
from gpm_tf.classes.head import IncrementalHead


class _HiddenCallError(Exception):
    """The head did not run in the graph that is being traced."""


class Features:
    """A function from a batch to the head's input. It changes no weight.

    Args:
        model: A model that ends in `head`.
        head: Its head.
        values: Pairs of a weight and the value to use in its place.
    """

    def __init__(
        self,
        model: keras.Layer,
        head: IncrementalHead,
        values: Sequence[tuple[keras.Variable, np.ndarray]] = (),
    ) -> None:
        self._model, self._head = model, head
        self._scope = keras.StatelessScope(values) if values else contextlib.nullcontext()
        self._traced = tf.function(self._run, reduce_retracing=True, autograph=False)
        self._eager = model is head or getattr(model, "run_eagerly", False)

    def __call__(self, batch: Any) -> np.ndarray:
        if not self._eager:
            try:
                # A direct call would log a warning that each `learn_classes` traces anew.
                return self._traced.get_concrete_function(batch)(batch).numpy()
            except _HiddenCallError:  # The model has a `tf.function` of its own around the head.
                self._eager = True
        with _eagerly():
            return self._run(batch).numpy()

    def _run(self, batch: Any) -> tf.Tensor:
        with self._head.watched() as calls, self._scope:
            outputs = self._model(batch, training=False)
        if not tf.executing_eagerly():
            graph = tf.compat.v1.get_default_graph()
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
    if not model.built and isinstance(model, keras.Sequential) and isinstance(batch, tf.Tensor):
        model.build((None, *batch.shape[1:]))
    if not (model.built and head.built):
        with _eagerly(), head.watched():
            model(tree.map_structure(lambda leaf: take(leaf, slice(0, 1)), batch), training=False)


@contextlib.contextmanager
def _eagerly() -> Iterator[None]:
    before = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(before)
