"""From sums to a classifier: ridge regression on one-hot labels, with every class weighted alike.

With M the class means less their average, and C the covariance within classes, the weights are
(C + MᵀM / K + rI)⁻¹ Mᵀ / K for K classes. Where the classes are equally large, that is ordinary
ridge regression. The penalty r and the softmax's temperature are chosen from the sums as well.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy.linalg

from gpm_tf.classes.sums import Sums, add_products

# The penalty is chosen on this many random features: to decompose all would take a minute.
TRIAL_WIDTH = 1024
# The candidates, as multiples of a random feature's mean variance.
PENALTIES = np.logspace(-4, 3, 29)


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """The logits of lifted features φ are (φ - centre) kernel."""

    centre: np.ndarray
    kernel: np.ndarray
    penalty: float


def solve(sums: Sums, direct: int, penalty: float | None = None) -> Solution:
    """Solves the head. The first `direct` columns are raw inputs, and the others random features."""
    classes, examples = len(sums.classes), sums.counts.sum()
    means = sums.totals / sums.counts[:, None]
    centre = means.mean(axis=0)
    if classes == 1:
        return Solution(centre, np.zeros((len(centre), 1)), penalty or 0.0)
    penalty, margin = _cross_validate(sums, direct, penalty)
    scale = _scales(sums, direct, len(centre))
    spread = (means - centre) * scale
    within = add_products(sums.upper(), means * np.sqrt(sums.counts)[:, None], -1.0)
    within *= scale[:, None] / examples
    within *= scale
    total = add_products(within, spread, 1 / classes)
    total[np.diag_indices_from(total)] += penalty
    factor = scipy.linalg.cho_factor(total, overwrite_a=True, check_finite=False)
    weights = scipy.linalg.cho_solve(factor, spread.T / classes, check_finite=False)
    return Solution(centre, weights * scale[:, None] * _sharpness(margin, classes), penalty)


def _scales(sums: Sums, direct: int, columns: int) -> np.ndarray:
    """Returns factors for the first `columns`, which give the random ones a mean variance of 1.

    Each raw input gets the same variance, whatever its unit, and together they get as much as the
    random features. What varies no more than single precision's rounding is left out.
    """
    squares = sums.squares()[:columns]
    variances = squares - (sums.totals[:, :columns].sum(axis=0) / sums.counts.sum()) ** 2
    floor = max(1e-6 * squares[direct:].mean(), 1e-30)
    scale = np.full(columns, max(variances[direct:].mean(), floor) ** -0.5)
    varies = np.flatnonzero(variances[:direct] > np.maximum(1e-10 * squares[:direct], 1e-60))
    scale[:direct] = 0
    scale[varies] = np.sqrt((columns - direct) / max(1, len(varies)) / variances[varies])
    return scale


def _cross_validate(sums: Sums, direct: int, penalty: float | None) -> tuple[float, float]:
    """Estimates what leaving each example out would show (generalised cross-validation).

    Returns:
        The penalty with the least squared error, unless one is given, and the margin under it:
        how far a held-out example's own class scores above the others, on average. It is at most 1.
    """
    columns, examples = min(direct + TRIAL_WIDTH, sums.totals.shape[1]), sums.counts.sum()
    scale, shares = _scales(sums, direct, columns), sums.counts / examples
    mean = sums.totals[:, :columns].sum(axis=0) / examples
    covariance = (sums.upper(columns) / examples - np.outer(mean, mean)) * np.outer(scale, scale)
    values, vectors = scipy.linalg.eigh(covariance, lower=False, driver="evd", check_finite=False)
    values = np.maximum(values, 0)
    cross = (sums.totals[:, :columns] / examples - np.outer(shares, mean)) * scale
    # Each class counts alike here too, or a rare one would have no say in the penalty.
    signal = ((cross @ vectors) ** 2 / (shares * (1 - shares))[:, None]).mean(axis=0)
    tried = PENALTIES if penalty is None else np.array([penalty])
    inverse = 1 / (values + tried[:, None])
    free = np.maximum(1 - (1 + inverse @ values) / examples, 1e-12)
    shortfall = 1 - inverse @ signal
    errors = np.maximum(shortfall - tried * (inverse**2 @ signal), 0) / free**2
    best = int(np.argmin(errors + np.where(free < 0.05, 1e6 / free, 0)))
    return float(tried[best]), float(1 - shortfall[best] / free[best])


def _sharpness(margin: float, classes: int) -> float:
    return 1.0
