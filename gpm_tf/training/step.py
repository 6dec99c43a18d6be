"""What one training step computes. Methods override the parts in which they differ."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from gpm_tf.benchmarks import Examples
from gpm_tf.training.scoring import Score, compiled, score

# One for each of a step's trainable variables.
Gradients = list[Any]


def cross_entropy(labels: tf.Tensor, logits: tf.Tensor) -> tf.Tensor:
    """Returns the batch's mean loss, in float32."""
    logits = tf.cast(logits, tf.float32)
    targets = tf.one_hot(labels, logits.shape[-1])
    return tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(targets, logits))


@dataclasses.dataclass(frozen=True)
class Batch:
    """One replica's part of a batch.

    Attributes:
        share: The part's share of the whole batch.
        step: The steps that came before in this fit.
        epoch_steps: The steps in an epoch.
        epochs: The most epochs of this fit.
        differentiate: Takes a function that computes a mean loss, and returns this replica's share
            of the loss and of its gradients. Mixed precision scales all gradients alike.
    """

    x: tf.Tensor
    y: tf.Tensor
    share: Any
    step: tf.Tensor
    epoch_steps: tf.Tensor
    epochs: tf.Tensor
    differentiate: Callable[[Callable[[], tf.Tensor]], tuple[tf.Tensor, Gradients]]

    def total(self, parts: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Sums over the replicas. Do so before any edit of gradients that is not linear."""
        context = tf.distribute.get_replica_context()
        if context.num_replicas_in_sync == 1:
            return list(parts)
        return context.all_reduce("SUM", list(parts))

    def part(self, totals: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Undoes `total`, for the optimizer, which sums over the replicas itself."""
        return [total * self.share for total in totals]


class Step:
    """Plain training of a classifier.

    Args:
        model: From inputs to logits.
        wrap: Puts a wrapper around the trainer's optimizer.
        validating: A context to compute validation losses in.

    Attributes:
        allows_xla: False for a step that calls back into Python.
        fuses_update: Whether `penalty` and `update` run as one XLA program, also where the rest
            of the step does not. That pays when they pass over every weight several times.
        finalizes_epochs: Whether the optimizer finalizes the weights around each epoch, so that
            validation and checkpoints see no change that is still to come.
    """

    allows_xla = True
    fuses_update = False
    finalizes_epochs = False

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

    def gradients(self, batch: Batch) -> tuple[tf.Tensor, Gradients]:
        """Returns this replica's share of the loss, and of the gradients to step along."""
        return batch.differentiate(lambda: self.loss(batch.x, batch.y))

    def penalty(self) -> tf.Tensor | None:
        """Returns a further loss that depends on the weights alone."""
        return None

    def update(self, apply: Callable[[], None]) -> None:
        """Changes the weights. `apply` is the optimizer's step."""
        apply()

    def predict(self, x: Any) -> tf.Tensor:
        """Returns logits for validation."""
        with self.validating():
            return self.model(x, training=False)

    def validate(self, examples: Examples, batch_size: int) -> Score:
        return score(self._predict, examples, batch_size)

    @functools.cached_property
    def _predict(self) -> Callable[[Any], Any]:
        """One trace serves all epochs."""
        return compiled(self.predict)
