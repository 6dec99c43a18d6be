"""The settings of a run as plain values, so that two runs can be compared."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np

from gpm_tf.training import Schedule, Trainer

# These say where the data is, and how far to go. A task's fingerprint covers its data.
_NOT_SETTINGS = ("self", "data_dir", "tasks")


def settings_of(**parts: Any) -> dict[str, Any]:
    """Returns the class and the constructor's arguments of each part, as `part.argument`."""
    return {key: value for name, part in parts.items() for key, value in _describe(name, part)}


def differences(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[str]:
    """Lists the settings that both have, with other values. A release may add settings."""
    return [
        f"{key}: {old[key]!r} there, {new[key]!r} here"
        for key in sorted(old.keys() & new.keys())
        if old[key] != new[key]
    ]


def _describe(name: str, part: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(part, str):
        yield name, part
        return
    yield name, type(part).__name__
    arguments = {
        argument
        for kind in type(part).__mro__[:-1]
        for argument in inspect.signature(kind.__init__).parameters  # type: ignore[misc]
    }
    for argument in sorted(arguments.difference(_NOT_SETTINGS).intersection(vars(part))):
        value = getattr(part, argument)
        if isinstance(part, Trainer) and argument == "optimizer":
            optimizer = part.new_optimizer()
            yield f"{name}.optimizer", type(optimizer).__name__
            for key, item in optimizer.get_config().items():
                if key not in ("name", "learning_rate") and item is not None:
                    yield f"{name}.optimizer.{key}", _plain(item)
        elif isinstance(value, Schedule):
            yield from _describe(f"{name}.{argument}", value)
        else:
            yield f"{name}.{argument}", _plain(value)


def _plain(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if isinstance(value, list | tuple | range) or (
        isinstance(value, np.ndarray) and value.size < 99
    ):
        return [_plain(item) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, os.PathLike):
        return os.path.basename(value)
    if isinstance(value, keras.Model):
        return f"a model with weights of shapes {[tuple(w.shape) for w in value.weights]}"
    return getattr(value, "__qualname__", type(value).__name__)
