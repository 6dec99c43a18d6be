"""Tells a `GPMOptimizer` of its model, and tells the user of training that goes without one."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras

from gpm_tf.backend import backend, internals
from gpm_tf.backend.internals import around
from gpm_tf.memory.slots import Slot, bindings_of
from gpm_tf.messages import listed, warn
from gpm_tf.optimizer.callback import UpdateMemory
from gpm_tf.optimizer.guard import GUARDED
from gpm_tf.optimizer.optimizer import optimizer_of
from gpm_tf.projection_memory import ProjectionMemory

Original = Callable[..., Any]
_LOSS_ARGUMENTS = "x", "y", "y_pred", "sample_weight", "training"
_REHEARSED = contextvars.ContextVar("rehearsed", default=False)
# For each plain optimizer, the state of the slots when it was checked, or `None` after a warning.
_CHECKED: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


@around(keras.Model, "compile")
def _compile(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> None:
    original(model, *args, **kwargs)
    if (optimizer := optimizer_of(model)) is not None:
        optimizer.guard.compiled(model)


@around(keras.Model, "fit", "self", "x", "y")
def _fit(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    if (optimizer := optimizer_of(model)) is None:
        return original(model, *args, **kwargs)
    given = dict(zip("xy", args, strict=False)) | kwargs
    with optimizer.guard.fit(model, given.get("x"), given.get("y")):
        return original(model, *args, **kwargs)


@around(keras.callbacks.CallbackList, "on_train_begin")
def _begin(original: Original, callbacks: Any, logs: Any = None) -> None:
    callbacks.callbacks.sort(key=lambda callback: isinstance(callback, UpdateMemory))
    model: Any = getattr(callbacks, "model", None)
    if (optimizer := optimizer_of(model)) is None:
        original(callbacks, logs)
        plain = getattr(model, "optimizer", None)
        # A step of the user's may never use the compiled optimizer, so there `_apply` decides.
        if isinstance(plain, keras.Optimizer) and _has_stock_step(model):
            _check_plain(getattr(plain, "inner_optimizer", plain), model.trainable_variables)
        return
    optimizer.guard.compiled(model)
    unrecorded = optimizer.memory.binding.unrecorded
    original(callbacks, logs)
    binding = optimizer.memory.binding
    binding.unrecorded, binding.learning = unrecorded, True  # A callback that loads is resuming.
    if optimizer.built:
        optimizer.guard.look()


@around(keras.callbacks.CallbackList, "on_epoch_begin")
def _begin_epoch(original: Original, callbacks: Any, *args: Any, **kwargs: Any) -> None:
    """Builds the optimizer, since TensorFlow traces a step twice if that step makes variables."""
    original(callbacks, *args, **kwargs)
    model: Any = getattr(callbacks, "model", None)
    if (optimizer := optimizer_of(model)) is None:
        return
    unbuilt = not model.optimizer.built and internals.nodes_of(model) and _has_stock_step(model)
    if unbuilt and (weights := model.trainable_weights):
        with backend.scope_of(weights[0]):
            model.optimizer.build(weights)
    optimizer.guard.before_epoch(model)


def _has_stock_step(model: keras.Model) -> bool:
    return type(model).train_step is keras.Model.train_step


@around(keras.callbacks.CallbackList, "on_train_end")
def _end(original: Original, callbacks: Any, logs: Any = None) -> None:
    original(callbacks, logs)
    if (optimizer := optimizer_of(getattr(callbacks, "model", None))) is not None:
        optimizer.memory.binding.learning = False


@around(keras.Model, "compute_loss", "self", *_LOSS_ARGUMENTS)
def _compiled_loss(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    loss = original(model, *args, **kwargs)
    return _rehearsing(loss, model, args, kwargs, compiled=True) if optimizer_of(model) else loss


@around(keras.Model, "_compute_loss", "self", *_LOSS_ARGUMENTS)
def _any_loss(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    """Keras' steps call this, also for a model with a `compute_loss` that is wholly its own."""
    if optimizer_of(model) is None:
        return original(model, *args, **kwargs)
    _REHEARSED.set(False)
    loss = original(model, *args, **kwargs)
    return loss if _REHEARSED.get() else _rehearsing(loss, model, args, kwargs, compiled=False)


@backend.untraced
def _rehearsing(loss: Any, model: keras.Model, args: Any, kwargs: Any, compiled: bool) -> Any:
    _REHEARSED.set(True)
    optimizer, given = optimizer_of(model), dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | kwargs
    if optimizer is None or not given.get("training", True):
        return loss
    x, *batch = map(given.get, _LOSS_ARGUMENTS[:4])
    return optimizer.guard.rehearser.added(loss, model, x, tuple(batch), compiled)


def _stateless_loss(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
    optimizer, values = optimizer_of(model), kwargs.get("optimizer_variables")
    if optimizer is None or values is None:
        return original(model, *args, **kwargs)
    lent = dict(zip(map(id, model.optimizer.variables), values, strict=True))
    with internals.shadowed(optimizer.guard.rehearser, "lent", lent):
        return original(model, *args, **kwargs)


if backend.stateless:
    around(keras.Model, "compute_loss_and_updates")(_stateless_loss)


@around(keras.optimizers.Optimizer, "apply", "self", "grads", "trainable_variables")
def _apply(original: Original, optimizer: Any, grads: Any, trainable_variables: Any = None) -> Any:
    if trainable_variables is not None:
        trainable_variables = list(trainable_variables)
    _check_plain(optimizer, trainable_variables or internals.built_variables(optimizer))
    return original(optimizer, grads, trainable_variables)


@backend.untraced
def _check_plain(optimizer: Any, variables: Sequence[Any]) -> None:
    if GUARDED.get() or _CHECKED.get(optimizer, 0) in (None, Slot.changes):
        return
    names = [slot.layer.name for slot in Slot.owning(variables) if slot.protects]
    _CHECKED[optimizer] = None if names else Slot.changes
    if names:
        warn(
            f"A plain {type(optimizer).__name__} is training {listed(names, 3)}, which a memory "
            "protects, so the recorded tasks will be forgotten. To keep them, compile with "
            "gpm_tf.GPMOptimizer(optimizer). To let them go, call "
            "`gpm_tf.ProjectionMemory().attach(model)`."
        )


def _read_checkpoint(original: Original, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    status = original(checkpoint, *args, **kwargs)
    try:
        layers, memories = _parts(checkpoint)
    except ValueError:  # TensorFlow reads more than it can list. A memory then asks for `attach`.
        return status
    for memory in memories if layers else ():
        if memory.binding.waiting:
            memory.binding.attach(*layers, restored=True)
    return status


def _write_checkpoint(original: Original, checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
    layers, memories = _parts(checkpoint)
    slots = [slot for slot in map(Slot.peek, layers) if slot and slot.protects]
    if set(bindings_of(slots)) - {memory.binding for memory in memories}:
        warn(
            "This checkpoint has protected weights without their memory. Put the GPMOptimizer in "
            "it too, or save a .keras or .weights.h5 file."
        )
    return original(checkpoint, *args, **kwargs)


def _parts(checkpoint: Any) -> tuple[list[keras.Layer], list[ProjectionMemory]]:
    parts = tf.train.TrackableView(checkpoint).descendants()
    layers = [part for part in parts if isinstance(part, keras.Layer)]
    return layers, [part for part in parts if isinstance(part, ProjectionMemory)]


if keras.config.backend() == "tensorflow":
    import tensorflow as tf

    around(tf.train.Checkpoint, "read")(_read_checkpoint)
    around(tf.train.Checkpoint, "_write")(_write_checkpoint)
