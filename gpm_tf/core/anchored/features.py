"""Compares stand-ins with real inputs, by the activations that they cause in a network."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core.adapters.layers import recurrent_layers
from gpm_tf.core.anchored.loops import compile_loop
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Arrays, Place
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

# The inputs of at most this many layers are looked at, evenly spread over the network's depth.
DEPTHS = 8
# A `mismatch` is measured on this many stand-ins, and on as many real inputs.
MEASURED = 256


class Features:
    """Statistics of what enters the layers of a model, from one of its stages on.

    Where a layer acts at many positions, they are each channel's mean and deviation over those.

    Attributes:
        has_positions: Whether that is so, for each depth of the last batch.
    """

    def __init__(self, chain: Chain, start: int, place: Place) -> None:
        self.chain = chain
        self._start = start
        self._place = place
        self.has_positions: list[bool] = []
        self._layers = _choose_layers(chain, start)
        self._loops = [(rnn, compile_loop(rnn.inner_loop)) for rnn in recurrent_layers(chain.model)]

    def tensors(self, values: list[Tensor]) -> list[Tensor]:
        """Returns a matrix for each depth, with a row for each example of a batch."""
        batch = values[0]
        with noting_inputs(self._layers, batch) as inputs:
            self.chain.outputs(self._place.nest(values), self._start, {})
        usable = [layer for layer in self._layers if _is_usable(inputs.get(id(layer)), batch)]
        self.has_positions = [len(inputs[id(layer)].shape) > 2 for layer in usable]
        return [_summarise(inputs[id(layer)], layer) for layer in usable]

    def of(self, arrays: Arrays) -> list[np.ndarray]:
        """As `tensors`, for any number of examples."""
        batches = []
        with backend.in_step(), contextlib.ExitStack() as stack:
            for rnn, loop in self._loops:
                stack.enter_context(internals.hooked(rnn, "inner_loop", loop))
            for rows in self._place.batches(self.chain.model, len(arrays[0])):
                values = [backend.to_tensor(array[rows]) for array in arrays]
                batches.append(map(backend.to_numpy, self.tensors(values)))
            return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


def _choose_layers(chain: Chain, start: int) -> list[keras.Layer]:
    """Returns up to `DEPTHS` layers that have a matrix, from stage `start` on.

    A recurrent layer takes the place of its cell, which only runs within a loop.
    """
    weighted = chain.layers(start)
    weighted_ids = set(map(id, weighted))
    rnns = recurrent_layers(chain.model)
    cell_ids = {id(cell) for rnn in rnns for cell in internals.all_layers(rnn.cell)}
    candidates = weighted + [rnn for rnn in rnns if id(rnn.cell) in weighted_ids]
    layers = [
        layer
        for layer in candidates
        if id(layer) not in cell_ids and any(weight.ndim > 1 for weight in layer.weights)
    ]
    depths = np.linspace(0, len(layers) - 1, min(DEPTHS, len(layers)))
    return [layers[round(depth)] for depth in depths]


@contextlib.contextmanager
def noting_inputs(layers: Iterable[keras.Layer], batch: Tensor) -> Iterator[dict[int, Tensor]]:
    """Yields the input of each layer's first call, by its id, for a pass that changes no state.

    A tensor within a traced loop or branch is left out, as it could not be used beside the `batch`.
    """
    inputs: dict[int, Tensor] = {}

    def with_note(layer: keras.Layer) -> Callable[..., Any]:
        original = layer.call

        def call(*args: Any, **kwargs: Any) -> Any:
            first = tree.flatten([*args, *kwargs.values()])[0]
            if ops.is_tensor(first) and backend.is_beside(first, batch):
                inputs.setdefault(id(layer), first)
            return original(*args, **kwargs)

        return call

    with internals.stateless_scope({}), contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(internals.hooked(layer, "call", with_note(layer)))
        yield inputs


def _is_usable(value: Tensor, batch: Tensor) -> bool:
    """Whether a layer's input has real numbers for each example of the batch."""
    is_real = value is not None and backend.is_dense(value) and "float" in str(value.dtype)
    return is_real and len(value.shape) > 1 and value.shape[0] == batch.shape[0]


def _summarise(value: Tensor, layer: keras.Layer) -> Tensor:
    """Returns a row for each example: its input, or each channel's mean and deviation."""
    value = ops.cast(value, "float32")
    if len(value.shape) == 2:
        return value
    if getattr(layer, "data_format", None) == "channels_first":
        value = ops.moveaxis(value, 1, -1)
    value = ops.reshape(value, [value.shape[0], -1, value.shape[-1]])
    mean = ops.mean(value, axis=1)
    variance = ops.mean(ops.square(value - mean[:, None]), axis=1)
    # The root has no gradient at 0, as for a channel that is off everywhere.
    floor = 1e-6 * ops.stop_gradient(ops.mean(variance)) + 1e-20
    return ops.concatenate([mean, ops.sqrt(variance + floor)], axis=1)


def mismatch(real: list[np.ndarray], made: list[np.ndarray]) -> float:
    """Returns how unlike the real inputs' features those of some stand-ins are.

    At each depth it is the squared difference of their means and of their deviations, as a share of
    the real features' variance, less what chance gives. The worst depth counts.
    """
    worst = 0.0
    for expected, actual in zip(real, made, strict=True):
        mean_gap = np.square(expected.mean(0) - actual.mean(0)).sum()
        deviation_gap = np.square(expected.std(0) - actual.std(0)).sum()
        variance = expected.var(axis=0).sum()
        if variance > 1e-10 * np.square(expected).mean():  # Constant features tell nothing.
            share = float((mean_gap + deviation_gap) / variance)
            # Sampling gives a mean a squared error of variance / n, and a deviation half of that.
            worst = max(worst, share - 1.5 / len(expected) - 1.5 / len(actual))
    return worst
