"""Estimates how often examples were sent again, exactly or with noise, without keeping any.

Cross-validation takes copies for independent examples, and then trusts a fit that has only learned
them by heart. So each class also sums exp(iωφ), for random ω at several scales. The squared length
of such a sum is the number of pairs that lie closer than the scale (Alon, Matias and Szegedy's
sketch, on random Fourier features). Like every other sum it can be added and taken back.

Each class also counts how often some of those cosines are positive. If every example came exactly
k times, all of these counts are multiples of k.
"""

from __future__ import annotations

import numpy as np

# How many of the random features are compared, and at how many ω for each of the scales.
COLUMNS, DRAWS = 128, 48
SCALES = 2 * 2 ** (np.arange(22) / 2)
# A sketch has the sums of exp(iωφ), and then the counts of positive cosines at one fine scale.
WAVES, COUNTED_SCALE = 2 * DRAWS * len(SCALES), 16
SIZE = WAVES + DRAWS
# A pair counts if it is this much closer, in squared distance, than the usual pair of its class,
# and so close that an example would have only `BY_CHANCE` such neighbours in Gaussian data.
CLOSER, BY_CHANCE = 10, 0.05
# Distinct examples that are alike, such as paraphrases, count as up to the first. The second bounds
# the harm where independent examples coincide, as in a table of a few categories. Exact copies of
# a whole class come on top of it, since chance does not repeat all examples equally often.
FEWEST, MOST = 1.6, 16.0
# At the next finer scale, copies keep this share of their count. Mere neighbours, such as
# Fashion-MNIST's trousers, fade faster, and so do copies whose noise is a third of the spread.
LASTING = 1 / 3
# To count a few too many examples as distinct costs far more than too few.
CAUTION = 1.2
# Examples are taken to be missing from a sketch at this many standard errors. Chance gives as much
# about once in 100,000 times.
SURE = 5


def sketch(random: np.ndarray) -> np.ndarray:
    """Returns what each example adds to its class's sketch, from its random features."""
    random = random[:, :COLUMNS]
    omega = np.random.RandomState(0).standard_normal((random.shape[1], DRAWS))
    angles = ((random @ omega)[:, None] * SCALES[:, None] / len(omega) ** 0.5).astype(np.float32)
    waves = np.concatenate([np.cos(angles), np.sin(angles)], -1)
    return np.c_[waves.reshape(len(random), WAVES), waves[:, COUNTED_SCALE, :DRAWS] > 0]


def _waves(sketches: np.ndarray) -> np.ndarray:
    """Returns the complex sums, `[classes, scales, draws]`. Those that are unknown are NaN."""
    parts = sketches[:, :WAVES].reshape(len(sketches), len(SCALES), 2, DRAWS)
    return parts[:, :, 0] + 1j * parts[:, :, 1]


def _repeats(sketches: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns for each class a number that divides how often each of its examples came."""
    positive = np.rint(np.nan_to_num(sketches[:, WAVES:], nan=1)).astype(np.int64)
    # Rounding can flip the odd sign, so the counts vote in groups.
    divisors = np.gcd.reduce(positive.reshape(len(counts), -1, 8), axis=2)
    return np.median(np.gcd(divisors, counts[:, None]), axis=1)


def all_alike(sketches: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns for each class whether its examples coincide, even at the finest scale."""
    return np.isclose(np.abs(_waves(sketches)[:, -1]).mean(axis=1), counts, rtol=1e-4)


def lacks(sketches: np.ndarray, some: np.ndarray, rounding: float) -> bool:
    """Whether some examples are surely not among those of their classes.

    Taking away examples that are there leaves a rest whose product with their own sketch counts
    neighbours, so it is not negative but for noise. Taking away others leaves minus their sketch.

    Args:
        sketches: Those of some classes.
        some: Those of the examples in question, class by class.
        rounding: The mean square by which an example's random features may differ between runs.
    """
    usable = np.flatnonzero(SCALES**2 * rounding <= 1)[::-1]
    theirs, rest = _waves(some)[:, usable], _waves(sketches - some)[:, usable]
    noise = np.mean(np.abs(rest) ** 2 + np.abs(theirs) ** 2, axis=2, keepdims=True)
    # Coarser scales are added one at a time, since neighbours hide the gap from some scale on.
    shared, own = (
        np.nansum((one * theirs.conj()).real / noise, axis=0).cumsum(axis=0)
        for one in (rest, theirs)
    )
    least = np.maximum(SURE * shared.std(axis=1) / DRAWS**0.5, own.mean(axis=1) / 2)
    return bool((-shared.mean(axis=1) > least).any())


def estimate(sketches: np.ndarray, counts: np.ndarray, within: np.ndarray) -> float:
    """Returns the number of examples for each distinct one.

    Args:
        sketches: The sum of `sketch` over each class.
        counts: The examples of each class.
        within: The covariance within classes of the first `COLUMNS` random features.
    """
    variance, size = within.diagonal().mean(), counts @ counts / counts.sum()
    if variance < 1e-12:  # Each class is one example, however often it came.
        return float(min(counts.mean(), MOST * np.gcd.reduce(counts)))
    dimensions = within.trace() ** 2 / np.sum(within**2)
    closer = max(CLOSER, dimensions / 2 * ((size / BY_CHANCE) ** (2 / dimensions) - 1))
    scale = np.searchsorted(SCALES, np.sqrt(closer / variance))
    if scale >= len(SCALES) - 2:
        return 1.0
    three = np.nan_to_num(_waves(sketches)[:, scale : scale + 3])
    pairs = np.mean(np.abs(three) ** 2, axis=2) / counts[:, None]
    others = np.maximum(counts.sum() / (counts @ (1 / np.maximum(pairs, 0.5))) - 1, 1e-9)
    lasting = np.minimum(others[1:] / others[:-1], 1)
    if 1 + others[0] < FEWEST or lasting[0] < LASTING:
        return 1.0
    # A noisy copy counts as some k < 1 at one scale, and as k² at the next. Neighbours add to the
    # coarser scale's count, so the lesser of two estimates is the better.
    most = MOST * counts.sum() / np.sum(counts / _repeats(sketches, counts))
    return float(min(CAUTION * (1 + np.min(others[:-1] / lasting)), most))
