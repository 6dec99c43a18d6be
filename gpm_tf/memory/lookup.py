"""Finds the memory that a compiled model trains with."""

from __future__ import annotations

from typing import Any

import keras

from gpm_tf.memory.memory import ProjectionMemory


def optimizer_of(model: keras.Layer) -> Any:
    """Returns the model's `GPMOptimizer`, or `None`. Under mixed precision it is inside another."""
    optimizer = getattr(model, "optimizer", None)
    while optimizer is not None:
        if isinstance(getattr(optimizer, "memory", None), ProjectionMemory):
            return optimizer
        optimizer = getattr(optimizer, "inner_optimizer", None)
    return None


def memory_of(model: keras.Layer) -> ProjectionMemory | None:
    return getattr(optimizer_of(model), "memory", None)
