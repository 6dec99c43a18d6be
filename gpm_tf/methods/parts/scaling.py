"""Multiplies gradients by fixed factors, and keeps the optimizer's fast path for dense layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from gpm_tf.core.backend.tensorflow import outer_factors
from gpm_tf.methods.parts import kernels
from gpm_tf.training import Batch, Step
from gpm_tf.training.step import Gradients


def scale_gradients(step: Step, factors: Sequence[tuple[Any, float | np.ndarray]]) -> None:
    """Gives weights of `step` a factor each: a number, or an `[out, out]` matrix from the right."""
    unscaled = step.gradients
    placed = [(kernels.position(w, step.trainable_variables), f) for w, f in factors]

    def gradients(batch: Batch) -> tuple[tf.Tensor, Gradients]:
        loss, found = unscaled(batch)
        for place, factor in placed:
            if found[place] is not None:
                found[place] = _times(found[place], factor)
        return loss, found

    step.gradients = gradients  # type: ignore[method-assign]


def _times(gradient: Any, factor: float | np.ndarray) -> Any:
    if outer := outer_factors(gradient):
        return tf.matmul(outer[0], _times(outer[1], factor), transpose_a=True)
    if isinstance(factor, np.ndarray):
        return tf.reshape(kernels.matrix(gradient) @ factor, tf.shape(gradient))
    return tf.scalar_mul(factor, gradient)
