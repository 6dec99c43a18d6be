"""Compiles a layer's elementwise work with XLA while the rest of the step stays in TensorFlow.

On a CPU, XLA's convolutions are slower than TensorFlow's but its fused loops are much faster.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

_ONLY_FIRST = "Fused layers have only a first derivative. Call the model with training=False."


def fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles the forward half of a `tf.custom_gradient`.

    Positional arguments are tensors of known rank, and keyword arguments are hashable. The function
    is traced once per combination of ranks, dtypes and keywords; XLA specialises it to each shape.
    """
    # A watched input would make the tape keep every intermediate value, undoing the fusion.
    return _compiled(function, tf.stop_gradient)


def fused_gradient(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiles the backward half likewise. A second derivative raises instead of being wrong."""
    return _compiled(function, _without_second_derivative)


def _without_second_derivative(x: tf.Tensor) -> tf.Tensor:
    # Integers have no derivative anyway, and a GPU has no `PreventGradient` kernel for int32.
    return tf.raw_ops.PreventGradient(input=x, message=_ONLY_FIRST) if x.dtype.is_floating else x


def _compiled(function: Callable[..., Any], detach: Callable[[Any], Any]) -> Callable[..., Any]:
    traces: dict[tuple[Any, ...], Any] = {}

    def call(*tensors: tf.Tensor, **options: Any) -> Any:
        specs = tuple(tf.TensorSpec([None] * len(x.shape), x.dtype) for x in tensors)
        key = (*specs, *options.items())
        if key not in traces:
            traces[key] = tf.function(
                lambda *args: function(*args, **options), specs, autograph=False, jit_compile=True
            )
        return traces[key](*map(detach, tensors))

    return tf.autograph.experimental.do_not_convert(call)
