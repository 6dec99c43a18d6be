"""The five-layer AlexNet of split CIFAR-100."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras

from gpm_tf.architectures.base import Tap
from gpm_tf.architectures.builder import Builder, PaperNetwork
from gpm_tf.architectures.dropout import ReluDropout

_KERNEL_SIZES = (4, 3, 2)


class AlexNet(PaperNetwork):
    """Layers `conv1`, `conv2`, `conv3`, `dense1` and `dense2`.

    Each is followed by batch norm, ReLU and dropout, and a convolution then by 2x2 max pooling.

    Args:
        widths: Filters of the three convolutions, then units of the two dense layers.
        dropout: The share of activations to drop in training: one number, or one per block.
    """

    blocks = 5
    smallest_image = 19

    def __init__(
        self,
        widths: Sequence[int] = (64, 128, 256, 2048, 2048),
        dropout: float | Sequence[float] = (0.2, 0.2, 0.5, 0.5, 0.5),
    ) -> None:
        super().__init__(widths)
        self.dropout = (dropout,) * 5 if isinstance(dropout, int | float) else tuple(dropout)
        if len(self.dropout) != 5 or not all(0 <= rate < 1 for rate in self.dropout):
            raise ValueError(
                f"AlexNet takes one dropout rate or five, each in [0, 1). Received: {dropout=}."
            )

    def connect(self, x: Any, widths: tuple[int, ...], make: Builder, tap: Tap) -> Any:
        for block, size in enumerate(_KERNEL_SIZES):
            name = f"conv{block + 1}"
            x = make.conv(widths[block], size, name)(x)
            x = make.norm(f"{name}_norm")(x)
            x = ReluDropout(self.dropout[block], pool=True, seed=make.seed(), name=f"{name}_pool")(
                x
            )
            x = tap(block, x)
        x = keras.layers.Flatten(name="flatten")(x)
        for block in (3, 4):
            name = f"dense{block - 2}"
            x = make.dense(widths[block], name)(x)
            x = make.norm(f"{name}_norm")(x)
            x = ReluDropout(self.dropout[block], seed=make.seed(), name=f"{name}_drop")(x)
            x = tap(block, x)
        return x
