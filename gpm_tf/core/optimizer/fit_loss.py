"""The optimizer's part in the loss that Keras' training steps compute."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import keras

from gpm_tf.core import outputs
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.optimizer.guard import Guard
from gpm_tf.core.optimizer.optimizer import optimizer_of

Method = Callable[..., Any]
# The arguments of `keras.Model.compute_loss`, in their order.
_LOSS_ARGUMENTS = "x", "y", "y_pred", "sample_weight", "training"


def extend(model: keras.Model) -> None:
    """Adds to the loss of a model that has a memory, or is compiled with a `GPMOptimizer`."""
    # Keras' steps call `_compute_loss`, which tells even an older `compute_loss` from evaluation.
    knows_mode = "training" in inspect.signature(model.compute_loss).parameters
    method_name = "compute_loss" if knows_mode else "_compute_loss"
    internals.extend(model, method_name, _compute_loss)
    if backend.stateless:
        internals.extend(model, "compute_loss_and_updates", _compute_stateless_loss)


def _compute_loss(model: keras.Model, compute_loss: Method, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _label_old_classes(model, args, kwargs)
    args, kwargs = _unclip_probabilities(model, args, kwargs)
    return _add_rehearsal(compute_loss(*args, **kwargs), model, args, kwargs)


@backend.untraced
def _label_old_classes(model: keras.Model, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Gives the old classes their labels back, where the new task calls them background."""
    guard, given = _read_call(model, args, kwargs)
    if guard is None or given.get("y") is None:
        return args, kwargs
    labels = guard.label_old_classes(model, given.get("x"), given["y"])
    return _replace_argument("y", labels, args, kwargs)


@backend.untraced
def _unclip_probabilities(model: keras.Model, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Lifts probabilities above the value at which Keras' loss clips them, and their gradient.

    A network that is sure of its old classes gives a new one next to no probability.
    """
    guard, given = _read_call(model, args, kwargs)
    predictions = given.get("y_pred")
    if guard is None or not guard.live.tasks or predictions is None:
        return args, kwargs
    tensors = keras.tree.flatten(predictions)
    for index, output in enumerate(outputs.describe(model, predictions, None)):
        if output.kind == "probabilities" and outputs.is_scored(tensors[index]):
            tensors[index] = outputs.lift_clipped_probabilities(tensors[index])
    predictions = keras.tree.pack_sequence_as(predictions, tensors)
    return _replace_argument("y_pred", predictions, args, kwargs)


@backend.untraced
def _add_rehearsal(loss: Any, model: keras.Model, args: Any, kwargs: Any) -> Any:
    guard, given = _read_call(model, args, kwargs)
    if guard is None:
        return loss
    batch = given.get("y"), given.get("y_pred"), given.get("sample_weight")
    return guard.add_rehearsal(loss, model, given.get("x"), batch)


def _read_call(model: keras.Model, args: Any, kwargs: Any) -> tuple[Guard | None, dict[str, Any]]:
    """Returns the model's guard if a loss is for training, and the loss's arguments by name."""
    optimizer = optimizer_of(model)
    given = dict(zip(_LOSS_ARGUMENTS, args, strict=False)) | kwargs
    if optimizer is None or not given.get("training", True):
        return None, given
    return optimizer.guard, given


def _replace_argument(name: str, value: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns the arguments of `compute_loss` with another value for one of them."""
    if name in kwargs:
        return args, kwargs | {name: value}
    index = _LOSS_ARGUMENTS.index(name)
    return (*args[:index], value, *args[index + 1 :]), kwargs


def _compute_stateless_loss(model: keras.Model, compute: Method, *args: Any, **kwargs: Any) -> Any:
    """Hands the guard the values of the optimizer's variables, which rehearsal reads.

    JAX's step has them as an argument, but computes its loss in a scope without them.
    """
    optimizer = optimizer_of(model)
    values = kwargs.get("optimizer_variables")
    if optimizer is None or values is None:
        return compute(*args, **kwargs)
    values_by_id = dict(zip(map(id, model.optimizer.variables), values, strict=True))
    with internals.shadowed(optimizer.guard, "step_values", values_by_id):
        return compute(*args, **kwargs)
