"""From sums to a classifier: turns a ridge regression's scores into logits."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gpm_tf.classes import calibration, ridge
from gpm_tf.classes.lift import Lift
from gpm_tf.classes.sums import Sums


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
    classes, examples = len(sums.classes), ridge.distinct_examples(sums, lift)
    if classes == 1 and sums.overall is None:
        zeros = np.zeros(sums.columns)
        return Solution(zeros, zeros[:, None], np.zeros(1), np.ones(1), np.zeros(1), penalty or 0.0)
    penalty = penalty or ridge.best_penalty(sums, lift, examples)
    fit = ridge.fit(sums, ridge.scales(sums, lift), penalty)
    free = min(max(1 - (1 + fit.freedom) / examples, 0.5 / examples), 1)
    logits = _one_label if sums.overall is None else _several_labels
    counts = sums.counts * examples / sums.examples
    kernel, bias, gain, overlap = logits(fit, counts, examples, free)
    return Solution(fit.centre, kernel.astype(np.float32), bias, gain, overlap, penalty)


_Logits = tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]


def _one_label(fit: ridge.Ridge, counts: np.ndarray, examples: float, free: float) -> _Logits:
    classes = len(counts)
    # By how much the examples' own scores fall short of 1.
    shortfall = max(1 - 1 / classes - np.average(fit.profiles.diagonal(), weights=counts), 0)
    margin = max(1 - shortfall / free / (1 - 1 / classes), 0)
    # A class's mean is noisy in proportion to 1 / count. The fit takes that noise for signal, so
    # new examples of a rare class would score too low. The gain undoes that.
    gain = 1 + shortfall * fit.freedom / free / classes * (1 / counts - 1 / counts.max())
    factor = calibration.sharpness(margin, classes, free)
    overlap = np.full(classes, _overlap(factor * (1 - margin) / classes, margin))
    blind = np.clip(2 - counts.mean(), 0, 1)
    factor = factor ** (1 - blind) * calibration.guessed_sharpness(fit.profiles) ** blind
    return _matched(fit) * factor, np.full(classes, factor / classes), gain, overlap


def _several_labels(fit: ridge.Ridge, counts: np.ndarray, examples: float, free: float) -> _Logits:
    """Parts each label's examples from the rest, halfway between their mean scores."""
    shares = np.minimum(counts / examples, 1 - 0.5 / examples)
    fitted = fit.profiles.diagonal() / (1 - shares)
    margin = np.clip(1 - (1 - fitted) / free, calibration.LEAST_MARGIN, 1)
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


def _matched(fit: ridge.Ridge) -> np.ndarray:
    """Returns weights that score a class by how well all scores match its profile.

    A class with close neighbours shares its score with them, and this gathers it again. Where no
    class has any, the weights stay as they are.
    """
    lengths = np.maximum(np.linalg.norm(fit.profiles, axis=1), 1e-30)
    return fit.weights @ (fit.profiles.T / lengths) * np.sqrt(1 - 1 / len(lengths))
