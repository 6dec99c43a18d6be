"""An architecture is a recipe for a network's body and heads, not a built model."""

from __future__ import annotations

import abc
from collections.abc import Callable, Sequence
from typing import Any

import keras

# Takes a block's index into `widths` and its activations; returns the activations to go on with.
Tap = Callable[[int, Any], Any]


class Architecture(abc.ABC):
    """Builds bodies (inputs to flat features) and heads (features to logits).

    Attributes:
        widths: Units or filters of each block.
        prefers_xla: Whether compiling the whole training step with XLA makes it faster on a CPU.
        supports_xla: Whether XLA is known to compile all its layers. A GPU then uses it.
    """

    widths: tuple[int, ...]
    prefers_xla: bool = False
    supports_xla: bool = False

    def gains_from_xla(self, on_gpu: bool) -> bool:
        """Whether to compile whole steps by default. On a GPU, Keras' own `fit` does so too."""
        return self.prefers_xla or (on_gpu and self.supports_xla)

    @abc.abstractmethod
    def body(
        self,
        input_shape: Sequence[int],
        *,
        seed: int,
        widths: Sequence[int] | None = None,
        tap: Tap | None = None,
    ) -> keras.Model:
        """Builds a new body. The same `seed` gives the same weights and dropout streams."""

    @abc.abstractmethod
    def head(self, features: int, classes: int, *, name: str, seed: int) -> keras.layers.Dense:
        """Builds a new output layer."""
