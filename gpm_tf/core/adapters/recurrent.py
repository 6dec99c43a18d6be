"""Recurrent cells: `kernel` on the step's input, `recurrent_kernel` on the state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.base import BY_NAME, Adapter, Call
from gpm_tf.core.adapters.convolution import channels_last, patches
from gpm_tf.core.adapters.sites import Part, Site
from gpm_tf.core.backend import backend


def _input_and_state(call: Call) -> tuple[np.ndarray, np.ndarray]:
    state = keras.tree.flatten(call.arguments["states"])[0]
    return call.unpadded(call.inputs), call.unpadded(backend.to_numpy(state))


class CellAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        return [
            Site("kernel", layer.kernel, layer.bias),
            Site("recurrent_kernel", layer.recurrent_kernel),
        ]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        inputs, state = _input_and_state(call)
        yield "kernel", inputs
        yield "recurrent_kernel", state


class GRUCellAdapter(CellAdapter):
    """With `reset_after` each kernel has a bias; without, the candidate reads the reset state."""

    def sites(self, layer: Any) -> list[Site]:
        recurrent, split = layer.recurrent_kernel, 2 * layer.units
        if not layer.reset_after:
            return [
                Site("kernel", layer.kernel, layer.bias),
                Site("recurrent_kernel", Part(recurrent, window=(1, 0, split))),
                Site("candidate", Part(recurrent, window=(1, split, split + layer.units))),
            ]
        if layer.bias is None:
            return super().sites(layer)
        return [
            Site("kernel", layer.kernel, Part(layer.bias, window=(0, 0, 1))),
            Site("recurrent_kernel", recurrent, Part(layer.bias, window=(0, 1, 2))),
        ]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        yield from super().rows(layer, call)
        if not layer.reset_after:
            inputs, state = _input_and_state(call)
            gate = slice(layer.units, 2 * layer.units)
            reset = inputs @ backend.to_numpy(layer.kernel)[:, gate]
            reset += state @ backend.to_numpy(layer.recurrent_kernel)[:, gate]
            if layer.bias is not None:
                reset += backend.to_numpy(layer.bias)[gate]
            yield "candidate", backend.to_numpy(layer.recurrent_activation(reset)) * state


class ConvLSTMCellAdapter(CellAdapter):
    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        inputs, state = (channels_last(x, layer.data_format) for x in _input_and_state(call))
        size, ones = layer.kernel_size, (1,) * layer.rank
        for rows in patches(inputs, size, layer.strides, layer.dilation_rate, layer.padding):
            yield "kernel", rows
        for rows in patches(state, size, ones, ones, "same"):
            yield "recurrent_kernel", rows


ADAPTERS: dict[type, Adapter] = {
    keras.layers.SimpleRNNCell: CellAdapter(),
    keras.layers.LSTMCell: CellAdapter(),
    keras.layers.GRUCell: GRUCellAdapter(),
}
BY_NAME["keras", "ConvLSTMCell"] = ConvLSTMCellAdapter()  # Keras does not export that class.
