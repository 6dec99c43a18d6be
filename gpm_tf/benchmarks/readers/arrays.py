"""Checks on arrays of inputs and labels, wherever they come from."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import display_name
from gpm_tf.benchmarks.readers import listing

_CHUNK_VALUES = 2**22
# Above this many values, a column that differs in most rows does not hold categories.
FEW_VALUES = 20


def chunk_rows(shape: tuple[int, ...]) -> int:
    """Returns how many examples of an array to hold at a time."""
    return max(1, _CHUNK_VALUES // max(1, math.prod(shape[1:])))


def as_array(where: str, values: object) -> np.ndarray:
    """Returns `values` as an array, without copying one."""
    try:
        return np.asarray(values)
    except ValueError as error:
        raise DataError(
            f"{where}: the examples differ in shape. Resize or pad them to one shape."
        ) from error


def check_inputs(where: str, shape: tuple[int, ...], dtype: np.dtype, labels: int) -> None:
    """Refuses inputs that are not numbers, are empty, or do not match their labels in number."""
    if dtype.kind not in "buif":
        raise DataError(f"{where}: inputs have dtype {dtype}. Convert them to real numbers.")
    if len(shape) < 2 or 0 in shape:
        raise DataError(
            f"{where}: inputs have shape {shape}. They need at least one example, and the shape "
            "[examples, features...]; for a single feature, use x[:, None]."
        )
    if shape[0] != labels:
        raise DataError(f"{where}: {shape[0]} inputs but {labels} labels. Give one label to each.")


def finite(where: str, x: np.ndarray, start: int) -> np.ndarray:
    """Returns a chunk as float32, if all of it is finite. `start` is its first example's number."""
    with np.errstate(over="ignore"):
        x = x.astype(np.float32, copy=False)
    good = np.isfinite(x).reshape(len(x), -1).all(axis=1)
    if not good.all():
        raise DataError(
            f"{where}: example {start + good.argmin()} holds NaN, infinity or a value too large "
            "for float32. Remove it or fill in the value."
        )
    return x


def flat_labels(where: str, y: np.ndarray) -> np.ndarray:
    """Returns one value per example from labels that are `[n]`, `[n, 1]` or one-hot."""
    if y.dtype.kind == "O" and all(isinstance(value, str | bytes) for value in y.flat):
        y = np.array(y.tolist())
    elif y.dtype.kind == "O" and all(isinstance(value, int | float) for value in y.flat):
        y = y.astype(float)
    if y.dtype.kind == "S":
        y = np.strings.decode(y, "utf-8", "backslashreplace")
    if y.dtype.kind not in "buifU":
        raise DataError(
            f"{where}: labels have dtype {y.dtype}. Use numbers only or strings only, with none "
            "missing."
        )
    if y.dtype.kind == "f" and not np.isfinite(y).all():
        raise DataError(f"{where}: labels hold NaN or infinity. Remove or label those examples.")
    if y.ndim == 2 and y.shape[1] == 1:
        return y[:, 0]
    if (
        y.ndim == 2
        and y.dtype.kind != "U"
        and ((y == 0) | (y == 1)).all()
        and (y.sum(1) == 1).all()
    ):
        return y.argmax(axis=1)
    if y.ndim != 1:
        raise DataError(
            f"{where}: labels have shape {y.shape}. Give each example one class: the shape "
            "[examples], or one-hot rows."
        )
    return y


def mostly_unique(values: int, rows: int) -> bool:
    """Whether so many different values in so many rows are too many to be categories."""
    return values > max(FEW_VALUES, rows / 2)


def encode_labels(
    where: str, labels: Mapping[str, np.ndarray], order: Callable[[str], Any] = listing.natural_key
) -> tuple[list[str], dict[str, np.ndarray]]:
    """Numbers the training labels by value, or text by `order`. Returns names and split codes."""
    codes: dict[str, int] = {}
    encoded = {}
    for split in sorted(labels, key=lambda split: split != "train"):
        values, positions = np.unique(labels[split], return_inverse=True)
        names = [label_name(value) for value in values.tolist()]
        if split == "train":
            ranked = sorted(names, key=order) if values.dtype.kind == "U" else names
            codes = {name: code for code, name in enumerate(dict.fromkeys(ranked))}
        unknown = [name for name in names if name not in codes]
        # One example of each class is fine if the user's own test set has the same classes.
        if (unknown or len(labels) == 1) and mostly_unique(len(codes), len(labels["train"])):
            raise DataError(
                f"{where}: the labels have {len(codes)} values in {len(labels['train'])} examples, "
                f"such as {listing.some(codes, 3)}, so they look like a quantity or an id, and not "
                "like classes. Choose other labels (in a CSV file, with OwnData.label_column), or "
                "cut them into a few bands. To predict a quantity, train a model of your own with "
                "gpm_tf.GPMOptimizer."
            )
        if unknown:
            raise DataError(
                f"{where}: these {split} classes are missing from training: "
                f"{listing.some(unknown)}. Add training examples for them, or remove them."
            )
        encoded[split] = np.array([codes[name] for name in names], np.int32)[positions]
    return list(codes), encoded


def label_name(value: str | float) -> str:
    """Returns the name of a label's class: 1.0 is `1`."""
    if isinstance(value, str):
        return display_name(value)
    return str(int(value) if value == int(value) else value)


def as_bytes(where: str, x: np.ndarray, brightest: float) -> np.ndarray:
    """Returns pixels as uint8. Floats run from 0 to 1 if the `brightest` of all is at most 1."""
    if x.dtype == np.uint8:
        return x
    if not (x.min() >= 0 and x.max() <= 255):
        raise DataError(
            f"{where}: pixels run from {x.min():g} to {x.max():g}. Store them from 0 to 255 or "
            "from 0 to 1, without normalisation."
        )
    return np.rint(x * 255.0 if x.dtype.kind in "fb" and brightest <= 1 else x).astype(np.uint8)
