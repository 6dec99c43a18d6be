"""The optimizer's part in `fit`: rehearsal in the loss, logs, and a final update."""

from __future__ import annotations

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gpm_tf.core import outputs
from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.checking import Checker
from gpm_tf.core.memory.reports import UpdateReport
from gpm_tf.core.messages import warn
from gpm_tf.core.optimizer import background, checks
from gpm_tf.core.optimizer.guard import Guard
from gpm_tf.core.optimizer.optimizer import GPMOptimizer, optimizer_of
from gpm_tf.core.optimizer.refits import Refit
from gpm_tf.core.optimizer.repair import repair
from gpm_tf.core.recording.batches import Data
from gpm_tf.core.recording.survey import Request

Method = Callable[..., Any]
_FIT_ARGUMENTS = "x", "y", "batch_size", "epochs", "verbose", "callbacks"
_LATER_FIT_ARGUMENTS = "validation_split", "validation_data"
_LOSS_ARGUMENTS = "x", "y", "y_pred", "sample_weight", "training"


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
        self._data, self._options = data, {"threshold": threshold, **options}

    def on_train_begin(self, logs: Any = None) -> None:
        """Finds mistakes now, rather than after the training."""
        memory = self._optimizer().memory
        if self.model.built:
            memory.check_arguments(self.model, **self._options)

    def on_train_end(self, logs: Any = None) -> None:
        """Records the task."""
        options = {"validation": self.validation_of_fit} | self._options
        self.validation_of_fit = None
        self.report = self._optimizer().update_memory(self.model, self._data, **options)

    def _optimizer(self) -> GPMOptimizer:
        optimizer = optimizer_of(self.model)
        if optimizer is None:
            raise ValueError("UpdateMemory needs a model that is compiled with a GPMOptimizer.")
        return optimizer


def extend(model: keras.Model) -> None:
    """Adds to the methods of a model that has a memory, or is compiled with a `GPMOptimizer`."""
    internals.extend(model, "fit", _fit)
    # Keras' steps call `_compute_loss`, which tells even an older `compute_loss` from evaluation.
    knows_mode = "training" in inspect.signature(model.compute_loss).parameters
    internals.extend(model, "compute_loss" if knows_mode else "_compute_loss", _compute_loss)
    if backend.stateless:
        internals.extend(model, "compute_loss_and_updates", _stateless_loss)


def _has_stock_step(model: keras.Model) -> bool:
    return type(model).train_step is keras.Model.train_step


def _fit(model: keras.Model, fit: Method, *args: Any, **kwargs: Any) -> Any:
    if (optimizer := optimizer_of(model)) is None:
        plain = getattr(model, "optimizer", None)
        # A step of the user's may never use the compiled optimizer, so there its `apply` decides.
        if isinstance(plain, keras.Optimizer) and _has_stock_step(model):
            checks.check_plain(getattr(plain, "inner_optimizer", plain), model.trainable_variables)
        return fit(*args, **kwargs)
    guard = optimizer.guard
    given = dict(zip((*_FIT_ARGUMENTS, *_LATER_FIT_ARGUMENTS), args, strict=False)) | kwargs
    guard.compiled(model)
    repair(guard, model)
    room = None
    if guard.live.tasks and "blocked" not in guard.told:
        room = checks.Room(model, guard.live.layers, given.get("x"), given.get("y"))
        guard.fit_is_judged = room.has_batch
    theirs: Any = given.get("callbacks")
    is_list = isinstance(theirs, keras.callbacks.CallbackList)
    callbacks = [one for one in keras.tree.flatten(theirs.callbacks if is_list else theirs) if one]
    updates = [one for one in callbacks if isinstance(one, UpdateMemory)]
    for update in updates:
        update.validation_of_fit = _validation_inputs(given)
    is_checked = any(task.features and task.held_out for task in guard.live.tasks)
    refit = Refit(guard, is_checked or len(callbacks) > len(updates), given.get("x"))
    first = _Watch(guard, refit, given.get("x"), given.get("y"))
    last = _Training(guard, refit)
    callbacks.sort(key=lambda one: isinstance(one, UpdateMemory))
    callbacks = [refit, first, *callbacks, last]
    with contextlib.ExitStack() as stack:
        if is_list:
            stack.enter_context(internals.shadowed(theirs, "callbacks", callbacks))
            for ours in refit, first, last:
                ours.set_model(model)
        elif len(args) >= len(_FIT_ARGUMENTS):
            args = *args[: len(_FIT_ARGUMENTS) - 1], callbacks, *args[len(_FIT_ARGUMENTS) :]
        elif _takes_callbacks(fit):
            kwargs["callbacks"] = callbacks
        history = fit(*args, **kwargs)
    if room is not None and room.warn_if_blocked():
        guard.told.add("blocked")
    return history


def _validation_inputs(given: dict[str, Any]) -> Data:
    """Returns the inputs that `fit` validates on, if they can be read once more."""
    data = given.get("validation_data")
    if data is None and given.get("validation_split"):
        with contextlib.suppress(ValueError):  # `fit` has its own error.
            return internals.validation_part(given.get("x"), given["validation_split"])
    if isinstance(data, tuple | list):
        return data[0]
    return None if isinstance(data, Iterator) else data


def _takes_callbacks(fit: Method) -> bool:
    parameters = inspect.signature(fit).parameters.values()
    return any(one.name == "callbacks" or one.kind is one.VAR_KEYWORD for one in parameters)


class _Watch(keras.callbacks.Callback):
    """Logs `forgetting` before other callbacks read the logs, and looks for a background class."""

    def __init__(self, guard: Guard, refit: Refit, x: Data, y: Any) -> None:
        super().__init__()
        self._refit = refit
        self._guard, self._data, self._trained = guard, (x, y), False
        self._checker: tuple[int, Checker] | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        live, self._trained = self._guard.live, True
        if logs is None or not any(task.held_out or task.features for task in live.tasks):
            return
        model = self.model  # Under JAX, reading it brings the variables back from the step.
        if self._checker is None or self._checker[0] != live.version:
            self._checker = live.version, Checker(live, model)
        drift = self._refit.drift() if any(t.features and t.held_out for t in live.tasks) else None
        if (forgetting := self._checker[1].forgetting(drift)) is not None:
            logs["forgetting"] = forgetting

    def on_train_end(self, logs: Any = None) -> None:
        guard, model = self._guard, self.model
        origins = {rows.origin for task in guard.live.tasks for rows in task.stand_ins}
        is_settled = guard.live.anchoring.background is not None or "background" in guard.told
        if not self._trained or is_settled or origins <= {"written"}:
            return
        rehearsal = guard.rehearsal(model) if _has_stock_step(model) else None
        if rehearsal and background.may_have_one(rehearsal) and takes_any_batch(model):
            size = round(checks.EXAMPLES * rehearsal.batch_share)
            batch = checks.labelled_batch(model, *self._data, size)
            if batch and (message := background.warning(rehearsal, *batch)):
                guard.told.add("background")
                warn(message)


class _Training(keras.callbacks.Callback):
    """Tells the memory that a task is being learned, and prepares its steps."""

    def __init__(self, guard: Guard, refit: Refit) -> None:
        super().__init__()
        self._guard = guard
        self._refit = refit
        self._unrecorded = guard.live.unrecorded

    def on_train_begin(self, logs: Any = None) -> None:
        # A callback that has just loaded a file from within a `fit` is resuming that task.
        self._guard.live.begin_learning(self._unrecorded)
        if self.model.optimizer.built:
            self._guard.catch_up()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        model, guard = self.model, self._guard
        # TensorFlow would trace a step twice if that step made the optimizer's variables.
        unbuilt = not model.optimizer.built and internals.nodes_of(model) and _has_stock_step(model)
        if unbuilt and (weights := model.trainable_weights):
            with backend.scope_of(weights[0]):
                model.optimizer.build(weights)
        if backend.stateless and model.optimizer.built and guard.has_new_state():
            backend.renew_step(model)
        if _has_stock_step(model):  # Any other step may rehearse a model within this one.
            rehearsal = guard.rehearsal(model)
            self._refit.begin_epoch(rehearsal.holding if rehearsal else None)

    def on_train_end(self, logs: Any = None) -> None:
        self._guard.live.end_learning()


def _compute_loss(model: keras.Model, compute_loss: Method, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _with_old_classes(model, args, kwargs)
    args, kwargs = _with_unclipped_classes(model, args, kwargs)
    return _with_rehearsal(compute_loss(*args, **kwargs), model, args, kwargs)


def _training(model: keras.Model, args: Any, kwargs: Any) -> tuple[Guard | None, list[Any]]:
    """Returns the guard if a loss is for training, and its inputs, labels, outputs and weights."""
    optimizer, given = optimizer_of(model), dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | kwargs
    guard = optimizer.guard if optimizer is not None and given.get("training", True) else None
    return guard, list(map(given.get, _LOSS_ARGUMENTS[:4]))


@backend.untraced
def _with_old_classes(model: keras.Model, args: Any, kwargs: Any) -> tuple[Any, Any]:
    guard, (x, y, *_) = _training(model, args, kwargs)
    if guard is None or y is None:
        return args, kwargs
    return _replacing("y", guard.with_old_classes(model, x, y), args, kwargs)


@backend.untraced
def _with_unclipped_classes(model: keras.Model, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A network that is sure of its old classes gives a new one next to no probability."""
    guard, (_, _, predictions, _) = _training(model, args, kwargs)
    if guard is None or not guard.live.tasks or predictions is None:
        return args, kwargs
    values = keras.tree.flatten(predictions)
    for index, output in enumerate(outputs.describe(model, predictions, None)):
        if output.kind == "probabilities" and outputs.is_scored(values[index]):
            values[index] = outputs.above_the_clip(values[index])
    return _replacing("y_pred", keras.tree.pack_sequence_as(predictions, values), args, kwargs)


def _replacing(name: str, value: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns the arguments of `compute_loss` with another value for one of them."""
    if name in kwargs:
        return args, kwargs | {name: value}
    index = _LOSS_ARGUMENTS.index(name)
    return (*args[:index], value, *args[index + 1 :]), kwargs


@backend.untraced
def _with_rehearsal(loss: Any, model: keras.Model, args: Any, kwargs: Any) -> Any:
    guard, (x, *batch) = _training(model, args, kwargs)
    return loss if guard is None else guard.with_rehearsal(loss, model, x, tuple(batch))


def _stateless_loss(model: keras.Model, compute: Method, *args: Any, **kwargs: Any) -> Any:
    """JAX's step computes its loss without the optimizer's variables, which rehearsal reads."""
    optimizer, values = optimizer_of(model), kwargs.get("optimizer_variables")
    if optimizer is None or values is None:
        return compute(*args, **kwargs)
    by_id = dict(zip(map(id, model.optimizer.variables), values, strict=True))
    with internals.shadowed(optimizer.guard, "step_values", by_id):
        return compute(*args, **kwargs)
