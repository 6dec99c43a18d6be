"""A model as a chain of stages, so that it can be entered where its frozen layers end."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import tree

from gpm_tf.adapters.layers import takes_training, weighted_layers
from gpm_tf.backend import internals
from gpm_tf.backend.base import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class _Stage:
    """The nodes of a graph between two tensors that all of its paths go through."""

    nodes: list[Any]
    inputs: list[keras.KerasTensor]
    outputs: list[keras.KerasTensor]

    @property
    def operation(self) -> keras.Operation | None:
        """Its only operation, if that is called with nothing but one tensor."""
        alone = len(self.nodes) == len(self.inputs) == 1 and self.nodes[0].outputs == self.outputs
        given = self.nodes[0].arguments
        plain = len(given.args) == 1 and all(one is None for one in given.kwargs.values())
        return self.nodes[0].operation if alone and plain else None

    @property
    def key(self) -> Hashable:
        """Is equal for stages of several models that compute the same."""
        parts = [*self.nodes, *self.outputs] if self.operation is None else [self.operation]
        return tuple(map(id, parts))

    @property
    def layers(self) -> list[keras.Layer]:
        operations = (node.operation for node in self.nodes)
        return weighted_layers(*(one for one in operations if isinstance(one, keras.Layer)))

    def __call__(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        values = dict(zip(map(id, self.inputs), tensors, strict=True))
        for node in self.nodes:
            args, kwargs = node.arguments.fill_in(values)
            found = tree.flatten(node.operation(*args, **kwargs))
            values.update(zip(map(id, node.outputs), found, strict=False))
        return [values[id(output)] for output in self.outputs]


def _stages(model: keras.Layer) -> list[_Stage]:
    """Returns no stage for a model that is not a graph of layers."""
    nodes, stages = internals.nodes_of(model), list[_Stage]()
    if not nodes:
        return []
    last_use = {id(one): n for n, node in enumerate(nodes) for one in node.input_tensors}
    last_use.update(dict.fromkeys(map(id, model.outputs), len(nodes)))
    inputs, live, first = list(model.inputs), list(model.inputs), 0
    for n, node in enumerate(nodes):
        live = [one for one in [*live, *node.outputs] if last_use.get(id(one), -1) > n]
        if len(live) == 1 or node is nodes[-1]:
            stage = _Stage(
                nodes[first : n + 1], inputs, model.outputs if node is nodes[-1] else live
            )
            stages += _stages(stage.operation) or [stage]
            inputs, first = live, n + 1
    return stages


def _head(tensor: keras.KerasTensor) -> keras.Layer | None:
    """Returns the last layer with weights on the way to `tensor`."""
    node, index = internals.origin(tensor)
    if internals.nodes_of(node.operation):
        found = _head(node.operation.outputs[index])
    else:
        within = weighted_layers(node.operation) if isinstance(node.operation, keras.Layer) else []
        found = within[-1] if within else None
    earlier = (_head(one) for one in node.input_tensors)
    return next((one for one in earlier if one is not None), None) if found is None else found


class Chain:
    """Runs a model, in inference mode, from any of its stages. A subclassed model is one stage.

    What enters a stage is a list of tensors, or for a subclassed model whatever it is called with.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.model, self._stages = model, _stages(model)
        self._layers = [stage.layers for stage in self._stages] or [weighted_layers(model)]

    def heads(self, count: int | None = None) -> list[keras.Layer | None]:
        """Returns the layer that makes each output, of which a subclassed model has `count`."""
        if self._stages:
            return list(map(_head, self.model.outputs))
        return self._layers[0][-1:] * (count or 1)

    def width(self, index: int) -> int | None:
        """Returns the length of an output's last axis, if the model fixes one."""
        if not self._stages:
            return getattr(self.heads()[0], "units", None)
        shape = self.model.outputs[index].shape
        return shape[-1] if shape[1:] else None

    def entry(self, past_frozen: bool = True) -> keras.Layer:
        """Returns the first layer that trains, or else the first with weights."""
        layers = [layer for stage in self._layers for layer in stage]
        training = set(map(id, self.model.trainable_weights)) if past_frozen else set()
        own = (
            one for one in layers if training & set(map(id, internals.own_weights(one).values()))
        )
        return next(own, layers[0])

    def start(self, layer: keras.Layer) -> int | None:
        """Returns the first stage that has `layer`."""
        stages = enumerate(self._layers)
        return next((n for n, layers in stages if any(one is layer for one in layers)), None)

    def entering(self, inputs: Any, start: int = 0) -> Any:
        """Returns what enters stage `start`, for a batch of the model's inputs."""
        values = internals.graph_inputs(self.model, inputs) if self._stages else inputs
        for stage in self._stages[:start]:
            values = stage(values)
        return values

    def takes(self, shapes: Sequence[tuple[int | None, ...]], start: int) -> bool:
        """Whether examples of these shapes may enter a stage, as far as that is known."""
        if not self._stages:
            return True
        wanted = [tuple(one.shape[1:]) for one in self._stages[start].inputs]
        return list(map(len, wanted)) == list(map(len, shapes)) and all(
            None in (a, b) or a == b
            for pair in zip(wanted, shapes, strict=True)
            for a, b in zip(*pair, strict=True)
        )

    def outputs(self, values: Any, start: int, shared: dict[Hashable, Any]) -> list[Tensor]:
        """Runs from `start` on. Chains that get the same values compute common stages once."""
        if not self._stages:
            options = {"training": False} if takes_training(self.model) else {}
            return tree.flatten(self.model(values, **options))
        key: Hashable = None
        for stage in self._stages[start:]:
            key = key, stage.key
            values = shared[key] = shared[key] if key in shared else stage(tree.flatten(values))
        return list(values)
