"""The endpoints and constants that a head adds to an exported SavedModel."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import Any

import keras

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.classes import exposure
from gpm_tf.core.classes.novelty import Novelty


def make_endpoints(
    model: keras.Layer, head: keras.Layer
) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """Returns functions of the model's inputs, and constants, by their names."""
    import tensorflow as tf

    head.check_current(model)
    state = head.learned()

    def run_model(*args: Any) -> tuple[Tensor, Tensor]:
        # A `tf.function` of the model's own would hide the head's input in another graph.
        with head.watch_calls() as calls, backend.eagerly():
            model(*args, training=False)
        return calls[-1]

    def labels(*args: Any) -> Tensor:
        _, probabilities = run_model(*args)
        if head.multi_label:
            return probabilities >= 0.5
        # Keras' own argmax has a bitwise operation, which TensorFlow Lite lacks.
        return tf.gather(tf.constant(head.classes), tf.argmax(probabilities, axis=-1))

    constants: dict[str, Any] = {"classes": head.classes}
    if not state.sums.columns:  # The head came from a preset.
        return {"labels": labels}, constants
    score = Novelty(state)

    def novelty(*args: Any) -> Tensor:
        features, _ = run_model(*args)
        return score(head.lift_features(features))

    if warning := exposure.describe_single_classes(state.sums, state.lift):
        warnings.warn(warning, stacklevel=5)
    if state.solution.older_novelty:
        warnings.warn(
            "The export has no `novelty_threshold`. An earlier release set it, for a score that "
            "would give examples away. Call `head.calibrate` again, and then export.",
            stacklevel=5,
        )
    elif state.solution.threshold is not None:
        constants["novelty_threshold"] = state.solution.threshold
    return {"labels": labels, "novelty": novelty}, constants
