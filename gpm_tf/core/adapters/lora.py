"""Low-rank adaptation: a layer applies its weight plus scale · A B."""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.sites import LowRank, Part, Site, is_coarse
from gpm_tf.core.backend import backend, internals


def _has_lora(layer: keras.Layer) -> bool:
    return getattr(layer, "lora_enabled", False)


def make_site(
    layer: Any,
    name: str,
    layout: Callable[[Any], Part],
    bias: keras.Variable | Part | None = None,
    lookup: bool = False,
) -> Site:
    """Returns the site of the weight `name`, which may be quantized or have LoRA factors."""
    weight = internals.base_weight(layer, name)
    quantized = bool(layer.quantization_mode)
    # Four-bit weights are packed in pairs, so only the unpacked tensor has the matrix's shape.
    unpacked = getattr(layer, name) if quantized else weight
    kernel = layout(unpacked)
    kernel.variable = weight
    site = Site(name, kernel, bias, lookup)
    site.quantized = quantized
    site.coarse = is_coarse(weight)
    if _has_lora(layer):
        down = getattr(layer, f"lora_{name}_a")
        up = getattr(layer, f"lora_{name}_b")
        site.lora = LowRank(layout(down), up, layer.lora_alpha / layer.lora_rank)
    return site


def factors_of(layer: Any) -> tuple[keras.Variable, keras.Variable, keras.Variable]:
    """Returns the weight of a layer with LoRA, and its A and B."""
    if hasattr(layer, "lora_embeddings_a"):
        weight = internals.base_weight(layer, "embeddings")
        return weight, layer.lora_embeddings_a, layer.lora_embeddings_b
    return internals.base_weight(layer, "kernel"), layer.lora_kernel_a, layer.lora_kernel_b


def mergeable_layers(model: keras.Layer) -> list[keras.Layer]:
    """Returns the layers with LoRA factors, and refuses a model in which any is quantized."""
    layers = list(filter(_has_lora, internals.all_layers(model)))
    for layer in layers:
        if layer.quantization_mode:
            raise ValueError(
                "Merging would round away what the factors of quantized layers such as "
                f"'{layer.name}' have learned. Keep the factors, and train on with them: the "
                "memory protects their product."
            )
    return layers


def compute_merged_weight(layer: keras.Layer) -> np.ndarray:
    """Returns the layer's weight with the product of its factors added."""
    weight, down, up = map(backend.to_numpy, factors_of(layer))
    return weight + layer.lora_alpha / layer.lora_rank * (down @ up).reshape(weight.shape)


def values_for(layer: keras.Layer, twin: keras.Layer) -> dict[int, Any]:
    """Returns values by id under which `layer` has the weights of `twin`. Either may have LoRA."""
    twin_weights = internals.own_weights(twin)
    values = {}
    for key, weight in internals.own_weights(layer).items():
        if "lora_" in key:
            values[id(weight)] = keras.ops.zeros(weight.shape, weight.dtype)
        elif _has_lora(twin) and twin_weights[key] is factors_of(twin)[0]:
            values[id(weight)] = keras.ops.convert_to_tensor(
                compute_merged_weight(twin), weight.dtype
            )
        else:
            values[id(weight)] = backend.read(twin_weights[key])
    return values


def restart(layer: keras.Layer) -> None:
    """Starts fresh factors. The weight seeds A, so that it is new, and the same on all workers."""
    weight, down, up = factors_of(layer)
    seed = zlib.crc32(backend.to_numpy(weight).tobytes()) >> 1
    down.assign(keras.initializers.HeUniform(seed)(down.shape, down.dtype))
    up.assign(np.zeros(up.shape))


def fold(layer: keras.Layer) -> None:
    """Adds the product of the factors to the weight, and starts fresh ones."""
    factors_of(layer)[0].assign(compute_merged_weight(layer))
    restart(layer)


def has_zero_factors(layer: keras.Layer) -> bool:
    """Whether both factors are zero, so that neither gets a gradient.

    Keras saves the factors merged into the weight, and loads them as zeros.
    """
    if not _has_lora(layer) or not hasattr(layer, "lora_alpha"):
        return False
    return not any(backend.to_numpy(factor).any() for factor in factors_of(layer)[1:])


def describe_setup(backbone: keras.Layer) -> dict[str, Any] | None:
    """Returns what a KerasHub backbone's `enable_lora` has done, which its config does not hold."""
    rank = internals.lora_rank_of(backbone)
    if rank is None:
        return None
    layers = internals.all_layers(backbone)
    names = {layer.name for layer in layers if _has_lora(layer)}
    trainable = [layer.trainable for layer in layers]
    return {"rank": int(rank), "names": sorted(names), "trainable": trainable}


def apply_setup(backbone: Any, setup: dict[str, Any]) -> None:
    """Enables LoRA from what `describe_setup` gave, on a backbone made from its config."""
    layers = internals.all_layers(backbone)
    if not any(map(_has_lora, layers)):
        backbone.enable_lora(setup["rank"], setup["names"])
        for layer, trainable in zip(layers, setup["trainable"], strict=True):
            if layer.trainable != trainable:
                layer.trainable = trainable


def trains_factors_alone(model: keras.Layer) -> bool:
    """Whether some of LoRA's factors train, and no other matrix does."""
    matrices = (weight for weight in model.trainable_weights if weight.ndim > 1)
    return {matrix.name.startswith("lora_") for matrix in matrices} == {True}
