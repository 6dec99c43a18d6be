"""Changes to a model between tasks that keep its outputs, and its protection."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.core import outputs
from gpm_tf.core.adapters import hub, lora
from gpm_tf.core.adapters.base import known_sites
from gpm_tf.core.adapters.layers import layer_paths, weighted_layers
from gpm_tf.core.adapters.sites import split_rows
from gpm_tf.core.anchored import tasks as records
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import internals
from gpm_tf.core.memory import binding, rebuilding, widening
from gpm_tf.core.memory.live import LiveMemory, memories_in
from gpm_tf.core.memory.slots import Slot, mark_folded
from gpm_tf.core.messages import join_names


def widen(
    model: keras.Model,
    layer: keras.Layer | str,
    size: int | Iterable[Any] | None = None,
    *,
    inputs: int | None = None,
) -> keras.Model:
    """Gives a layer more outputs or rows, a vocabulary more words, or the model more columns.

    What was there keeps its weights and its protection. New outputs and rows start from the layer's
    initialiser, but a classifier's new class starts from the mean of the old ones, so that no
    answer changes. Layers that so get more inputs are widened too, with weights of 0 for those. All
    that is new learns freely until the next update. LoRA factors are folded into a wider layer,
    which starts fresh ones.

    Args:
        model: A Sequential or Functional model. The layer may be in such a model within it. Or
            a KerasHub task or backbone, with its token embedding or a classifier's last layer.
        layer: The layer, or its name.
        size: Its new number of outputs, filters or rows. For a `StringLookup` or `IntegerLookup`
            it is the values to know from now on, and for a `TextVectorization` words or texts.
            Known ones are skipped, and the embeddings that the layer feeds grow with it.
        inputs: The new number of columns of the model's input that feeds `layer`. The new ones come
            last, and count as 0 in old examples. A `Normalization` passes them on unscaled.

    Returns:
        The model to use from now on, which shares every other layer with `model`. With more tokens,
        a KerasHub model has copies of them. If `model` was compiled, so is the result, with a new
        optimizer and the same memory.

    Raises:
        ValueError: The layer has no adapter, is quantized or is within a subclassed model; the
            model would then answer differently; or the new size is smaller than the old.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3, name="head")])
    >>> report = gpm_tf.ProjectionMemory().update(model, np.eye(8)[:3], threshold=1.0)
    >>> wide = gpm_tf.widen(model, "head", 5, inputs=9)
    >>> wide.input_shape, wide.output_shape
    ((None, 9), (None, 5))
    """
    layer = _find_layer(model, layer)
    if size is None and inputs is None:
        raise ValueError("Pass the layer's new `size`, or the model's new number of `inputs`.")
    live = next(iter(memories_in(Slot.within(model))), None)
    if hub.is_vocabulary(model, layer):
        wide = hub.with_vocabulary(model, rebuilding.check_size(layer, size))
        if live is not None:
            binding.attach(live, wide)
        compile_like(wide, model)
        return wide
    steps = _rebuild(model, layer, size, inputs, _scores_classes(model, layer, live))
    if live is not None:
        _hand_over(live, steps)
    for step in steps:
        for before, after in step.models:
            compile_like(after, before)
            if after.compiled and after.optimizer is not None:
                after.optimizer.build(after.trainable_variables)
    return steps[-1].model


def _rebuild(
    model: keras.Model,
    layer: keras.Layer,
    size: int | Iterable[Any] | None,
    inputs: int | None,
    is_classifier: bool,
) -> list[rebuilding.Rebuilt]:
    """Gives the model its new `inputs`, and then the layer its new `size`, each in one step."""
    steps = []
    if inputs is not None:
        step = rebuilding.widen_inputs(model, layer, inputs)
        steps.append(step)
        model = step.model
        layer = step.twins.get(id(layer), layer)
    if size is not None:
        step = rebuilding.widen_outputs(model, layer, size)
        steps.append(step)
        if is_classifier:
            _start_new_classes(layer, step.twins[id(layer)])
    return steps


def _hand_over(live: LiveMemory, steps: list[rebuilding.Rebuilt]) -> None:
    """Extends the memory to the layers that these steps have made, and puts it in force there."""
    layers = live.layers
    tasks = live.tasks
    for step in steps:
        for before, after, old_entries in step.layers:
            if id(before) in layers:
                layers = widening.hand_over(layers, layers[id(before)], after, old_entries)
        tasks = widening.widen_stand_ins(tasks, layers, [step.model])
    wide = steps[-1].model
    live.commit(layers, tasks, [wide])
    live.bind(layer for layer in internals.all_layers(wide) if Slot.of(layer) is None)


def _find_layer(model: keras.Model, wanted: keras.Layer | str) -> keras.Layer:
    """Returns the one layer of a model that is `wanted`, or has that name or path."""
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"`model` must be a built Keras model. Received: {model!r}")
    paths = layer_paths(model)
    matches = [
        layer
        for layer in internals.all_layers(model)
        if layer is wanted or wanted in (layer.name, paths[id(layer)])
    ]
    if len(matches) != 1:
        names = join_names([paths[id(layer)] for layer in weighted_layers(model)], 30)
        raise ValueError(
            f"`layer` must be one layer of the model, and '{getattr(wanted, 'name', wanted)}' "
            f"matches {len(matches)}. Those with weights are: {names}."
        )
    return matches[0]


def _scores_classes(model: keras.Model, layer: keras.Layer, live: LiveMemory | None) -> bool:
    """Whether a layer makes an output that chooses a class, or one of which nothing is known."""
    heads = Chain(model).heads()
    if layer not in heads:
        return False
    described = outputs.describe_graph(model)
    if not described:
        return False
    kind = described[heads.index(layer)].kind
    if kind is None and live is not None and id(layer) in live.layers:
        name = live.layers[id(layer)].memory.name
        if recorded := records.answers_of(live.tasks).get((name, 0)):
            kind = recorded.kind
    return kind is None or kind in outputs.SOFTMAX


def _start_new_classes(narrow: keras.Layer, wide: keras.Layer) -> None:
    """Gives each new class the mean of the old classes' scores, which is never the highest.

    Their bias is lowered so that all of them together are as probable as one would be.
    """
    before = known_sites(narrow)[-1]
    after = known_sites(wide)[-1]
    old_count = before.kernel.out
    new_count = after.kernel.out - old_count
    if not new_count or after.lookup or after.kernel.groups > 1:
        return
    matrix = after.matrix()
    matrix[:, :, old_count:] = matrix[:, :, :old_count].mean(axis=2, keepdims=True)
    matrix[:, after.kernel.dim :, old_count:] -= np.log(new_count)
    for part, rows in zip(after.parts, split_rows(matrix, after.parts), strict=True):
        part.variable.assign(part.from_matrix(rows))


def merge_lora(model: keras.Layer) -> None:
    """Folds every LoRA product A B into its layer's weight, and starts fresh factors.

    No output changes, and the memory goes on protecting the merged weights. Call it between
    tasks, so that each task has the factors' whole rank to itself.

    Args:
        model: A model with LoRA enabled. Its optimizer's state belongs to the old factors, so
            compile it anew.

    Raises:
        ValueError: No layer has LoRA factors, or one is quantized, so that merging would round
            the learned change away. Nothing is changed then.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(4, lora_rank=2)])
    >>> _ = model.layers[0].lora_kernel_b.assign(np.ones((2, 4)))
    >>> before = model(np.eye(8))
    >>> gpm_tf.merge_lora(model)
    >>> np.allclose(model(np.eye(8)), before, atol=1e-6), np.any(model.layers[0].lora_kernel_b)
    (True, np.False_)
    """
    layers = lora.mergeable_layers(model)
    if not layers:
        raise ValueError(f"Model '{model.name}' has no LoRA factors. Call `enable_lora` first.")
    for layer in layers:
        lora.fold(layer)
    mark_folded(internals.all_layers(model))


def compile_like(new: keras.Model, old: keras.Model) -> None:
    """Gives `new` the losses of `old`, and an optimizer and metrics that have no state yet."""
    if not old.compiled:
        return
    arguments = internals.compile_arguments(old)
    optimizer = arguments["optimizer"]
    classes = {keras.saving.get_registered_name(cls): cls for cls in _find_classes(optimizer)}
    arguments["optimizer"] = _copy_from_config(optimizer, classes)
    for name in "metrics", "weighted_metrics":
        arguments[name] = keras.tree.map_structure(_renew_metric, arguments[name])
    new.compile(**arguments)


def _copy_from_config(original: Any, classes: dict[str, type]) -> Any:
    config = keras.saving.serialize_keras_object(original)
    return keras.saving.deserialize_keras_object(config, custom_objects=classes)


def _find_classes(part: Any) -> Iterator[type]:
    """Yields the class of an optimizer, and those of the optimizers and schedules within it."""
    if isinstance(part, keras.Optimizer | keras.optimizers.schedules.LearningRateSchedule):
        yield type(part)
        for attribute in keras.tree.flatten(list(vars(part).values())):
            yield from _find_classes(attribute)


def _renew_metric(metric: Any) -> Any:
    """Returns a metric without its state, which may have the old number of outputs."""
    if not isinstance(metric, keras.Metric):
        return metric
    try:
        return _copy_from_config(metric, {})
    except (TypeError, ValueError, NotImplementedError):  # Both models must then share it.
        metric.reset_state()
        return metric
