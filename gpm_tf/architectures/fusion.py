"""Compiles a layer's elementwise work with XLA while the rest of the step stays in TensorFlow.

On a CPU, XLA's convolutions are slower than TensorFlow's but its fused loops are much faster.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles one half of a `tf.custom_gradient`; no gradient flows through the result.

    Tensors must have a known rank, and other arguments must be hashable. The function is traced
    once per combination of ranks, dtypes and other arguments; XLA specialises it to each shape.
    """
    traces: dict[tuple[Any, ...], Any] = {}

    def call(*tensors: tf.Tensor, **options: Any) -> Any:
        specs = tuple(tf.TensorSpec([None] * len(x.shape), x.dtype) for x in tensors)
        key = (*specs, *options.items())
        if key not in traces:
            traces[key] = tf.function(
                lambda *args: function(*args, **options), specs, autograph=False, jit_compile=True
            )
        # A watched input would make the tape keep every intermediate value, undoing the fusion.
        return traces[key](*map(tf.stop_gradient, tensors))

    return tf.autograph.experimental.do_not_convert(call)
