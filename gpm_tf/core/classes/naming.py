"""Reads the names that data carries: a DataFrame's columns, and a data set's `class_names`."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpm_tf.core.backend import internals


def read_column_names(x: Any) -> tuple[str, ...] | None:
    """Returns a DataFrame's column names, if they are distinct strings."""
    if not (hasattr(x, "columns") and hasattr(x, "to_numpy")):
        return None
    names = tuple(x.columns)
    if names and all(isinstance(name, str) for name in names) and len(set(names)) == len(names):
        return names
    return None


def order_columns(x: Any, columns: tuple[str, ...] | None) -> Any:
    """Returns a DataFrame with `columns` in that order, and anything else as it is."""
    given = read_column_names(x)
    if not columns or not given or given == columns:
        return x
    if set(given) != set(columns):
        raise ValueError(
            "The table's columns are not those that the head learned from. Missing: "
            f"{[name for name in columns if name not in given]}. Unknown: "
            f"{[name for name in given if name not in columns]}. Select or rename them."
        )
    return x[list(columns)]


def read_class_names(data: Any) -> np.ndarray | None:
    """Returns what the labels of a data set such as `image_dataset_from_directory`'s stand for."""
    while data is not None and getattr(data, "class_names", None) is None:
        data = internals.source_of_labels(data)
    if data is None or not len(data.class_names):
        return None
    return np.array(data.class_names)


def name_labels(y: Any, names: np.ndarray) -> Any:
    """Turns a batch's labels into `names`, whether they are indices or one-hot."""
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
