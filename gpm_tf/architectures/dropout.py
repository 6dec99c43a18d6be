"""ReLU and dropout, alone or with 2x2 max pooling, in one pass over the activations.

Drawing a Philox number per activation costs as much as a convolution on a CPU. Here each call
draws one small Philox key from the layer's seed generator, and hashes each position with it.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from gpm_tf.architectures.fusion import fused, fused_gradient

_CORNERS = ((0, 0), (0, 1), (1, 0), (1, 1))


@keras.saving.register_keras_serializable(package="gpm_tf")
class ReluDropout(keras.layers.Dropout):
    """ReLU, then dropout, then 2x2 max pooling over height and width if `pool` is set."""

    def __init__(self, rate: float, pool: bool = False, **kwargs: Any) -> None:
        super().__init__(rate, **kwargs)
        if self.noise_shape is not None:
            raise ValueError("ReluDropout has no `noise_shape`. Use keras.layers.Dropout for one.")
        self.pool = pool

    def call(self, inputs: tf.Tensor, training: bool = False) -> tf.Tensor:
        if not training or self.rate == 0:
            return tf.nn.relu(tf.nn.max_pool2d(inputs, 2, 2, "VALID") if self.pool else inputs)
        keys = tf.random.stateless_uniform(
            [len(_CORNERS), 2], self.seed_generator.next(), None, None, tf.int32
        )
        rate, pool = self.rate, self.pool

        @tf.custom_gradient
        def drop(x: tf.Tensor) -> Any:
            if not pool:
                y = _drop(x, keys, rate=rate)
                return y, lambda dy: tf.raw_ops.ReluGrad(
                    gradients=dy * (1 / (1 - rate)), features=y
                )
            y, winners = _drop_and_pool(x, keys, rate=rate)
            odd = x.shape[1] % 2, x.shape[2] % 2
            return y, lambda dy: tf.ensure_shape(_unpool(dy, winners, rate=rate, odd=odd), x.shape)

        outputs = drop(tf.convert_to_tensor(inputs))
        outputs.set_shape(self.compute_output_shape(tuple(inputs.shape)))
        return outputs

    def compute_output_shape(self, input_shape: tuple[Any, ...]) -> tuple[Any, ...]:
        if not self.pool:
            return input_shape
        batch, height, width, channels = input_shape
        return batch, height // 2, width // 2, channels

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "pool": self.pool}


def _masked(x: tf.Tensor, key: tf.Tensor, rate: float) -> tf.Tensor:
    """Zeroes a share `rate` of `x`, chosen by a keyed xorshift-multiply hash of each position."""
    first, second = tf.unstack(tf.bitcast(key, tf.uint32), 2)
    bits = tf.cast(tf.reshape(tf.range(tf.size(x)), tf.shape(x)), tf.uint32) + first
    bits = (bits ^ tf.bitwise.right_shift(bits, 16)) * 0x7FEB352D ^ second
    bits = (bits ^ tf.bitwise.right_shift(bits, 15)) * 0x846CA68B
    return tf.where(bits >= int(rate * 2**32), x, tf.zeros_like(x))


@fused
def _drop(x: tf.Tensor, keys: tf.Tensor, *, rate: float) -> tf.Tensor:
    return tf.nn.relu(_masked(x, keys[0], rate)) * (1 / (1 - rate))


@fused
def _drop_and_pool(x: tf.Tensor, keys: tf.Tensor, *, rate: float) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns the outputs, and the corner that each came from: -1 where ReLU gave zero."""
    height, width = tf.shape(x)[1] // 2 * 2, tf.shape(x)[2] // 2 * 2
    corners = [
        _masked(x[:, row:height:2, column:width:2], keys[index], rate)
        for index, (row, column) in enumerate(_CORNERS)
    ]
    best, winners = tf.zeros_like(corners[0]), tf.fill(tf.shape(corners[0]), -1)
    for index, corner in enumerate(corners):
        best, winners = tf.maximum(best, corner), tf.where(corner > best, index, winners)
    return best * (1 / (1 - rate)), winners


@fused_gradient
def _unpool(dy: tf.Tensor, winners: tf.Tensor, *, rate: float, odd: tuple[int, int]) -> tf.Tensor:
    batch, height, width, channels = tf.unstack(tf.shape(dy), 4)
    won = winners[:, :, None, :, None] == tf.reshape(tf.range(4), [2, 1, 2, 1])
    dx = tf.where(won, dy[:, :, None, :, None] * (1 / (1 - rate)), tf.zeros([], dy.dtype))
    dx = tf.reshape(dx, [batch, 2 * height, 2 * width, channels])
    return tf.pad(dx, [[0, 0], [0, odd[0]], [0, odd[1]], [0, 0]])


def dropout_before_norms(body: keras.Layer) -> list[keras.Layer]:
    """Returns the dropout layers that come before the body's last batch norm."""
    layers = _in_order(body)
    norms = [i for i, one in enumerate(layers) if isinstance(one, keras.layers.BatchNormalization)]
    kinds = (keras.layers.Dropout, keras.layers.GaussianDropout)
    return [layer for layer in layers[: max(norms, default=0)] if isinstance(layer, kinds)]


def _in_order(layer: keras.Layer) -> list[keras.Layer]:
    if not isinstance(layer, keras.Model):
        return [layer]
    return [inner for child in layer.layers for inner in _in_order(child)]
