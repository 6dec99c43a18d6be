"""Checks class labels, brings them to one type, and finds their indices among the classes."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend

# What messages call the labels of each NumPy kind. All others are "numbers".
_KINDS = {"U": "strings", "b": "booleans"}


def as_labels(labels: Any) -> np.ndarray:
    """Returns a vector of numbers or of strings, from a list, array, column or tensor."""
    if isinstance(labels, list | tuple):  # NumPy would turn mixed labels into strings.
        array: np.ndarray = np.asarray(labels, object)
    else:
        array = np.asarray(_unwrap_tensor(labels))
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"There must be one label for each example, but the labels have shape {array.shape}. "
            "If they are one-hot, pass `y.argmax(-1)`. For several labels an example, make the "
            "head with `multi_label=True`."
        )
    if array.dtype.kind in "OST":
        array = _convert_objects(array.tolist())
    if array.dtype.kind not in "biufU":
        raise ValueError(f"Labels must be numbers or strings. Received: {array.dtype}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("A label is NaN or infinite. Drop the examples whose label is missing.")
    return array


def are_strings(labels: np.ndarray) -> bool:
    return labels.dtype.kind == "U"


def _unwrap_tensor(labels: Any) -> Any:
    if hasattr(labels, "to_list") and hasattr(labels, "row_splits"):  # A ragged tensor.
        return labels.to_list()
    if keras.ops.is_tensor(labels):
        return backend.to_numpy(labels)
    return labels


def _unwrap_scalar(label: Any) -> Any:
    if getattr(label, "ndim", None) == 0:
        label = np.asarray(_unwrap_tensor(label))[()]
    return label.decode() if isinstance(label, bytes) else label


def _convert_objects(objects: list[Any]) -> np.ndarray:
    """Returns Python objects as a vector of one type, or refuses those that are no labels."""
    labels = list(map(_unwrap_scalar, objects))
    has_strings = any(isinstance(label, str) for label in labels)
    expected = str if has_strings else numbers.Real | np.bool_
    for label in labels:
        if isinstance(label, list | tuple | set | np.ndarray):
            raise ValueError(
                f"An example has several labels, {label!r}. For that, make the head with "
                "`multi_label=True`."
            )
        if not isinstance(label, expected):
            raise ValueError(
                f"Labels must be all numbers or all strings, but one is {label!r}. Convert "
                "them, and drop the examples whose label is missing."
            )
    # Python's integers have no fixed size, so NumPy might round them even if all labels are such.
    if has_strings or (len(set(map(type, labels))) == 1 and not isinstance(labels[0], int)):
        return np.array(labels)
    return _join_exactly(map(np.asarray, labels))


def _join_exactly(parts: Iterable[np.ndarray]) -> np.ndarray:
    """Joins numbers of several types, where NumPy's own promotion would round some."""
    labels: list[Any] = []
    for part in parts:
        if part.dtype.kind == "f" and part.itemsize < 8:
            # A short float stands for the decimal that it prints as.
            part = np.where(part % 1, part.astype(str).astype(float), part)
        labels += part.ravel().tolist()
    if labels and all(isinstance(label, bool) for label in labels):
        return np.array(labels)
    if all(label % 1 == 0 for label in labels):
        for dtype in np.int64, np.uint64:
            if all(np.iinfo(dtype).min <= label <= np.iinfo(dtype).max for label in labels):
                return np.array(list(map(int, labels)), dtype)
    for label in labels:
        if isinstance(label, int) and float(label) != label:
            raise ValueError(
                f"No type of number holds the label {label} exactly along with the others. Pass "
                "the labels as strings."
            )
    return np.array(labels, np.float64)


def as_lists(labels: Any) -> np.ndarray:
    """Returns a vector that holds each example's labels, as a list."""
    labels = _unwrap_tensor(labels)
    is_matrix = len(getattr(labels, "shape", ())) == 2
    if is_matrix:
        labels = np.asarray(labels)
    rows = list(map(_unwrap_tensor, labels))
    for row in rows:
        if isinstance(row, str | bytes | Mapping) or not isinstance(row, Iterable):
            raise ValueError(
                f"A head with `multi_label=True` takes a list of labels for each example, but one "
                f"has {row!r}. Pass `[label]` for one label, and `[]` for none."
            )
    lists = np.fromiter(map(list, rows), object, len(rows))
    if len(set(map(len, lists))) == 1 and len(lists[0]) > 1:
        is_binary = all(label in (0, 1) for row in lists for label in row)
        if is_binary and (is_matrix or any(len(set(row)) < len(row) for row in lists)):
            raise ValueError(
                "The labels are rows of 0 and 1. Pass each example's own labels instead, such as "
                "`[np.flatnonzero(row) for row in y]`."
            )
    return lists


def tabulate_members(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted labels in `as_labels` or `as_lists`, and which example has which."""
    examples = np.arange(len(y))
    if y.dtype == object:
        examples = np.repeat(examples, list(map(len, y)))
    classes, indices = np.unique(flatten(y), return_inverse=True)
    members = np.zeros((len(y), len(classes)), bool)
    members[examples, indices] = True
    return classes, members


def flatten(y: np.ndarray) -> np.ndarray:
    """Returns all the labels in `as_labels` or `as_lists`, one after another."""
    if y.dtype == object:
        return _convert_objects([label for row in y for label in row])
    return y


def align(known: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns both in one type, in which distinct labels stay distinct. Kinds must not mix."""
    if not len(known):
        return known.astype(new.dtype), new
    if not len(new):
        return known, new.astype(known.dtype)
    known_kind = _KINDS.get(known.dtype.kind, "numbers")
    new_kind = _KINDS.get(new.dtype.kind, "numbers")
    if known_kind != new_kind:
        raise ValueError(
            f"The classes so far are {known_kind}, such as {known[0].item()!r}, but these labels "
            f"are {new_kind}, such as {new[0].item()!r}. Pass {known_kind}, or give all classes "
            "new labels with `head.rename`."
        )
    if known.dtype == new.dtype or are_strings(known):
        return known, new
    both = _join_exactly([known, new])
    return both[: len(known)], both[len(known) :]


def find_indices(classes: np.ndarray, y: np.ndarray, advice: str) -> np.ndarray:
    """Returns each label's index in the sorted `classes`, or names one that is not there."""
    classes, y = align(classes, y)
    unknown = y[~np.isin(y, classes)]
    if len(unknown):
        raise ValueError(f"The head has no class {unknown[0].item()!r}. {advice}")
    return np.searchsorted(classes, y)


def encode_for_loss(classes: np.ndarray, y: Any, multi_label: bool) -> np.ndarray:
    """Returns each label's index, or with `multi_label` a multi-hot row for each example."""
    advice = "Add it with `learn_classes` first."
    if not multi_label:
        return find_indices(classes, as_labels(y), advice)
    present, members = tabulate_members(as_lists(y))
    multi_hot = np.zeros((len(members), len(classes)), np.float32)
    multi_hot[:, find_indices(classes, present, advice)] = members
    return multi_hot
