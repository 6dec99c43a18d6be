"""Labels and names: checks class labels, and reads the names of a table's columns or of classes."""

from __future__ import annotations

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend, internals

_KINDS = {"U": "strings", "b": "booleans"}


def as_labels(labels: Any) -> np.ndarray:
    """Returns a vector of numbers or of strings, from a list, array, column or tensor."""
    array = np.asarray(_plain(labels), object if isinstance(labels, list | tuple) else None)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"There must be one label for each example, but the labels have shape {array.shape}. "
            "If they are one-hot, pass `y.argmax(-1)`. For several labels an example, make the "
            "head with `multi_label=True`."
        )
    if array.dtype.kind in "OST":
        array = _from_items(array.tolist())
    if array.dtype.kind not in "biufU":
        raise ValueError(f"Labels must be numbers or strings. Received: {array.dtype}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("A label is NaN or infinite. Drop the examples whose label is missing.")
    return array


def _plain(labels: Any) -> Any:
    if hasattr(labels, "to_list") and hasattr(labels, "row_splits"):  # A ragged tensor.
        return labels.to_list()
    return backend.to_numpy(labels) if keras.ops.is_tensor(labels) else labels


def _from_items(items: list[Any]) -> np.ndarray:
    items = [np.asarray(_plain(x))[()] if getattr(x, "ndim", None) == 0 else x for x in items]
    items = [item.decode() if isinstance(item, bytes) else item for item in items]
    kind = str if any(isinstance(item, str) for item in items) else numbers.Real | np.bool_
    for item in items:
        if isinstance(item, list | tuple | set | np.ndarray):
            raise ValueError(
                f"An example has several labels, {item!r}. For that, make the head with "
                "`multi_label=True`."
            )
        if not isinstance(item, kind):
            raise ValueError(
                f"Labels must be all numbers or all strings, but one is {item!r}. Convert "
                "them, and drop the examples whose label is missing."
            )
    if kind is str or (len(set(map(type, items))) == 1 and not isinstance(items[0], int)):
        return np.array(items)
    return _exactly([np.asarray(item) for item in items])


def _exactly(parts: list[np.ndarray]) -> np.ndarray:
    """Joins numbers of several types, where NumPy's own promotion would round some."""
    values: list[Any] = []
    for part in parts:  # A short float stands for the decimal that it prints as.
        short = part.dtype.kind == "f" and part.itemsize < 8
        decimal = np.where(part % 1, part.astype(str).astype(float), part) if short else part
        values += decimal.ravel().tolist()
    if values and all(isinstance(value, bool) for value in values):
        return np.array(values)
    whole = all(value % 1 == 0 for value in values)
    for kind in (np.int64, np.uint64) if whole else ():
        if all(np.iinfo(kind).min <= value <= np.iinfo(kind).max for value in values):
            return np.array([int(value) for value in values], kind)
    for value in values:
        if isinstance(value, int) and float(value) != value:
            raise ValueError(
                f"No type of number holds the label {value} exactly along with the others. Pass "
                "the labels as strings."
            )
    return np.array(values, np.float64)


def as_lists(labels: Any) -> np.ndarray:
    """Returns a vector that holds each example's labels, as a list."""
    labels = _plain(labels)
    table = len(getattr(labels, "shape", ())) == 2
    rows = [_plain(row) for row in (np.asarray(labels) if table else labels)]
    for row in rows:
        if isinstance(row, str | bytes | Mapping) or not isinstance(row, Iterable):
            raise ValueError(
                f"A head with `multi_label=True` takes a list of labels for each example, but one "
                f"has {row!r}. Pass `[label]` for one label, and `[]` for none."
            )
    found = np.fromiter(map(list, rows), object, len(rows))
    if len(set(map(len, found))) == 1 and len(found[0]) > 1:
        flags = all(label in (0, 1) for row in found for label in row)
        if flags and (table or any(len(set(row)) < len(row) for row in found)):
            raise ValueError(
                "The labels are rows of 0 and 1. Pass each example's own labels instead, such as "
                "`[np.flatnonzero(row) for row in y]`."
            )
    return found


def membership(y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the sorted labels in `as_labels` or `as_lists`, and which example has which."""
    examples = np.arange(len(y))
    if y.dtype == object:
        examples = np.repeat(examples, [len(row) for row in y])
    classes, places = np.unique(flat(y), return_inverse=True)
    members = np.zeros((len(y), len(classes)), bool)
    members[examples, places] = True
    return classes, members


def flat(y: np.ndarray) -> np.ndarray:
    """Returns all the labels in `as_labels` or `as_lists`, one after another."""
    return _from_items([label for row in y for label in row]) if y.dtype == object else y


def aligned(known: np.ndarray, new: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns both in one type, which keeps all that differ apart. They must be of one kind."""
    if not len(known) or not len(new):
        return (known, new.astype(known.dtype)) if len(known) else (known.astype(new.dtype), new)
    kinds = [_KINDS.get(array.dtype.kind, "numbers") for array in (known, new)]
    if kinds[0] != kinds[1]:
        raise ValueError(
            f"The classes so far are {kinds[0]}, such as {known[0].item()!r}, but these labels "
            f"are {kinds[1]}, such as {new[0].item()!r}. Pass {kinds[0]}, or give all classes "
            "new labels with `head.rename`."
        )
    if known.dtype == new.dtype or kinds[0] == "strings":
        return known, new
    both = _exactly([known, new])
    return both[: len(known)], both[len(known) :]


def places(classes: np.ndarray, y: np.ndarray, advice: str) -> np.ndarray:
    """Returns each label's place in the sorted `classes`, or names one that is not there."""
    classes, y = aligned(classes, y)
    if len(unknown := y[~np.isin(y, classes)]):
        raise ValueError(f"The head has no class {unknown[0].item()!r}. {advice}")
    return np.searchsorted(classes, y)


def for_loss(classes: np.ndarray, y: Any, multi_label: bool) -> np.ndarray:
    """Returns each label's place, or with `multi_label` a row of 0 and 1 for each example."""
    advice = "Add it with `learn_classes` first."
    if not multi_label:
        return places(classes, as_labels(y), advice)
    found, members = membership(as_lists(y))
    rows = np.zeros((len(members), len(classes)), np.float32)
    rows[:, places(classes, found, advice)] = members
    return rows


def columns_of(x: Any) -> tuple[str, ...] | None:
    """Returns a DataFrame's column names, if they are distinct strings."""
    names = tuple(x.columns) if hasattr(x, "columns") and hasattr(x, "to_numpy") else ()
    named = all(isinstance(name, str) for name in names) and len(set(names)) == len(names)
    return names if names and named else None


def in_order(x: Any, columns: tuple[str, ...] | None) -> Any:
    """Returns a DataFrame with `columns` in that order, and anything else as it is."""
    given = columns_of(x)
    if not columns or not given or given == columns:
        return x
    if set(given) != set(columns):
        raise ValueError(
            "The table's columns are not those that the head learned from. Missing: "
            f"{[name for name in columns if name not in given]}. Unknown: "
            f"{[name for name in given if name not in columns]}. Select or rename them."
        )
    return x[list(columns)]


def class_names(data: Any) -> np.ndarray | None:
    """Returns what the labels of a data set such as `image_dataset_from_directory`'s stand for."""
    while data is not None and getattr(data, "class_names", None) is None:
        data = internals.source_of_labels(data)
    return None if data is None or not len(data.class_names) else np.array(data.class_names)


def named(y: Any, names: np.ndarray) -> Any:
    """Turns a batch's labels into `names`, under each `label_mode`."""
    array = np.asarray(y)
    if array.dtype.kind not in "iuf":
        return y
    if array.ndim == 2 and array.shape[1] == len(names) and (array.sum(axis=1) == 1).all():
        return names[array.argmax(axis=1)]
    if not np.isin(array, np.arange(len(names))).all():
        raise ValueError(
            f"The data set has {len(names)} `class_names`, but its labels run from {array.min()} "
            f"to {array.max()}. Give the labels as places in that list, or as the names."
        )
    return names[array.astype(int)]
