"""A callback that updates the memory when `fit` ends."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from gpm_tf.memory.reports import UpdateReport
from gpm_tf.optimizer.optimizer import GPMOptimizer, optimizer_of
from gpm_tf.recording.batches import Data
from gpm_tf.recording.survey import Request


class UpdateMemory(keras.callbacks.Callback):
    """Calls `update_memory` at the end of `fit`, after every other callback.

    So it sees the weights that `EarlyStopping(restore_best_weights=True)` restores, wherever it
    stands in the list.

    Args:
        data: The inputs of the task that `fit` learns. Labels are not needed.
        threshold: As for `ProjectionMemory.update`.
        **options: Its other arguments.

    Attributes:
        report: The result of the last update.

    Raises:
        ValueError: When `fit` starts, if the model has no `GPMOptimizer` or an argument is wrong.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> model.compile(gpm_tf.GPMOptimizer("adam", rule="anchored"), loss="mse")
    >>> x, y = np.eye(8)[:3], np.ones((3, 2))
    >>> history = model.fit(x, y, callbacks=[gpm_tf.UpdateMemory(x)], verbose=0)
    >>> model.optimizer.memory.tasks
    1
    """

    def __init__(self, data: Data, threshold: Any = None, **options: Any) -> None:
        super().__init__()
        inspect.signature(Request).bind(threshold, **options)
        self.report: UpdateReport | None = None
        self._data, self._options = data, {"threshold": threshold, **options}

    def on_train_begin(self, logs: Any = None) -> None:
        """Finds mistakes now, rather than after the training."""
        memory = self._optimizer().memory
        if self.model.built:
            memory.check(self.model, **self._options)

    def on_train_end(self, logs: Any = None) -> None:
        """Records the task."""
        self.report = self._optimizer().update_memory(self.model, self._data, **self._options)

    def _optimizer(self) -> GPMOptimizer:
        optimizer = optimizer_of(self.model)
        if optimizer is None:
            raise ValueError("UpdateMemory needs a model that is compiled with a GPMOptimizer.")
        return optimizer
