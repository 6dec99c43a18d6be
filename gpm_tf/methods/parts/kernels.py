"""A network's dense and convolutional layers, and the inputs that their kernels multiply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

KERNEL_LAYERS = (keras.layers.Dense, keras.layers.Conv2D)


def kernel_layers(model: keras.Model, method: str) -> list[keras.Layer]:
    """Lists the layers, or refuses a model with weights other than kernels and batch norm."""
    for layer in model.layers:
        plain = type(layer) in KERNEL_LAYERS and not layer.use_bias
        if layer.weights and not (plain or isinstance(layer, keras.layers.BatchNormalization)):
            raise ValueError(
                f"{method} needs a flat network of bias-free Dense and Conv2D layers, which "
                f"'{layer.name}' is not. Use MLP, LeNet, AlexNet or ResNet18."
            )
    return [layer for layer in model.layers if isinstance(layer, KERNEL_LAYERS)]


def with_inputs(model: keras.Model, layers: Sequence[keras.Layer]) -> keras.Model:
    """Returns a model that gives `model`'s output, then the input of each of `layers`."""
    return keras.Model(model.input, [model.output, *(layer.input for layer in layers)])


def rows(layer: keras.Layer, inputs: tf.Tensor) -> tf.Tensor:
    """Returns the layer's inputs as `[n, d]`, with a row for each patch of a convolution."""
    if isinstance(layer, keras.layers.Conv2D):
        sizes, strides, rates = (
            [1, *pair, 1] for pair in (layer.kernel_size, layer.strides, layer.dilation_rate)
        )
        inputs = tf.image.extract_patches(inputs, sizes, strides, rates, layer.padding.upper())
    return tf.reshape(inputs, [-1, inputs.shape[-1]])


def matrix(kernel: Any) -> tf.Tensor:
    """Flattens a kernel, or its gradient, to `[d, out]`."""
    return tf.reshape(kernel, [-1, kernel.shape[-1]])


def position(variable: keras.Variable, variables: Sequence[keras.Variable]) -> int:
    """Finds a variable in a list. `list.index` would compare values."""
    return [id(other) for other in variables].index(id(variable))
