"""ReLU, local response normalisation and overlapping max pooling, as one layer."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.architectures.fusion import fused, fused_gradient


@keras.saving.register_keras_serializable(package="gpm_tf")
class ResponseNormPool(keras.layers.Layer):
    """ReLU, PyTorch's `LocalResponseNorm(4, alpha, 0.75, 1)`, then its `MaxPool2d(3, 2, 1)`.

    Channel c is divided by `(1 + alpha * m) ** 0.75`, where m is the mean square of channels c - 2
    to c + 1. TensorFlow's own op has only windows of odd size.
    """

    def __init__(self, alpha: float = 0.001 / 9, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        x = tf.cast(inputs, self.variable_dtype)
        _, height, width, channels = x.shape
        window = np.tri(channels, k=2) - np.tri(channels, k=-2)
        band = tf.constant(window * self.alpha / 4, x.dtype)

        @tf.custom_gradient
        def normalise(x: tf.Tensor) -> Any:
            y, root = _fused_forward(x, band)
            return y, lambda dy: tf.ensure_shape(_backward(dy, x, root, band), x.shape)

        padded = normalise(x) if training else _forward(x, band)[0]
        padded.set_shape([x.shape[0], height + 2, width + 2, channels])
        return tf.cast(tf.nn.max_pool2d(padded, 3, 2, "VALID"), self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        batch, height, width, channels = input_shape
        return batch, (height + 1) // 2, (width + 1) // 2, channels

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha}


def _mix_channels(x: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.reshape(x, [-1, tf.shape(x)[-1]]) @ matrix, tf.shape(x))


def _forward(x: tf.Tensor, band: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the normalised values with a border of zeros, and `(1 + alpha * m) ** -0.5`."""
    x = tf.nn.relu(x)
    root = tf.math.rsqrt(1 + _mix_channels(x * x, band))
    # No value is negative, so zeros pad the pooling as well as minus infinity would.
    return tf.pad(x * root * tf.sqrt(root), [[0, 0], [1, 1], [1, 1], [0, 0]]), root


_fused_forward = fused(_forward)


@fused_gradient
def _backward(dy: tf.Tensor, x: tf.Tensor, root: tf.Tensor, band: tf.Tensor) -> tf.Tensor:
    direct = dy[:, 1:-1, 1:-1] * root * tf.sqrt(root)
    through_window = _mix_channels(direct * tf.nn.relu(x) * root * root, tf.transpose(band))
    return tf.where(x > 0, direct - 1.5 * x * through_window, tf.zeros_like(x))
