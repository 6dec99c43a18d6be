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

# Examples are compared on this many of the head's random features.
COLUMNS = 128
# The number of random frequencies ω at each scale.
DRAWS = 48
# The factors of those frequencies, from coarse to fine. Each halves the Gaussian kernel's variance.
SCALES = 2 * 2 ** (np.arange(22) / 2)
# A sketch starts with this many entries: the sums of a cosine and a sine for each ω and scale.
WAVES = 2 * DRAWS * len(SCALES)
# It ends with the counts of positive cosines, at the fine scale that has this index.
COUNTED_SCALE = 16
# The length of a whole sketch.
SIZE = WAVES + DRAWS
# Two examples are copies only if their squared distance is this many times smaller than that of a
# usual pair in their class.
MIN_CLOSENESS = 10
# They must also be so close that an example would expect only this many such neighbours in
# Gaussian data.
CHANCE_NEIGHBOURS = 0.05
# Fewer copies of each example than this are ignored. Distinct examples that are alike, such as
# paraphrases, reach up to it.
MIN_COPIES = 1.6
# The estimate is capped at this many copies, since independent examples can coincide, as in a table
# of a few categories. The cap is multiplied by how often a whole class was sent again exactly,
# since chance does not repeat all examples equally often.
MAX_COPIES = 16.0
# At the next finer scale, copies keep at least this share of their count. Mere neighbours, such as
# Fashion-MNIST's trousers, fade faster, and so do copies whose noise is a third of the spread.
MIN_LASTING_SHARE = 1 / 3
# The estimate is raised by this factor: to count too many examples as distinct costs far more
# accuracy than to count too few.
CAUTION = 1.2
# Examples are taken to be missing from a sketch at this many standard errors. Chance gives as much
# about once in 100,000 times.
MISSING_Z_SCORE = 5


def sketch(random_features: np.ndarray) -> np.ndarray:
    """Returns what each example adds to its class's sketch."""
    compared = random_features[:, :COLUMNS]
    omega = np.random.RandomState(0).standard_normal((compared.shape[1], DRAWS))
    angles = ((compared @ omega)[:, None] * SCALES[:, None] / len(omega) ** 0.5).astype(np.float32)
    waves = np.concatenate([np.cos(angles), np.sin(angles)], -1)
    return np.c_[waves.reshape(len(compared), WAVES), waves[:, COUNTED_SCALE, :DRAWS] > 0]


def _read_waves(sketches: np.ndarray) -> np.ndarray:
    """Returns the complex sums, `[classes, scales, draws]`. Those that are unknown are NaN."""
    parts = sketches[:, :WAVES].reshape(len(sketches), len(SCALES), 2, DRAWS)
    return parts[:, :, 0] + 1j * parts[:, :, 1]


def _count_exact_repeats(sketches: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns for each class a number that divides how often each of its examples came."""
    positives = np.rint(np.nan_to_num(sketches[:, WAVES:], nan=1)).astype(np.int64)
    # Rounding can flip a cosine's sign now and then, so the counts vote in groups of eight.
    divisors = np.gcd.reduce(positives.reshape(len(counts), -1, 8), axis=2)
    return np.median(np.gcd(divisors, counts[:, None]), axis=1)


def are_all_alike(sketches: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Returns for each class whether its examples coincide, even at the finest scale."""
    return np.isclose(np.abs(_read_waves(sketches)[:, -1]).mean(axis=1), counts, rtol=1e-4)


def lacks_examples(sketches: np.ndarray, removed: np.ndarray, rounding: float) -> bool:
    """Whether some examples are surely not among those of their classes.

    Subtract their sketch from their class's, and take the inner product of the rest with it. If the
    examples were in the class, that counts their neighbours, so it is negative only by noise. If
    they were not, the rest holds minus their sketch, and the product is about minus its square.

    Args:
        sketches: Those of some classes.
        removed: Those of the examples in question, class by class.
        rounding: The mean square by which an example's random features may differ between runs.
    """
    finest_first = np.flatnonzero(SCALES**2 * rounding <= 1)[::-1]
    removed_waves = _read_waves(removed)[:, finest_first]
    remaining_waves = _read_waves(sketches - removed)[:, finest_first]
    noise = np.mean(
        np.abs(remaining_waves) ** 2 + np.abs(removed_waves) ** 2, axis=2, keepdims=True
    )

    def correlate(waves: np.ndarray) -> np.ndarray:
        # Coarser scales are added one at a time, since neighbours hide the gap from some scale on.
        return np.nansum((waves * removed_waves.conj()).real / noise, axis=0).cumsum(axis=0)

    products = correlate(remaining_waves)
    threshold = np.maximum(
        MISSING_Z_SCORE * products.std(axis=1) / DRAWS**0.5,
        correlate(removed_waves).mean(axis=1) / 2,
    )
    return bool((-products.mean(axis=1) > threshold).any())


def estimate_copies(sketches: np.ndarray, counts: np.ndarray, covariance: np.ndarray) -> float:
    """Returns the number of examples for each distinct one.

    Args:
        sketches: The sum of `sketch` over each class.
        counts: The examples of each class.
        covariance: That within classes, of the first `COLUMNS` random features.
    """
    variance = covariance.diagonal().mean()
    if variance < 1e-12:  # Each class is one example, however often it came.
        return float(min(counts.mean(), MAX_COPIES * np.gcd.reduce(counts)))

    # Find the coarsest scale at which chance gives an example next to no neighbours.
    class_size = counts @ counts / counts.sum()
    dimensions = covariance.trace() ** 2 / np.sum(covariance**2)  # The participation ratio.
    closeness = dimensions / 2 * ((class_size / CHANCE_NEIGHBOURS) ** (2 / dimensions) - 1)
    scale = np.searchsorted(SCALES, np.sqrt(max(MIN_CLOSENESS, closeness) / variance))
    if scale >= len(SCALES) - 2:
        return 1.0

    # Count each example's neighbours at that scale, and at the next two.
    waves = np.nan_to_num(_read_waves(sketches)[:, scale : scale + 3])
    pairs_per_example = np.mean(np.abs(waves) ** 2, axis=2) / counts[:, None]
    distinct = counts @ (1 / np.maximum(pairs_per_example, 0.5))
    neighbours = np.maximum(counts.sum() / distinct - 1, 1e-9)
    lasting_share = np.minimum(neighbours[1:] / neighbours[:-1], 1)
    if 1 + neighbours[0] < MIN_COPIES or lasting_share[0] < MIN_LASTING_SHARE:
        return 1.0

    # A noisy copy counts as some k < 1 at one scale, and as k² at the next. Mere neighbours add to
    # the coarser scale's count, so the lesser of two estimates is the better.
    cap = MAX_COPIES * counts.sum() / np.sum(counts / _count_exact_repeats(sketches, counts))
    return float(min(CAUTION * (1 + np.min(neighbours[:-1] / lasting_share)), cap))
