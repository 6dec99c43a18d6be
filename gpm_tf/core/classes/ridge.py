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

from gpm_tf.core.classes import copies
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.sums import Sums, add_products

# The penalty is chosen on this many random features: to decompose all would take a minute.
TRIAL_WIDTH = 1024
# The candidates for the penalty, as multiples of a random feature's mean variance.
PENALTIES = np.logspace(-3, 3, 25)
# Where a fit leaves a smaller share of the examples' degrees of freedom than this, the estimate of
# its error is mostly noise.
LEAST_FREE_SHARE = 0.05
# Random features bend within about 1 of the origin, and an input that is mostly far from there
# needs waves. It is far if its standard deviation is under this share of its mean or of 1, or if 1
# is under this share of its variance.
FAR_SHARE = 0.05
# A wave is kept if the standard deviation of its angle, in radians, is within these bounds. A
# slower wave is all but linear over the data, and a faster one is noise.
ANGLE_BOUNDS = 0.3, 6.0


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
    classes = len(sums.classes)
    columns = np.flatnonzero(scale)
    _, group_means = sums.get_groups()
    centre = group_means.mean(axis=0)
    centred_means = ((sums.means - centre) * scale)[:, columns]
    covariance = sums.compute_covariance(columns)
    covariance *= scale[columns, None]
    covariance *= scale[columns]
    if not sums.multi_label:
        covariance = add_products(covariance, centred_means, 1 / classes)
    covariance[np.diag_indices_from(covariance)] += penalty
    cholesky, failed = lapack.dpotrf(covariance, overwrite_a=True, clean=False)
    if failed:
        raise ValueError(
            f"The features are too nearly constant to solve for with a penalty of {penalty:g}. "
            "Centre and scale the head's inputs, or give it a higher `penalty`."
        )
    shares = sums.counts / sums.examples if sums.multi_label else 1 / classes
    scaled_weights, _ = lapack.dpotrs(cholesky, centred_means.T * shares)
    weights = np.zeros((len(scale), classes))
    weights[columns] = scaled_weights * scale[columns, None]
    # The trace of a matrix's inverse is the squared Frobenius norm of its Cholesky factor's.
    inverse = lapack.dtrtri(cholesky, overwrite_c=True)[0].ravel(order="K")
    freedom = max(len(columns) - penalty * float(inverse @ inverse), 0.0)
    return Ridge(centre, weights, centred_means @ scaled_weights, freedom)


def count_distinct_examples(sums: Sums, lift: Lift) -> float:
    """Returns the number of examples, where copies of one count once."""
    upper = sums.compute_covariance(lift.direct + np.arange(min(lift.width, copies.COLUMNS)))
    covariance = upper + np.triu(upper, 1).T
    return sums.examples / copies.estimate_copies(sums.sketches, sums.counts, covariance)


def choose_penalty(sums: Sums, lift: Lift, examples: float) -> float:
    """Returns the candidate with the least estimated squared error, given this many examples."""
    width = min(TRIAL_WIDTH, lift.width)
    scale = compute_scales(sums, lift, width)
    columns = np.flatnonzero(scale)
    sizes, means = sums.get_groups()
    mean = sizes @ means / sizes.sum()
    between_groups = (means - mean)[:, columns] * np.sqrt(sizes / sizes.sum())[:, None]
    covariance = add_products(sums.compute_covariance(columns), between_groups)
    covariance *= np.outer(scale[columns], scale[columns])
    variances, axes = scipy.linalg.eigh(covariance, lower=False, driver="evd", check_finite=False)
    variances = np.maximum(variances, 0)

    # Each class counts alike here too, or a rare one would have no say in the penalty.
    shares = sums.counts / sizes.sum()
    odds = shares / np.maximum(1 - shares, 1e-12)
    signal = odds @ (((sums.means - mean) * scale)[:, columns] @ axes) ** 2 / len(odds)

    # Generalised cross-validation, for all candidates at once.
    inverse = 1 / (variances + PENALTIES[:, None])
    free_share = np.maximum(1 - (1 + inverse @ variances) / examples, 1e-12)
    training_errors = np.maximum(1 - inverse @ signal - PENALTIES * (inverse**2 @ signal), 0)
    errors = np.where(
        free_share < LEAST_FREE_SHARE, 1e6 / free_share, training_errors / free_share**2
    )
    # More features bear a higher penalty. In full proportion it would suit the squared error, but
    # accuracy peaks at a lower one.
    return float(PENALTIES[np.argmin(errors)] * np.sqrt(lift.width / width))


def compute_scales(sums: Sums, lift: Lift, width: int | None = None) -> np.ndarray:
    """Returns a factor for each column, which gives `width` random ones a mean variance of 1.

    Each raw input gets the same variance, whatever its unit, and together they get as much as the
    random features. So do the waves that are needed. The other columns get 0, as does an input
    that varies no more than single precision's rounding.
    """
    width = width or lift.width
    direct = lift.direct
    mean, variances = sums.compute_moments()
    squares = variances + mean**2
    random = slice(direct, direct + width)
    scale = np.zeros(sums.columns)
    scale[random] = max(variances[random].mean(), 1e-6 * squares[random].mean(), 1e-30) ** -0.5
    varying = np.flatnonzero(variances[:direct] > np.maximum(1e-12 * squares[:direct], 1e-60))
    scale[varying] = np.sqrt(width / max(1, len(varying)) / variances[varying])
    if sums.columns > lift.random.stop:
        is_far = (variances < FAR_SHARE**2 * np.maximum(mean**2, 1)) | (FAR_SHARE * variances > 1)
        is_far &= scale > 0
        waves = _choose_waves(lift, variances, is_far)
        share = is_far[:direct].sum() / max(1, len(varying))
        scale[waves] = np.sqrt(share * width / max(variances[waves].sum(), 1e-3))
    return scale


def _choose_waves(lift: Lift, variances: np.ndarray, is_far: np.ndarray) -> np.ndarray:
    """Returns the columns of the waves that read a far input, at a frequency that suits it."""
    inputs, frequencies, _ = lift.draw_waves()
    reads_far_input = (is_far[inputs] & (frequencies != 0)).any(0)
    angles = np.sqrt(np.sum(frequencies**2 * variances[inputs], axis=0))
    least, most = ANGLE_BOUNDS
    return lift.random.stop + np.flatnonzero(reads_far_input & (least < angles) & (angles < most))
