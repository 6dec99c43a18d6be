"""Lets Keras' own methods see what only the whole model knows about its head.

A layer cannot see the layers before it, a table's column names or the labels. So `predict`,
`evaluate` and `fit` check those here, and a saved head leaves out the weights that its model's
file has anyway. `hooks.py` calls these functions for the models that have a head.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gpm_tf.core.backend import internals
from gpm_tf.core.classes import backbone, naming, targets
from gpm_tf.core.classes.head import IncrementalHead, find_heads


def _make_wrapper(trains: bool) -> Callable[..., Any]:
    """Returns what runs in place of a method such as `predict`, or with `trains` such as `fit`."""

    def run(model: keras.Model, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        heads = find_heads(model)
        for head in heads:
            head.learned()  # This refuses an empty head, which would answer with no columns.
        # Within `fit` the backbone moves on purpose, also for its validation and its callbacks.
        if not trains:
            _check_backbone(model, [head for head in heads if not head.is_checked])
        call = inspect.signature(method).bind(*args, **kwargs)
        if "x" in call.arguments and not kwargs.get("_use_cached_eval_dataset"):
            for head in heads:
                _prepare_arguments(model, head, call)
        with contextlib.ExitStack() as stack:
            for head in heads:
                stack.enter_context(head.skip_checks())
            return method(*call.args, **call.kwargs)

    return run


# Each is made once, since `internals.extend` tells by identity that a method has it already.
_TRAINING_WRAPPER = _make_wrapper(trains=True)
_SERVING_WRAPPER = _make_wrapper(trains=False)


def extend(model: keras.Model) -> None:
    """Adds the checks to the methods of a model, if it has a head."""
    if find_heads(model):
        for name in "predict", "predict_on_batch", "evaluate", "test_on_batch":
            internals.extend(model, name, _SERVING_WRAPPER)
        for name in "fit", "train_on_batch":
            internals.extend(model, name, _TRAINING_WRAPPER)
        if hasattr(type(model), "has_task_weights"):
            # A KerasHub task saves its own layers in a preset only if they have Keras weights.
            vars(model)["has_task_weights"] = lambda: True


def _check_backbone(model: keras.Model, heads: list[IncrementalHead]) -> None:
    """Refuses a backbone that has changed since one of these heads learned."""
    if not heads:
        return
    now = backbone.take_imprint(model, copy=False)
    for head in heads:
        if conflict := head.learned().backbone.find_conflict(now):
            raise ValueError(conflict)


def _prepare_arguments(
    model: keras.Model, head: IncrementalHead, call: inspect.BoundArguments
) -> None:
    """Puts a call's columns in the head's order, and its labels in the form that a loss takes."""
    columns = head.learned().columns

    def prepare(x: Any, y: Any = None, *rest: Any) -> tuple[Any, ...]:
        return *targets.encode_labels(model, head, naming.order_columns(x, columns), y), *rest

    arguments = call.arguments
    if "y" not in call.signature.parameters:
        arguments["x"] = naming.order_columns(arguments["x"], columns)
        return
    arguments["x"], arguments["y"] = prepare(arguments.get("x"), arguments.get("y"))
    held_out = arguments.get("validation_data")
    if isinstance(held_out, tuple | list):
        arguments["validation_data"] = prepare(*held_out)
    elif held_out is not None:
        arguments["validation_data"], _ = prepare(held_out)


@contextlib.contextmanager
def saving(model: keras.Layer) -> Iterator[None]:
    """The context of a save, in which a head leaves out its copy of each weight that is saved."""
    with contextlib.ExitStack() as stack:
        for head in find_heads(model):
            if head.state is not None:
                stack.enter_context(head.saving_within(model))
        yield


def restore_heads(root: keras.Layer) -> None:
    """Gives each head of a loaded model those copies back."""
    for head in find_heads(root):
        state = head.state
        if state is not None and head.follow_drift:
            head.state = dataclasses.replace(state, backbone=state.backbone.with_copies_from(root))
