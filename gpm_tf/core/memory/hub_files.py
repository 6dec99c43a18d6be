"""Makes the files that a KerasHub model writes give the tuned model, or say that they cannot."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras

from gpm_tf.core.adapters import lora
from gpm_tf.core.backend import internals
from gpm_tf.core.memory.slots import Slot
from gpm_tf.core.messages import name_variables, warn

Method = Callable[..., Any]


def extend(model: keras.Model) -> None:
    """Adds to the methods of a KerasHub task or backbone, and of any backbone within a model."""
    internals.extend(model, "export_to_transformers", _export)
    internals.extend(model, "save_lora_weights", _save_adapter)
    for layer in internals.all_layers(model):
        is_backbone = hasattr(layer, "save_lora_weights")
        if is_backbone and "enable_lora" not in vars(layer):
            internals.extend(layer, "enable_lora", _enable_lora)
            # After a `fit` it is too late. The biases then stay trainable, so that saving warns.
            if not hasattr(model, "history"):
                _freeze_biases(layer)


def _enable_lora(backbone: keras.Model, enable_lora: Method, *args: Any, **kwargs: Any) -> None:
    enable_lora(*args, **kwargs)
    _freeze_biases(backbone)


def _freeze_biases(backbone: keras.Layer) -> None:
    """Freezes the biases of the layers with LoRA, which KerasHub trains but does not save.

    If the user has made other weights trainable too, no adapter will do, and nothing is frozen.
    """
    biases = {id(getattr(layer, "bias", None)) for layer in internals.adapted_layers(backbone)}
    lacking = _find_unsaved_weights(backbone)
    if biases.issuperset(map(id, lacking)):
        for bias in lacking:
            bias.trainable = False


def _find_unsaved_weights(backbone: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that train, and that `save_lora_weights` does not write."""
    layers = internals.adapted_layers(backbone)
    written = {id(factor) for layer in layers for factor in lora.factors_of(layer)[1:]}
    return [weight for weight in backbone.trainable_weights if id(weight) not in written]


def _save_adapter(backbone: keras.Model, save: Method, *args: Any, **kwargs: Any) -> None:
    """Saves the LoRA factors, and warns of all that their file lacks."""
    slots = Slot.within(backbone)
    save(*args, **kwargs)
    if lacking := _find_unsaved_weights(backbone):
        warn(
            f"This adapter holds only LoRA factors, but {name_variables(lacking)} "
            f"train too. So with the "
            "preset it will not give the tuned model. Ship the whole model with `save_to_preset`, "
            "or train again with those weights frozen."
        )
    if any(slot.folded for slot in slots):
        warn(
            "This adapter lacks what earlier LoRA factors learned: `merge_lora`, or saving and "
            "loading the model, has folded them into its weights. So it will not fit the "
            "preset. Ship the whole model, or go from task to task with `load_lora_weights`."
        )
    if any(slot.protects and not slot.live.saved for slot in slots):
        warn(
            "An adapter's file cannot hold the memory, so training on from it would forget the "
            "recorded tasks. Call `optimizer.memory.save` first, and keep both files."
        )


def _export(model: keras.Model, export: Method, *args: Any, **kwargs: Any) -> Any:
    """Exports the model within a scope where its LoRA factors are merged. No variable changes.

    Some of KerasHub's exporters read a kernel without its factors, and some with them. Within the
    scope both get the tuned weights.
    """
    values = {}
    for layer in lora.mergeable_layers(model):
        weight, _, up = lora.factors_of(layer)
        values[id(weight)] = keras.ops.convert_to_tensor(
            lora.compute_merged_weight(layer), weight.dtype
        )
        values[id(up)] = keras.ops.zeros(up.shape, up.dtype)
    with internals.stateless_scope(values):
        return export(*args, **kwargs)
