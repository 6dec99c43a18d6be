"""Low-rank adaptation: a layer applies its weight plus scale · A B."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.sites import LowRank, Part, Site, is_coarse
from gpm_tf.core.backend import backend, internals


def with_lora(
    layer: Any,
    name: str,
    layout: Callable[[Any], Part],
    bias: keras.Variable | Part | None = None,
    lookup: bool = False,
) -> Site:
    """Returns the site of the weight `name`, which may be quantized or have LoRA factors."""
    weight, quantized = internals.base_weight(layer, name), bool(layer.quantization_mode)
    # Four-bit weights are packed in pairs, so only the unpacked tensor has the matrix's shape.
    kernel = layout(getattr(layer, name) if quantized else weight)
    kernel.variable = weight
    site = Site(name, kernel, bias, lookup)
    site.quantized, site.coarse = quantized, is_coarse(weight)
    if getattr(layer, "lora_enabled", False):
        down, up = (getattr(layer, f"lora_{name}_{factor}") for factor in "ab")
        site.lora = LowRank(layout(down), up, layer.lora_alpha / layer.lora_rank)
    return site


def factors_of(layer: Any) -> tuple[keras.Variable, keras.Variable, keras.Variable]:
    """Returns the weight of a layer with LoRA, and its A and B."""
    name = "embeddings" if hasattr(layer, "lora_embeddings_a") else "kernel"
    down, up = (getattr(layer, f"lora_{name}_{factor}") for factor in "ab")
    return internals.base_weight(layer, name), down, up


def mergeable_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers with LoRA factors, and refuses a model in which any is quantized."""
    layers = [one for one in internals.all_layers(model) if getattr(one, "lora_enabled", False)]
    if quantized := next((layer.name for layer in layers if layer.quantization_mode), None):
        raise ValueError(
            f"Merging would round away what the factors of quantized layers such as '{quantized}' "
            "have learned. Keep the factors, and train on with them: the memory protects their "
            "product."
        )
    return layers


def merged(layer: keras.Layer) -> np.ndarray:
    """Returns the layer's weight with the product of its factors added."""
    weight, down, up = map(backend.to_numpy, factors_of(layer))
    return weight + layer.lora_alpha / layer.lora_rank * (down @ up).reshape(weight.shape)


def values_for(layer: keras.Layer, twin: keras.Layer) -> dict[int, Any]:
    """Returns values by id under which `layer` has the weights of `twin`. Either may have LoRA."""
    given = internals.own_weights(twin)
    base = factors_of(twin)[0] if getattr(twin, "lora_enabled", False) else None
    values = {}
    for key, weight in internals.own_weights(layer).items():
        if "lora_" in key:
            values[id(weight)] = keras.ops.zeros(weight.shape, weight.dtype)
        elif given[key] is base:
            values[id(weight)] = keras.ops.convert_to_tensor(merged(twin), weight.dtype)
        else:
            values[id(weight)] = backend.read(given[key])
    return values


def restart(layer: keras.Layer) -> None:
    """Starts fresh factors. The weight seeds A, so that it is new, and the same on all workers."""
    weight, down, up = factors_of(layer)
    seed = zlib.crc32(backend.to_numpy(weight).tobytes()) >> 1
    down.assign(keras.initializers.HeUniform(seed)(down.shape, down.dtype))
    up.assign(np.zeros(up.shape))


def fold(layer: keras.Layer) -> None:
    """Adds the product of the factors to the weight, and starts fresh ones."""
    factors_of(layer)[0].assign(merged(layer))
    restart(layer)


def is_dead(layer: keras.Layer) -> bool:
    """Keras saves the factors merged into the weight, and loads two zeros, which cannot learn."""
    enabled = getattr(layer, "lora_enabled", False) and hasattr(layer, "lora_alpha")
    return enabled and not any(backend.to_numpy(one).any() for one in factors_of(layer)[1:])


def setup_of(backbone: keras.Layer) -> dict[str, Any] | None:
    """Returns what a KerasHub backbone's `enable_lora` has done, which its config does not hold."""
    if (rank := internals.lora_rank_of(backbone)) is None:
        return None
    layers = internals.all_layers(backbone)
    names = {layer.name for layer in layers if getattr(layer, "lora_enabled", False)}
    return {"rank": int(rank), "names": sorted(names), "trainable": [x.trainable for x in layers]}


def set_up(backbone: Any, setup: dict[str, Any]) -> None:
    """Undoes `setup_of`, on a backbone that was made from its config."""
    layers = internals.all_layers(backbone)
    if not any(getattr(layer, "lora_enabled", False) for layer in layers):
        backbone.enable_lora(setup["rank"], setup["names"])
        for layer, trainable in zip(layers, setup["trainable"], strict=True):
            if layer.trainable != trainable:
                layer.trainable = trainable


def trains_factors_alone(model: keras.Layer) -> bool:
    """Whether some of LoRA's factors train, and no other matrix does."""
    matrices = (one for one in model.trainable_weights if one.ndim > 1)
    return {one.name.startswith("lora_") for one in matrices} == {True}
