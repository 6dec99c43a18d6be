"""Lets Keras' own methods see what only the whole model knows about its head.

A layer cannot see the layers before it, a table's column names or the labels. So `predict`,
`evaluate` and `fit` check those here, and saving and loading tie the head to its model. `hooks.py`
calls these functions for the models that have a head.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gpm_tf.core.backend import internals
from gpm_tf.core.classes import backbone, labels, targets
from gpm_tf.core.classes.head import IncrementalHead, heads_in


def _checking(trains: bool) -> Callable[..., Any]:
    def run(model: keras.Model, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        heads = heads_in(model)
        for head in heads:
            head.learned()  # This refuses an empty head, which would answer with no columns.
        # Within `fit` the backbone moves on purpose, also for its validation and its callbacks.
        if not trains and (unchecked := [head for head in heads if not head.is_checked]):
            now = backbone.imprint(model, copy=False)
            for head in unchecked:
                if conflict := head.learned().backbone.conflict(now):
                    raise ValueError(conflict)
        call = inspect.signature(method).bind(*args, **kwargs)
        if "x" in call.arguments and not kwargs.get("_use_cached_eval_dataset"):
            for head in heads:
                _prepare(model, head, call)
        with contextlib.ExitStack() as stack:
            for head in heads:
                stack.enter_context(head.checked())
            return method(*call.args, **call.kwargs)

    return run


_TRAINING, _SERVING = _checking(trains=True), _checking(trains=False)


def extend(model: keras.Model) -> None:
    """Adds the checks to the methods of a model, if it has a head."""
    if heads_in(model):
        for name in "predict", "predict_on_batch", "evaluate", "test_on_batch":
            internals.extend(model, name, _SERVING)
        for name in "fit", "train_on_batch":
            internals.extend(model, name, _TRAINING)


def _prepare(model: keras.Model, head: IncrementalHead, call: inspect.BoundArguments) -> None:
    """Puts a call's columns in the head's order, and its labels in the form that a loss takes."""

    def prepared(x: Any, y: Any = None, *rest: Any) -> tuple[Any, ...]:
        x = labels.in_order(x, head.learned().columns)
        return *targets.for_keras(model, head, x, y), *rest

    given = call.arguments
    if "y" not in call.signature.parameters:
        given["x"] = labels.in_order(given["x"], head.learned().columns)
        return
    given["x"], given["y"] = prepared(given.get("x"), given.get("y"))
    if isinstance(held_out := given.get("validation_data"), tuple | list):
        given["validation_data"] = prepared(*held_out)
    elif held_out is not None:
        given["validation_data"] = prepared(held_out)[0]


@contextlib.contextmanager
def saving(model: keras.Layer) -> Iterator[None]:
    """The context of a save, in which a head leaves out its copy of each weight that is saved."""
    with contextlib.ExitStack() as stack:
        for head in (head for head in heads_in(model) if head.state is not None):
            stack.enter_context(head.saved_within(model))
        yield


def loaded(root: keras.Layer) -> None:
    """Gives each head of a loaded model those copies back, and ties it to its backbone."""
    for head in (head for head in heads_in(root) if head.state is not None):
        state = head.learned()
        if head.follow_drift:
            head.state = dataclasses.replace(state, backbone=state.backbone.with_copies_from(root))
        if model := backbone.holder_of(head, root, state.backbone):
            head.bind(model)
