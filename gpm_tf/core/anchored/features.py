"""What a network's layers make of some inputs. That tells how well stand-ins stand in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Arrays, Place
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

# The inputs of at most this many layers are looked at, evenly spread over the network's depth.
DEPTHS = 8
# Stand-ins with a higher `mismatch` are poor. Gaussian draws had up to 0.04 on digits and tables,
# and 0.12 or more on photographs.
POOR = 0.07
# Refined stand-ins vary less than real inputs, and still served a ResNet18 well at 0.3.
POOR_IF_REFINED = 0.5


class Features:
    """Statistics of what enters the layers of a model, from one of its stages on.

    Where a layer acts at many positions, they are each channel's mean and deviation over those.

    Attributes:
        has_positions: Whether that is so, for each depth of the last batch.
    """

    def __init__(self, chain: Chain, start: int, place: Place) -> None:
        self._chain = chain
        self._start = start
        self._place = place
        self.has_positions: list[bool] = []
        inside = {id(layer) for layer in chain.layers(start)}
        loops = [x for x in internals.all_layers(chain.model) if isinstance(x, keras.layers.RNN)]
        cells = {id(cell) for loop in loops for cell in internals.all_layers(loop.cell)}
        layers = [
            layer
            for layer in chain.layers(start) + [x for x in loops if id(x.cell) in inside]
            if id(layer) not in cells and any(w.ndim > 1 for w in layer.weights)
        ]
        places = np.linspace(0, len(layers) - 1, min(DEPTHS, len(layers)))
        self._layers = [layers[round(place)] for place in places]

    def tensors(self, values: list[Tensor]) -> list[Tensor]:
        """Returns a matrix for each depth, with a row for each example of a batch."""
        rows = values[0]
        seen: dict[int, Tensor] = {}
        with contextlib.ExitStack() as stack:
            stack.enter_context(internals.stateless_scope({}))
            for layer in self._layers:
                stack.enter_context(noting_inputs(layer, rows, seen))
            self._chain.outputs(self._place.nest(values), self._start, {})
        fitting = [layer for layer in self._layers if _fits(seen.get(id(layer)), rows)]
        self.has_positions = [len(seen[id(layer)].shape) > 2 for layer in fitting]
        return [_statistics(seen[id(layer)], layer) for layer in fitting]

    def of(self, arrays: Arrays) -> list[np.ndarray]:
        """As `tensors`, for any number of examples."""
        batches = []
        with backend.in_step():
            for rows in self._place.batches(len(arrays[0])):
                values = [backend.to_tensor(array[rows]) for array in arrays]
                batches.append(map(backend.to_numpy, self.tensors(values)))
            return [np.concatenate(parts) for parts in zip(*batches, strict=True)]


@contextlib.contextmanager
def noting_inputs(layer: keras.Layer, rows: Tensor, seen: dict[int, Tensor]) -> Iterator[None]:
    original = layer.call

    def call(*args: Any, **kwargs: Any) -> Any:
        first = tree.flatten([*args, *kwargs.values()])[0]
        if ops.is_tensor(first) and backend.is_beside(first, rows):
            seen.setdefault(id(layer), first)
        return original(*args, **kwargs)

    with internals.hooked(layer, "call", call):
        yield


def _fits(value: Tensor, rows: Tensor) -> bool:
    """Whether a layer's input has real numbers for each example."""
    numbers = value is not None and backend.is_dense(value) and "float" in str(value.dtype)
    return numbers and len(value.shape) > 1 and value.shape[0] == rows.shape[0]


def _statistics(value: Tensor, layer: keras.Layer) -> Tensor:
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
    found = [0.0]
    for a, b in zip(real, made, strict=True):
        gap = np.square(a.mean(0) - b.mean(0)).sum() + np.square(a.std(0) - b.std(0)).sum()
        if (variance := a.var(axis=0).sum()) > 1e-10 * np.square(a).mean():
            found.append(float(gap / variance) - 1.5 / len(a) - 1.5 / len(b))
    return max(found)
