"""Tells when KerasHub is writing a preset: a folder that is made to be uploaded."""

from __future__ import annotations

import contextvars
from typing import Any

import keras

_WRITING = contextvars.ContextVar("writing_preset", default=False)


def is_being_written() -> bool:
    """Whether the weights that Keras is saving go into a preset, and so may hold no example."""
    return _WRITING.get()


def watch(model: keras.Layer) -> None:
    """Makes `is_being_written` true within the `save_to_preset` of a KerasHub backbone or task."""

    def save_to_preset(*args: Any, **kwargs: Any) -> Any:
        token = _WRITING.set(True)
        try:
            return type(model).save_to_preset(model, *args, **kwargs)
        finally:
            _WRITING.reset(token)

    if hasattr(type(model), "save_to_preset"):
        vars(model)["save_to_preset"] = save_to_preset
