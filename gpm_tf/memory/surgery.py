"""Changes to a model between tasks that keep its outputs, and its protection."""

from __future__ import annotations

import numbers
from collections.abc import Iterator
from typing import Any

import keras

from gpm_tf.adapters import hub, lora
from gpm_tf.adapters.base import adapter_for, sites_of
from gpm_tf.adapters.layers import layer_paths, start_with, weighted_layers
from gpm_tf.backend import backend, internals
from gpm_tf.memory import matching
from gpm_tf.memory.live import Slot, slots_for
from gpm_tf.memory.state import WIDENING_AXES
from gpm_tf.messages import listed


def widen(model: keras.Model, layer: keras.Layer | str, size: int) -> keras.Model:
    """Gives a Dense layer more outputs, or an Embedding more rows.

    The old outputs or rows keep their weights and their protection. The new ones start from the
    layer's initialiser, and learn freely until the next update.
    LoRA factors are folded into the wider layer, which starts fresh ones.

    Args:
        model: A Sequential or Functional model. The layer may be in such a model within it. Or
            a KerasHub task or backbone, with its token embedding.
        layer: The layer, or its name.
        size: Its new number of outputs or rows.

    Returns:
        The model to use from now on, which shares every other layer with `model`, or for KerasHub
        has copies of them. If `model` was compiled, so is the result, with a new optimizer and the
        same memory.

    Raises:
        ValueError: The layer is of another kind, quantized, within a subclassed model, or feeds
            weights that need its old size; or `size` is smaller than the layer is.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(3, name="head")])
    >>> report = gpm_tf.ProjectionMemory().update(model, np.eye(8)[:3], threshold=1.0)
    >>> wide = gpm_tf.widen(model, "head", 5)
    >>> wide.compile(gpm_tf.GPMOptimizer("adam"), loss="mse")
    >>> wide.output_shape
    (None, 5)
    """
    old = _find(model, layer)
    setting, live = _setting(old, size), next((slot.live for slot in Slot.within(old)), None)
    if hub.is_vocabulary(model, old):
        wide = hub.with_vocabulary(model, int(size))
        if live is not None:
            live.attach(wide)
        compile_like(wide, model)
        return wide
    new = _wider(old, {setting: int(size)})
    wide = _replaced(model, old, new)
    if old.lora_enabled:
        lora.restart(new)
    if live is not None:
        layers = live.layers
        layers = matching.handed_over(layers, layers[id(old)], new) if id(old) in layers else layers
        live.commit(layers, live.tasks, [wide])
        live.take([new, wide])
    return wide


def _find(model: keras.Model, layer: keras.Layer | str) -> keras.Layer:
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"`model` must be a built Keras model. Received: {model!r}")
    layers, paths = internals.all_layers(model), layer_paths(model)
    found = [one for one in layers if one is layer or layer in (one.name, paths[id(one)])]
    if len(found) != 1:
        names = listed([paths[id(one)] for one in weighted_layers(model)], 30)
        raise ValueError(
            f"`layer` must be one layer of the model, and '{getattr(layer, 'name', layer)}' "
            f"matches {len(found)}. Those with weights are: {names}."
        )
    return found[0]


def _setting(old: keras.Layer, size: int) -> str:
    """Returns the argument that sets the layer's size, if it can be widened to `size`."""
    known = type(old).__name__ in WIDENING_AXES and adapter_for(old) is not None
    if not known or old.quantization_mode:
        raise ValueError(
            f"Only a Dense or an Embedding that is not quantized can be widened, and '{old.name}' "
            f"is a{' quantized' if old.quantization_mode else ''} {type(old).__name__}."
        )
    setting = "units" if isinstance(old, keras.layers.Dense) else "input_dim"
    if not isinstance(size, numbers.Integral) or size < getattr(old, setting):
        raise ValueError(
            f"`size` is the new total, so it must be a whole number of at least "
            f"{getattr(old, setting)}, which '{old.name}' has now. Received: {size!r}"
        )
    return setting


def _wider(old: keras.Layer, settings: dict[str, int]) -> keras.Layer:
    sites = sites_of(old)
    with backend.scope_of(sites[0].kernel.variable):
        new = type(old).from_config(old.get_config() | settings)
        new.build((None, sites[0].kernel.dim))
    for site, target in zip(sites, sites_of(new), strict=True):
        matrix = site.matrix()[0]
        pieces = [matrix[: site.kernel.dim]] + ([matrix[-1]] if site.bias else [])
        for part, piece in zip(target.parts, pieces, strict=True):
            start_with(part.variable, piece)
        for before, after in zip(site.variables, target.variables, strict=True):
            after.trainable = before.trainable
    return new


def _replaced(model: keras.Layer, old: keras.Layer, new: keras.Layer) -> keras.Layer:
    """Rebuilds each model on the way down to `old`, and shares every other layer."""
    rebuilt = {id(old): new}

    def replace(layer: keras.Operation) -> keras.Operation:
        within = internals.all_layers(layer) if isinstance(layer, keras.Layer) else []
        if id(layer) not in rebuilt and any(one is old for one in within):
            plain = isinstance(layer, keras.Sequential | keras.Function)
            if not plain or type(layer).call not in (
                keras.Sequential.call,
                internals.Functional.call,
            ):
                raise ValueError(
                    f"'{old.name}' is within '{layer.name}', which is neither a Sequential nor a "
                    "Functional model. Replace the layer there by a wider one that starts with its "
                    "weights, and call `memory.attach(model)`."
                )
            try:
                with internals.shadowed(layer, "compiled", False):  # Keras would use a config.
                    clone = keras.models.clone_model(layer, clone_function=replace)
            except ValueError as error:
                raise ValueError(
                    f"The layers after '{old.name}' need its old size, so it cannot be widened: "
                    f"{error}"
                ) from error
            compile_like(clone, layer)
            if clone.compiled and clone.optimizer is not None:
                clone.optimizer.build(clone.trainable_variables)
            rebuilt[id(layer)] = clone
        return rebuilt.get(id(layer), layer)

    return replace(model)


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
        lora.factors_of(layer)[0].assign(lora.merged(layer))
        lora.restart(layer)
    for slot in slots_for(internals.all_layers(model)):
        slot.folded = True


def compile_like(new: keras.Model, old: keras.Model) -> None:
    """Gives `new` the losses of `old`, and an optimizer and metrics that have no state yet."""
    if not old.compiled:
        return
    arguments = internals.compile_arguments(old)
    classes = {keras.saving.get_registered_name(c): c for c in _classes(arguments["optimizer"])}
    arguments["optimizer"] = _copy(arguments["optimizer"], classes)
    for name in "metrics", "weighted_metrics":
        arguments[name] = keras.tree.map_structure(_fresh_metric, arguments[name])
    new.compile(**arguments)


def _copy(thing: Any, classes: dict[str, type]) -> Any:
    config = keras.saving.serialize_keras_object(thing)
    return keras.saving.deserialize_keras_object(config, custom_objects=classes)


def _classes(thing: Any) -> Iterator[type]:
    """Yields the class of an optimizer, and those of the optimizers and schedules within it."""
    if isinstance(thing, keras.Optimizer | keras.optimizers.schedules.LearningRateSchedule):
        yield type(thing)
        for part in keras.tree.flatten(list(vars(thing).values())):
            yield from _classes(part)


def _fresh_metric(metric: Any) -> Any:
    """A metric's state may have the old number of outputs. One that Keras cannot copy is shared."""
    try:
        return _copy(metric, {}) if isinstance(metric, keras.Metric) else metric
    except (TypeError, ValueError, NotImplementedError):
        metric.reset_state()
        return metric
