"""Freezes again the layers that Keras thaws when it makes a model from its config.

Each layer's config says whether it trains. But a Functional model passes its own `trainable` on to
all of its layers, after it has made them.
"""

from __future__ import annotations

from typing import Any

import keras


def refreeze(model: keras.Layer, saved: dict[str, Any]) -> None:
    """Gives the layers of `model` the `trainable` of the serialised model `saved`.

    If that changes what trains, the model is compiled again, as its optimizer was built for more.
    """
    count = len(model.trainable_variables)
    _apply(model, saved["config"])
    if len(model.trainable_variables) != count and getattr(model, "compiled", False):
        model.compile_from_config(saved["compile_config"])


def _apply(layer: keras.Layer, config: dict[str, Any]) -> None:
    """Goes from the outside in, since setting a model's `trainable` sets that of its layers."""
    if layer.trainable != config.get("trainable", layer.trainable):
        layer.trainable = config["trainable"]
    children = {child.name: child for child in getattr(layer, "layers", ())}
    for entry in _serialised_layers(config):
        if (child := children.get(entry["config"].get("name"))) is not None:
            _apply(child, entry["config"])


def _serialised_layers(config: dict[str, Any]) -> list[dict[str, Any]]:
    """Returns a graph's list of layers, or those that a subclass has put into its config."""
    entries = []
    for value in config.values():
        entries += value if isinstance(value, list) else [value]
    return [
        entry
        for entry in entries
        if isinstance(entry, dict) and isinstance(entry.get("config"), dict)
    ]
