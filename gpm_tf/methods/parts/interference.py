"""The paper's study of forgetting: how later changes ΔW disturb the first task's inputs x."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.architectures import batch_statistics
from gpm_tf.methods.parts import kernels
from gpm_tf.methods.parts.substitution import call_with

EXAMPLES = 256
BINS = 81


def interference(model: keras.Model, first: Sequence[np.ndarray], x: np.ndarray) -> dict[str, Any]:
    """Returns, by layer, the root mean square of ΔWᵀ x, and a histogram of its central 99%.

    Args:
        model: The network today.
        first: Its kernels just after the first task. They also give each layer's inputs.
        x: Examples of the first task.
    """
    layers = kernels.kernel_layers(model, "The interference study")
    old = [(layer.kernel, value) for layer, value in zip(layers, first, strict=True)]
    with batch_statistics(model):
        _, *inputs = call_with(kernels.with_inputs(model, layers), old, x, False)
    found = {}
    for layer, before, seen in zip(layers, first, inputs, strict=True):
        change = np.asarray(kernels.matrix(layer.kernel.numpy() - before))
        values = np.asarray(kernels.rows(layer, seen), np.float32) @ change
        limit = float(np.quantile(np.abs(values), 0.99)) or 1e-9
        found[layer.name] = {
            "rms": float(np.sqrt(np.mean(np.square(values, dtype=np.float64)))),
            "limit": limit,
            "shares": (np.histogram(values, BINS, (-limit, limit))[0] / values.size).tolist(),
        }
    return found
