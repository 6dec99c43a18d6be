"""A model as a chain of stages, so that it can be entered where its frozen layers end."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import tree

from gpm_tf.core.adapters.layers import takes_training, weighted_layers
from gpm_tf.core.anchored.stand_ins import Place
from gpm_tf.core.backend import internals
from gpm_tf.core.backend.base import Tensor


@dataclasses.dataclass(frozen=True, eq=False)
class _Stage:
    """The nodes of a graph between two cuts that all of its paths go through."""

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
            results = tree.flatten(internals.call_for_inference(node.operation, args, kwargs))
            values.update(zip(map(id, node.outputs), results, strict=False))
        return [values[id(output)] for output in self.outputs]


class _Handover:
    """A node that only passes tensors on, into a nested model's graph or out of it."""

    def __init__(self, given: list[keras.KerasTensor], taken: list[keras.KerasTensor]) -> None:
        self.input_tensors, self.outputs, self.arguments = given, taken, self
        self.args, self.kwargs = (), dict[str, Any]()

    def fill_in(self, values: dict[int, Tensor]) -> tuple[list[Tensor], dict[str, Any]]:
        return [values[id(one)] for one in self.input_tensors], {}

    def operation(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tensors


def _reads_text(node: Any) -> bool:
    return any(one.dtype == "string" for one in node.input_tensors)


def _opened(nodes: list[Any]) -> list[Any]:
    """Puts the nodes of each nested model that reads strings in its place, if it is called once."""
    found = []
    for node in nodes:
        inner = internals.nodes_of(node.operation) if _reads_text(node) else []
        if inner and sum(one.operation is node.operation for one in nodes) == 1:
            found += [_Handover(node.input_tensors, node.operation.inputs), *_opened(inner)]
            found.append(_Handover(node.operation.outputs, node.outputs))
        else:
            found.append(node)
    return found


def _text_first(nodes: list[Any]) -> tuple[list[Any], int]:
    """Moves to the front the nodes that turn strings into numbers, and returns their number."""
    early, needed = list[Any](), set[int]()
    for node in reversed(nodes := _opened(nodes)):
        if _reads_text(node) or needed.intersection(map(id, node.outputs)):
            early.insert(0, node)
            needed.update(map(id, node.input_tensors))
    return early + [node for node in nodes if node not in early], len(early)


def _stages(model: keras.Layer) -> list[_Stage]:
    """Returns no stage for a model that is not a graph of layers.

    A stage also ends where all strings have become numbers, however many tensors those are. It
    never ends at a tensor that carries a mask, which a stand-in would enter without.
    """
    (nodes, textual), stages = _text_first(internals.nodes_of(model)), list[_Stage]()
    if not nodes:
        return []
    last_use = {id(one): n for n, node in enumerate(nodes) for one in node.input_tensors}
    last_use.update(dict.fromkeys(map(id, model.outputs), len(nodes)))
    inputs, live, first = list(model.inputs), list(model.inputs), 0
    for n, node in enumerate(nodes):
        live = [one for one in [*live, *node.outputs] if last_use.get(id(one), -1) > n]
        is_cut = len(live) == 1 and internals.noted(live[0], "mask") is None
        if is_cut or n + 1 in (textual, len(nodes)):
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
        is_callable = type(self.model).call is not keras.Model.call  # A trainer need not be.
        return [*self._layers[0][-1:]] * (count or 1) if is_callable else []

    def layers(self, start: int = 0, stop: int | None = None) -> list[keras.Layer]:
        """Returns the layers with weights in some of the stages."""
        return list({id(x): x for stage in self._layers[start:stop] for x in stage}.values())

    def shapes(self, start: int) -> list[tuple[int | None, ...]] | None:
        """Returns the shapes of one example's tensors as it enters a stage, if they are known."""
        return [tuple(x.shape[1:]) for x in self._stages[start].inputs] if self._stages else None

    def width(self, index: int) -> int | None:
        """Returns the length of an output's last axis, if the model fixes one."""
        if not self._stages:
            return getattr(self.heads()[0], "units", None)
        shape = self.model.outputs[index].shape
        return shape[-1] if shape[1:] else None

    def entry(self, past_frozen: bool = True) -> keras.Layer:
        """Returns the first layer that trains, or else the first with weights."""
        layers = self.layers()
        training = set(map(id, self.model.trainable_weights)) if past_frozen else set()
        own = (
            one for one in layers if training & set(map(id, internals.own_weights(one).values()))
        )
        return next(own, layers[0])

    def start(self, layer: keras.Layer) -> int | None:
        """Returns the first stage that has `layer`."""
        stages = enumerate(self._layers)
        return next((n for n, layers in stages if any(one is layer for one in layers)), None)

    def feeder(self, start: int) -> keras.Layer | None:
        """Returns the layer whose result is all that enters a stage, if it runs only there."""
        if not 0 < start < len(self._stages):
            return None
        node = self._stages[start - 1].nodes[-1]
        uses = sum(other.operation is node.operation for s in self._stages for other in s.nodes)
        feeds = list(map(id, node.outputs)) == list(map(id, self._stages[start - 1].outputs))
        is_layer = isinstance(node.operation, keras.Layer)
        return node.operation if is_layer and feeds and uses == 1 else None

    def start_for(self, place: Place, entry: keras.Layer) -> int | None:
        """Returns the stage where the stand-ins of a place enter, if they fit it."""
        if (start := self.start(entry)) is None:
            return None
        start = 0 if place.at_inputs else start
        return start if self.takes(place.shapes, start) else None

    def entering(self, inputs: Any, start: int = 0) -> Any:
        """Returns what enters stage `start`, for a batch of the model's inputs."""
        values = internals.graph_inputs(self.model, inputs) if self._stages else inputs
        return self.through(values, 0, start)

    def through(self, values: Any, start: int, stop: int) -> Any:
        """Returns what enters stage `stop`, from what enters stage `start`."""
        for stage in self._stages[start:stop]:
            values = stage(values)
        return values

    def symbolic(self, start: int) -> list[keras.KerasTensor]:
        """Likewise for the model's own symbolic inputs, on which another graph can be built."""
        return self.through(self.model.inputs, 0, start)

    def takes(self, shapes: Sequence[tuple[int | None, ...]], start: int) -> bool:
        """Whether examples of these shapes may enter a stage, as far as that is known."""
        if (wanted := self.shapes(start)) is None:
            return True
        return list(map(len, wanted)) == list(map(len, shapes)) and all(
            None in (a, b) or a == b
            for pair in zip(wanted, shapes, strict=True)
            for a, b in zip(*pair, strict=True)
        )

    def features(self, index: int, start: int, shared: dict[Hashable, Any]) -> Tensor | None:
        """Returns what entered an output's head, in a call of `outputs` that filled `shared`."""
        head = self.heads(index + 1)[index]
        key: Hashable = None
        for stage in self._stages[start : 0 if head is None else self.start(head)]:
            key = key, stage.key
        return None if key is None else shared[key][0]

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
