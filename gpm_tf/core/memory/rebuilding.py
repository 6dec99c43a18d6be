"""Builds a model's graph again around a wider layer or input. Layers that still fit are shared."""

from __future__ import annotations

import numbers
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
from keras import layers as kinds
from keras import tree

from gpm_tf.core.adapters import hub, lora, vocabularies
from gpm_tf.core.adapters.base import adapter_for, known_sites
from gpm_tf.core.adapters.layers import made_up_batch, start_with, weighted_layers
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import backend, internals

Tensors = list[keras.KerasTensor]
# A subclass that overrides one of these trains or answers otherwise than its bare graph does.
_BEHAVIOUR = ("fit", "predict", "train_step", "test_step", "predict_step", "compute_loss")


def checked_size(layer: keras.Layer, size: Any) -> int:
    """Returns `size`, if the layer can be widened to it."""
    adapter, sites = adapter_for(layer), known_sites(layer)
    quantized = getattr(layer, "quantization_mode", None)
    if not adapter or not sites or quantized or not adapter.widened(layer, 1):
        raise ValueError(
            f"'{layer.name}' is a{' quantized' if quantized else ''} {type(layer).__name__}, which "
            "cannot be widened. Dense and convolutional layers, embeddings and vocabularies can."
        )
    now = tree.flatten([layer.get_config()[name] for name in adapter.widened(layer, 1)])[-1]
    return _total("size", size, now, layer.name)


def _total(argument: str, value: Any, now: int, owner: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < now:
        raise ValueError(
            f"`{argument}` is the new total, so it must be a whole number of at least {now}, which "
            f"'{owner}' has now. Received: {value!r}"
        )
    return int(value)


def with_size(model: keras.Model, layer: keras.Layer, size: Any) -> Rebuilt:
    """Gives a layer more outputs or rows, or a vocabulary more tokens."""
    if not isinstance(layer, vocabularies.LOOKUPS):
        size, adapter = checked_size(layer, size), adapter_for(layer)
        assert adapter is not None
        return Rebuilt(model, layer, _like(layer, adapter.widened(layer, size)))
    if isinstance(size, str | bytes) or not isinstance(size, Iterable):
        raise ValueError(
            f"For '{layer.name}', pass a list of the new words or ids. Received: {size!r}"
        )
    return Rebuilt(
        model, layer, vocabularies.grown(layer, np.ravel(np.asarray(list(size), object)))
    )


def with_inputs(model: keras.Model, layer: keras.Layer, columns: Any) -> Rebuilt:
    """Gives more columns to the model's input of numbers that feeds `layer`."""
    _check_graph(model, layer)
    feeding = {id(one): {id(one)} for one in model.inputs}
    found = set[int]()
    for node in internals.nodes_of(model):
        sources = set[int]().union(*(feeding[id(one)] for one in node.input_tensors))
        feeding.update(dict.fromkeys(map(id, node.outputs), sources))
        found |= sources if _has(node.operation, layer) else set()
    given = [x for x in model.inputs if id(x) in found and "float" in x.dtype and x.shape[1:]]
    if len(given) != 1:
        raise ValueError(
            f"{len(given)} inputs of numbers feed '{layer.name}', and `inputs` needs exactly one. "
            "Build the wider model yourself, with the old weights, and call `memory.attach(model)`."
        )
    shape = list(given[0].shape)
    axis = 1 if getattr(layer, "data_format", None) == "channels_first" else -1
    shape[axis] = _total("inputs", columns, shape[axis] or 0, given[0].name)
    return Rebuilt(model, layer, None, {id(given[0]): tuple(shape)})


def _has(operation: Any, layer: keras.Layer) -> bool:
    within = internals.all_layers(operation) if isinstance(operation, keras.Layer) else []
    return any(one is layer for one in within)


def _check_graph(model: keras.Layer, layer: keras.Layer) -> None:
    if not internals.nodes_of(model):
        raise ValueError(
            f"'{layer.name}' is within '{model.name}', which is neither a Sequential nor a "
            "Functional model. Replace the layer there by a wider one that starts with its "
            "weights, and call `memory.attach(model)`."
        )


def _class_for(model: keras.Model, target: keras.Layer) -> type[keras.Model]:
    """Returns the class that makes a model like this one from a graph, and loses no method."""
    stock = keras.Sequential if isinstance(model, keras.Sequential) else keras.Model
    subclasses = [
        parent
        for parent in type(model).__mro__
        if issubclass(parent, keras.Model) and parent.__module__.partition(".")[0] != "keras"
    ]
    overridden = {name for subclass in subclasses for name in vars(subclass)}
    if overridden.isdisjoint(_BEHAVIOUR):
        return stock
    if "__init__" not in overridden or internals.takes_a_graph(type(model)):
        return type(model)
    raise ValueError(
        f"'{target.name}' is within a {type(model).__name__}, whose own methods a new graph would "
        "lose. Make a wider one with its constructor, start it with the old weights, and call "
        "`memory.attach(model)`."
    )


def _like(layer: keras.Layer, settings: dict[str, Any]) -> keras.Layer:
    return type(layer).from_config(layer.get_config() | settings)


class Rebuilt:
    """A model in which one layer is replaced, or whose inputs have other shapes.

    Args:
        model: The old model, which stays as it is.
        target: The layer that the user has named.
        wider: An unbuilt layer to take its place.
        shapes: New shapes for the model's inputs, by their ids.

    Attributes:
        model: The new model.
        twins: The new layer or model for each one that was replaced, by the old one's id.
        layers: Each old layer with weights that was replaced, its twin, and where the twin has the
            old inputs.
        models: Each old model that was replaced, and its twin.
    """

    def __init__(
        self,
        model: keras.Model,
        target: keras.Layer,
        wider: keras.Layer | None,
        shapes: dict[int, tuple[int, ...]] | None = None,
    ) -> None:
        self._target, self._wider, self.twins = target, wider, dict[int, Any]()
        self.layers = list[tuple[keras.Layer, keras.Layer, np.ndarray | None]]()
        self.models = list[tuple[keras.Model, keras.Model]]()
        # By the id of a new tensor: where its longer axis has the old entries, if not first.
        self._places: dict[int, np.ndarray] = {}
        self._ids: set[int] = set()  # The new tensors that hold numbers from a wider vocabulary.
        _check_graph(model, target)
        given = [keras.KerasTensor((shapes or {}).get(id(x), x.shape)) for x in model.inputs]
        with backend.scope_of(model.weights[0]):
            if wider is not None and hub.is_classifier(model) and Chain(model).heads() == [target]:
                settings = wider.get_config()
                self.model = self._classifier(model, settings.get("units") or settings["filters"])
                return
            self.model = self._graph(model, given)
        others = any(not _has(target, old) for old, *_ in self.layers)
        if shapes or (others and not isinstance(target, vocabularies.LOOKUPS)):
            self._compare(model)

    def _classifier(self, task: keras.Model, count: int) -> keras.Model:
        """Makes a KerasHub task anew, so that it keeps its class and its preprocessor."""
        new_task = hub.with_classes(task, count)
        for old, new in zip(weighted_layers(task), weighted_layers(new_task), strict=True):
            if new is not old:
                new.trainable = old.trainable
                self.twins[id(old)] = new
                if old is self._target:
                    self._wider = new
                self._copy(old, new, None)
        self.models.append((task, new_task))
        return new_task

    def _graph(self, model: keras.Model, given: Tensors) -> keras.Model:
        """Rebuilds a model for inputs like those `given`."""
        _check_graph(model, self._target)
        values = {}
        for old, like in zip(model.inputs, given, strict=True):
            config = internals.origin(old)[0].operation.get_config() | {"batch_shape": like.shape}
            values[id(old)] = kinds.InputLayer.from_config(config).output
            self._pass_on(like, values[id(old)])
        operations = [self._call(node, values) for node in internals.nodes_of(model)]
        model_class = _class_for(model, self._target)
        if isinstance(model, keras.Sequential):
            new = model_class([values[id(model.inputs[0])], *operations], name=model.name)
        else:
            ends = internals.graph_ends(model)
            new = model_class(*tree.map_structure(lambda x: values[id(x)], ends), name=model.name)
        for old, end in zip(model.outputs, new.outputs, strict=True):
            self._pass_on(values[id(old)], end)
        self.models.append((model, new))
        return new

    def _pass_on(self, source: keras.KerasTensor, to: keras.KerasTensor) -> None:
        """Carries what is known of a tensor into a nested model, or out of it."""
        self._ids |= {id(to)} if id(source) in self._ids else set()
        self._places |= {id(to): self._places[id(source)]} if id(source) in self._places else {}

    def _call(self, node: Any, values: dict[int, keras.KerasTensor]) -> Any:
        """Calls a node's operation, or a wider twin of it, and returns the one that it called."""
        old, given = node.operation, [values[id(one)] for one in node.input_tensors]
        is_new = id(old) not in self.twins
        new = self.twins[id(old)] = self._twin(node, given) if is_new else self.twins[id(old)]
        args, kwargs = node.arguments.fill_in(values)
        try:
            found = tree.flatten(new(*args, **kwargs))
        except ValueError as error:
            raise ValueError(
                f"The layers after '{self._target.name}' need its old size, so it cannot be "
                f"widened: {error}"
            ) from error
        values.update(zip(map(id, node.outputs), found, strict=False))
        if new is not old and internals.nodes_of(new):
            for end, one in zip(new.outputs, found, strict=True):
                self._pass_on(end, one)
            return new
        if new is not old and is_new:
            self._copy(old, new, self._places.get(id(given[0])))
        if old is self._target and isinstance(old, vocabularies.LOOKUPS):
            self._ids |= {id(found[0])} if old.get_config()["output_mode"] == "int" else set()
        elif not getattr(old, "weights", None):
            self._follow(node, given, found[0])
        return new

    def _twin(self, node: Any, given: Tensors) -> Any:
        """Returns what takes the place of a node's operation, which is itself if it still fits."""
        old = node.operation
        changed = [x.shape for x in given] != [x.shape for x in node.input_tensors]
        has_ids = any(id(one) in self._ids for one in given)
        if old is self._target and self._wider is not None:
            return self._wider
        within = old is not self._target and _has(old, self._target)
        if internals.nodes_of(old) and (within or changed or has_ids):
            return self._graph(old, given)
        if within and (self._wider is not None or not changed):
            _check_graph(old, self._target)
        if has_ids and isinstance(old, kinds.Embedding | kinds.CategoryEncoding):
            name = "input_dim" if isinstance(old, kinds.Embedding) else "num_tokens"
            size = int(self._wider.vocabulary_size())  # type: ignore[union-attr]
            return _like(old, {name: size}) if size > getattr(old, name) else old
        if has_ids and isinstance(old, keras.Layer) and old.weights:
            _check_graph(old, self._target)
        if changed and isinstance(old, kinds.Normalization) and old.input_mean is not None:
            size = given[0].shape[-1]
            pairs = {"mean": (old.input_mean, 0), "variance": (old.input_variance, 1)}
            pads = {
                k: [*np.ravel(v).tolist(), *[fill] * size][:size] for k, (v, fill) in pairs.items()
            }
            return _like(old, pads if np.size(old.input_mean) > 1 else {})
        is_built = isinstance(old, keras.Layer) and not isinstance(old, kinds.Lambda)
        return _like(old, {}) if changed and is_built else old

    def _follow(self, node: Any, given: Tensors, output: keras.KerasTensor) -> None:
        """Notes where an operation without weights puts the old entries."""
        masks = [
            self._places.get(id(new), np.arange(new.shape[-1] or 0) < (old.shape[-1] or 0))
            for old, new in zip(node.input_tensors, given, strict=True)
            if new.shape
        ]
        self._ids |= (
            {id(output)} if "int" in output.dtype and self._ids & set(map(id, given)) else set()
        )
        length = output.shape[-1] if output.shape else None
        if masks and length and length != node.outputs[0].shape[-1]:
            joined = np.concatenate(masks)
            flattens = len(masks) == 1 and len(joined) and length % len(joined) == 0
            self._places[id(output)] = np.resize(joined, length) if flattens else joined

    def _copy(self, old: keras.Layer, new: keras.Layer, places: np.ndarray | None) -> None:
        """Gives a new layer the old weights. New inputs get zeros, so that nothing changes."""
        for before, after in zip(weighted_layers(old), weighted_layers(new), strict=True):
            if getattr(before, "quantization_mode", None):
                raise ValueError(f"'{before.name}' would need more inputs, but it is quantized.")
            weights, adapted = internals.own_weights(after), getattr(before, "lora_enabled", False)
            for site in known_sites(after) if new is not self._wider else ():
                if not site.lookup:
                    site.kernel.variable.assign(np.zeros(site.kernel.variable.shape))
            for key, weight in internals.own_weights(before).items():
                is_base = adapted and weight is lora.factors_of(before)[0]
                if "lora_" not in key:
                    values = lora.merged(before) if is_base else backend.to_numpy(weight)
                    start_with(weights[key], values, places)
                weights[key].trainable = weight.trainable
            if adapted:
                lora.restart(after)
            if isinstance(after, kinds.Normalization):
                after.finalize_state()
            self.layers.append((before, after, places))

    def _compare(self, old: keras.Model) -> None:
        """Refuses a model that answers otherwise than the `old` one, with 0 in the new columns."""
        if any(symbolic.dtype == "string" for symbolic in old.inputs):
            return
        narrow = made_up_batch(old)
        wide = []
        for tensor, before, after in zip(narrow, old.inputs, self.model.inputs, strict=True):
            lengths = zip(before.shape, after.shape, strict=True)
            wide.append(keras.ops.pad(tensor, [(0, (b or 0) - (a or 0)) for a, b in lengths]))
        with backend.in_step(), internals.stateless_scope({}):
            found = [
                tree.flatten(
                    one(tree.pack_sequence_as(internals.graph_ends(one)[0], x), training=False)
                )
                for one, x in ((old, narrow), (self.model, wide))
            ]
        for a, b in zip(*(map(backend.to_numpy, one) for one in found), strict=True):
            if a.shape == b.shape and np.abs(a - b).max() > 0.01 * np.abs(a).max() + 1e-6:
                raise ValueError(
                    f"The layers after '{self._target.name}' need its old size: with more, the "
                    "model would answer old inputs differently. A layer that mixes its inputs, "
                    "such as LayerNormalization, does that."
                )
