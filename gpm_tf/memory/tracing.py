"""Every use of TensorFlow's private API, and of the interpreter's stack and heap.

An optimizer is given variables, never the model, and a traced function never runs Python again.
Both would let protection lapse in silence; this file closes the two gaps.
"""

from __future__ import annotations

import gc
import importlib.util
import inspect
import uuid
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.eager.polymorphic_function.polymorphic_function import Function

from gpm_tf.adapters import internals

_STALE = "the_gpm_memory_changed_after_this_function_was_traced__trace_it_again"

# The modules whose frames hold the model that is being saved, loaded or trained.
_KERAS_MODULES = ("keras.src.saving", "keras.src.backend", "keras.src.trainers")
_OTHER_MODULES = ("tensorflow.python.checkpoint", "keras.src.callbacks", "keras.src.legacy.saving")


def check_versions() -> None:
    """Refuses a Keras or TensorFlow in which what this file relies on has moved."""
    missing = [m for m in (*_KERAS_MODULES, *_OTHER_MODULES) if not importlib.util.find_spec(m)]
    cache = getattr(tf.function(lambda: None), "_function_cache", None)
    if missing or not (hasattr(cache, "values") and hasattr(cache, "clear")):
        raise ImportError(
            f"gpm_tf cannot keep its protection under Keras {keras.__version__} and TensorFlow "
            f"{tf.__version__}: {missing or 'the cache of tf.function'} has moved. Upgrade gpm_tf, "
            "or install the versions that its BUILD.md names."
        )


class TraceGuard:
    """Ties traced training steps to the state of the memory that they were traced with.

    Each trace captures a small resource. When the memory changes, every `tf.function` that holds
    it is made to trace again, and the resource is destroyed: a concrete function, which cannot
    trace again, then fails instead of training with the old memory. An assertion would not do,
    as XLA drops them.
    """

    def __init__(self) -> None:
        self._handle: Any = None

    def stamp(self) -> None:
        """Marks the function that is being traced, if any."""
        if tf.executing_eagerly():
            return
        if self._handle is None:
            with tf.init_scope():
                name = f"{_STALE}__{uuid.uuid4().hex}"
                self._handle = tf.raw_ops.VarHandleOp(dtype=tf.float32, shape=[], shared_name=name)
                tf.raw_ops.AssignVariableOp(resource=self._handle, value=0.0)
            self._destroy = weakref.finalize(self, _destroy, self._handle)
            self._destroy.atexit = False
        tf.raw_ops.AssignAddVariableOp(resource=self._handle, value=1.0)  # Adding 0 is pruned.

    def retire(self, variables: Iterable[keras.Variable] = ()) -> None:
        """Retires every stamped trace, and every trace that uses one of `variables`."""
        handles = {id(handle) for variable in variables for handle in _handles(variable)}
        if self._handle is not None:
            handles.add(id(self._handle))
        if handles:
            for function in _functions():
                traces = function._function_cache.values()
                if any(id(x) in handles for trace in traces for x in trace.graph.external_captures):
                    function._function_cache.clear()
        if self._handle is not None:
            self._destroy()
            self._handle = None


def _destroy(handle: Any) -> None:
    with tf.init_scope():
        tf.raw_ops.DestroyResourceOp(resource=handle)


def _handles(variable: keras.Variable) -> list[Any]:
    value = internals.tf_variable(variable)
    return [copy.handle for copy in getattr(value, "values", (value,))]


def _functions() -> list[Any]:
    kinds = {Function, *Function.__subclasses__()}
    return [
        x for x in gc.get_referrers(*kinds) if type(x) in kinds and hasattr(x, "_function_cache")
    ]


def called_from(module: str, function: str | None = None) -> bool:
    """Whether code of `module`, or that function of it, is among the callers."""
    frame = inspect.currentframe()
    while frame is not None:
        inside = frame.f_globals.get("__name__", "").startswith(module)
        if inside and function in (None, frame.f_code.co_name):
            return True
        frame = frame.f_back
    return False


def move_to_end(callback: keras.callbacks.Callback) -> None:
    """Lets a callback run last in the list that is calling it, from the next event on."""
    for caller in callers("keras.src.callbacks"):
        if isinstance(caller, keras.callbacks.CallbackList):
            # A new list: Keras is looping over the old one.
            caller.callbacks = [*(c for c in caller.callbacks if c is not callback), callback]
            return


def callers(*modules: str) -> Iterator[Any]:
    """Yields, innermost first, the objects that the calling code of `modules` works on."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_globals.get("__name__", "").startswith(modules):
            for name in ("self", "saveable", "model"):
                if name in frame.f_code.co_varnames + frame.f_code.co_freevars:
                    yield frame.f_locals.get(name)
        frame = frame.f_back


def enclosing_models() -> list[keras.Layer]:
    """Returns what Keras or `tf.train.Checkpoint` is training, saving or loading right now."""
    found: list[keras.Layer] = []
    for caller in callers(*_KERAS_MODULES):
        if isinstance(caller, keras.Layer):
            found = [caller]
    for caller in callers("tensorflow.python.checkpoint"):
        if isinstance(caller, tf.train.Checkpoint):
            parts = tf.train.TrackableView(caller).descendants()
            return [part for part in parts if isinstance(part, keras.Layer)]
    return found


check_versions()
