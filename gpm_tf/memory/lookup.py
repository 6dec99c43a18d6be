"""Finds the memory that a compiled model trains with."""

from __future__ import annotations

import keras

from gpm_tf.memory.memory import ProjectionMemory


def memory_of(model: keras.Layer) -> ProjectionMemory | None:
    """Looks through wrappers too: under mixed precision ours is inside a LossScaleOptimizer."""
    optimizer = getattr(model, "optimizer", None)
    while optimizer is not None:
        memory = getattr(optimizer, "memory", None)
        if isinstance(memory, ProjectionMemory):
            return memory
        optimizer = getattr(optimizer, "inner_optimizer", None)
    return None
