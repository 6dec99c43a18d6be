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


def _make_inference_arguments(layer: keras.Layer) -> dict[str, bool]:
    return {"training": False} if takes_training(layer) else {}


def _find_attention_mask(arguments: dict[str, Any], role: str) -> Any:
    """Returns the mask that was passed for the query, key or value, or else the tensor's own."""
    mask = arguments.get(f"{role}_mask")
    if mask is None:
        return internals.noted(arguments[role], "mask")
    return mask


class AttentionAdapter(Adapter):
    """Gives each projection of an attention layer the padding mask of what it reads."""

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        return None

    def child_masks(self, layer: Any, arguments: dict[str, Any]) -> list[tuple[keras.Layer, Any]]:
        masks = {role: _find_attention_mask(arguments, role) for role in ("query", "key", "value")}
        if arguments["key"] is None:  # The value then serves as the key.
            masks["key"] = masks["value"]
        children = internals.attention_projections(layer)
        return [(child, masks.get(role, masks["query"])) for role, child in children.items()]


class RNNAdapter(Adapter):
    """Steps the cell itself: cuDNN never calls it, and Keras' loop calls it once too often."""

    method = "inner_loop"

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        return tree.flatten(arguments["mask"])[0]

    def steps(self, layer: Any, call: Call) -> Iterator[Any]:
        sequences = call.arguments["sequences"]
        states = call.arguments["initial_state"]
        states = list(states) if tree.is_nested(states) else [states]
        times = range(tree.flatten(sequences)[0].shape[1])
        if layer.go_backwards:
            times = times[::-1]
        for time in times:
            step_mask = None
            if call.mask is not None:
                step_mask = call.mask[:, time].reshape(-1)
            yield step_mask
            inputs = tree.map_structure(lambda sequence, time=time: sequence[:, time], sequences)
            _, new_states = layer.cell(inputs, states, **_make_inference_arguments(layer.cell))
            new_states = tree.flatten(new_states)
            if step_mask is not None:  # An example keeps its old state at a padded step.
                new_states = [
                    keras.ops.where(step_mask.reshape(-1, *[1] * (len(new.shape) - 1)), new, old)
                    for new, old in zip(new_states, tree.flatten(states), strict=True)
                ]
            states = tree.pack_sequence_as(states, new_states)


class TimeDistributedAdapter(Adapter):
    """Steps a wrapped layer that takes no mask, so that padded steps are left out."""

    def mask(self, layer: Any, arguments: dict[str, Any]) -> Any:
        mask = arguments["mask"]
        if mask is not None and len(mask.shape) == 2:
            return mask
        return None

    def steps(self, layer: Any, call: Call) -> Iterator[Any] | None:
        takes_mask = "mask" in inspect.signature(type(layer.layer).call).parameters
        if call.mask is None or takes_mask:
            return None
        return self._run_steps(layer, call, call.mask)

    def _run_steps(self, layer: Any, call: Call, mask: Any) -> Iterator[Any]:
        for time in range(mask.shape[1]):
            yield mask[:, time]
            layer.layer.call(
                call.arguments["inputs"][:, time], **_make_inference_arguments(layer.layer)
            )


# The names of Keras' layers that loop over time with a cell.
_RNNS = ("RNN", "SimpleRNN", "LSTM", "GRU", "ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D")

ADAPTERS: dict[type, Adapter] = {
    layers.MultiHeadAttention: AttentionAdapter(),
    layers.GroupQueryAttention: AttentionAdapter(),
    layers.TimeDistributed: TimeDistributedAdapter(),
    **{getattr(layers, name): RNNAdapter() for name in _RNNS},
}
