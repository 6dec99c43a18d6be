"""Estimates how often examples were sent again, exactly or with noise, without keeping any.

Cross-validation takes copies for independent examples, and then trusts a fit that has only learned
them by heart. So each class also sums exp(iωφ), for random ω at several scales. The squared length
of such a sum is the number of pairs that lie closer than the scale (Alon, Matias and Szegedy's
sketch, on random Fourier features). Like every other sum it can be added and taken back.
"""

from __future__ import annotations

import numpy as np

# How many of the random features are compared, and at how many ω for each of the scales.
COLUMNS, DRAWS = 128, 48
SCALES = 2 * 2 ** (np.arange(22) / 2)
SIZE = 2 * DRAWS * len(SCALES)
# A pair counts if it is this much closer, in squared distance, than the usual pair of its class,
# and so close that an example would have only `BY_CHANCE` such neighbours in Gaussian data.
CLOSER, BY_CHANCE = 10, 0.05
# Distinct examples that are alike, such as paraphrases, count as up to the first. The second bounds
# the harm where independent examples coincide, as in a table of a few categories.
FEWEST, MOST = 1.6, 16.0
# At the next finer scale, copies keep this share of their count. Mere neighbours, such as
# Fashion-MNIST's trousers, fade faster, and so do copies whose noise is a third of the spread.
LASTING = 1 / 3
# To count a few too many examples as distinct costs far more than too few.
CAUTION = 1.2


def sketch(random: np.ndarray) -> np.ndarray:
    """Returns what each example adds to its class's sketch, from its random features."""
    random = random[:, :COLUMNS]
    omega = np.random.RandomState(0).standard_normal((random.shape[1], DRAWS))
    angles = ((random @ omega)[:, None] * SCALES[:, None] / len(omega) ** 0.5).astype(np.float32)
    return np.concatenate([np.cos(angles), np.sin(angles)], -1).reshape(len(random), SIZE)


def estimate(sketches: np.ndarray, counts: np.ndarray, within: np.ndarray) -> float:
    """Returns the number of examples for each distinct one.

    Args:
        sketches: The sum of `sketch` over each class.
        counts: The examples of each class.
        within: The covariance within classes of the first `COLUMNS` random features.
    """
    variance, size = within.diagonal().mean(), counts @ counts / counts.sum()
    if variance < 1e-12:  # Each class is one example, however often it came.
        return float(min(counts.mean(), MOST))
    dimensions = within.trace() ** 2 / np.sum(within**2)
    closer = max(CLOSER, dimensions / 2 * ((size / BY_CHANCE) ** (2 / dimensions) - 1))
    scale = np.searchsorted(SCALES, np.sqrt(closer / variance))
    if scale >= len(SCALES) - 2:
        return 1.0
    three = sketches.reshape(len(counts), len(SCALES), -1)[:, scale : scale + 3]
    pairs = np.sum(three**2, axis=2) / DRAWS / counts[:, None]
    others = np.maximum(counts.sum() / (counts @ (1 / np.maximum(pairs, 0.5))) - 1, 1e-9)
    lasting = np.minimum(others[1:] / others[:-1], 1)
    if 1 + others[0] < FEWEST or lasting[0] < LASTING:
        return 1.0
    # A noisy copy counts as some k < 1 at one scale, and as k² at the next. Neighbours add to the
    # coarser scale's count, so the lesser of two estimates is the better.
    return float(min(CAUTION * (1 + np.min(others[:-1] / lasting)), MOST))
