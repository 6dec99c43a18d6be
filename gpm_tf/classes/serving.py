"""What a head adds to an export, in operations that TensorFlow Lite has built in."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import keras

from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
from gpm_tf.classes import exposure
from gpm_tf.classes.novelty import Novelty

if TYPE_CHECKING:
    from gpm_tf.classes.head import IncrementalHead


def endpoints(
    model: keras.Layer, head: IncrementalHead
) -> tuple[dict[str, Callable[..., Any]], dict[str, Any]]:
    """Returns functions of the model's inputs, and constants, by their names."""
    import tensorflow as tf

    head.check_current(model)
    state = head.learned()

    def run(*args: Any) -> tuple[Tensor, Tensor]:
        # A `tf.function` of the model's own would hide the head's input in another graph.
        with head.watched() as calls, backend.eagerly():
            model(*args, training=False)
        return calls[-1]

    def labels(*args: Any) -> Tensor:
        if head.multi_label:
            return run(*args)[1] >= 0.5
        # Keras' own argmax has a bitwise operation, which TensorFlow Lite lacks.
        return tf.gather(tf.constant(head.classes), tf.argmax(run(*args)[1], axis=-1))

    if not state.sums.columns:  # The head came from a preset.
        return {"labels": labels}, {"classes": head.classes}
    score = Novelty(state)
    constants: dict[str, Any] = {"classes": head.classes}

    def novelty(*args: Any) -> Tensor:
        return score(head.lifted(run(*args)[0]))

    if exposed := exposure.single_classes(state.sums, state.lift):
        warnings.warn(exposed, stacklevel=5)
    if state.solution.older_novelty:
        warnings.warn(
            "The export has no `novelty_threshold`. An earlier release set it, for a score that "
            "would give examples away. Call `head.calibrate` again, and then export.",
            stacklevel=5,
        )
    elif state.solution.threshold is not None:
        constants["novelty_threshold"] = state.solution.threshold
    return {"labels": labels, "novelty": novelty}, constants
