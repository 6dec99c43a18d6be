"""Cuts a model's graph into stages, at the tensors that all of its paths go through."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import tree

from gpm_tf.core.adapters.layers import weighted_layers
from gpm_tf.core.backend import internals
from gpm_tf.core.backend.base import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class Stage:
    """The nodes of a graph between two cuts."""

    nodes: list[Any]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]

    @property
    def operation(self) -> keras.Operation | None:
        """Its only operation, if that is called with nothing but one tensor."""
        node = self.nodes[0]
        is_alone = len(self.nodes) == len(self.inputs) == 1 and node.outputs == self.outputs
        has_options = any(value is not None for value in node.arguments.kwargs.values())
        if is_alone and len(node.arguments.args) == 1 and not has_options:
            return node.operation
        return None

    @property
    def key(self) -> Hashable:
        """Is equal for stages of several models that compute the same."""
        if self.operation is None:
            return tuple(map(id, [*self.nodes, *self.outputs]))
        return (id(self.operation),)

    @property
    def layers(self) -> list[keras.Layer]:
        """Its layers that have weights."""
        layers = (node.operation for node in self.nodes if isinstance(node.operation, keras.Layer))
        return weighted_layers(*layers)

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(map(id, self.inputs), tensors, strict=True))
        for node in self.nodes:
            args, kwargs = node.arguments.fill_in(values)
            results = tree.flatten(internals.call_for_inference(node.operation, args, kwargs))
            values.update(zip(map(id, node.outputs), results, strict=False))
        return [values[id(output)] for output in self.outputs]


def cut_into_stages(model: keras.Layer) -> list[Stage]:
    """Returns the stages in order, or none for a model that is not a graph of layers.

    A stage also ends where all strings have become numbers, however many tensors those are. It
    never ends at a tensor that carries a mask, because a stand-in would enter without the mask.
    """
    nodes = _inline_text_models(internals.nodes_of(model))
    if not nodes:
        return []
    text_nodes = _find_text_nodes(nodes)
    nodes = text_nodes + [node for node in nodes if node not in text_nodes]
    last_use = {id(tensor): i for i, node in enumerate(nodes) for tensor in node.input_tensors}
    last_use.update(dict.fromkeys(map(id, model.outputs), len(nodes)))

    stages: list[Stage] = []
    start = 0
    inputs = list(model.inputs)
    live = inputs  # The tensors that have been computed, and that a later node still reads.
    for end, node in enumerate(nodes, 1):
        live = [tensor for tensor in [*live, *node.outputs] if last_use.get(id(tensor), -1) >= end]
        is_cut = len(live) == 1 and internals.noted(live[0], "mask") is None
        if is_cut or end in (len(text_nodes), len(nodes)):
            outputs = model.outputs if node is nodes[-1] else live
            stage = Stage(nodes[start:end], inputs, outputs)
            # A stage that is a nested model is cut further.
            stages += cut_into_stages(stage.operation) or [stage]
            start = end
            inputs = live
    return stages


class _Handover:
    """A node that only passes tensors on, into a nested model's graph or out of it.

    It has the attributes of a Keras node, and also serves as that node's `arguments`.
    """

    def __init__(self, inputs: list[keras.KerasTensor], outputs: list[keras.KerasTensor]) -> None:
        self.input_tensors = inputs
        self.outputs = outputs
        self.arguments = self
        self.args = ()
        self.kwargs: dict[str, Any] = {}

    def fill_in(self, values: dict[int, Tensor]) -> tuple[list[Tensor], dict[str, Any]]:
        return [values[id(tensor)] for tensor in self.input_tensors], {}

    def operation(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors


def _reads_text(node: Any) -> bool:
    return any(tensor.dtype == "string" for tensor in node.input_tensors)


def _inline_text_models(nodes: list[Any]) -> list[Any]:
    """Puts the nodes of each nested model that reads strings in its place, if it is called once."""
    inlined: list[Any] = []
    for node in nodes:
        nested = node.operation
        calls = (other.operation is nested for other in nodes)
        if _reads_text(node) and internals.nodes_of(nested) and sum(calls) == 1:
            inlined.append(_Handover(node.input_tensors, nested.inputs))
            inlined.extend(_inline_text_models(internals.nodes_of(nested)))
            inlined.append(_Handover(nested.outputs, node.outputs))
        else:
            inlined.append(node)
    return inlined


def _find_text_nodes(nodes: list[Any]) -> list[Any]:
    """Returns the nodes that read strings, and all that those depend on, in their order."""
    text_nodes: list[Any] = []
    needed: set[int] = set()
    for node in reversed(nodes):
        if _reads_text(node) or needed.intersection(map(id, node.outputs)):
            text_nodes.insert(0, node)
            needed.update(map(id, node.input_tensors))
    return text_nodes
