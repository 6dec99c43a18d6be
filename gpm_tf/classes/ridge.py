"""Ridge regression from sums, on one column of 0 and 1 for each class, all weighted alike.

With M the class means less their average, and C the covariance within classes, the weights are
(C + MᵀM / K + rI)⁻¹ Mᵀ / K for K classes. Where the classes are equally large, that is ordinary
ridge regression. No example is left to validate on, so the penalty r comes from generalised
cross-validation (Golub, Heath and Wahba, 1979), which estimates from the sums what leaving each
example out would show.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from gpm_tf.classes import copies
from gpm_tf.classes.lift import Lift
from gpm_tf.classes.sums import Sums, add_products

# The penalty is chosen on this many random features: to decompose all would take a minute.
TRIAL_WIDTH = 1024
# The candidates, as multiples of a random feature's mean variance.
PENALTIES = np.logspace(-3, 3, 25)
# Where the fit leaves a smaller share of the examples' freedom, the estimate is mostly noise.
LEAST_FREEDOM = 0.05
# Random features bend within about 1 of the origin. An input is mostly far from there if its
# deviation is under this share of its mean or of 1, or if 1 is under this share of its variance. A
# wave of such an input is kept if the deviation of its angle, in radians, is within these bounds.
FAR, ANGLES = 0.05, (0.3, 6.0)


@dataclasses.dataclass(frozen=True, eq=False)
class Ridge:
    """A solved regression. With one label an example, (φ - centre) weights + 1 / K sums to 1.

    Attributes:
        profiles: (φ - centre) weights at each class's mean: a row for each class.
        freedom: The degrees of freedom that the fit takes: the trace of its hat matrix.
    """

    centre: np.ndarray
    weights: np.ndarray
    profiles: np.ndarray
    freedom: float


def fit(sums: Sums, scale: np.ndarray, penalty: float) -> Ridge:
    """Solves the regression under one penalty, on the columns times `scale`."""
    classes, used = len(sums.classes), np.flatnonzero(scale)
    centre = sums.groups()[1].mean(axis=0)
    spread = ((sums.means - centre) * scale)[:, used]
    total = sums.within(used)
    total *= scale[used, None]
    total *= scale[used]
    if sums.overall is None:
        total = add_products(total, spread, 1 / classes)
    total[np.diag_indices_from(total)] += penalty
    factor, failed = lapack.dpotrf(total, overwrite_a=True, clean=False)
    if failed:
        raise ValueError(
            f"The features are too nearly constant to solve for with a penalty of {penalty:g}. "
            "Centre and scale the head's inputs, or give it a higher `penalty`."
        )
    shares = 1 / classes if sums.overall is None else sums.counts / sums.examples
    solved, weights = lapack.dpotrs(factor, spread.T * shares)[0], np.zeros((len(scale), classes))
    weights[used] = solved * scale[used, None]
    inverse = lapack.dtrtri(factor, overwrite_c=True)[0].ravel(order="K")
    freedom = max(len(used) - penalty * float(inverse @ inverse), 0.0)
    return Ridge(centre, weights, spread @ solved, freedom)


def distinct_examples(sums: Sums, lift: Lift) -> float:
    """Returns the number of examples, where copies of one count once."""
    within = sums.within(lift.direct + np.arange(min(lift.width, copies.COLUMNS)))
    return sums.examples / copies.estimate(sums.sketches, sums.counts, _symmetric(within))


def best_penalty(sums: Sums, lift: Lift, examples: float) -> float:
    """Returns the candidate with the least estimated squared error, given this many examples."""
    width = min(TRIAL_WIDTH, lift.width)
    scale, (sizes, means) = scales(sums, lift, width), sums.groups()
    used, mean = np.flatnonzero(scale), sizes @ means / sizes.sum()
    between = (means - mean)[:, used] * np.sqrt(sizes / sizes.sum())[:, None]
    covariance = add_products(sums.within(used), between) * np.outer(scale[used], scale[used])
    values, vectors = scipy.linalg.eigh(covariance, lower=False, driver="evd", check_finite=False)
    values, shares = np.maximum(values, 0), sums.counts / sizes.sum()
    # Each class counts alike here too, or a rare one would have no say in the penalty.
    odds = shares / np.maximum(1 - shares, 1e-12)
    signal = odds @ (((sums.means - mean) * scale)[:, used] @ vectors) ** 2 / len(odds)
    inverse = 1 / (values + PENALTIES[:, None])
    free = np.maximum(1 - (1 + inverse @ values) / examples, 1e-12)
    errors = np.maximum(1 - inverse @ signal - PENALTIES * (inverse**2 @ signal), 0) / free**2
    best = PENALTIES[np.argmin(np.where(free < LEAST_FREEDOM, 1e6 / free, errors))]
    # More features bear a higher penalty. In full proportion it would suit the squared error, but
    # accuracy peaks at a lower one.
    return float(best * np.sqrt(lift.width / width))


def scales(sums: Sums, lift: Lift, width: int | None = None) -> np.ndarray:
    """Returns a factor for each column, which gives `width` random ones a mean variance of 1.

    Each raw input gets the same variance, whatever its unit, and together they get as much as the
    random features. So do the waves that are needed. The other columns get 0, as does an input
    that varies no more than single precision's rounding.
    """
    width, direct, (mean, _, variances) = width or lift.width, lift.direct, sums.moments()
    squares, random = variances + mean**2, slice(direct, direct + width)
    scale = np.zeros(sums.columns)
    scale[random] = max(variances[random].mean(), 1e-6 * squares[random].mean(), 1e-30) ** -0.5
    varies = np.flatnonzero(variances[:direct] > np.maximum(1e-12 * squares[:direct], 1e-60))
    scale[varies] = np.sqrt(width / max(1, len(varies)) / variances[varies])
    if sums.columns > lift.random.stop:
        places, rates, _ = lift.frequencies()
        far = (variances < FAR**2 * np.maximum(mean**2, 1)) | (FAR * variances > 1)
        far &= scale > 0
        angles = np.sqrt(np.sum(rates**2 * variances[places], axis=0))
        suits = (far[places] & (rates != 0)).any(0) & (ANGLES[0] < angles) & (angles < ANGLES[1])
        waves = lift.random.stop + np.flatnonzero(suits)
        share = far[:direct].sum() / max(1, len(varies))
        scale[waves] = np.sqrt(share * width / max(variances[waves].sum(), 1e-3))
    return scale


def _symmetric(upper: np.ndarray) -> np.ndarray:
    return upper + np.triu(upper, 1).T
