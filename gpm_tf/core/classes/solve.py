"""Ridge regression from sums, on one column of 0 and 1 for each class, all weighted alike.

With M the class means less their average, and C the covariance within classes, the weights are
(C + MᵀM / K + rI)⁻¹ Mᵀ / K for K classes. Where the classes are equally large, that is ordinary
ridge regression. No example is left to validate on, so the penalty r comes from generalised
cross-validation (Golub, Heath and Wahba, 1979), which estimates from the sums what leaving each
example out would show.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import scipy.linalg
import scipy.optimize
import scipy.special
from scipy.linalg import lapack

from gpm_tf.core.classes import copies
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.sums import Sums, add_products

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


def fitted(sums: Sums, scale: np.ndarray, penalty: float) -> Ridge:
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


# Where the classes cannot be told apart, the margin's estimate may be below 0.
LEAST_MARGIN = 0.01


def sharpness(margin: float, classes: int, free: float) -> float:
    """Returns the factor that turns a ridge regression's scores into logits.

    For Gaussian classes it would be `classes / (1 - margin)`. Real classes have heavier tails, and
    each has a few close rivals, so a second term holds the factor down. Its constants minimise the
    held-out log loss over 28 problems: 2 to 150 classes of text, images and Gaussian points. It
    grows where a fit to many classes all but interpolates, as on CLINC150 with 5 examples each.

    Args:
        margin: How far an unseen example's own class scores above the others, on average: 0 at
            chance, and 1 where the regression is exact.
        classes: Their number.
        free: The share of the examples' degrees of freedom that the fit leaves.
    """
    margin = min(max(margin, LEAST_MARGIN), 1.0)
    tails = margin**0.37 / (7.2 * classes**0.237)
    tails *= 1 + 0.45 * (1 - free) ** 4 * classes / (classes + 20)
    return 1 / (1.04 * (1 - margin) / classes + tails)


def guessed_sharpness(profiles: np.ndarray) -> float:
    """Returns that factor for one example a class, where nothing can be left out to give a margin.

    The other classes' examples still show how a wrong class's score scatters. The constant, in
    units of that scatter, was chosen on validation data of CLINC150, CIFAR-100 and MNIST.

    Args:
        profiles: The scores at each class's example.
    """
    own, classes = max(profiles.diagonal().mean(), 1e-6), len(profiles)
    scatter = profiles[~np.eye(classes, dtype=bool)].std() / own
    return float(1.35 / np.hypot(scatter, 0.5 / classes) / own)


def best_temperature(logits: np.ndarray, truth: np.ndarray) -> float:
    """Returns the divisor of the logits that gives the least log loss.

    Args:
        logits: Those of held-out examples.
        truth: The place of each one's class, or for several labels a row of 0 and 1.
    """
    if truth.ndim == 2:
        logits, truth = np.c_[np.zeros(logits.size), logits.ravel()], truth.ravel().astype(int)
    own, slip = logits[np.arange(len(truth)), truth], 1 / (len(truth) + 2)
    # As in Platt's scaling, the targets allow for one slip, or no mistake would mean certainty.
    target = (1 - slip) * own + slip * logits.mean(axis=1)

    def loss(log_temperature: float) -> float:
        factor = np.exp(-log_temperature)
        return float(np.mean(scipy.special.logsumexp(factor * logits, axis=1) - factor * target))

    return float(np.exp(scipy.optimize.minimize_scalar(loss, bounds=(-7, 7)).x))


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """For equally likely classes, the logits of lifted φ are ((φ - centre) kernel + bias) gain.

    Attributes:
        gain: What a rare class needs to make up for its noisy mean.
        overlap: For each class, from 0 where it separates to 1 where its prior has a full say.
        temperature: Divides the logits, once the priors are added.
        threshold: For the novelty. Both come from held-out examples, if there were any.
        older_novelty: Whether the threshold was set in format 2, and so is for the score of then.
    """

    centre: np.ndarray
    kernel: np.ndarray
    bias: np.ndarray
    gain: np.ndarray
    overlap: np.ndarray
    penalty: float
    temperature: float = 1.0
    threshold: float | None = None
    older_novelty: bool = False

    def reordered(self, order: np.ndarray) -> Solution:
        """Returns it with the classes in another order."""
        names = "kernel", "bias", "gain", "overlap"
        parts: dict[str, Any] = {name: getattr(self, name)[..., order] for name in names}
        return dataclasses.replace(self, **parts)


def solve(sums: Sums, lift: Lift, penalty: float | None = None) -> Solution:
    """Solves the head."""
    classes, examples = len(sums.classes), distinct_examples(sums, lift)
    if classes == 1 and sums.overall is None:
        zeros = np.zeros(sums.columns)
        return Solution(zeros, zeros[:, None], np.zeros(1), np.ones(1), np.zeros(1), penalty or 0.0)
    penalty = penalty or best_penalty(sums, lift, examples)
    fit = fitted(sums, scales(sums, lift), penalty)
    free = min(max(1 - (1 + fit.freedom) / examples, 0.5 / examples), 1)
    logits = _one_label if sums.overall is None else _several_labels
    counts = sums.counts * examples / sums.examples
    kernel, bias, gain, overlap = logits(fit, counts, examples, free)
    return Solution(fit.centre, kernel.astype(np.float32), bias, gain, overlap, penalty)


_Logits = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _one_label(fit: Ridge, counts: np.ndarray, examples: float, free: float) -> _Logits:
    classes = len(counts)
    # By how much the examples' own scores fall short of 1.
    shortfall = max(1 - 1 / classes - np.average(fit.profiles.diagonal(), weights=counts), 0)
    margin = max(1 - shortfall / free / (1 - 1 / classes), 0)
    # A class's mean is noisy in proportion to 1 / count. The fit takes that noise for signal, so
    # new examples of a rare class would score too low. The gain undoes that.
    gain = 1 + shortfall * fit.freedom / free / classes * (1 / counts - 1 / counts.max())
    factor = sharpness(margin, classes, free)
    overlap = np.full(classes, _overlap(factor * (1 - margin) / classes, margin))
    blind = np.clip(2 - counts.mean(), 0, 1)
    factor = factor ** (1 - blind) * guessed_sharpness(fit.profiles) ** blind
    return _matched(fit) * factor, np.full(classes, factor / classes), gain, overlap


def _several_labels(fit: Ridge, counts: np.ndarray, examples: float, free: float) -> _Logits:
    """Parts each label's examples from the rest, halfway between their mean scores."""
    shares = np.minimum(counts / examples, 1 - 0.5 / examples)
    fitted = fit.profiles.diagonal() / (1 - shares)
    margin = np.clip(1 - (1 - fitted) / free, LEAST_MARGIN, 1)
    # Where leaving an example out says nothing, the scores are stretched until the examples fit.
    blind = ((counts < 1.5) | (examples < 8)) & (fitted > 1e-6)
    stretch, margin = 1 / np.where(blind, fitted, 1), np.where(blind, 0.8, margin)
    # The first term alone would suit Gaussian scores, as in `calibration.sharpness`.
    gaussian = shares * (1 - shares) * (1 - margin)
    factor = 1 / (gaussian + 0.07 * np.sqrt(margin))
    kernel, bias = fit.weights * stretch * factor, factor * margin * (shares - 0.5)
    return kernel, bias, np.ones(len(counts)), _overlap(factor * gaussian, margin)


def _overlap(share: float | np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    """Returns how much of a say the priors should have, if logits are this share of a Gaussian's.

    At `share` itself, the answers are those of Bayes' rule for Gaussian classes. Classes that
    overlap did better with more: on wine quality's validation data, and on Gaussian points.
    """
    return np.minimum(np.maximum(np.maximum(share, (share - 0.15) / 0.4), 1 - margin / 0.2), 1)


def _matched(fit: Ridge) -> np.ndarray:
    """Returns weights that score a class by how well all scores match its profile.

    A class with close neighbours shares its score with them, and this gathers it again. Where no
    class has any, the weights stay as they are.
    """
    lengths = np.maximum(np.linalg.norm(fit.profiles, axis=1), 1e-30)
    return fit.weights @ (fit.profiles.T / lengths) * np.sqrt(1 - 1 / len(lengths))
