"""Turns whatever `fit` accepts into a finite stream of input batches."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

_ENDLESS = (
    "The data never ends, and the memory reads all that it is given. "
    "Pass one pass over it, such as `dataset.take(n)`."
)


def input_batches(model: keras.Layer, data: Any, batch_size: int | None = None) -> Iterator[Any]:
    """Yields the inputs of each batch as tensors, without labels or sample weights."""
    if batch_size is not None and (not isinstance(batch_size, int | np.integer) or batch_size < 1):
        raise ValueError(f"`batch_size` must be a positive integer. Received: {batch_size!r}")
    for batch in _batches(model, data, batch_size):
        batch = tree.map_structure(_to_tensor, batch)
        first = tree.flatten(batch)[0]
        if not first.shape.rank:
            raise ValueError("The data has no batch axis. Batch it, as for `fit`.")
        if first.shape[0] != 0:
            yield batch


def _batches(model: keras.Layer, data: Any, batch_size: int | None) -> Iterable[Any]:
    elements: Iterable[Any]
    if isinstance(data, tf.distribute.DistributedDataset):
        elements = _local_batches(data)
    elif isinstance(data, tf.data.Dataset):
        if data.cardinality() == tf.data.INFINITE_CARDINALITY:
            raise ValueError(_ENDLESS)
        elements = data
    elif isinstance(data, keras.utils.PyDataset):
        if data.num_batches is None:
            raise ValueError(_ENDLESS)
        elements = (data[index] for index in range(data.num_batches))
    elif isinstance(data, Iterator):
        elements = data
    elif hasattr(data, "shape") or isinstance(data, Mapping | list | tuple):
        return _slices(model, _inputs_of(model, data), batch_size)
    else:
        raise TypeError(
            "`data` must be an array, a list or dict of arrays, a tf.data.Dataset, a PyDataset "
            f"or an iterator of batches. Received: {type(data).__name__}"
        )
    return (_inputs_of(model, element) for element in elements)


def _local_batches(data: Any) -> Iterator[Any]:
    if data.cardinality == tf.data.INFINITE_CARDINALITY:
        raise ValueError(_ENDLESS)
    for element in data:
        parts = [getattr(leaf, "values", (leaf,)) for leaf in tf.nest.flatten(element)]
        for replica in zip(*parts, strict=True):
            yield tf.nest.pack_sequence_as(element, replica)


def _symbolic_inputs(model: keras.Layer) -> list[Any]:
    return list(getattr(model, "inputs", None) or [])


def _inputs_of(model: keras.Layer, element: Any) -> Any:
    """Drops the labels: a tuple is `(x, y, ...)`, unless it is one array per model input."""
    if not isinstance(element, tuple) or not element:
        return element
    flat = not any(tree.is_nested(item) for item in element)
    return element if flat and len(element) == len(_symbolic_inputs(model)) > 1 else element[0]


def _as_arrays(data: Any) -> Any:
    if isinstance(data, Mapping):
        return {key: _as_arrays(value) for key, value in data.items()}
    if isinstance(data, list | tuple):
        if data and all(hasattr(item, "shape") or isinstance(item, Mapping) for item in data):
            return type(data)(_as_arrays(item) for item in data)
        return np.asarray(data)
    return data.to_numpy() if hasattr(data, "to_numpy") else data


def _slices(model: keras.Layer, data: Any, batch_size: int | None) -> Iterator[Any]:
    arrays = _as_arrays(data)
    leaves = tree.flatten(arrays)
    lengths = {leaf.shape[0] if len(leaf.shape) else 0 for leaf in leaves}
    if len(lengths) > 1:
        raise ValueError(f"The inputs must have equal lengths. Received: {sorted(lengths)}")
    size = batch_size or _default_size(model, leaves)
    for start in range(0, max(lengths, default=0), size):
        yield tree.map_structure(lambda leaf, start=start: leaf[start : start + size], arrays)


def _default_size(model: keras.Layer, leaves: list[Any]) -> int:
    """Takes large batches of small examples, and small ones of images and token sequences."""
    for symbolic in _symbolic_inputs(model):
        if symbolic.shape[0]:
            return int(symbolic.shape[0])
    entries = sum(math.prod(n or 1 for n in leaf.shape[1:]) for leaf in leaves)
    floats = all("float" in str(leaf.dtype) for leaf in leaves)
    return max(1, min(256 if floats else 32, 2**20 // max(1, entries)))


def _to_tensor(leaf: Any) -> Any:
    if tf.is_tensor(leaf):
        return leaf
    array = leaf.toarray() if hasattr(leaf, "toarray") else np.asarray(leaf)
    if array.dtype == np.float64:  # As `fit` does.
        array = array.astype(keras.config.floatx())
    return tf.convert_to_tensor(array)
