"""Finds out whether inputs are on a scale that a network can learn from, and fits a scaling."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from gpm_tf.benchmarks.encoding import Scaling
from gpm_tf.benchmarks.readers import arrays

# The usual rates and initial weights expect inputs near 1, and fail far outside this range.
USABLE_SIZES = (0.01, 100.0)
# They also fail where a column is this many times both 1 and the typical column, which it drowns.
DOMINANCE = 10.0
# Few of the first task's values lie further from their mean than this many deviations.
LIMIT = 5.0
# What fewer distinct rows have could give them away, so an export does not keep it.
FEWEST_ROWS = 5


def sample(x: np.ndarray) -> np.ndarray:
    """Returns evenly spaced examples, few enough to hold in RAM."""
    return x[:: -(-len(x) // arrays.chunk_rows(x.shape))]


def is_off_scale(x: np.ndarray) -> bool:
    """Judges the inputs by the root mean square of each column, or of each pixel."""
    sizes = np.sqrt(np.square(sample(x), dtype=np.float64).mean(axis=0))
    largest = sizes.max()
    outside = largest > 0 and not USABLE_SIZES[0] <= largest <= USABLE_SIZES[1]
    return bool(outside or largest > DOMINANCE * max(1, np.median(sizes)))


def fit(x: np.ndarray, rows: np.ndarray, version: int) -> Scaling:
    """Returns the scaling that gives each column of `x[rows]` mean 0 and deviation 1. NaN is a gap.

    Args:
        version: 2, or 1 for a stored run whose scaling was fitted in float32 and has no limit.
    """
    dtype, noise, limit = (np.float32, 1e-7, None) if version == 1 else (np.float64, 1e-14, LIMIT)
    step = arrays.chunk_rows(x.shape)

    def chunks() -> Iterator[np.ndarray]:
        return (x[rows[at : at + step]].astype(dtype) for at in range(0, len(rows), step))

    count = np.maximum(sum((~np.isnan(chunk)).sum(0) for chunk in chunks()), 1)
    mean = sum(np.nansum(chunk, 0, np.float64) for chunk in chunks()) / count
    # The first sum's rounding would pass for a spread in a constant column.
    mean += sum(np.nansum(chunk - mean, 0) for chunk in chunks()) / count
    std = np.sqrt(sum(np.nansum(np.square(chunk - mean), 0) for chunk in chunks()) / count)
    # A constant column may vary in a later task, likely by about its own size.
    std = np.where(std > noise * np.abs(mean), std, np.maximum(np.abs(mean), 1))
    return Scaling(tuple(mean.tolist()), tuple(std.tolist()), limit)


def flattened(scaling: Scaling, x: np.ndarray) -> list[int]:
    """Returns the columns of `x` that lie so far beyond the limit that they barely vary there."""
    x = sample(x)
    scaled = np.ma.masked_invalid(scaling(x))
    far = np.abs(scaled.mean(0)) > (scaling.limit or np.inf)
    varies = np.fmax.reduce(x) > np.fmin.reduce(x)
    return np.flatnonzero((far & varies & (scaled.std(0) < 0.1)).filled(False)).tolist()
