"""Solves the head: fits a ridge regression, and turns its scores into calibrated logits.

Two quantities recur. The *margin* is how far an unseen example's own class scores above the others,
on average: 0 at chance, and 1 where the regression is exact. The *free share* is the share of the
examples' degrees of freedom that the fit leaves, by which a training error is divided to estimate
the leave-one-out error.
"""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
import scipy.optimize
import scipy.special

from gpm_tf.core.classes import ridge
from gpm_tf.core.classes.lift import Lift
from gpm_tf.core.classes.ridge import Ridge
from gpm_tf.core.classes.sums import Sums

# The margin is taken to be at least this. Where the classes cannot be told apart, its estimate may
# be below 0.
LEAST_MARGIN = 0.01
# The kernel, bias, gain and overlap of a `Solution`.
_Logits = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


@dataclasses.dataclass(frozen=True, eq=False)
class Solution:
    """For equally likely classes, the logits of lifted φ are ((φ - centre) kernel + bias) gain.

    Attributes:
        gain: The factor by which a rare class makes up for its noisy mean.
        overlap: For each class, from 0 where it separates to 1 where its prior counts in full.
        temperature: Divides the logits, once the priors are added.
        threshold: For the novelty. Both come from held-out examples, if there were any.
        older_novelty: Whether the threshold was set in format 2, and so is for that format's score.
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

    def reorder_classes(self, order: np.ndarray) -> Solution:
        """Returns the solution with its classes in another order."""
        names = "kernel", "bias", "gain", "overlap"
        arrays: dict[str, Any] = {name: getattr(self, name)[..., order] for name in names}
        return dataclasses.replace(self, **arrays)


def solve(sums: Sums, lift: Lift, penalty: float | None = None) -> Solution:
    """Solves the head. With no penalty given, generalised cross-validation chooses one."""
    if len(sums.classes) == 1 and not sums.multi_label:
        zeros = np.zeros(sums.columns)
        return Solution(zeros, zeros[:, None], np.zeros(1), np.ones(1), np.zeros(1), penalty or 0.0)
    examples = ridge.count_distinct_examples(sums, lift)
    penalty = penalty or ridge.choose_penalty(sums, lift, examples)
    fit = ridge.fit(sums, ridge.compute_scales(sums, lift), penalty)
    free_share = min(max(1 - (1 + fit.freedom) / examples, 0.5 / examples), 1)
    counts = sums.counts * examples / sums.examples
    if sums.multi_label:
        kernel, bias, gain, overlap = _calibrate_sigmoids(fit, counts, examples, free_share)
    else:
        kernel, bias, gain, overlap = _calibrate_softmax(fit, counts, free_share)
    return Solution(fit.centre, kernel.astype(np.float32), bias, gain, overlap, penalty)


def _calibrate_softmax(fit: Ridge, counts: np.ndarray, free_share: float) -> _Logits:
    """Turns the scores into logits, for one label an example."""
    classes = len(counts)
    # By how much the examples' scores for their own classes fall short of 1.
    shortfall = max(1 - 1 / classes - np.average(fit.profiles.diagonal(), weights=counts), 0)
    margin = max(1 - shortfall / free_share / (1 - 1 / classes), 0)
    # A class's mean is noisy in proportion to 1 / count. The fit takes that noise for signal, so
    # new examples of a rare class would score too low. The gain undoes that.
    gain = 1 + shortfall * fit.freedom / free_share / classes * (1 / counts - 1 / counts.max())
    sharpness = _estimate_sharpness(margin, classes, free_share)
    overlap = np.full(classes, _estimate_overlap(sharpness * (1 - margin) / classes, margin))
    # From two examples a class down to one, the guess takes over from the estimate.
    guess_weight = np.clip(2 - counts.mean(), 0, 1)
    sharpness = sharpness ** (1 - guess_weight) * _guess_sharpness(fit.profiles) ** guess_weight
    return _match_profiles(fit) * sharpness, np.full(classes, sharpness / classes), gain, overlap


def _calibrate_sigmoids(
    fit: Ridge, counts: np.ndarray, examples: float, free_share: float
) -> _Logits:
    """Parts each label's examples from the rest, halfway between their mean scores."""
    shares = np.minimum(counts / examples, 1 - 0.5 / examples)
    training_margin = fit.profiles.diagonal() / (1 - shares)
    margin = np.clip(1 - (1 - training_margin) / free_share, LEAST_MARGIN, 1)
    # Where leaving an example out says nothing, the scores are stretched until the examples fit.
    is_scarce = ((counts < 1.5) | (examples < 8)) & (training_margin > 1e-6)
    stretch = 1 / np.where(is_scarce, training_margin, 1)
    margin = np.where(is_scarce, 0.8, margin)
    # The first term alone would suit Gaussian scores, as in `_estimate_sharpness`.
    gaussian_term = shares * (1 - shares) * (1 - margin)
    sharpness = 1 / (gaussian_term + 0.07 * np.sqrt(margin))
    kernel = fit.weights * stretch * sharpness
    bias = sharpness * margin * (shares - 0.5)
    return kernel, bias, np.ones(len(counts)), _estimate_overlap(sharpness * gaussian_term, margin)


def _estimate_sharpness(margin: float, classes: int, free_share: float) -> float:
    """Returns the inverse temperature: the factor that turns the regression's scores into logits.

    For Gaussian classes it would be `classes / (1 - margin)`. Real classes have heavier tails, and
    each has a few close rivals, so a second term holds the factor down. Its constants minimise the
    held-out log loss over 28 problems: 2 to 150 classes of text, images and Gaussian points. It
    grows where a fit to many classes all but interpolates, as on CLINC150 with 5 examples each.
    """
    margin = min(max(margin, LEAST_MARGIN), 1.0)
    tails = margin**0.37 / (7.2 * classes**0.237)
    tails *= 1 + 0.45 * (1 - free_share) ** 4 * classes / (classes + 20)
    return 1 / (1.04 * (1 - margin) / classes + tails)


def _guess_sharpness(profiles: np.ndarray) -> float:
    """Returns that factor for one example a class, where nothing can be left out to give a margin.

    The other classes' examples still show how a wrong class's score scatters. The constant, in
    units of that scatter, was chosen on validation data of CLINC150, CIFAR-100 and MNIST.

    Args:
        profiles: The scores at each class's example.
    """
    classes = len(profiles)
    right_score = max(profiles.diagonal().mean(), 1e-6)
    scatter = profiles[~np.eye(classes, dtype=bool)].std() / right_score
    return float(1.35 / np.hypot(scatter, 0.5 / classes) / right_score)


def _estimate_overlap(share: float | np.ndarray, margin: float | np.ndarray) -> np.ndarray:
    """Returns the weight of the log priors, if the logits are this share of Gaussian classes'.

    At `share` itself, the answers are those of Bayes' rule for Gaussian classes. Classes that
    overlap did better with more: on wine quality's validation data, and on Gaussian points.
    """
    return np.minimum(np.maximum(np.maximum(share, (share - 0.15) / 0.4), 1 - margin / 0.2), 1)


def _match_profiles(fit: Ridge) -> np.ndarray:
    """Returns weights that score a class by how well all scores match its profile.

    A class with close neighbours shares its score with them, and this gathers it again. Where no
    class has any, the weights stay as they are.
    """
    lengths = np.maximum(np.linalg.norm(fit.profiles, axis=1), 1e-30)
    return fit.weights @ (fit.profiles.T / lengths) * np.sqrt(1 - 1 / len(lengths))


def fit_temperature(logits: np.ndarray, targets: np.ndarray) -> float:
    """Temperature scaling: returns the divisor of the logits that gives the least log loss.

    Args:
        logits: Those of held-out examples.
        targets: The index of each one's class, or for several labels a row of 0 and 1.
    """
    if targets.ndim == 2:  # Each label of each example is a choice between two classes.
        logits = np.c_[np.zeros(logits.size), logits.ravel()]
        targets = targets.ravel().astype(int)
    # As in Platt scaling, the targets are smoothed. Otherwise no mistake would mean certainty.
    smoothing = 1 / (len(targets) + 2)
    right_logits = logits[np.arange(len(targets)), targets]
    target_logits = (1 - smoothing) * right_logits + smoothing * logits.mean(axis=1)

    def compute_loss(log_temperature: float) -> float:
        factor = np.exp(-log_temperature)
        normalisers = scipy.special.logsumexp(factor * logits, axis=1)
        return float(np.mean(normalisers - factor * target_logits))

    return float(np.exp(scipy.optimize.minimize_scalar(compute_loss, bounds=(-7, 7)).x))
