"""Gives random access to a `tf.data.Dataset`, by reading it once into a temporary file."""

from __future__ import annotations

import hashlib
import tempfile
from collections.abc import Iterator
from typing import Any

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import arrays, cache

_INFINITE = -1  # tf.data.INFINITE_CARDINALITY


def is_dataset(value: object) -> bool:
    """Recognises a `tf.data.Dataset` without importing TensorFlow."""
    return hasattr(value, "element_spec") and hasattr(value, "as_numpy_iterator")


def spool(where: str, dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Returns memory-mapped inputs and their labels, in an order that only their content decides.

    A dataset that reshuffles thus gives the same split, and the same fingerprint, in every run.
    """
    try:
        # In the cache folder, because the system's temporary folder is often in RAM.
        cache.cache_dir().mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryFile(dir=cache.cache_dir()) as arrived,
            tempfile.TemporaryFile(dir=cache.cache_dir()) as ordered,
        ):
            keys: list[bytes] = []
            labels = []
            for x, y in _batches(where, dataset):
                arrived.write(x.tobytes())
                keys += [hashlib.sha256(row.tobytes()).digest()[:16] for row in x]
                labels.append(y)
            if not keys:
                raise DataError(f"{where}: the dataset is empty. Give it at least one example.")
            y = np.concatenate(labels)
            order = np.lexsort((y, np.array(keys)))
            for row in order.tolist():
                arrived.seek(row * x[0].nbytes)
                ordered.write(arrived.read(x[0].nbytes))
            ordered.flush()
            return np.asarray(np.memmap(ordered, x.dtype, "r", shape=(len(y), *x.shape[1:]))), y[
                order
            ]
    except OSError as error:
        raise cache.unwritable(error) from error


def _batches(where: str, dataset: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    spec = dataset.element_spec
    dense = isinstance(spec, tuple) and all(type(part).__name__ == "TensorSpec" for part in spec)
    if not dense or len(spec) != 2:
        raise DataError(
            f"{where}: the dataset must yield (input, label) pairs of tensors, but yields {spec}. "
            "Use `dataset.map` to make such pairs."
        )
    if int(dataset.cardinality()) == _INFINITE:
        raise DataError(f"{where}: the dataset never ends. Remove its `.repeat()`.")
    shape, batched = None, None
    for x, y in dataset.as_numpy_iterator():
        x, y = np.asarray(x), np.asarray(y)
        if batched is None:
            batched = _is_batched(spec[1].shape, x, y)
        if not batched:
            x, y = x[None], y[None]
        y = arrays.flat_labels(where, y)
        arrays.check_inputs(where, x.shape, x.dtype, len(y))
        shape = shape or x.shape[1:]
        if x.shape[1:] != shape:
            raise DataError(
                f"{where}: inputs have the shapes {shape} and {x.shape[1:]}. Resize or pad them "
                "to one shape."
            )
        yield x, y


def _is_batched(label_shape: Any, x: np.ndarray, y: np.ndarray) -> bool:
    if y.ndim == 0 or x.shape[:1] != y.shape[:1]:
        return False
    if y.ndim > 1 or label_shape.rank is None or label_shape[0] is None:
        return True
    # Labels of a fixed length: a full batch, or one one-hot label that happens to be as long as
    # the input's first axis. `tf.one_hot` gives floats.
    one_hot = y.dtype.kind == "f" and len(y) > 1 and np.count_nonzero(y) == 1 and y.sum() == 1
    return x.ndim > 1 and not one_hot
