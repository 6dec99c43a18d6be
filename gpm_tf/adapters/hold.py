"""Keeps a layer in inference mode, so that its forward pass stops rewriting its own weights.

Batch normalisation and spectral normalisation change weights where no optimizer sees it. Setting
`trainable = False` would stop that too, but the next `model.trainable = True` would undo it in
silence, and it shifts the positions by which Keras matches optimizer state to weights.
"""

from __future__ import annotations

import inspect
from typing import Any

import keras
import tensorflow as tf

from gpm_tf.adapters import internals

_HOLDERS = "_gpm_holders"


class _Holders:
    """The tokens of those who hold a layer. Not a container, which Keras would try to save."""

    def __init__(self) -> None:
        self.tokens: set[object] = set()


def rewrites_itself(layer: keras.Layer) -> bool:
    """Whether the layer has state that it may update while training."""
    takes_training = "training" in inspect.signature(type(layer).call).parameters
    return takes_training and bool(internals.state_weights(layer))


def set_held(layer: keras.Layer, token: object, held: bool) -> None:
    """The layer stays in inference mode for as long as any token holds it."""
    if _HOLDERS not in vars(layer):
        if not held:
            return
        _install(layer)
    tokens = vars(layer)[_HOLDERS].tokens
    (tokens.add if held else tokens.discard)(token)


def _install(layer: keras.Layer) -> None:
    holders, original = _Holders(), layer.call
    signature = inspect.signature(type(layer).call)

    @tf.autograph.experimental.do_not_convert
    def arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
        if not holders.tokens:
            return args, kwargs
        bound = signature.bind(layer, *args, **kwargs)
        bound.arguments["training"] = False
        return bound.args[1:], bound.kwargs

    def call(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = arguments(args, kwargs)
        return original(*args, **kwargs)

    call.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
    vars(layer).update({_HOLDERS: holders, "call": call})
