"""The LeNet of CIFAR-100 Superclass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from gpm_tf.architectures.base import Tap
from gpm_tf.architectures.builder import HE_GAIN, Builder, PaperNetwork
from gpm_tf.architectures.response_norm import ResponseNormPool


class LeNet(PaperNetwork):
    """Layers `conv1`, `conv2`, `dense1` and `dense2`, with He uniform initialisation.

    Each is followed by ReLU, and a convolution then by local response normalisation and 3x3 max
    pooling with stride 2.

    Args:
        widths: Filters of the two convolutions, then units of the two dense layers.
        dropout: The share of the dense layers' activations to drop in training.
    """

    blocks = 4
    smallest_image = 1
    gain = HE_GAIN

    def __init__(self, widths: Sequence[int] = (20, 50, 800, 500), dropout: float = 0.0) -> None:
        super().__init__(widths)
        self.dropout = dropout

    def connect(self, x: Any, widths: tuple[int, ...], make: Builder, tap: Tap) -> Any:
        for block in (0, 1):
            name = f"conv{block + 1}"
            x = make.conv(widths[block], 5, name, padding="same")(x)
            x = ResponseNormPool(name=f"{name}_pool")(x)
            x = tap(block, x)
        x = keras.layers.Flatten(name="flatten")(x)
        for block in (2, 3):
            name = f"dense{block - 1}"
            x = make.dense(widths[block], name)(x)
            x = keras.layers.Activation("relu", name=f"{name}_relu")(x)
            if self.dropout:
                x = keras.layers.Dropout(self.dropout, seed=make.seed(), name=f"{name}_drop")(x)
            x = tap(block, x)
        return x
