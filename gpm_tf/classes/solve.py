"""From sums to a classifier: ridge regression on one-hot labels, with every class weighted alike.

With M the class means less their average, and C the covariance within classes, the weights are
(C + MᵀM / K + rI)⁻¹ Mᵀ / K for K classes. Where the classes are equally large, that is ordinary
ridge regression. No example is left to validate on, so the penalty r, the softmax's temperature and
the help that a rare class needs all come from generalised cross-validation (Golub, Heath and Wahba,
1979), which estimates from the sums what leaving each example out would show.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy.linalg
from scipy.linalg import lapack

from gpm_tf.classes.calibration import sharpness
from gpm_tf.classes.sums import Sums, add_products

# The penalty is chosen on this many random features: to decompose all would take a minute.
TRIAL_WIDTH = 1024
# The candidates, as multiples of a random feature's mean variance.
PENALTIES = np.logspace(-3, 3, 25)
# Where the fit leaves a smaller share of the examples' freedom, the estimate is mostly noise.
LEAST_FREEDOM = 0.05


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The logits of lifted features φ are (φ - centre) kernel + bias."""

    centre: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    penalty: float


@dataclasses.dataclass(frozen=True, eq=False)
class Ridge:
    """A solved regression. The scores (φ - centre) weights + 1 / K sum to 1.

    Attributes:
        profiles: The scores at each class's mean, less 1 / K: a row for each class.
        freedom: The degrees of freedom that the fit takes: the trace of its hat matrix.
    """

    centre: np.ndarray
    weights: np.ndarray
    profiles: np.ndarray
    freedom: float


def solve(sums: Sums, direct: int, penalty: float | None = None) -> Solution:
    """Solves the head. The first `direct` columns are raw inputs, and the rest random features."""
    classes, examples = len(sums.classes), sums.counts.sum()
    if classes == 1:
        zeros = np.zeros(sums.totals.shape[1])
        return Solution(zeros, zeros[:, None], np.zeros(1), penalty or 0.0)
    penalty = penalty or best_penalty(sums, direct)
    fit = ridge(sums, direct, penalty)
    free = max(1 - (1 + fit.freedom) / examples, 0.5 / examples)
    # By how much the examples' own scores fall short of 1.
    shortfall = max(1 - 1 / classes - np.average(fit.profiles.diagonal(), weights=sums.counts), 0)
    # A class's mean is noisy in proportion to 1 / count. The fit takes that noise for signal, so
    # new examples of a rare class would score too low. The gain undoes that.
    noise = fit.freedom / free / classes * (1 / sums.counts - 1 / sums.counts.max())
    gain = 1 + noise * shortfall
    gain *= sharpness(1 - shortfall / free / (1 - 1 / classes), classes)
    return Solution(fit.centre, matched(fit) * gain, (gain - gain.mean()) / classes, penalty)


def matched(fit: Ridge) -> np.ndarray:
    """Returns weights that score a class by how well all scores match its profile.

    A class with close neighbours shares its score with them, and this gathers it again. Where no
    class has any, the weights stay as they are.
    """
    lengths = np.maximum(np.linalg.norm(fit.profiles, axis=1), 1e-30)
    return fit.weights @ (fit.profiles.T / lengths) * np.sqrt(1 - 1 / len(lengths))


def ridge(sums: Sums, direct: int, penalty: float) -> Ridge:
    """Solves the regression under one penalty."""
    classes, means = len(sums.classes), sums.totals / sums.counts[:, None]
    centre = means.mean(axis=0)
    scale = scales(sums, direct)
    spread = (means - centre) * scale
    total = add_products(sums.upper(), means * np.sqrt(sums.counts)[:, None], -1.0)
    total *= scale[:, None] / sums.counts.sum()
    total *= scale
    total = add_products(total, spread, 1 / classes)
    total[np.diag_indices_from(total)] += penalty
    factor, failed = lapack.dpotrf(total, overwrite_a=True, clean=False)
    if failed:
        raise ValueError(
            f"The features are too nearly constant to solve for with a penalty of {penalty:g}. "
            "Centre and scale the head's inputs, or give it a higher `penalty`."
        )
    weights = lapack.dpotrs(factor, spread.T / classes)[0]
    inverse = lapack.dtrtri(factor, overwrite_c=True)[0].ravel(order="K")
    freedom = max(len(centre) - penalty * float(inverse @ inverse), 0.0)
    return Ridge(centre, weights * scale[:, None], spread @ weights, freedom)


def best_penalty(sums: Sums, direct: int) -> float:
    """Returns the candidate with the least estimated squared error on unseen examples."""
    columns, examples = min(direct + TRIAL_WIDTH, sums.totals.shape[1]), sums.counts.sum()
    scale, shares = scales(sums, direct, columns), sums.counts / examples
    mean = sums.totals[:, :columns].sum(axis=0) / examples
    covariance = (sums.upper(columns) / examples - np.outer(mean, mean)) * np.outer(scale, scale)
    values, vectors = scipy.linalg.eigh(covariance, lower=False, driver="evd", check_finite=False)
    values = np.maximum(values, 0)
    cross = (sums.totals[:, :columns] / examples - np.outer(shares, mean)) * scale
    # Each class counts alike here too, or a rare one would have no say in the penalty.
    signal = ((cross @ vectors) ** 2 / (shares * (1 - shares))[:, None]).mean(axis=0)
    inverse = 1 / (values + PENALTIES[:, None])
    free = np.maximum(1 - (1 + inverse @ values) / examples, 1e-12)
    errors = np.maximum(1 - inverse @ signal - PENALTIES * (inverse**2 @ signal), 0) / free**2
    best = PENALTIES[np.argmin(np.where(free < LEAST_FREEDOM, 1e6 / free, errors))]
    # More features bear a higher penalty. In full proportion it would suit the squared error, but
    # accuracy peaks at a lower one.
    return float(best * np.sqrt((sums.totals.shape[1] - direct) / (columns - direct)))


def scales(sums: Sums, direct: int, columns: int | None = None) -> np.ndarray:
    """Returns factors for the first `columns`, which give the random ones a mean variance of 1.

    Each raw input gets the same variance, whatever its unit, and together they get as much as the
    random features. What varies no more than single precision's rounding is left out.
    """
    columns = columns or sums.totals.shape[1]
    squares = sums.squares()[:columns]
    variances = squares - (sums.totals[:, :columns].sum(axis=0) / sums.counts.sum()) ** 2
    floor = max(1e-6 * squares[direct:].mean(), 1e-30)
    scale = np.full(columns, max(variances[direct:].mean(), floor) ** -0.5)
    varies = np.flatnonzero(variances[:direct] > np.maximum(1e-10 * squares[:direct], 1e-60))
    scale[:direct] = 0
    scale[varies] = np.sqrt((columns - direct) / max(1, len(varies)) / variances[varies])
    return scale
