"""Batch norm whose training pass reads its inputs as few times as it can."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from gpm_tf.architectures.fusion import fused, fused_gradient


@keras.saving.register_keras_serializable(package="gpm_tf")
class BatchNorm(keras.layers.BatchNormalization):
    """`BatchNormalization` with a fused training pass and a hand-written first derivative.

    Inference, and options that the fused pass does not cover, run the stock code.
    """

    def call(self, inputs: tf.Tensor, training: bool | None = None, mask: Any = None) -> tf.Tensor:
        plain = self.axis == -1 and self.scale and self.center and mask is None
        special = self.synchronized or getattr(self, "renorm", False)
        if not (training and self.trainable and plain) or special:
            return super().call(inputs, training=training, mask=mask)
        dtype = keras.backend.result_type(inputs.dtype, "float32")
        x, gamma, beta = (keras.ops.cast(v, dtype) for v in (inputs, self.gamma, self.beta))
        outputs, mean, variance = _normalise(x, gamma, beta, self.epsilon)
        for moving, batch in ((self.moving_mean, mean), (self.moving_variance, variance)):
            old = keras.ops.cast(moving, dtype)
            moving.assign(old * self.momentum + tf.stop_gradient(batch) * (1 - self.momentum))
        return tf.cast(outputs, self.compute_dtype)


def _normalise(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, epsilon: float) -> Any:
    @tf.custom_gradient
    def normalise(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor) -> Any:
        outputs, mean, variance = _forward(x, gamma, beta, epsilon=epsilon)

        def gradient(upstream: tf.Tensor, *_: Any) -> Any:
            found = _backward(
                tf.convert_to_tensor(upstream), x, gamma, mean, variance, epsilon=epsilon
            )
            return [
                tf.ensure_shape(g, v.shape) for g, v in zip(found, (x, gamma, beta), strict=True)
            ]

        return (outputs, mean, variance), gradient

    outputs, mean, variance = normalise(*map(tf.convert_to_tensor, (x, gamma, beta)))
    outputs.set_shape(x.shape)
    mean.set_shape(gamma.shape)
    variance.set_shape(gamma.shape)
    return outputs, mean, variance


@fused
def _forward(x: tf.Tensor, gamma: tf.Tensor, beta: tf.Tensor, *, epsilon: float) -> Any:
    axes = list(range(len(x.shape) - 1))
    mean = tf.reduce_mean(x, axes)
    variance = tf.reduce_mean(tf.square(x - mean), axes)
    scale = gamma * tf.math.rsqrt(variance + epsilon)
    return x * scale + (beta - mean * scale), mean, variance


@fused_gradient
def _backward(
    upstream: tf.Tensor,
    x: tf.Tensor,
    gamma: tf.Tensor,
    mean: tf.Tensor,
    variance: tf.Tensor,
    *,
    epsilon: float,
) -> Any:
    axes = list(range(len(x.shape) - 1))
    count = tf.cast(tf.size(x) // tf.size(gamma), x.dtype)
    inverse = tf.math.rsqrt(variance + epsilon)
    d_beta = tf.reduce_sum(upstream, axes)
    d_gamma = (tf.reduce_sum(upstream * x, axes) - mean * d_beta) * inverse
    # Written without `x - mean`, which XLA would store in full.
    scale, slope = gamma * inverse, d_gamma * inverse / count
    d_x = upstream * scale - x * (scale * slope) + scale * (mean * slope - d_beta / count)
    return d_x, d_gamma, d_beta
