"""Conceals examples that have a vector at each of many positions, as series and images do.

A layer that acts at each position sees rows, and cannot tell whose they are. So these examples are
judged whole, where they enter the model.
"""

from __future__ import annotations

import collections
import math

import numpy as np

from gpm_tf.core.privacy import screening
from gpm_tf.core.privacy.limits import are_rare

# The batches of one of a model's inputs, as arrays `[examples, positions, channels]`.
Batches = list[np.ndarray]


def mark_outliers(batches: Batches) -> np.ndarray:
    """Marks the examples that stand alone: at one position, or at all of them together."""
    rows = np.concatenate([batch.reshape(-1, batch.shape[2]) for batch in batches])
    lengths = np.concatenate([np.full(len(batch), batch.shape[1]) for batch in batches])
    starts = np.cumsum(lengths) - lengths
    leverages = screening.measure_leverages(_make_finite(rows))
    highest = np.maximum.reduceat(leverages, starts)
    by_position = screening.stand_alone(highest)
    return by_position | screening.are_far(np.add.reduceat(leverages, starts))


def mark_near_copies(inputs: list[Batches]) -> np.ndarray:
    """Marks all but the first example of each clump. Only those of one shape are compared."""
    sizes = [len(batch) for batch in inputs[0]]
    starts = np.cumsum(sizes) - sizes
    by_shape = collections.defaultdict(list)
    for start, arrays in zip(starts, zip(*inputs, strict=True), strict=True):
        rows = np.hstack([array.reshape(-1, math.prod(array.shape[1:])) for array in arrays])
        by_shape[rows.shape[1]].append((start + np.arange(len(rows)), rows))
    marks = np.zeros(sum(sizes), bool)
    for parts in by_shape.values():
        examples, rows = map(np.concatenate, zip(*parts, strict=True))
        for block in filter(len, screening.cut_blocks(len(rows))):
            centred = _make_finite(rows[block]) - np.median(_make_finite(rows[block[:9]]), axis=0)
            products = (centred @ centred.T).astype(np.float64)
            marks[examples[block]] = screening.mark_near_copies(products)
    return marks


def find_rare_channels(batches: Batches) -> np.ndarray:
    """Returns the channels in which only a few examples ever leave the usual value."""
    rows = np.concatenate([batch[:, :: 1 + batch.shape[1] // 8] for batch in batches], axis=None)
    usual = np.median(rows.reshape(-1, batches[0].shape[2]), axis=0)
    holders = np.sum([(batch != usual).any(axis=1).sum(axis=0) for batch in batches], axis=0)
    count = sum(map(len, batches))
    return np.flatnonzero(are_rare(holders, count) & (holders > 0) & (2 * holders < count))


def scatter(batches: Batches, channels: np.ndarray, rng: np.random.Generator) -> Batches:
    """Deals each of these channels' values out again, over all examples and positions."""
    values = np.concatenate([batch[:, :, channels].reshape(-1, len(channels)) for batch in batches])
    ends = np.cumsum([batch.shape[0] * batch.shape[1] for batch in batches])
    parts = np.split(rng.permuted(values, axis=0), ends[:-1])
    batches = [batch.copy() for batch in batches]
    for batch, part in zip(batches, parts, strict=True):
        batch[:, :, channels] = part.reshape(*batch.shape[:2], len(channels))
    return batches


def _make_finite(rows: np.ndarray) -> np.ndarray:
    """Puts 0 for NaN and infinity, which may be missing values. If not, a layer's sum raises."""
    if np.isfinite(rows).all():
        return rows
    return np.nan_to_num(rows, posinf=0, neginf=0)
