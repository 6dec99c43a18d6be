"""Freezes again the layers that come back thawed when Keras makes a model from its config.

A Functional model passes its own `trainable` on to all of its layers. The config of a subclassed
model, or of a KerasHub backbone, does not hold their flags at all.
"""

from __future__ import annotations

import keras

from gpm_tf.core.adapters.layers import SKIPPED
from gpm_tf.core.backend import internals
from gpm_tf.core.memory.state import Layers


def flags_of(model: keras.Layer) -> list[bool]:
    """Returns the `trainable` of the model and of each layer within it."""
    return [bool(layer.trainable) for layer in internals.all_layers(model)]


def guess_flags(model: keras.Layer, layers: Layers) -> list[bool]:
    """Guesses the flags that a file lacks: what `include="trainable"` passed over was frozen."""
    skipped = {key for key, bound in layers.items() if SKIPPED in bound.memory.free.values()}
    return [layer.trainable and id(layer) not in skipped for layer in internals.all_layers(model)]


def restore(model: keras.Layer, flags: list[bool]) -> None:
    """Sets flags from `flags_of`, and compiles the model again if other weights now train."""
    layers = internals.all_layers(model)
    if len(layers) != len(flags):
        return  # Its constructor has made another model, whose weights will not load either.
    trained = set(map(id, model.trainable_variables))
    for layer, trainable in zip(layers, flags, strict=True):  # A parent comes before its children.
        if layer.trainable != trainable:
            layer.trainable = trainable
    if set(map(id, model.trainable_variables)) != trained and getattr(model, "compiled", False):
        model.compile_from_config(model.get_compile_config())
