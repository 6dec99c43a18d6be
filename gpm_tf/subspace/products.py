"""Float64 products of tall arrays `[groups, d, n]`, which never copy a whole array to float64."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np
import numpy.typing as npt

CHUNK_ENTRIES = 2**21


def _chunks(*arrays: np.ndarray) -> Iterator[slice]:
    groups, dim, _ = arrays[0].shape
    step = max(256, CHUNK_ENTRIES // max(1, groups * max(array.shape[2] for array in arrays)))
    return (slice(start, start + step) for start in range(0, dim, step))


def inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns leftᵀ right."""
    total = np.zeros((len(left), left.shape[2], right.shape[2]))
    for rows in _chunks(left, right):
        part = left[:, rows].astype(np.float64, copy=False)
        total += part.mT @ (
            part if right is left else right[:, rows].astype(np.float64, copy=False)
        )
    return total


def mixed(*terms: tuple[np.ndarray, np.ndarray], dtype: npt.DTypeLike = np.float64) -> np.ndarray:
    """Returns the sum of `tall @ small` over the terms."""
    first, small = terms[0]
    out = np.empty((*first.shape[:2], small.shape[2]), dtype)
    mix_into(out, *terms)
    return out


def mix_into(out: np.ndarray, *terms: tuple[np.ndarray, np.ndarray]) -> None:
    """As `mixed`, written to `out`, which may be one of the tall arrays."""
    for rows in _chunks(out, *(tall for tall, _ in terms)):
        out[:, rows] = sum(
            tall[:, rows].astype(np.float64, copy=False) @ small for tall, small in terms
        )
