"""Runs a model on stand-ins between steps, compiled where that pays."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
from keras import tree

from gpm_tf.core.adapters.batch_padding import BatchPadding, first_examples
from gpm_tf.core.adapters.layers import recurrent_layers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

Function = Callable[[Any], Any]


def compiled_if_possible(function: Function, compiler: Callable[[Function], Function]) -> Function:
    """Returns `function` compiled. If that fails, it runs eagerly from then on.

    The user's layers need not be traceable. A true fault shows again in the eager call.
    """
    compiled: Function | None = compiler(function)

    def run(argument: Any) -> Any:
        nonlocal compiled
        if compiled is not None:
            with contextlib.suppress(Exception):
                return compiled(argument)
            compiled = None
        return function(argument)

    return run


class Inference:
    """A function of a batch that runs a `model`, and changes nothing in it.

    Most layers cost little more eagerly than compiled. A recurrent one takes milliseconds for each
    step of a sequence, so a model that has one is compiled, if it can be.
    """

    def __init__(self, model: keras.Layer, function: Function) -> None:
        self._model = model
        self._function = function
        self._padding = BatchPadding(model)
        self._compiled: Function | None = None
        if recurrent_layers(model):
            self._compiled = compiled_if_possible(self._run, backend.compiled_pure)

    def __call__(self, batch: Tensor, weights: Mapping[int, Tensor] | None = None) -> Any:
        """Returns the function's value, with other `weights` by the variables' ids."""
        padded = self._padding.pad(batch)
        with backend.in_step():
            results = self._evaluate(padded, weights or {})
        if padded is batch:
            return results
        return first_examples(results, tree.flatten(batch)[0].shape[0])

    def _evaluate(self, batch: Tensor, weights: Mapping[int, Tensor]) -> Any:
        if self._compiled is None:
            return self._run((weights, batch))
        values = {id(variable): backend.read(variable) for variable in self._model.weights}
        values.update(weights)
        return self._compiled((values, batch))

    def _run(self, arguments: tuple[Mapping[int, Tensor], Tensor]) -> Any:
        values, batch = arguments
        with internals.stateless_scope(dict(values)), internals.keeping_losses(self._model):
            return self._function(batch)
