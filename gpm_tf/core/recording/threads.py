"""Keeps an update apart from what other threads do."""

from __future__ import annotations

import contextlib
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

from gpm_tf.core.backend import backend, internals

# A recording changes settings of the whole process, such as TensorFlow's eager mode. So only one
# update runs at a time.
_UPDATE_LOCK = threading.RLock()
# Under JAX these methods take the weights out of the model's variables while they run.
_TAKING_WEIGHTS = "predict", "predict_on_batch", "evaluate", "test_on_batch"
_WEIGHT_LOCKS: weakref.WeakKeyDictionary[keras.Layer, threading.RLock] = weakref.WeakKeyDictionary()


def _weight_lock(model: keras.Layer) -> threading.RLock:
    return _WEIGHT_LOCKS.setdefault(model, threading.RLock())


@contextlib.contextmanager
def updating(model: keras.Layer) -> Iterator[None]:
    """Waits for any other update, and for any call that has taken the model's weights."""
    with _UPDATE_LOCK, _weight_lock(model):
        yield


def extend(model: keras.Model) -> None:
    """Makes the methods that would take a model's weights away wait for its update."""
    if backend.stateless:
        for name in _TAKING_WEIGHTS:
            internals.extend(model, name, _call_with_lock)


def _call_with_lock(
    model: keras.Model, method: Callable[..., Any], *args: Any, **kwargs: Any
) -> Any:
    with _weight_lock(model):
        return method(*args, **kwargs)
