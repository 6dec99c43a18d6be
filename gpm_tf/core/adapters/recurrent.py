"""Recurrent cells: `kernel` on the step's input, `recurrent_kernel` on the state."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.base import BY_NAME, Adapter, Call
from gpm_tf.core.adapters.convolution import extract_patches, to_channels_last
from gpm_tf.core.adapters.sites import Part, Site
from gpm_tf.core.backend import backend


def _read_input_and_state(call: Call) -> tuple[np.ndarray, np.ndarray]:
    state = keras.tree.flatten(call.arguments["states"])[0]
    return call.unpadded(call.inputs), call.unpadded(backend.to_numpy(state))


class CellAdapter(Adapter):
    def sites(self, layer: Any) -> list[Site]:
        return [
            Site("kernel", layer.kernel, layer.bias),
            Site("recurrent_kernel", layer.recurrent_kernel),
        ]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        inputs, state = _read_input_and_state(call)
        yield "kernel", inputs
        yield "recurrent_kernel", state


class GRUCellAdapter(CellAdapter):
    """With `reset_after` each kernel has a bias; without, the candidate reads the reset state."""

    def sites(self, layer: Any) -> list[Site]:
        recurrent = layer.recurrent_kernel
        if not layer.reset_after:
            split = 2 * layer.units  # The two gates' columns come before the candidate's.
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
            inputs, state = _read_input_and_state(call)
            gate = slice(layer.units, 2 * layer.units)
            reset = inputs @ backend.to_numpy(layer.kernel)[:, gate]
            reset += state @ backend.to_numpy(layer.recurrent_kernel)[:, gate]
            if layer.bias is not None:
                reset += backend.to_numpy(layer.bias)[gate]
            yield "candidate", backend.to_numpy(layer.recurrent_activation(reset)) * state


class ConvLSTMCellAdapter(CellAdapter):
    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        inputs, state = (
            to_channels_last(array, layer.data_format) for array in _read_input_and_state(call)
        )
        size = layer.kernel_size
        ones = (1,) * layer.rank
        for rows in extract_patches(
            inputs, size, layer.strides, layer.dilation_rate, layer.padding
        ):
            yield "kernel", rows
        for rows in extract_patches(state, size, ones, ones, "same"):
            yield "recurrent_kernel", rows


ADAPTERS: dict[type, Adapter] = {
    keras.layers.SimpleRNNCell: CellAdapter(),
    keras.layers.LSTMCell: CellAdapter(),
    keras.layers.GRUCell: GRUCellAdapter(),
}
BY_NAME["keras", "ConvLSTMCell"] = ConvLSTMCellAdapter()  # Keras does not export that class.
