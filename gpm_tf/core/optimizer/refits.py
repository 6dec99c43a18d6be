"""Refits a classifier's head to its old and new classes, whenever `fit` lets anyone look at it."""

from __future__ import annotations

import math
from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf.core.adapters.sites import is_pruned
from gpm_tf.core.anchored.at_head.holding import Holding
from gpm_tf.core.anchored.at_head.old_classes import OldClasses
from gpm_tf.core.anchored.at_head.rows import Drift
from gpm_tf.core.backend import backend
from gpm_tf.core.optimizer.guard import Guard
from gpm_tf.core.optimizer.step import find_averages_of
from gpm_tf.core.recording.batches import Data, is_stream

# A stream does not tell the size of its batches, so they are taken to have Keras' default size.
USUAL_BATCH_SIZE = 32


class Refit(keras.callbacks.Callback):
    """Swaps a refitted head in for validation, for other callbacks, and at the end of `fit`.

    It must come before the user's callbacks, and `begin_epoch` must be called after theirs. The
    steps go on with the head that they left, so validating changes nothing in what is learned.

    Args:
        guard: The optimizer's guard.
        is_watched: Whether some callback may look at the model after each epoch.
        x: The training data, as `fit` takes it.
    """

    def __init__(self, guard: Guard, is_watched: bool, x: Data) -> None:
        super().__init__()
        self._x = x
        self._guard = guard
        self._is_watched = is_watched
        self._old_classes: OldClasses | None = None
        self._is_due = False
        # Each variable of the head, with its value before the refit and after it.
        self._swapped: list[tuple[Any, np.ndarray, np.ndarray]] = []

    def begin_epoch(self, holding: Holding | None) -> None:
        """Brings back the head that the steps left, and starts to follow a new epoch."""
        old_classes = None
        if holding is not None:
            holding.expect(self._count_examples())
            old_classes = holding.old_classes
        self._swap_back()
        if old_classes is not None:
            if old_classes is not self._old_classes:
                old_classes.recent.restart()
            old_classes.recent.begin_epoch()
        self._old_classes = old_classes
        self._is_due = True

    def _swap_back(self) -> None:
        """Undoes the last refit, unless someone has changed the head since."""
        if all(
            np.array_equal(_copy_value(variable), served) for variable, _, served in self._swapped
        ):
            for variable, trained, _ in self._swapped:
                variable.assign(trained)
        self._swapped = []

    def _count_examples(self) -> float:
        """Returns the examples in an epoch. Of a stream, at most the number of batches is known."""
        if not is_stream(self._x):
            shape = getattr(tree.flatten(self._x)[0], "shape", ())
            if shape:
                return shape[0]
        return USUAL_BATCH_SIZE * ((self.params or {}).get("steps") or math.inf)

    def drift(self) -> Drift | None:
        """Returns how the features have moved in this `fit`, if its steps have noted that."""
        return self._old_classes.drift() if self._old_classes else None

    def on_test_begin(self, logs: Any = None) -> None:
        self._serve()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._is_watched:
            self._serve()

    def on_train_end(self, logs: Any = None) -> None:
        self._serve()

    def _serve(self) -> None:
        """Puts the refitted head into the model, at most once in an epoch."""
        if self._old_classes is None or not self._is_due:
            return
        self._is_due = False
        model = self.model  # Under JAX, reading it brings the variables back from the step.
        head = self._old_classes.classifier.layer
        if not head.trainable or is_pruned(_copy_value(head.kernel)):
            return
        values = self._old_classes.refit()
        if values is None:
            return
        with backend.in_step():  # A pull that is still due would move the new head.
            plan = self._guard.settle(model.trainable_variables)
        weights = [head.kernel, head.bias]
        workers = backend.workers(head.kernel)

        def assign() -> None:
            for weight, value in zip(weights, values, strict=True):
                weight.assign(workers.from_chief(value).astype(weight.dtype))

        # A moving average would bring the steps' head back, so it gets the new head too.
        averages = [
            (average, weight)
            for weight in weights
            for average in find_averages_of(self._guard.inner, weight)
        ]
        variables = [*weights, *(average for average, _ in averages)]
        trained = list(map(_copy_value, variables))
        with backend.in_step():
            plan.guard(assign, weights)
        for average, weight in averages:
            average.assign(_copy_value(weight))
        self._swapped = list(zip(variables, trained, map(_copy_value, variables), strict=True))


def _copy_value(variable: Any) -> np.ndarray:
    return backend.to_numpy(variable).copy()
