"""Seeded choices of examples, the same on every machine and NumPy version."""

from __future__ import annotations

import zlib

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.examples import RowExamples


def generator(seed: int, purpose: str, index: int = 0) -> np.random.RandomState:
    """Returns an independent stream. `RandomState`, unlike `Generator`, is frozen by NumPy."""
    return np.random.RandomState([seed, zlib.crc32(purpose.encode()), index])


def checked_share(name: str, value: object) -> float:
    """Returns the setting `value` if it is a share of the examples that can be held out."""
    if not isinstance(value, int | float) or not 0 <= value < 1:
        raise DataError(f"`{name}` must be at least 0 and below 1, such as 0.1; got {value!r}.")
    return float(value)


def held_count(total: int, share: float) -> int:
    """Returns how many of `total` to hold out: at least one if `share` is not 0, never all."""
    return max(0, min(total - 1, max(1, round(total * share)))) if share else 0


def hold_out(
    examples: RowExamples, share: float, random: np.random.RandomState, per_class: bool = False
) -> tuple[RowExamples, RowExamples]:
    """Returns the examples that stay, and a random `share` of all of them or of each class."""
    order = random.permutation(len(examples))
    groups = [order]
    if per_class:
        order = order[np.argsort(examples.labels[order], kind="stable")]
        groups = np.split(order, np.flatnonzero(np.diff(examples.labels[order])) + 1)
    held = np.zeros(len(examples), bool)
    for group in groups:
        held[group[: held_count(len(group), share)]] = True
    return examples.subset(~held), examples.subset(held)
