"""Gates on a network's units, and which gates each weight lies between."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras


class Gate(keras.layers.Layer):
    """Multiplies each channel by its `opening`, which is 1 unless a value is substituted."""

    def build(self, input_shape: tuple[Any, ...]) -> None:
        self.opening = self.add_weight(
            shape=input_shape[-1:], initializer="ones", trainable=False, name="opening"
        )

    def call(self, inputs: Any) -> Any:
        return inputs * keras.ops.cast(self.opening, inputs.dtype)


def gates_around(body: keras.Model) -> Iterator[tuple[keras.Layer, str | None, str]]:
    """Yields each trainable layer, with the names of the nearest gates before and after it."""
    layers = {layer.name: layer for layer in body.layers}
    feeds = {id(layer.output): name for name, layer in layers.items()}
    sources: dict[str, list[str]] = {name: [] for name in layers}
    targets: dict[str, list[str]] = {name: [] for name in layers}
    for name, layer in layers.items():
        for tensor in keras.tree.flatten(layer.input):
            sources[name].append(feeds[id(tensor)])
            targets[feeds[id(tensor)]].append(name)

    def nearest(name: str, links: dict[str, list[str]]) -> Any:
        while links[name]:
            name = links[name][0]
            if isinstance(layers[name], Gate):
                return name
        return None

    for name, layer in layers.items():
        if layer.trainable_weights:
            yield layer, nearest(name, sources), nearest(name, targets)
