"""Finds out whether inputs are on a scale that a network can learn from, and fits a scaling."""

from __future__ import annotations

import numpy as np

from gpm_tf.benchmarks.base import Scaling
from gpm_tf.benchmarks.examples import RowExamples
from gpm_tf.benchmarks.readers import arrays

# The usual rates and initial weights expect inputs near 1, and fail far outside this range.
USABLE_SIZES = (0.01, 100.0)
# They also fail where a column is this many times both 1 and the typical column, which it drowns.
DOMINANCE = 10.0


def sample(x: np.ndarray) -> np.ndarray:
    """Returns evenly spaced examples, few enough to hold in RAM."""
    return x[:: -(-len(x) // arrays.chunk_rows(x.shape))]


def is_off_scale(x: np.ndarray) -> bool:
    """Judges the inputs by the root mean square of each column, or of each pixel."""
    sizes = np.sqrt(np.square(sample(x), dtype=np.float64).mean(axis=0))
    largest = sizes.max()
    outside = largest > 0 and not USABLE_SIZES[0] <= largest <= USABLE_SIZES[1]
    return bool(outside or largest > DOMINANCE * max(1, np.median(sizes)))


def fit(examples: RowExamples) -> Scaling:
    """Returns the scaling that gives each column of `examples` mean 0 and deviation 1."""
    step = arrays.chunk_rows(examples.x.shape)
    chunks = np.split(np.arange(len(examples)), range(step, len(examples), step))
    mean = sum(examples.take(rows)[0].sum(0, np.float64) for rows in chunks) / len(examples)
    squares = sum(np.square(examples.take(rows)[0] - mean).sum(0) for rows in chunks)
    std = np.sqrt(squares / len(examples))
    # A constant column may vary in a later task, likely by about its own size.
    std = np.where(std > 1e-7 * np.abs(mean), std, np.maximum(np.abs(mean), 1))
    return Scaling(tuple(np.asarray(mean).tolist()), tuple(std.tolist()))
