"""A step in which each weight moves only as far as a mask allows."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from gpm_tf.training import Step


class MaskedStep(Step):
    """Multiplies the change of each listed weight by its mask, of values in [0, 1].

    Under SGD that equals masking the gradient. It also holds under Adam and weight decay.
    """

    fuses_update = True

    def __init__(
        self, model: keras.Model, masks: Sequence[tuple[keras.Variable, Any]], **options: Any
    ) -> None:
        super().__init__(model, **options)
        self._masks = [(weight, tf.cast(mask, weight.dtype)) for weight, mask in masks]

    def update(self, apply: Callable[[], None]) -> None:
        before = [tf.convert_to_tensor(weight) for weight, _ in self._masks]
        apply()
        self.shrink()
        for (weight, mask), old in zip(self._masks, before, strict=True):
            weight.assign(old + mask * (weight - old))

    def shrink(self) -> None:
        """Makes any further change to the weights, which the masks then limit too."""
