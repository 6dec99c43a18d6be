"""What one training step computes. Methods override the parts in which they differ."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns the batch's mean loss, in float32."""
    logits = tf.cast(logits, tf.float32)
    targets = tf.one_hot(labels, logits.shape[-1])
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))


class Step:
    """Plain training of a classifier.

    Args:
        model: From inputs to logits.
        wrap: Puts a wrapper around the trainer's optimizer.
        validating: A context to compute validation losses in.
    """

    def __init__(
        self,
        model: keras.Model,
        wrap: Callable[[Any], Any] = lambda optimizer: optimizer,
        validating: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        self.model, self.wrap, self.validating = model, wrap, validating

    @property
    def trainable_variables(self) -> list[Any]:
        return list(self.model.trainable_variables)

    @property
    def variables(self) -> list[Any]:
        """Everything that steps change, random streams too. Checkpoints hold exactly these."""
        return list(self.model.variables)

    def loss(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        """Returns the mean loss of one replica's part of the batch."""
        return cross_entropy(y, self.model(x, training=True))

    def predict(self, x: Any) -> tf.Tensor:
        """Returns logits for validation."""
        with self.validating():
            return self.model(x, training=False)
