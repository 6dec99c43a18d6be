"""Checks class labels, which are all numbers or all strings."""

from __future__ import annotations

import numbers
from typing import Any

import numpy as np


def as_labels(labels: Any) -> np.ndarray:
    """Returns a vector of numbers or of strings, from a list, array, column or tensor."""
    array = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if array.ndim == 2 and array.shape[1] == 1:
        array = array[:, 0]
    if array.ndim != 1:
        raise ValueError(
            f"There must be one label for each example, but the labels have shape {array.shape}. "
            "If they are one-hot, pass `y.argmax(-1)`."
        )
    if array.dtype.kind in "OST":
        items: list[Any] = array.tolist()
        items = [item.decode() if isinstance(item, bytes) else item for item in items]
        items = [item.item() if getattr(item, "ndim", None) == 0 else item for item in items]
        kind = str if any(isinstance(item, str) for item in items) else numbers.Real
        for item in items:
            if not isinstance(item, kind):
                raise ValueError(
                    f"Labels must be all numbers or all strings, but one is {item!r}. Convert "
                    "them, and drop the examples whose label is missing."
                )
        array = np.array(items)
    if array.dtype.kind not in "biufU":
        raise ValueError(f"Labels must be numbers or strings. Received: {array.dtype}")
    if array.dtype.kind == "f" and not np.isfinite(array).all():
        raise ValueError("A label is NaN or infinite. Drop the examples whose label is missing.")
    return array


def check_same_kind(known: np.ndarray, new: np.ndarray) -> None:
    """Refuses numbers after strings, and strings after numbers."""
    kinds = ["strings" if array.dtype.kind == "U" else "numbers" for array in (known, new)]
    if len(known) and len(new) and kinds[0] != kinds[1]:
        raise ValueError(
            f"The classes so far are {kinds[0]}, such as {known[0].item()!r}, but these labels "
            f"are {kinds[1]}, such as {new[0].item()!r}. Pass {kinds[0]}."
        )


def union(known: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns the sorted labels that are in either array."""
    check_same_kind(known, new)
    return np.union1d(known, new) if len(known) else np.unique(new)
