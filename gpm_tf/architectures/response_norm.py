"""ReLU, local response normalisation and overlapping max pooling, as one layer."""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
import tensorflow as tf


@keras.saving.register_keras_serializable(package="gpm_tf")
class ResponseNormPool(keras.layers.Layer):
    """ReLU, PyTorch's `LocalResponseNorm(4, alpha, 0.75, 1)`, then its `MaxPool2d(3, 2, 1)`."""

    def __init__(self, alpha: float = 0.001 / 9, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.alpha = alpha

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        x = tf.nn.relu(tf.cast(inputs, self.variable_dtype))
        channels = x.shape[-1]
        band = np.tri(channels, k=2) - np.tri(channels, k=-2)
        root = tf.math.rsqrt(1 + tf.matmul(x * x, tf.constant(band * self.alpha / 4, x.dtype)))
        x = tf.pad(x * root * tf.sqrt(root), [[0, 0], [1, 1], [1, 1], [0, 0]])
        return tf.cast(tf.nn.max_pool2d(x, 3, 2, "VALID"), self.compute_dtype)

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        batch, height, width, channels = input_shape
        return batch, (height + 1) // 2, (width + 1) // 2, channels

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "alpha": self.alpha}
