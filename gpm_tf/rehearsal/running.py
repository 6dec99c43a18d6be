"""Runs a model on stand-ins between steps, compiled where that pays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import keras

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor

# A larger model repeats its operations, which are then compiled only once. This was not tuned.
FEW_LAYERS = 32


class Inference:
    """A function of a batch that runs `models`, and changes nothing in them.

    Most layers cost little more eagerly than compiled. A recurrent one takes milliseconds for each
    step of a sequence, so a model that has one is compiled, if it can be. So is a small model,
    where the backend would otherwise compile each of its operations alone.
    """

    def __init__(self, models: Iterable[keras.Layer], function: Callable[[Tensor], Any]) -> None:
        self._models, self._function = list(models), function
        self._run: Callable[[tuple[dict[int, Tensor], Tensor]], Any] = self._eagerly
        layers = internals.all_layers(*self._models)
        self._compiled = any(isinstance(layer, keras.layers.RNN) for layer in layers)
        self._compiled |= backend.compiles_operations and len(layers) <= FEW_LAYERS
        if self._compiled:
            self._run = backend.compiled_pure(self._eagerly)

    def __call__(self, batch: Tensor, weights: Mapping[int, Tensor] | None = None) -> Any:
        """Returns the function's value, with other `weights` by the variables' ids."""
        variables = (one for model in self._models for one in model.weights if self._compiled)
        values = {id(one): backend.read(one) for one in variables} | dict(weights or {})
        with backend.in_step():
            try:
                return self._run((values, batch))
            except Exception:
                if not self._compiled:
                    raise
            # The user's layers need not be traceable. A true fault shows again without.
            self._run, self._compiled = self._eagerly, False
            return self._run((values, batch))

    def _eagerly(self, arguments: tuple[dict[int, Tensor], Tensor]) -> Any:
        values, batch = arguments
        with internals.stateless_scope(dict(values)), internals.keeping_losses(self._models[0]):
            return self._function(batch)
