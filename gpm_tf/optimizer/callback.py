"""A callback that updates the memory when `fit` ends."""

from __future__ import annotations

import inspect
from typing import Any

import keras

from gpm_tf.memory import UpdateReport
from gpm_tf.memory.recording import Recording, Request
from gpm_tf.memory.tracing import callers
from gpm_tf.optimizer.optimizer import GPMOptimizer


class UpdateMemory(keras.callbacks.Callback):
    """Calls `update_memory` at the end of `fit`, after every other callback.

    So it sees the weights that `EarlyStopping(restore_best_weights=True)` restores, wherever it
    stands in the list. Its arguments are those of `GPMOptimizer.update_memory`.

    Attributes:
        report: The result of the last update.
    """

    def __init__(self, data: Any, threshold: Any = None, **options: Any) -> None:
        super().__init__()
        inspect.signature(Request).bind(threshold, **options)
        self.report: UpdateReport | None = None
        self._queued = False
        self._data, self._options = data, {"threshold": threshold, **options}

    def on_train_begin(self, logs: Any = None) -> None:
        """Finds mistakes now, rather than after the training."""
        rule = self._optimizer().memory.rule
        if self.model.built:
            Recording(self.model, Request(**self._options), rule)

    def on_train_end(self, logs: Any = None) -> None:
        for caller in callers("keras.src.callbacks"):
            if isinstance(caller, keras.callbacks.CallbackList):
                queue = caller.callbacks  # Keras is looping over it, and will reach the new end.
                if queue[-1] is not self and not self._queued:
                    self._queued = True
                    queue.append(self)
                    return
                if self._queued:
                    self._queued = False
                    del queue[max(i for i, callback in enumerate(queue) if callback is self)]
                break
        self.report = self._optimizer().update_memory(self.model, self._data, **self._options)

    def _optimizer(self) -> GPMOptimizer:
        optimizer = self.model.optimizer
        while optimizer is not None and not isinstance(optimizer, GPMOptimizer):
            optimizer = getattr(optimizer, "inner_optimizer", None)
        if optimizer is None:
            raise ValueError("UpdateMemory needs a model that is compiled with a GPMOptimizer.")
        return optimizer
