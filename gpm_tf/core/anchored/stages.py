"""A model as a chain of stages, so that it can be entered where its frozen layers end."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import tree

from gpm_tf.core.adapters.layers import takes_training, weighted_layers
from gpm_tf.core.anchored.cutting import cut_into_stages
from gpm_tf.core.anchored.stand_ins import Place
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor


class Chain:
    """Runs a model, in inference mode, from any of its stages. A subclassed model is one stage.

    What enters a stage is a list of tensors, or for a subclassed model whatever it is called with.
    """

    def __init__(self, model: keras.Layer) -> None:
        self.model = model
        # It is empty for a subclassed model, which has no graph to cut.
        self._stages = cut_into_stages(model)
        self._layers_by_stage = [stage.layers for stage in self._stages] or [weighted_layers(model)]

    def heads(self, count: int | None = None) -> list[keras.Layer | None]:
        """Returns the layer that makes each output, of which a subclassed model has `count`."""
        if self._stages:
            return list(map(_find_head, self.model.outputs))
        if type(self.model).call is keras.Model.call:
            return []  # A model that only trains others need not be callable.
        return [*self._layers_by_stage[0][-1:]] * (count or 1)

    def layers(self, start: int = 0, stop: int | None = None) -> list[keras.Layer]:
        """Returns the layers with weights in some of the stages, each once."""
        stages = self._layers_by_stage[start:stop]
        return list({id(layer): layer for layers in stages for layer in layers}.values())

    def shapes(self, start: int) -> list[tuple[int | None, ...]] | None:
        """Returns the shapes of one example's tensors as it enters a stage, if they are known."""
        if not self._stages:
            return None
        return [tuple(tensor.shape[1:]) for tensor in self._stages[start].inputs]

    def width(self, index: int) -> int | None:
        """Returns the length of an output's last axis, if the model fixes one."""
        if not self._stages:
            return getattr(self.heads()[0], "units", None)
        shape = self.model.outputs[index].shape
        return shape[-1] if shape[1:] else None

    def entry(self, past_frozen: bool = True) -> keras.Layer:
        """Returns the first layer that trains, or else the first with weights."""
        layers = self.layers()
        if past_frozen:
            trainable = set(map(id, self.model.trainable_weights))
            for layer in layers:
                if trainable.intersection(map(id, internals.own_weights(layer).values())):
                    return layer
        return layers[0]

    def start(self, layer: keras.Layer) -> int | None:
        """Returns the first stage that has `layer`."""
        for index, layers in enumerate(self._layers_by_stage):
            if any(member is layer for member in layers):
                return index
        return None

    def feeder(self, start: int) -> keras.Layer | None:
        """Returns the layer whose result is all that enters a stage, if it runs only there."""
        if not 0 < start < len(self._stages):
            return None
        previous = self._stages[start - 1]
        last_node = previous.nodes[-1]
        operation = last_node.operation
        uses = sum(node.operation is operation for stage in self._stages for node in stage.nodes)
        gives_all = list(map(id, last_node.outputs)) == list(map(id, previous.outputs))
        if isinstance(operation, keras.Layer) and gives_all and uses == 1:
            return operation
        return None

    def start_for(self, place: Place, entry: keras.Layer) -> int | None:
        """Returns the stage where the stand-ins of a place enter, if they fit it."""
        start = self.start(entry)
        if start is None:
            return None
        if place.at_inputs:
            start = 0
        if not self.takes(place.shapes, start):
            return None
        return start

    def entering(self, inputs: Any, start: int = 0) -> Any:
        """Returns what enters stage `start`, for a batch of the model's inputs."""
        if self._stages:
            inputs = internals.graph_inputs(self.model, inputs)
        return self.through(inputs, 0, start)

    def through(self, values: Any, start: int, stop: int) -> Any:
        """Returns what enters stage `stop`, from what enters stage `start`."""
        for stage in self._stages[start:stop]:
            values = stage(values)
        return values

    def symbolic(self, start: int) -> list[keras.KerasTensor]:
        """Returns the symbolic tensors that enter a stage, on which another graph can be built."""
        return self.through(self.model.inputs, 0, start)

    def takes(self, shapes: Sequence[tuple[int | None, ...]], start: int) -> bool:
        """Whether examples of these shapes may enter a stage, as far as that is known."""
        expected = self.shapes(start)
        if expected is None:
            return True
        return len(expected) == len(shapes) and all(map(_are_compatible, expected, shapes))

    def features(self, index: int, start: int, shared: dict[Hashable, Any]) -> Tensor | None:
        """Returns what entered an output's head, in a call of `outputs` that filled `shared`."""
        head = self.heads(index + 1)[index]
        if head is None:
            return None
        key: Hashable = None
        for stage in self._stages[start : self.start(head)]:
            key = key, stage.key
        return None if key is None else shared[key][0]

    def outputs(self, values: Any, start: int, shared: dict[Hashable, Any]) -> list[Tensor]:
        """Runs the stages from `start` on.

        `shared` caches each stage's result, under a key for all stages that led to it. So chains
        that get the same values and the same cache compute their common stages once.
        """
        with backend.differentiable(self.model):
            return self._run_stages(values, start, shared)

    def _run_stages(self, values: Any, start: int, shared: dict[Hashable, Any]) -> list[Tensor]:
        if not self._stages:
            options = {"training": False} if takes_training(self.model) else {}
            return tree.flatten(self.model(values, **options))
        key: Hashable = None
        for stage in self._stages[start:]:
            key = key, stage.key
            if key not in shared:
                shared[key] = stage(tree.flatten(values))
            values = shared[key]
        return list(values)


def _are_compatible(shape: tuple[int | None, ...], other: tuple[int | None, ...]) -> bool:
    """Whether two shapes agree on each axis whose length both know."""
    if len(shape) != len(other):
        return False
    return all(None in pair or pair[0] == pair[1] for pair in zip(shape, other, strict=True))


def _find_head(tensor: keras.KerasTensor) -> keras.Layer | None:
    """Returns the last layer with weights on the way to `tensor`."""
    node, index = internals.origin(tensor)
    operation = node.operation
    sources = node.input_tensors
    if internals.nodes_of(operation):
        sources = [operation.outputs[index], *sources]  # A nested model is searched first.
    elif isinstance(operation, keras.Layer) and weighted_layers(operation):
        return weighted_layers(operation)[-1]
    for source in sources:
        head = _find_head(source)
        if head is not None:
            return head
    return None
