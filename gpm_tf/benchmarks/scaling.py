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
        version: 3, which leaves out values that few rows have, since the export would give them
            away. Stored runs may have 2, which reads all values, or 1, which is also fitted in
            float32 and has no limit.
    """
    dtype, noise, limit = (np.float32, 1e-7, None) if version == 1 else (np.float64, 1e-14, LIMIT)
    low, high = _usual_range(x, rows) if version > 2 else (-np.inf, np.inf)

    def chunks() -> Iterator[np.ndarray]:
        for chunk in _chunks(x, rows, dtype):
            yield np.where((low <= chunk) & (chunk <= high), chunk, np.nan)

    count = np.maximum(sum((~np.isnan(chunk)).sum(0) for chunk in chunks()), 1)
    mean = sum(np.nansum(chunk, 0, np.float64) for chunk in chunks()) / count
    # The first sum's rounding would pass for a spread in a constant column.
    mean += sum(np.nansum(chunk - mean, 0) for chunk in chunks()) / count
    std = np.sqrt(sum(np.nansum(np.square(chunk - mean), 0) for chunk in chunks()) / count)
    # A constant column may vary in a later task, likely by about its own size.
    std = np.where(std > noise * np.abs(mean), std, np.maximum(np.abs(mean), 1))
    if version > 2:  # Of a column that is nearly all gaps, only the order of magnitude is kept.
        few, size = count < FEWEST_ROWS, 10 ** np.round(np.log10(np.maximum(np.abs(mean), std)))
        mean, std = np.where(few, 0, mean), np.where(few, size, std)
    return Scaling(tuple(mean.tolist()), tuple(std.tolist()), limit)


def _chunks(x: np.ndarray, rows: np.ndarray, dtype: type = np.float64) -> Iterator[np.ndarray]:
    step = arrays.chunk_rows(x.shape)
    return (x[rows[at : at + step]].astype(dtype) for at in range(0, len(rows), step))


def _usual_range(x: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns bounds for each column, beyond which at most four distinct rows lie on each side.

    They are its fifth smallest and fifth largest values, moved outwards by their distance. A short
    column has its quartiles in place of those.
    """
    keys = [hash(row.tobytes()) for chunk in _chunks(x, rows) for row in chunk]
    distinct = rows[np.sort(np.unique(keys, return_index=True)[1])]
    # Equal rows are copies of one record, unless the columns leave little choice.
    rows = distinct if len(distinct) > arrays.FEW_VALUES else rows
    ends = np.full((2, FEWEST_ROWS, x.shape[1]), np.nan)
    count = np.zeros(x.shape[1], int)
    for chunk in _chunks(x, rows):
        count += (~np.isnan(chunk)).sum(0)
        for end, sign in zip(ends, (1, -1), strict=True):  # NaN sorts last.
            end[:] = sign * np.sort(np.vstack([sign * end, sign * chunk]), axis=0)[:FEWEST_ROWS]
    low, high = ends[:, np.minimum(count // 4, FEWEST_ROWS - 1), np.arange(x.shape[1])]
    return low - (high - low), high + (high - low)


def flattened(scaling: Scaling, x: np.ndarray) -> list[int]:
    """Returns the columns of `x` that lie so far beyond the limit that they barely vary there."""
    x = sample(x)
    scaled = np.ma.masked_invalid(scaling(x))
    far = np.abs(scaled.mean(0)) > (scaling.limit or np.inf)
    varies = np.fmax.reduce(x) > np.fmin.reduce(x)
    return np.flatnonzero((far & varies & (scaled.std(0) < 0.1)).filled(False)).tolist()
