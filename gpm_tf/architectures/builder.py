"""What the paper's networks share: seeded, bias-free layers with PyTorch's initialisation."""

from __future__ import annotations

import abc
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.architectures.base import Architecture, Tap
from gpm_tf.architectures.batch_norm import BatchNorm

# Kernels are uniform with variance `gain / fan_in`.
TORCH_GAIN = 1 / 3
HE_GAIN = 2.0


class Builder:
    """Makes the layers of one body or head, each with a seed of its own."""

    def __init__(self, seed: int, gain: float = TORCH_GAIN, *, stream: int = 0) -> None:
        self._seeds = np.random.default_rng([seed, stream])
        self._gain = gain

    def seed(self) -> int:
        return int(self._seeds.integers(2**31 - 1))

    def dense(self, units: int, name: str, **options: Any) -> keras.layers.Dense:
        return keras.layers.Dense(units, name=name, **self._kernel(), **options)

    def conv(self, filters: int, size: int, name: str, **options: Any) -> keras.layers.Conv2D:
        return keras.layers.Conv2D(filters, size, name=name, **self._kernel(), **options)

    def norm(self, name: str) -> BatchNorm:
        return BatchNorm(momentum=0.9, epsilon=1e-5, name=name)

    def head(self, features: int, classes: int, name: str) -> keras.layers.Dense:
        """Returns a built output layer, whose logits keep full precision under a mixed policy."""
        head = self.dense(classes, name, dtype=keras.config.dtype_policy().variable_dtype)
        head.build((None, features))
        return head

    def _kernel(self) -> dict[str, Any]:
        uniform = keras.initializers.VarianceScaling(self._gain, "fan_in", "uniform", self.seed())
        return {"use_bias": False, "kernel_initializer": uniform}


class PaperNetwork(Architecture):
    """An architecture whose subclass only has to connect the layers.

    Attributes:
        blocks: How many widths the network takes; `None` for any number.
        smallest_image: The least height and width; `None` if inputs need not be images.
        gain: The kernels' initial variance times their fan-in.
    """

    blocks: int | None = None
    smallest_image: int | None = None
    gain: float = TORCH_GAIN
    supports_xla = True

    def __init__(self, widths: Sequence[int]) -> None:
        self.widths = self._checked_widths(widths)

    @abc.abstractmethod
    def connect(self, x: Any, widths: tuple[int, ...], make: Builder, tap: Tap) -> Any:
        """Returns the flat features of the symbolic input `x`."""

    def body(
        self,
        input_shape: Sequence[int],
        *,
        seed: int,
        widths: Sequence[int] | None = None,
        tap: Tap | None = None,
    ) -> keras.Model:
        self._check_input(tuple(input_shape))
        inputs = keras.Input(tuple(input_shape), name="inputs")
        features = self.connect(
            inputs,
            self.widths if widths is None else self._checked_widths(widths),
            Builder(seed, self.gain),
            tap or (lambda _, x: x),
        )
        return keras.Model(inputs, features, name=type(self).__name__.lower())

    def head(self, features: int, classes: int, *, name: str, seed: int) -> keras.layers.Dense:
        return Builder(seed, self.gain, stream=1).head(features, classes, name)

    def _checked_widths(self, widths: Sequence[int]) -> tuple[int, ...]:
        count_fits = len(widths) == self.blocks if self.blocks else len(widths) > 0
        if not count_fits or any(width < 1 or width != int(width) for width in widths):
            raise ValueError(
                f"{type(self).__name__} takes {self.blocks or 'one or more'} widths, each a "
                f"positive integer. Received: widths={widths}."
            )
        return tuple(int(width) for width in widths)

    def _check_input(self, shape: tuple[int, ...]) -> None:
        side = self.smallest_image
        if side is not None and (len(shape) != 3 or None in shape or min(shape[:2]) < side):
            raise ValueError(
                f"{type(self).__name__} takes images of a fixed shape (height, width, channels), "
                f"at least {side}x{side}. Received: input_shape={shape}. Resize the images, or "
                "use MLP or Backbone."
            )
