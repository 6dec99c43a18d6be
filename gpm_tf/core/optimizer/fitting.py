"""The optimizer's part in `fit`: its callbacks, which prepare steps, log and record a task.

`fit_loss.py` has its part in the loss.
"""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.checking import Checker
from gpm_tf.core.memory.reports import UpdateReport
from gpm_tf.core.messages import warn
from gpm_tf.core.optimizer import background, checks, room
from gpm_tf.core.optimizer.guard import Guard
from gpm_tf.core.optimizer.optimizer import GPMOptimizer, optimizer_of
from gpm_tf.core.optimizer.refits import Refit
from gpm_tf.core.optimizer.repair import repair
from gpm_tf.core.recording.batches import Data
from gpm_tf.core.recording.survey import Request

Method = Callable[..., Any]
# The first arguments of `keras.Model.fit`, in their order.
_FIT_ARGUMENTS = (
    "x", "y", "batch_size", "epochs", "verbose", "callbacks", "validation_split", "validation_data",
)  # fmt: skip


class UpdateMemory(keras.callbacks.Callback):
    """Calls `update_memory` at the end of `fit`, after every other callback.

    So it sees the weights that `EarlyStopping(restore_best_weights=True)` restores, wherever it
    stands in the list.

    Args:
        data: The inputs of the task that `fit` learns. Labels are not needed.
        threshold: As for `ProjectionMemory.update`.
        **options: Its other arguments, such as the task's `name`. By default `validation` is what
            `fit` validates on.

    Attributes:
        report: The result of the last update.

    Raises:
        ValueError: When `fit` starts, if the model has no `GPMOptimizer` or an argument is wrong.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> model.compile(gpm_tf.GPMOptimizer("adam", rule="anchored"), loss="mse")
    >>> x, y = np.random.default_rng(0).normal(size=(100, 8)), np.ones((100, 2))
    >>> history = model.fit(x, y, callbacks=[gpm_tf.UpdateMemory(x)], verbose=0)
    >>> model.optimizer.memory.tasks
    1
    """

    def __init__(self, data: Data, threshold: Any = None, **options: Any) -> None:
        super().__init__()
        inspect.signature(Request).bind(threshold, **options)
        self.report: UpdateReport | None = None
        self.validation_of_fit: Data = None
        self._data = data
        self._options = {"threshold": threshold, **options}

    def on_train_begin(self, logs: Any = None) -> None:
        """Finds mistakes now, rather than after the training."""
        memory = self._get_optimizer().memory
        if self.model.built:
            memory.check_arguments(self.model, **self._options)

    def on_train_end(self, logs: Any = None) -> None:
        """Records the task."""
        options = {"validation": self.validation_of_fit} | self._options
        self.validation_of_fit = None
        self.report = self._get_optimizer().update_memory(self.model, self._data, **options)

    def _get_optimizer(self) -> GPMOptimizer:
        optimizer = optimizer_of(self.model)
        if optimizer is None:
            raise ValueError("UpdateMemory needs a model that is compiled with a GPMOptimizer.")
        return optimizer


def extend(model: keras.Model) -> None:
    """Adds to the `fit` of a model that has a memory, or is compiled with a `GPMOptimizer`."""
    internals.extend(model, "fit", _fit)


def _has_stock_step(model: keras.Model) -> bool:
    return type(model).train_step is keras.Model.train_step


def _fit(model: keras.Model, fit: Method, *args: Any, **kwargs: Any) -> Any:
    optimizer = optimizer_of(model)
    if optimizer is None:
        plain = getattr(model, "optimizer", None)
        # A step of the user's may never use the compiled optimizer, so there its `apply` decides.
        if isinstance(plain, keras.Optimizer) and _has_stock_step(model):
            checks.check_plain(getattr(plain, "inner_optimizer", plain), model.trainable_variables)
        return fit(*args, **kwargs)
    guard = optimizer.guard
    given = dict(zip(_FIT_ARGUMENTS, args, strict=False)) | kwargs
    guard.note_compiled(model)
    repair(guard, model)
    room_left = None
    if guard.live.tasks and "blocked" not in guard.told:
        room_left = room.Room(model, guard.live.layers, given.get("x"), given.get("y"))
    history = _fit_with_callbacks(model, fit, guard, given, args, kwargs)
    if room_left is not None and room_left.warn_if_blocked():
        guard.told.add("blocked")
    return history


def _fit_with_callbacks(
    model: keras.Model, fit: Method, guard: Guard, given: dict[str, Any], args: Any, kwargs: Any
) -> Any:
    """Calls `fit` with the user's callbacks among ours. `given` has its arguments by name."""
    given_callbacks: Any = given.get("callbacks")
    is_callback_list = isinstance(given_callbacks, keras.callbacks.CallbackList)
    nested = given_callbacks.callbacks if is_callback_list else given_callbacks
    updates = []
    others = []
    for callback in filter(None, keras.tree.flatten(nested)):
        if isinstance(callback, UpdateMemory):
            callback.validation_of_fit = _find_validation_inputs(given)
            updates.append(callback)
        else:
            others.append(callback)
    refit = Refit(guard, _has_check_at_head(guard) or bool(others), given.get("x"))
    watch = _Watch(guard, refit, given.get("x"), given.get("y"))
    training = _Training(guard, refit)
    callbacks = [refit, watch, *others, *updates, training]

    if is_callback_list:  # Keras uses such a list as it is, and does not give it the model.
        for callback in refit, watch, training:
            callback.set_model(model)
        with internals.shadowed(given_callbacks, "callbacks", callbacks):
            return fit(*args, **kwargs)
    index = _FIT_ARGUMENTS.index("callbacks")
    if len(args) > index:
        args = *args[:index], callbacks, *args[index + 1 :]
    elif _takes_callbacks(fit):
        kwargs["callbacks"] = callbacks
    return fit(*args, **kwargs)


def _has_check_at_head(guard: Guard) -> bool:
    """Whether some task is rehearsed at the head, and has held-out stand-ins to check it by."""
    return any(task.features and task.held_out for task in guard.live.tasks)


def _find_validation_inputs(given: dict[str, Any]) -> Data:
    """Returns the inputs that `fit` validates on, if they can be read once more."""
    data = given.get("validation_data")
    if data is None and given.get("validation_split"):
        with contextlib.suppress(ValueError):  # `fit` has its own error.
            return internals.validation_part(given.get("x"), given["validation_split"])
    if isinstance(data, tuple | list):
        return data[0]
    if isinstance(data, Iterator):
        return None
    return data


def _takes_callbacks(fit: Method) -> bool:
    return any(
        parameter.name == "callbacks" or parameter.kind is parameter.VAR_KEYWORD
        for parameter in inspect.signature(fit).parameters.values()
    )


class _Watch(keras.callbacks.Callback):
    """Logs `forgetting` before other callbacks read the logs, and looks for a background class."""

    def __init__(self, guard: Guard, refit: Refit, x: Data, y: Any) -> None:
        super().__init__()
        self._guard = guard
        self._refit = refit
        self._data = x, y
        self._has_trained = False
        self._checker: Checker | None = None
        self._checked_version = 0

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._has_trained = True
        live = self._guard.live
        if logs is None or not any(task.held_out or task.features for task in live.tasks):
            return
        model = self.model  # Under JAX, reading it brings the variables back from the step.
        if self._checker is None or self._checked_version != live.version:
            self._checked_version = live.version
            self._checker = Checker(live, model)
        drift = self._refit.drift() if _has_check_at_head(self._guard) else None
        forgetting = self._checker.forgetting(drift)
        if forgetting is not None:
            logs["forgetting"] = forgetting

    def on_train_end(self, logs: Any = None) -> None:
        """Warns, once, if the new task seems to label the old classes as background."""
        guard = self._guard
        model = self.model
        origins = {rows.origin for task in guard.live.tasks for rows in task.stand_ins}
        is_settled = guard.live.anchoring.background is not None or "background" in guard.told
        if not self._has_trained or is_settled or origins <= {"written"}:
            return
        if not _has_stock_step(model):
            return
        rehearsal = guard.rehearsal(model)
        if not (rehearsal and background.may_have_background(rehearsal) and takes_any_batch(model)):
            return
        size = round(room.EXAMPLES * rehearsal.batch_share)
        batch = room.read_first_batch(model, *self._data, size)
        if batch is None:
            return
        if message := background.describe_unlabelled(rehearsal, *batch):
            guard.told.add("background")
            warn(message)


class _Training(keras.callbacks.Callback):
    """Tells the memory that a task is being learned, and prepares its steps."""

    def __init__(self, guard: Guard, refit: Refit) -> None:
        super().__init__()
        self._guard = guard
        self._refit = refit
        self._was_unrecorded = guard.live.unrecorded

    def on_train_begin(self, logs: Any = None) -> None:
        # A callback that has just loaded a file from within a `fit` is resuming that task. So what
        # counts is whether the weights were unrecorded before any callback ran.
        self._guard.live.begin_learning(self._was_unrecorded)
        if self.model.optimizer.built:
            self._guard.catch_up()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        model = self.model
        # TensorFlow would trace a step twice if that step made the optimizer's variables.
        if not model.optimizer.built and internals.nodes_of(model) and _has_stock_step(model):
            weights = model.trainable_weights
            if weights:
                with backend.scope_of(weights[0]):
                    model.optimizer.build(weights)
        if backend.stateless and model.optimizer.built and self._guard.renew_state():
            backend.renew_step(model)
        if _has_stock_step(model):  # Any other step may rehearse a model within this one.
            rehearsal = self._guard.rehearsal(model)
            holding = rehearsal.holding if rehearsal else None
            self._refit.begin_epoch(holding)

    def on_train_end(self, logs: Any = None) -> None:
        self._guard.live.end_learning()
