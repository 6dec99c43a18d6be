"""Low-rank adaptation: a layer applies its weight plus scale · A B."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from gpm_tf.adapters import internals
from gpm_tf.adapters.sites import LowRank, Part, Site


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
    site.quantized = quantized
    if getattr(layer, "lora_enabled", False):
        down, up = (getattr(layer, f"lora_{name}_{factor}") for factor in "ab")
        site.lora = LowRank(layout(down), up, layer.lora_alpha / layer.lora_rank)
    return site
