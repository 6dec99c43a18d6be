"""Lets Keras' own methods see what only the whole model knows about its head.

A layer cannot see the layers before it, a table's column names or the labels. So `predict`,
`evaluate` and `fit` check those here, and saving and loading tie the head to its model. A model
that has no head passes through untouched.
"""

from __future__ import annotations

import contextlib
import dataclasses
import inspect
from collections.abc import Callable
from typing import Any

import keras

from gpm_tf.backend.internals import around, saving_lib
from gpm_tf.classes import backbone, names, targets
from gpm_tf.classes.head import IncrementalHead, heads_in

Original = Callable[..., Any]
_STATE = "saveable", "weights_store", "assets_store", "inner_path"


def _learned_heads(model: Any) -> list[IncrementalHead]:
    heads = heads_in(model) if isinstance(model, keras.Layer) else []
    return [head for head in heads if head.state is not None]


def _guarded(trains: bool) -> Callable[..., Any]:
    def run(original: Original, model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        heads = heads_in(model)
        if not heads:
            return original(model, *args, **kwargs)
        for head in heads:
            head.learned()  # This refuses an empty head, which would answer with no columns.
        # Within `fit` the backbone moves on purpose, also for its validation and its callbacks.
        if not trains and (unchecked := [head for head in heads if not head.vouched]):
            now = backbone.imprint(model, copy=False)
            for head in unchecked:
                if conflict := head.learned().backbone.conflict(now):
                    raise ValueError(conflict)
        call = inspect.signature(original).bind(model, *args, **kwargs)
        if not kwargs.get("_use_cached_eval_dataset"):
            for head in heads:
                _prepare(model, head, call)
        with contextlib.ExitStack() as stack:
            for head in heads:
                stack.enter_context(head.vouching())
            return original(*call.args, **call.kwargs)

    return run


def _prepare(model: keras.Model, head: IncrementalHead, call: inspect.BoundArguments) -> None:
    """Puts a call's columns in the head's order, and its labels in the form that a loss takes."""

    def prepared(x: Any, y: Any = None, *rest: Any) -> tuple[Any, ...]:
        x = names.in_order(x, head.learned().columns)
        return *targets.for_keras(model, head, x, y), *rest

    given = call.arguments
    if "y" not in call.signature.parameters:
        given["x"] = names.in_order(given["x"], head.learned().columns)
        return
    given["x"], given["y"] = prepared(given.get("x"), given.get("y"))
    if isinstance(held_out := given.get("validation_data"), tuple | list):
        given["validation_data"] = prepared(*held_out)
    elif held_out is not None:
        given["validation_data"] = prepared(held_out)[0]


for _name in "predict", "predict_on_batch", "evaluate", "test_on_batch", "fit", "train_on_batch":
    around(keras.Model, _name, "self", "x")(_guarded(trains=_name in ("fit", "train_on_batch")))


@around(saving_lib, "_save_state", *_STATE)
def _save(
    original: Original,
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    *args: Any,
    **kwargs: Any,
) -> None:
    """Leaves out the head's copy of each weight that the file holds anyway."""
    with contextlib.ExitStack() as stack:
        for head in [] if inner_path else _learned_heads(saveable):
            stack.enter_context(head.saved_within(saveable))
        original(saveable, weights_store, assets_store, inner_path, *args, **kwargs)


@around(saving_lib, "_load_state", *_STATE)
def _load(
    original: Original,
    saveable: Any,
    weights_store: Any,
    assets_store: Any,
    inner_path: str,
    **options: Any,
) -> None:
    original(saveable, weights_store, assets_store, inner_path, **options)
    for head in [] if inner_path else _learned_heads(saveable):
        state = head.learned()
        if head.follow_drift:
            whole = state.backbone.with_copies_from(saveable)
            head.state = dataclasses.replace(state, backbone=whole)
        if model := backbone.holder_of(head, saveable, state.backbone):
            head.bind(model)
