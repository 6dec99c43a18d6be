"""KerasHub's conventions and layers, known by their names so that it need not be installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from gpm_tf.adapters.base import Adapter, Call
from gpm_tf.adapters.sites import Site
from gpm_tf.backend import backend


def has_preprocessor(model: keras.Layer) -> bool:
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def preprocessed(model: keras.Layer, inputs: Any) -> Any:
    """Sends raw strings or images through a task's preprocessor, as its `fit` does."""
    if not has_preprocessor(model):
        return inputs
    names = model.input if isinstance(model.input, Mapping) else None
    if names and isinstance(inputs, Mapping) and set(inputs) == set(names):
        return inputs  # They have been through it.
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0]


def padding_mask(batch: Any) -> np.ndarray | None:
    """Returns the mask that a batch brings as an input of its own, if it marks any padding."""
    if not isinstance(batch, Mapping) or "padding_mask" not in batch:
        return None
    mask = backend.to_numpy(batch["padding_mask"]).astype(bool)
    return None if mask.all() else mask


class PositionEmbeddingAdapter(Adapter):
    """A lookup table whose indices are the positions in a sequence."""

    def sites(self, layer: Any) -> list[Site]:
        return [Site("embeddings", layer.position_embeddings, lookup=True)]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        shape, positions = call.inputs.shape[:-1], call.arguments.get("positions")
        if positions is None:
            positions = int(call.arguments["start_index"]) + np.arange(shape[-1])
        yield (
            "embeddings",
            call.unpadded(np.broadcast_to(backend.to_numpy(positions), shape)).ravel(),
        )


ADAPTERS: dict[tuple[str, str], Adapter] = {
    ("keras_hub", "PositionEmbedding"): PositionEmbeddingAdapter()
}
