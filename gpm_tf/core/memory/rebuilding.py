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
from gpm_tf.core.adapters.layers import assign_old_entries, made_up_batch, weighted_layers
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import backend, internals

Tensors = list[keras.KerasTensor]
# A subclass that overrides one of these trains or answers otherwise than its bare graph does.
_BEHAVIOUR = ("fit", "predict", "train_step", "test_step", "predict_step", "compute_loss")


def check_size(layer: keras.Layer, size: Any) -> int:
    """Returns `size`, if the layer can be widened to it."""
    adapter = adapter_for(layer)
    is_quantized = getattr(layer, "quantization_mode", None)
    if not adapter or not known_sites(layer) or is_quantized or not adapter.widened(layer, 1):
        kind = type(layer).__name__
        if is_quantized:
            kind = f"quantized {kind}"
        raise ValueError(
            f"'{layer.name}' is a {kind}, which cannot be widened. Dense and convolutional layers, "
            "embeddings and vocabularies can."
        )
    size_settings = [layer.get_config()[name] for name in adapter.widened(layer, 1)]
    return _check_total("size", size, tree.flatten(size_settings)[-1], layer.name)


def _check_total(argument: str, value: Any, now: int, owner: str) -> int:
    if not isinstance(value, numbers.Integral) or int(value) < now:
        raise ValueError(
            f"`{argument}` is the new total, so it must be a whole number of at least {now}, which "
            f"'{owner}' has now. Received: {value!r}"
        )
    return int(value)


def widen_outputs(model: keras.Model, layer: keras.Layer, size: Any) -> Rebuilt:
    """Gives a layer more outputs or rows, or a vocabulary more tokens."""
    if not isinstance(layer, vocabularies.LOOKUPS):
        size = check_size(layer, size)
        adapter = adapter_for(layer)
        assert adapter is not None
        return Rebuilt(model, layer, _clone(layer, adapter.widened(layer, size)))
    if isinstance(size, str | bytes) or not isinstance(size, Iterable):
        raise ValueError(
            f"For '{layer.name}', pass a list of the new words or ids. Received: {size!r}"
        )
    tokens = np.ravel(np.asarray(list(size), object))
    return Rebuilt(model, layer, vocabularies.add_tokens(layer, tokens))


def widen_inputs(model: keras.Model, layer: keras.Layer, columns: Any) -> Rebuilt:
    """Gives more columns to the model's input of numbers that feeds `layer`."""
    _check_graph(model, layer)
    numeric = [
        tensor
        for tensor in _inputs_feeding(model, layer)
        if "float" in tensor.dtype and tensor.shape[1:]
    ]
    if len(numeric) != 1:
        raise ValueError(
            f"{len(numeric)} inputs of numbers feed '{layer.name}', and `inputs` needs exactly "
            "one. Build the wider model yourself, with the old weights, and call "
            "`memory.attach(model)`."
        )
    (old_input,) = numeric
    shape = list(old_input.shape)
    axis = -1
    if getattr(layer, "data_format", None) == "channels_first":
        axis = 1
    shape[axis] = _check_total("inputs", columns, shape[axis] or 0, old_input.name)
    return Rebuilt(model, layer, None, {id(old_input): tuple(shape)})


def _inputs_feeding(model: keras.Model, layer: keras.Layer) -> Tensors:
    """Returns those of a model's inputs from which the graph leads to `layer`."""
    # By the id of each tensor, the ids of the model's inputs that it depends on.
    upstream = {id(tensor): {id(tensor)} for tensor in model.inputs}
    feeding = set[int]()
    for node in internals.nodes_of(model):
        sources = set[int]().union(*(upstream[id(tensor)] for tensor in node.input_tensors))
        upstream.update(dict.fromkeys(map(id, node.outputs), sources))
        if _contains(node.operation, layer):
            feeding |= sources
    return [tensor for tensor in model.inputs if id(tensor) in feeding]


def _contains(operation: Any, layer: keras.Layer) -> bool:
    """Whether an operation is `layer`, or has it within."""
    if not isinstance(operation, keras.Layer):
        return False
    return any(inner is layer for inner in internals.all_layers(operation))


def _check_graph(model: keras.Layer, layer: keras.Layer) -> None:
    if not internals.nodes_of(model):
        raise ValueError(
            f"'{layer.name}' is within '{model.name}', which is neither a Sequential nor a "
            "Functional model. Replace the layer there by a wider one that starts with its "
            "weights, and call `memory.attach(model)`."
        )


def _class_for(model: keras.Model, target: keras.Layer) -> type[keras.Model]:
    """Returns the class that makes a model like this one from a graph, and loses no method."""
    subclasses = [
        parent
        for parent in type(model).__mro__
        if issubclass(parent, keras.Model) and parent.__module__.partition(".")[0] != "keras"
    ]
    overridden = {name for subclass in subclasses for name in vars(subclass)}
    if overridden.isdisjoint(_BEHAVIOUR):
        return keras.Sequential if isinstance(model, keras.Sequential) else keras.Model
    if "__init__" not in overridden or internals.takes_a_graph(type(model)):
        return type(model)
    raise ValueError(
        f"'{target.name}' is within a {type(model).__name__}, whose own methods a new graph would "
        "lose. Make a wider one with its constructor, start it with the old weights, and call "
        "`memory.attach(model)`."
    )


def _clone(layer: keras.Layer, settings: dict[str, Any]) -> keras.Layer:
    """Returns a new, unbuilt layer like this one, except for some `settings`."""
    return type(layer).from_config(layer.get_config() | settings)


def _pad_statistics(layer: kinds.Normalization, size: int) -> dict[str, Any]:
    """Returns the settings under which a Normalization passes its new columns on unchanged."""
    if np.size(layer.input_mean) <= 1:  # A single mean and variance serve any number of columns.
        return {}
    return {
        "mean": (np.ravel(layer.input_mean).tolist() + [0] * size)[:size],
        "variance": (np.ravel(layer.input_variance).tolist() + [1] * size)[:size],
    }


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
        self._target = target
        self._wider = wider
        self.twins: dict[int, Any] = {}
        self.layers: list[tuple[keras.Layer, keras.Layer, np.ndarray | None]] = []
        self.models: list[tuple[keras.Model, keras.Model]] = []
        # By the id of a new tensor: where its longer axis has the old entries, if not first.
        self._places: dict[int, np.ndarray] = {}
        # The ids of the new tensors that hold token numbers from a wider vocabulary.
        self._token_tensors: set[int] = set()
        _check_graph(model, target)
        shapes = shapes or {}
        given = [keras.KerasTensor(shapes.get(id(old), old.shape)) for old in model.inputs]
        with backend.scope_of(model.weights[0]):
            if wider is not None and hub.is_classifier(model) and Chain(model).heads() == [target]:
                settings = wider.get_config()
                classes = settings.get("units") or settings["filters"]
                self.model = self._rebuild_classifier(model, classes)
                return
            self.model = self._rebuild_graph(model, given)
        replaced_others = any(not _contains(target, old) for old, *_ in self.layers)
        if shapes or (replaced_others and not isinstance(target, vocabularies.LOOKUPS)):
            _check_same_answers(model, self.model, target)

    def _rebuild_classifier(self, task: keras.Model, count: int) -> keras.Model:
        """Makes a KerasHub task anew, so that it keeps its class and its preprocessor."""
        new_task = hub.with_classes(task, count)
        for old, new in zip(weighted_layers(task), weighted_layers(new_task), strict=True):
            if new is not old:
                new.trainable = old.trainable
                self.twins[id(old)] = new
                if old is self._target:
                    self._wider = new
                self._start_from_old(old, new, None)
        self.models.append((task, new_task))
        return new_task

    def _rebuild_graph(self, model: keras.Model, given: Tensors) -> keras.Model:
        """Rebuilds a model for inputs like those `given`."""
        _check_graph(model, self._target)
        values = {}  # The new tensor for each old one, by the old one's id.
        for old, like in zip(model.inputs, given, strict=True):
            config = internals.origin(old)[0].operation.get_config() | {"batch_shape": like.shape}
            values[id(old)] = kinds.InputLayer.from_config(config).output
            self._pass_on(like, values[id(old)])
        operations = [self._replay(node, values) for node in internals.nodes_of(model)]
        model_class = _class_for(model, self._target)
        if isinstance(model, keras.Sequential):
            new = model_class([values[id(model.inputs[0])], *operations], name=model.name)
        else:
            ends = tree.map_structure(lambda old: values[id(old)], internals.graph_ends(model))
            new = model_class(*ends, name=model.name)
        for old, end in zip(model.outputs, new.outputs, strict=True):
            self._pass_on(values[id(old)], end)
        self.models.append((model, new))
        return new

    def _pass_on(self, source: keras.KerasTensor, to: keras.KerasTensor) -> None:
        """Carries what is known of a tensor into a nested model, or out of it."""
        if id(source) in self._token_tensors:
            self._token_tensors.add(id(to))
        if id(source) in self._places:
            self._places[id(to)] = self._places[id(source)]

    def _replay(self, node: Any, values: dict[int, keras.KerasTensor]) -> Any:
        """Calls a node's operation, or a wider twin of it, and returns the one that it called."""
        old = node.operation
        given = [values[id(tensor)] for tensor in node.input_tensors]
        is_first_call = id(old) not in self.twins
        if is_first_call:
            self.twins[id(old)] = self._make_twin(node, given)
        new = self.twins[id(old)]
        args, kwargs = node.arguments.fill_in(values)
        try:
            outputs = tree.flatten(new(*args, **kwargs))
        except ValueError as error:
            raise ValueError(
                f"The layers after '{self._target.name}' need its old size, so it cannot be "
                f"widened: {error}"
            ) from error
        values.update(zip(map(id, node.outputs), outputs, strict=False))
        if new is not old and internals.nodes_of(new):
            for inner, outer in zip(new.outputs, outputs, strict=True):
                self._pass_on(inner, outer)
            return new
        if new is not old and is_first_call:
            self._start_from_old(old, new, self._places.get(id(given[0])))
        if old is self._target and isinstance(old, vocabularies.LOOKUPS):
            if old.get_config()["output_mode"] == "int":
                self._token_tensors.add(id(outputs[0]))
        elif not getattr(old, "weights", None):
            self._follow(node, given, outputs[0])
        return new

    def _has_tokens(self, tensors: Tensors) -> bool:
        return any(id(tensor) in self._token_tensors for tensor in tensors)

    def _make_twin(self, node: Any, given: Tensors) -> Any:
        """Returns what takes the place of a node's operation, which is itself if it still fits."""
        old = node.operation
        if old is self._target and self._wider is not None:
            return self._wider
        old_shapes = [tensor.shape for tensor in node.input_tensors]
        has_new_shapes = [tensor.shape for tensor in given] != old_shapes
        has_tokens = self._has_tokens(given)
        holds_target = old is not self._target and _contains(old, self._target)
        if internals.nodes_of(old) and (holds_target or has_new_shapes or has_tokens):
            return self._rebuild_graph(old, given)
        if holds_target and (self._wider is not None or not has_new_shapes):
            _check_graph(old, self._target)
        if has_tokens and isinstance(old, kinds.Embedding | kinds.CategoryEncoding):
            return self._fit_to_vocabulary(old)
        if has_tokens and isinstance(old, keras.Layer) and old.weights:
            _check_graph(old, self._target)
        if not has_new_shapes or not isinstance(old, keras.Layer) or isinstance(old, kinds.Lambda):
            return old
        if isinstance(old, kinds.Normalization) and old.input_mean is not None:
            return _clone(old, _pad_statistics(old, given[0].shape[-1]))
        return _clone(old, {})

    def _fit_to_vocabulary(self, layer: keras.Layer) -> keras.Layer:
        """Returns an embedding or an encoding with room for each token of the wider vocabulary."""
        assert self._wider is not None
        setting = "input_dim" if isinstance(layer, kinds.Embedding) else "num_tokens"
        size = int(self._wider.vocabulary_size())
        if size > getattr(layer, setting):
            return _clone(layer, {setting: size})
        return layer

    def _follow(self, node: Any, given: Tensors, output: keras.KerasTensor) -> None:
        """Notes where an operation without weights puts the old entries, and the tokens."""
        if "int" in output.dtype and self._has_tokens(given):
            self._token_tensors.add(id(output))
        masks = [
            self._places.get(id(new), np.arange(new.shape[-1] or 0) < (old.shape[-1] or 0))
            for old, new in zip(node.input_tensors, given, strict=True)
            if new.shape
        ]
        if not masks or not output.shape:
            return
        length = output.shape[-1]
        if not length or length == node.outputs[0].shape[-1]:
            return
        # Several inputs are taken to be concatenated, and a single one to be flattened.
        places = np.concatenate(masks)
        if len(masks) == 1 and len(places) and length % len(places) == 0:
            places = np.resize(places, length)
        self._places[id(output)] = places

    def _start_from_old(
        self, old: keras.Layer, new: keras.Layer, places: np.ndarray | None
    ) -> None:
        """Gives a new layer the old weights. New inputs get zeros, so that nothing changes."""
        for before, after in zip(weighted_layers(old), weighted_layers(new), strict=True):
            if getattr(before, "quantization_mode", None):
                raise ValueError(f"'{before.name}' would need more inputs, but it is quantized.")
            if new is not self._wider:  # The layer that the user widens keeps its random start.
                for site in known_sites(after):
                    if not site.lookup:
                        site.kernel.variable.assign(np.zeros(site.kernel.variable.shape))
            _copy_weights(before, after, places)
            self.layers.append((before, after, places))


def _copy_weights(old: keras.Layer, new: keras.Layer, places: np.ndarray | None) -> None:
    """Copies a layer's weights into a wider one. LoRA's factors are folded in, and start afresh."""
    new_weights = internals.own_weights(new)
    has_lora = getattr(old, "lora_enabled", False)
    for key, weight in internals.own_weights(old).items():
        if has_lora and weight is lora.factors_of(old)[0]:
            assign_old_entries(new_weights[key], lora.compute_merged_weight(old), places)
        elif "lora_" not in key:
            assign_old_entries(new_weights[key], backend.to_numpy(weight), places)
        new_weights[key].trainable = weight.trainable
    if has_lora:
        lora.restart(new)
    if isinstance(new, kinds.Normalization):
        new.finalize_state()


def _check_same_answers(old: keras.Model, new: keras.Model, target: keras.Layer) -> None:
    """Refuses a model that answers otherwise than the `old` one, with 0 in the new columns."""
    if any(symbolic.dtype == "string" for symbolic in old.inputs):
        return
    narrow = made_up_batch(old)
    wide = []
    for tensor, before, after in zip(narrow, old.inputs, new.inputs, strict=True):
        lengths = zip(before.shape, after.shape, strict=True)
        padding = [(0, (longer or 0) - (shorter or 0)) for shorter, longer in lengths]
        wide.append(keras.ops.pad(tensor, padding))
    for expected, actual in zip(_predict(old, narrow), _predict(new, wide), strict=True):
        if expected.shape != actual.shape:  # This output has been widened itself.
            continue
        if np.abs(expected - actual).max() > 0.01 * np.abs(expected).max() + 1e-6:
            raise ValueError(
                f"The layers after '{target.name}' need its old size: with more, the model would "
                "answer old inputs differently. A layer that mixes its inputs, such as "
                "LayerNormalization, does that."
            )


def _predict(model: keras.Model, inputs: list[Any]) -> list[np.ndarray]:
    """Runs a model on a flat list of inputs, without changing any of its state."""
    structure, _ = internals.graph_ends(model)
    with backend.in_step(), internals.stateless_scope({}):
        outputs = model(tree.pack_sequence_as(structure, inputs), training=False)
    return list(map(backend.to_numpy, tree.flatten(outputs)))
