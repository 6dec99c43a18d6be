"""The fully connected network of Permuted MNIST."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from gpm_tf.architectures.base import Tap
from gpm_tf.architectures.builder import Builder, PaperNetwork


class MLP(PaperNetwork):
    """Dense layers `dense1`, `dense2`, ... with ReLU, on flattened inputs.

    Args:
        widths: Units of each hidden layer.
        dropout: The share of each hidden layer's activations to drop in training.
    """

    prefers_xla = True

    def __init__(self, widths: Sequence[int] = (100, 100), dropout: float = 0.0) -> None:
        super().__init__(widths)
        self.dropout = dropout

    def connect(self, x: Any, widths: tuple[int, ...], make: Builder, tap: Tap) -> Any:
        if len(x.shape) != 2:
            x = keras.layers.Flatten(name="flatten")(x)
        for block, width in enumerate(widths):
            n = block + 1
            x = make.dense(width, f"dense{n}")(x)
            x = keras.layers.Activation("relu", name=f"relu{n}")(x)
            if self.dropout:
                x = keras.layers.Dropout(self.dropout, seed=make.seed(), name=f"dropout{n}")(x)
            x = tap(block, x)
        return x
