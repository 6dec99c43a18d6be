"""Chooses the softmax's temperature without examples, from how well the classes separate."""

from __future__ import annotations

# With one example a class, nothing can be held out, and the margin's estimate is at most 0.
LEAST_MARGIN = 0.01


def sharpness(margin: float, classes: int) -> float:
    """Returns the factor that turns a ridge regression's scores into logits.

    For Gaussian classes it would be `classes / (1 - margin)`. Real classes have heavier tails, and
    each has a few close rivals, so a second term holds the factor down. The constants minimise the
    held-out log loss over 28 problems: 2 to 150 classes of text, images and Gaussian points, with 2
    to 1,000 examples a class.

    Args:
        margin: How far an unseen example's own class scores above the others, on average: 0 at
            chance, and 1 where the regression is exact.
        classes: Their number.
    """
    margin = min(max(margin, LEAST_MARGIN), 1.0)
    return 1 / (1.04 * (1 - margin) / classes + margin**0.37 / (7.2 * classes**0.237))
