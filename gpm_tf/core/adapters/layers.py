"""A model's layers: their order and paths, and which of them rewrite their own weights."""

from __future__ import annotations

import inspect
import math
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend, internals

# The reason that is stored for a weight that `include="trainable"` left unprotected. Training such
# a weight later is a mistake.
SKIPPED = "not trainable when it was recorded"
# In a made-up batch, an axis whose length the model leaves open gets this length.
ANY_LENGTH = 32
# A model counts as small if it has at most this many weights outside its embeddings.
SMALL_WEIGHTS = 2**20


def takes_training(layer: keras.Layer) -> bool:
    return "training" in inspect.signature(type(layer).call).parameters


def rewrites_itself(layer: keras.Layer) -> bool:
    """Whether the layer has state that it may update while training."""
    return takes_training(layer) and bool(internals.state_weights(layer))


def takes_any_batch(model: keras.Layer) -> bool:
    """Whether examples may be left out of a batch: its size is free, and no layer keeps a state."""
    is_fixed = any(symbolic.shape[0] for symbolic in getattr(model, "inputs", None) or [])
    return not is_fixed and not is_stateful(model)


def is_small(model: keras.Layer) -> bool:
    """Whether thousands of examples go through the model quickly. Embeddings cost no time."""
    layers = (
        layer for layer in weighted_layers(model) if not isinstance(layer, keras.layers.Embedding)
    )
    weights = (weight for layer in layers for weight in internals.own_weights(layer).values())
    return sum(math.prod(weight.shape) for weight in weights) <= SMALL_WEIGHTS


def is_stateful(model: keras.Layer) -> bool:
    """Whether a layer carries its state from one batch to the next, as a stateful RNN does."""
    return any(getattr(layer, "stateful", False) for layer in internals.all_layers(model))


def weighted_layers(*roots: keras.Layer) -> list[keras.Layer]:
    return [layer for layer in internals.all_layers(*roots) if internals.own_weights(layer)]


def recurrent_layers(model: keras.Layer) -> list[keras.layers.RNN]:
    return [layer for layer in internals.all_layers(model) if isinstance(layer, keras.layers.RNN)]


def layer_paths(model: keras.Layer) -> dict[int, str]:
    """Names each layer by its path below `model`."""
    paths = {id(model): model.name}
    for parent in internals.all_layers(model):
        prefix = "" if parent is model else f"{paths[id(parent)]}/"
        for child in internals.children(parent):
            paths.setdefault(id(child), prefix + child.name)
    return paths


def made_up_batch(model: keras.Model) -> list[Any]:
    """Returns a tensor for each input of a graph: numbers below 1, the ids 0 and 1, or a text."""
    rng = np.random.RandomState(0)  # Stored signatures rely on its stream, which never changes.
    # Two rows of a narrow table may all fall on one side of an activation's bend.
    is_table = all(len(symbolic.shape) <= 2 for symbolic in model.inputs)
    batch_size = 16 if is_table else 2
    batch = []
    for symbolic in model.inputs:
        lengths = [length or ANY_LENGTH for length in symbolic.shape[1:]]
        shape = [symbolic.shape[0] or batch_size, *lengths]
        if symbolic.dtype == "string":
            array = np.full(shape, "It is 1 of The, and NOT a.", object)
        elif "float" in symbolic.dtype:
            array = rng.random(shape).astype(symbolic.dtype)
        else:
            array = rng.randint(2, size=shape).astype(symbolic.dtype)
        batch.append(backend.to_tensor(array))
    return batch


def old_entries(
    old: Sequence[int], new: Sequence[int], is_old: np.ndarray | None = None
) -> np.ndarray:
    """Marks the entries that a weight had before it grew from the shape `old` to `new`.

    Along each axis the old entries come first. The exception is an axis that the mask `is_old`
    fits, by its length and its number of True values: there they are where it is True.
    """
    mask = np.ones((), bool)
    for old_length, new_length in zip(old, new, strict=True):
        axis_mask = np.arange(new_length) < old_length
        if is_old is not None and is_old.sum() == old_length and len(is_old) == new_length:
            axis_mask = is_old
        mask = mask[..., None] & axis_mask
    return mask


def assign_old_entries(
    weight: keras.Variable, values: np.ndarray, is_old: np.ndarray | None = None
) -> None:
    """Assigns the `old_entries` of a weight, which may be larger than `values`."""
    whole = backend.to_numpy(weight).copy()
    whole[old_entries(values.shape, whole.shape, is_old)] = values.ravel()
    weight.assign(whole)
