"""Reads the arguments that pick layers, or that give a value per layer."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypeVar

import keras
import numpy as np

from gpm_tf.adapters.layers import layer_paths
from gpm_tf.backend import internals
from gpm_tf.messages import listed
from gpm_tf.subspace.rules import Rule, ScaledRule, check_alpha

T = TypeVar("T")
# One value for all layers, one for each projected layer in the model's order, or a dict by layer
# or name.
PerLayer: TypeAlias = T | Sequence[T] | Mapping[Any, T]
# Layers, their names or paths, and weights. A layer stands for all layers within it.
Selection: TypeAlias = Any


def check_threshold(value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 < float(value) <= 1:
        raise ValueError(
            "`threshold` is the share of the inputs' energy to protect, so it must be in (0, 1], "
            f"such as 0.97. Received: {value!r}"
        )
    return float(value)


def check_max_rank(value: Any) -> int | float | None:
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) > 0
    if value is None or whole:
        return None if value is None else int(value)
    if isinstance(value, float) and 0 < value <= 1:
        return value
    raise ValueError(
        "`max_rank` must be a positive integer, or a share of the layer's inputs in (0, 1]. "
        f"Received: {value!r}"
    )


def check_count(value: Any, argument: str = "first_examples") -> int | None:
    if value is not None and (not isinstance(value, numbers.Integral) or int(value) < 1):
        raise ValueError(f"`{argument}` must be a positive integer. Received: {value!r}")
    return None if value is None else int(value)


def rank_cap(max_rank: int | float | None, dim: int) -> int | None:
    return max(1, int(max_rank * dim)) if isinstance(max_rank, float) else max_rank


def select(roots: list[keras.Layer], item: Any, argument: str) -> list[keras.Layer]:
    """Returns the layers that a layer, a name or a path stands for, with all layers within."""
    layers = internals.all_layers(*roots)
    if isinstance(item, str):
        paths = {key: path for root in roots for key, path in layer_paths(root).items()}
        found = [layer for layer in layers if item in (layer.name, paths[id(layer)])]
    elif isinstance(item, keras.Layer):
        found = [item]
    else:
        raise TypeError(f"`{argument}` takes layers or their names. Received: {item!r}")
    known = {id(layer) for layer in layers}
    found = [layer for layer in internals.all_layers(*found) if id(layer) in known]
    if not found:
        names = listed([layer.name for layer in layers], 30)
        raise ValueError(
            f"`{argument}` names '{getattr(item, 'name', item)}', which is not in the model. "
            f"Its layers are: {names}."
        )
    return found


def weights_of(model: keras.Layer, chosen: Selection, argument: str) -> set[int]:
    """Returns the ids of the weights that a selection covers."""
    single = isinstance(chosen, str | keras.Layer | keras.Variable)
    weights: list[keras.Variable] = []
    for item in [chosen] if single else chosen or ():
        if isinstance(item, keras.Variable):
            weights.append(item)
        else:
            for layer in select([model], item, argument):
                weights.extend(internals.own_weights(layer).values())
    return {id(weight) for weight in weights}


def per_layer(
    value: Any,
    layers: list[keras.Layer],
    roots: list[keras.Layer],
    argument: str,
    check: Callable[[Any], T],
) -> dict[int, T]:
    """Spreads one value, a list in the model's order, or a dict by layer or name, over `layers`."""
    names = listed([layer.name for layer in layers], 30)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping):
        given = {
            id(layer): check(item)
            for key, item in value.items()
            for layer in select(roots, key, argument)
        }
        missing = [layer.name for layer in layers if id(layer) not in given]
        if missing and argument in ("threshold", "alpha"):
            raise ValueError(
                f"`{argument}` has no value for: {listed(missing)}. Add or exclude them."
            )
        return {
            id(layer): given[id(layer)] if id(layer) in given else check(None) for layer in layers
        }
    if isinstance(value, Iterable) and not isinstance(value, str):
        values = [check(item) for item in value]
        if len(values) != len(layers):
            raise ValueError(
                f"`{argument}` has {len(values)} values, but there are {len(layers)} layers to "
                f"project: {names}. Give one value, or one for each."
            )
        return {id(layer): item for layer, item in zip(layers, values, strict=True)}
    return dict.fromkeys(map(id, layers), check(value))


def rule_per_layer(
    rule: Rule, layers: list[keras.Layer], roots: list[keras.Layer]
) -> dict[int, Rule]:
    """Gives each layer the rule with its own `alpha`."""
    if not isinstance(rule, ScaledRule):
        return dict.fromkeys(map(id, layers), rule)
    alphas = per_layer(rule.alpha, layers, roots, "alpha", check_alpha)
    return {key: dataclasses.replace(rule, alpha=alpha) for key, alpha in alphas.items()}
