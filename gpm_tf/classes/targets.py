"""Gives `fit` and `evaluate` the places of labels, where they were passed the labels themselves."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np

from gpm_tf.backend import internals
from gpm_tf.classes import labels, names
from gpm_tf.classes.head import IncrementalHead
from gpm_tf.recording.batches import Batches, is_stream

# How many batches of a data set are read to see what its labels are.
PEEKED_BATCHES = 8
_FIX = "Keras takes each label's place in `head.classes`, which `head.indices(y)` gives."


def for_keras(model: keras.Model, head: IncrementalHead, x: Any, y: Any) -> tuple[Any, Any]:
    """Returns `x` and `y` with places for labels, or refuses labels that a loss would misread."""
    ends, classes = internals.last_operations(model), head.classes
    if (ends and ends != [head]) or isinstance(y, Mapping):
        return x, y
    if head.multi_label:
        lists = isinstance(y, list) and all(isinstance(row, list | tuple | set) for row in y)
        rows = lists and all(len(row) == len(classes) and set(row) <= {0, 1} for row in y)
        return x, head.indices(y) if lists and not rows else y
    if y is not None:
        return x, _from_array(head, y, sure=bool(ends))
    if classes.dtype.kind == "U" and (given := names.class_names(x)) is not None:
        return _renumbered(x, head.indices(given), len(classes)), y
    if ends and is_stream(x) and _differ_from_places(classes) and classes.dtype.kind != "U":
        batches = Batches(model, x, steps=PEEKED_BATCHES)
        for _, some in batches.labelled() if batches.repeatable else ():
            if (vector := _vector(some)) is not None and not _are_places(vector, classes):
                raise ValueError(f"The data set has labels that are no output of the head. {_FIX}")
    return x, y


def _from_array(head: IncrementalHead, y: Any, sure: bool) -> Any:
    """`sure` is whether `y` is known to be for the head, which a subclassed model does not say."""
    vector, classes = _vector(y), head.classes
    if vector is None or head.gave(y) or not _differ_from_places(classes):
        return y
    same_kind = (vector.dtype.kind == "U") == (classes.dtype.kind == "U")
    known = same_kind and np.isin(vector, classes).all()
    if not _are_places(vector, classes):
        if sure and not same_kind:
            raise ValueError(f"The labels are neither the head's classes nor places. {_FIX}")
        return head.indices(vector) if known or sure else y
    if known and (head.indices(vector) != vector).any():
        warnings.warn(
            "These labels could be the head's classes, or places among them, and are read as "
            f"places. {_FIX}",
            stacklevel=6,
        )
    return y


def _vector(y: Any) -> np.ndarray | None:
    """Returns `y` as one label for each example, or `None` if it is something else."""
    try:
        return labels.as_labels(y)
    except ValueError:
        return None


def _are_places(y: np.ndarray, classes: np.ndarray) -> bool:
    """Negative numbers pass, as a loss's `ignore_class`, unless they are classes."""
    if y.dtype.kind == "U":
        return False
    ignored = (y < 0) & (classes.dtype.kind == "U" or ~np.isin(y, classes))
    return bool((np.isin(y, np.arange(len(classes))) | ignored).all())


def _differ_from_places(classes: np.ndarray) -> bool:
    return classes.tolist() != list(range(len(classes)))


def _renumbered(data: Any, places: np.ndarray, classes: int) -> Any:
    """Returns a data set whose labels count the head's classes, and not its own `class_names`."""
    if np.array_equal(places, np.arange(classes)):
        return data
    if not hasattr(data, "element_spec") or "tensorflow" not in sys.modules:
        raise ValueError(f"The data set numbers its own `class_names`, not the head's. {_FIX}")
    tf = sys.modules["tensorflow"]

    def renumber(x: Any, y: Any, *rest: Any) -> tuple[Any, ...]:
        if y.dtype.is_floating and y.shape[1:] == (len(places),):  # They are one-hot.
            return x, y @ np.eye(classes, dtype=y.dtype.name)[places], *rest
        return x, tf.gather(places, tf.cast(y, "int32")), *rest

    return data.map(renumber)
