"""Every use of the private attributes of Keras' layers, variables and optimizers."""

from __future__ import annotations

import re
from typing import Any

import keras
import tensorflow as tf


def children(layer: keras.Layer) -> list[keras.Layer]:
    return list(layer._flatten_layers(include_self=False, recursive=False))


def all_layers(*roots: keras.Layer) -> list[keras.Layer]:
    """Lists the roots and every layer within them, once each, parents first."""
    found: dict[int, keras.Layer] = {}

    def visit(layer: keras.Layer) -> None:
        if id(layer) not in found:
            found[id(layer)] = layer
            for child in children(layer):
                visit(child)

    for root in roots:
        visit(root)
    return list(found.values())


def own_weights(layer: keras.Layer) -> dict[str, keras.Variable]:
    """Returns the layer's weights, without its children's, under keys that survive a reload."""
    weights = [*layer._trainable_variables, *layer._non_trainable_variables]
    if isinstance(layer, keras.layers.RNN):  # A stateful layer's states are not learned.
        states = {id(state) for state in keras.tree.flatten(layer.states)}
        weights = [weight for weight in weights if id(weight) not in states]
    names = [weight.name for weight in weights]
    return {
        name
        if names.count(name) == 1 and not re.fullmatch(r"variable(_\d+)?", name)
        else f"#{i}": w
        for i, (name, w) in enumerate(zip(names, weights, strict=True))
    }


def state_weights(layer: keras.Layer) -> list[keras.Variable]:
    """Returns the weights that were created as non-trainable, such as moving statistics."""
    created = {id(weight) for weight in layer._non_trainable_variables}
    return [weight for weight in own_weights(layer).values() if id(weight) in created]


def base_weight(layer: keras.Layer, name: str) -> keras.Variable:
    """Returns the variable behind `layer.kernel`, which is a computed tensor under LoRA."""
    return getattr(layer, f"_{name}", None) if hasattr(layer, f"_{name}") else getattr(layer, name)


def tf_variable(variable: Any) -> Any:
    """Returns the TensorFlow variable behind a Keras variable or one replica's copy."""
    if isinstance(variable, keras.Variable):
        variable = variable._value
    for holder in (variable, getattr(variable, "__dict__", {}).get("_handle")):
        if holder is not None and hasattr(holder, "_distributed_container"):
            return holder._distributed_container()
    return variable


def variable_key(variable: Any) -> int:
    """Identifies a variable, however it is wrapped. Paths and names are not unique."""
    return id(tf_variable(variable))


def mask_of(tensor: Any) -> Any:
    return getattr(tensor, "_keras_mask", None)


def copy_mask(source: Any, target: Any) -> None:
    if mask_of(source) is not None:
        target._keras_mask = mask_of(source)


def attention_projections(layer: keras.Layer) -> dict[str, keras.Layer]:
    """Returns an attention layer's dense layers by role."""
    roles = ("query", "key", "value", "gate", "output")
    found = {role: getattr(layer, f"_{role}_dense", None) for role in roles}
    return {role: child for role, child in found.items() if child is not None}


def conv_lstm_cell_type() -> type:
    from keras.src.layers.rnn.conv_lstm import ConvLSTMCell

    return ConvLSTMCell


def input_signature(model: keras.Model) -> list[Any]:
    """Returns the signature that Keras itself would export the model with."""
    from keras.src.export.export_utils import get_input_signature

    return get_input_signature(model)


def logits_of(tensor: Any) -> Any:
    """Returns the input of the softmax or sigmoid that made `tensor`, if one did."""
    return getattr(tensor, "_keras_logits", None)


def last_operations(model: keras.Layer) -> list[Any]:
    """Returns the operation that makes each of a Functional or Sequential model's outputs."""
    found = []
    for output in getattr(model, "outputs", None) or []:
        operation, _, index = output._keras_history
        inner = last_operations(operation) if isinstance(operation, keras.Model) else []
        found.append(inner[index] if inner else operation)
    return found


def compiled_losses(model: keras.Layer) -> tuple[Any, Any]:
    """Returns `compile`'s `loss` and `loss_weights`."""
    loss = getattr(model, "_compile_loss", None)
    return (None, None) if loss is None else (loss._user_loss, loss._user_loss_weights)


def never_ends(dataset: Any) -> bool:
    """Also sees an endless repeat of a data set whose own length is unknown."""
    if dataset.cardinality() != tf.data.UNKNOWN_CARDINALITY:
        return bool(dataset.cardinality() == tf.data.INFINITE_CARDINALITY)
    kind = type(dataset).__name__
    if kind == "_RepeatDataset" and dataset._count < 0:
        return True
    passes_all = kind.endswith(("MapDataset", "BatchDataset", "PrefetchDataset", "ShuffleDataset"))
    return passes_all and any(map(never_ends, dataset._inputs()))


def built_variables(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Returns the weights that an optimizer was built for."""
    return list(optimizer._trainable_variables)


def moving_averages(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    """Returns the average of each of `built_variables`, or `None` for one that has none."""
    return list(optimizer._model_variables_moving_average)


def step_counter(optimizer: keras.optimizers.Optimizer) -> keras.Variable:
    """Returns the variable that counts steps, including those that only accumulate."""
    return optimizer._iterations


def schedule_of(optimizer: keras.optimizers.Optimizer) -> Any:
    """Returns the learning rate's schedule, or `None` for a rate that is a number."""
    rate = getattr(optimizer, "_learning_rate", None)
    return rate if isinstance(rate, keras.optimizers.schedules.LearningRateSchedule) else None


def functional_type() -> type[keras.Model]:
    from keras.src.models.functional import Functional

    return Functional
