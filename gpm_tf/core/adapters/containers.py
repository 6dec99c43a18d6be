"""Layers that have no matrix of their own, but hide masks or calls from their children."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import keras
from keras import layers, tree

from gpm_tf.core.adapters.base import Adapter, Call
from gpm_tf.core.adapters.layers import takes_training
from gpm_tf.core.backend import internals


def _inference(layer: keras.Layer) -> dict[str, bool]:
    return {"training": False} if takes_training(layer) else {}


class AttentionAdapter(Adapter):
    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        return None

    def child_masks(self, layer: Any, arguments: dict[str, Any]) -> list[tuple[keras.Layer, Any]]:
        def mask(name: str) -> Any:
            given = arguments.get(f"{name}_mask")
            return internals.noted(arguments[name], "mask") if given is None else given

        query, value = mask("query"), mask("value")
        key = value if arguments["key"] is None else mask("key")
        masks = {"key": key, "value": value}
        children = internals.attention_projections(layer)
        return [(child, masks.get(role, query)) for role, child in children.items()]


class RNNAdapter(Adapter):
    """Steps the cell itself: cuDNN never calls it, and Keras' loop calls it once too often."""

    method = "inner_loop"

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        return tree.flatten(arguments["mask"])[0]

    def steps(self, layer: Any, call: Call) -> Iterator[Any]:
        sequences, states = call.arguments["sequences"], call.arguments["initial_state"]
        states = list(states) if tree.is_nested(states) else [states]
        times = range(tree.flatten(sequences)[0].shape[1])
        for time in reversed(times) if layer.go_backwards else times:
            live = None if call.mask is None else call.mask[:, time].reshape(-1)
            yield live
            inputs = tree.map_structure(lambda x, time=time: x[:, time], sequences)
            _, updated = layer.cell(inputs, states, **_inference(layer.cell))
            flat = tree.flatten(updated)
            if live is not None:
                flat = [
                    keras.ops.where(live.reshape(-1, *[1] * (len(new.shape) - 1)), new, old)
                    for new, old in zip(flat, tree.flatten(states), strict=True)
                ]
            states = tree.pack_sequence_as(states, flat)


class TimeDistributedAdapter(Adapter):
    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        mask = arguments["mask"]
        return mask if mask is not None and len(mask.shape) == 2 else None

    def steps(self, layer: Any, call: Call) -> Iterator[Any] | None:
        takes_mask = "mask" in inspect.signature(type(layer.layer).call).parameters
        return None if call.mask is None or takes_mask else self._masked(layer, call, call.mask)

    def _masked(self, layer: Any, call: Call, mask: Any) -> Iterator[Any]:
        for time in range(mask.shape[1]):
            yield mask[:, time]
            layer.layer.call(call.arguments["inputs"][:, time], **_inference(layer.layer))


_RNNS = ("RNN", "SimpleRNN", "LSTM", "GRU", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")

ADAPTERS: dict[type, Adapter] = {
    layers.MultiHeadAttention: AttentionAdapter(),
    layers.GroupQueryAttention: AttentionAdapter(),
    layers.TimeDistributed: TimeDistributedAdapter(),
    **{getattr(layers, name): RNNAdapter() for name in _RNNS},
}
