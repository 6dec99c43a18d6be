"""How likely each class is before an input is seen, as a term of its logit."""

from __future__ import annotations

import math
import numbers
from collections.abc import Mapping
from typing import Any, TypeAlias

import numpy as np

from gpm_tf.core.classes import labels
from gpm_tf.core.classes.solve import Solution
from gpm_tf.core.classes.sums import Sums

NAMES = "auto", "counts", "equal"
Priors: TypeAlias = str | dict[Any, float]


def parse_priors(priors: Any, multi_label: bool) -> Priors:
    """Returns one of `NAMES`, or a new dict of plain labels and weights."""
    if isinstance(priors, str) and priors in NAMES:
        return priors
    if not isinstance(priors, Mapping) or not priors:
        raise ValueError(
            f"`priors` must be one of {NAMES}, or a dict from each label to how often it will "
            f"come. Received: {priors!r}"
        )
    limit = 1 if multi_label else math.inf
    for label, weight in priors.items():
        if not (isinstance(weight, numbers.Real) and 0 < float(weight) < limit):
            bounds = "between 0 and 1" if multi_label else "a positive number"
            raise ValueError(f"The prior of {label!r} must be {bounds}. Received: {weight!r}")
    plain_labels = labels.as_labels(list(priors)).tolist()
    return dict(zip(plain_labels, map(float, priors.values()), strict=True))


def encode_priors(priors: Priors) -> Any:
    """Turns a dict into a list of pairs, since JSON would make strings of its keys."""
    if isinstance(priors, str):
        return priors
    return list(map(list, priors.items()))


def decode_priors(encoded: Any) -> Priors:
    """Undoes `encode_priors`. A dict is copied."""
    return encoded if isinstance(encoded, str) else dict(encoded)


def apply_priors(priors: Priors, sums: Sums, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and the bias of the logits under these priors, by Bayes' rule."""
    gain = solution.gain
    offsets = np.zeros(len(sums.classes))
    if priors != "equal":
        if isinstance(priors, str):
            weights = sums.counts / (sums.examples + 0.5)
        else:
            weights = _look_up_weights(priors, sums.classes)
        if sums.multi_label:  # A sigmoid takes log odds, and a softmax log probabilities.
            offsets = np.log(weights / (1 - weights))
        else:
            offsets = np.log(weights / weights.max())
        if priors == "auto":
            offsets *= solution.overlap
        # A class that is rare and overlaps others would gain little but noise.
        rarity = 1 - weights / weights.max()
        gain = gain - (gain - 1) * solution.overlap * rarity
    return solution.kernel * gain, solution.bias * gain + offsets


def rename_priors(priors: Priors, old: np.ndarray, new: np.ndarray, multi_label: bool) -> Priors:
    """Returns the priors after the classes have got new labels. Joined classes add theirs up."""
    if isinstance(priors, str):
        return priors
    limit = 0.999 if multi_label else math.inf
    renamed: dict[Any, float] = {}
    for label, weight in zip(new.tolist(), _look_up_weights(priors, old).tolist(), strict=True):
        renamed[label] = min(renamed.get(label, 0) + weight, limit)
    # Classes that are still to come keep their priors, unless their labels are now of a wrong kind.
    if labels.are_strings(old) != labels.are_strings(new):
        return renamed
    to_come = {label: weight for label, weight in priors.items() if label not in old.tolist()}
    return to_come | renamed


def _look_up_weights(priors: dict[Any, float], classes: np.ndarray) -> np.ndarray:
    known, given = labels.align(classes, labels.as_labels(list(priors)))
    weights = dict(zip(given.tolist(), priors.values(), strict=True))
    for label in known.tolist():
        if label not in weights:
            raise ValueError(
                f"`priors` has no weight for the class {label!r}. Set `head.priors` to a dict "
                "with every class; it may name some that are still to come. The head is unchanged."
            )
    return np.array([weights[label] for label in known.tolist()])
