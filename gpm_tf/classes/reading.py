"""Turns labelled data into checked chunks of features, a few hundred examples at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf.backend import backend
from gpm_tf.classes import features, labels
from gpm_tf.classes.head import IncrementalHead
from gpm_tf.recording.batches import Data, is_stream, size_of

# Features are lifted and summed about this many at a time.
CHUNK_ROWS = 512


def with_labels(model: keras.Layer, x: Data, y: Any) -> Data:
    """Joins the two arguments of `learn_classes` into data that `Batches` takes."""
    listed = isinstance(x, list) and all(
        isinstance(item, tuple) and item and not np.isscalar(item[0]) for item in x
    )
    if y is None:
        return iter(x) if listed else x  # A model that is not built cannot tell batches apart.
    if is_stream(x):
        raise ValueError(
            "`y` goes with arrays only. Leave it out, and let each batch be `(inputs, labels)`."
        )
    one_input = isinstance(model, keras.Sequential | IncrementalHead)
    if (
        one_input
        and not getattr(model, "inputs", None)
        and isinstance(x, list)
        and len({getattr(item, "shape", None) for item in x}) == 1
    ):
        x = np.asarray(x)  # Nor can it tell a list of examples from a list of inputs.
    return x, labels.as_labels(y)


def chunks(
    pairs: Iterator[tuple[Any, Any]], views: list[features.Features], known: np.ndarray | None
) -> Iterator[tuple[list[np.ndarray], Any]]:
    """Yields the features under each view, with checked labels unless `known` is `None`."""
    waiting: list[list[np.ndarray]] = []
    tags: list[np.ndarray] = []
    read = 0
    for pair in itertools.chain(pairs, [None]):
        if pair is not None:
            if known is not None:
                tags.append(_checked_labels(*pair, known))
                known = known if len(known) else tags[-1]
            waiting.append([_checked_features(view, pair[0], read) for view in views])
            read += size_of(pair[0])
        rows = sum(len(one[0]) for one in waiting)
        if pair is None or rows >= CHUNK_ROWS:
            joined = [np.concatenate(parts) for parts in zip(*waiting, strict=True)]
            y = np.concatenate(tags) if tags else np.zeros(0)
            for start in range(0, rows, 2 * CHUNK_ROWS):
                part = slice(start, start + 2 * CHUNK_ROWS)
                yield [one[part] for one in joined], y[part]
            waiting, tags = [], []


def _checked_labels(batch: Any, y: Any, known: np.ndarray) -> np.ndarray:
    if y is None:
        raise ValueError(
            "The data has no labels. Pass `y` with arrays, or batches of `(inputs, labels)`."
        )
    y = labels.as_labels(y)
    if len(y) != size_of(batch):
        raise ValueError(f"A batch has {size_of(batch)} inputs and {len(y)} labels.")
    labels.check_same_kind(known, y)
    return y


def _checked_features(view: features.Features, batch: Any, read: int) -> np.ndarray:
    size = size_of(batch)
    found = view(batch)
    if len(found) != size:
        raise ValueError(f"The head must get one vector per example, not {len(found)} for {size}.")
    # A ReLU can turn NaN into zero, so the inputs are checked as well.
    leaves = [a for a in keras.tree.flatten(batch) if "float" in str(getattr(a, "dtype", ""))]
    floats = [a for a in map(backend.to_numpy, leaves) if a.shape[:1] == (size,)]
    for what, array in [*(("input", a) for a in floats), ("backbone's output", found)]:
        bad = np.flatnonzero(~np.isfinite(array.reshape(size, -1)).all(axis=1))
        if len(bad):
            raise ValueError(
                f"The {what} holds NaN or infinity for example {read + bad[0]}. Fill in or drop "
                "missing values, and check that training has not diverged. The head is unchanged."
            )
    return found
