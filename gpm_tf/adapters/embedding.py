"""Embeddings: the inputs are one-hot, so the memory is a set of rows."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.adapters.base import Adapter, Call
from gpm_tf.adapters.lora import with_lora
from gpm_tf.adapters.sites import Part, Site
from gpm_tf.backend import backend


class EmbeddingAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        return [with_lora(layer, "embeddings", Part, lookup=True)]

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        if layer.mask_zero:
            return backend.to_numpy(arguments["inputs"]) != 0
        return super().mask(layer, arguments)

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        yield "embeddings", call.unpadded(call.inputs).ravel()


class ReversibleEmbeddingAdapter(EmbeddingAdapter):
    def sites(self, layer: Any) -> list[Site]:
        if layer.tie_weights:
            return super().sites(layer)
        return [*super().sites(layer), Site("reverse_embeddings", layer.reverse_embeddings)]

    def covers(self, layer: Any, arguments: dict[str, Any]) -> bool:
        return not (layer.tie_weights and arguments["reverse"])

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        if arguments["reverse"]:
            return Adapter.mask(self, layer, arguments)
        return super().mask(layer, arguments)

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        if call.arguments["reverse"]:
            yield "reverse_embeddings", call.unpadded(call.inputs).reshape(-1, layer.output_dim)
        else:
            yield from super().rows(layer, call)


ADAPTERS = {
    keras.layers.Embedding: EmbeddingAdapter(),
    keras.layers.ReversibleEmbedding: ReversibleEmbeddingAdapter(),
}
