"""Compiles each recurrent layer's loop once for many batches. JAX would do so at every call."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from gpm_tf.core.anchored.running import compiled_if_possible
from gpm_tf.core.backend import backend, internals

Loop = Callable[..., Any]


def compile_loop(method: Loop) -> Loop:
    """Returns a recurrent layer's `inner_loop`, compiled if the backend gains by that.

    A weight that the present scope has no value for is compiled in. So the model must not train
    while the result is in use.
    """
    if not backend.compiles_operations:
        return method
    compiled = compiled_if_possible(functools.partial(_run, method), backend.compiled_pure)

    def inner_loop(sequences: Any, initial_state: Any, mask: Any, training: bool = False) -> Any:
        if training:  # Its dropout draws from variables, which a compiled call cannot assign.
            return method(sequences, initial_state, mask, training=training)
        return compiled((internals.scope_values(), sequences, initial_state, mask))

    return inner_loop


def _run(method: Loop, arguments: tuple[Any, ...]) -> Any:
    values, sequences, initial_state, mask = arguments
    with internals.stateless_scope(dict(values)):
        return method(sequences, initial_state, mask, training=False)
