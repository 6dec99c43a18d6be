"""Chooses the softmax's temperature: from how the classes separate, or on held-out examples."""

from __future__ import annotations

import numpy as np
import scipy.optimize
import scipy.special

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
