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


def checked(priors: Any, multi_label: bool) -> Priors:
    """Returns one of `NAMES`, or a new dict of plain labels and weights."""
    if isinstance(priors, str) and priors in NAMES:
        return priors
    if not isinstance(priors, Mapping) or not priors:
        raise ValueError(
            f"`priors` must be one of {NAMES}, or a dict from each label to how often it will "
            f"come. Received: {priors!r}"
        )
    for label, weight in priors.items():
        if not (isinstance(weight, numbers.Real) and 0 < float(weight) < (multi_label or math.inf)):
            bounds = "between 0 and 1" if multi_label else "a positive number"
            raise ValueError(f"The prior of {label!r} must be {bounds}. Received: {weight!r}")
    keys = labels.as_labels(list(priors)).tolist()
    return dict(zip(keys, map(float, priors.values()), strict=True))


def stored(priors: Priors) -> Any:
    """Returns the form that JSON can hold, whose keys would all be strings."""
    return priors if isinstance(priors, str) else [list(pair) for pair in priors.items()]


def restored(value: Any) -> Priors:
    """Undoes `stored`."""
    return value if isinstance(value, str) else dict(value)


def applied(priors: Priors, sums: Sums, solution: Solution) -> tuple[np.ndarray, np.ndarray]:
    """Returns the kernel and the bias of the logits under these priors, by Bayes' rule."""
    gain, offsets = solution.gain, np.zeros(len(sums.classes))
    if priors != "equal":
        if isinstance(priors, str):
            weights = sums.counts / (sums.examples + 0.5)
        else:
            weights = _weights(priors, sums.classes)
        offsets = np.log(weights / (weights.max() if sums.overall is None else 1 - weights))
        offsets *= solution.overlap if priors == "auto" else 1
        # A class that is rare and overlaps others would gain little but noise.
        rarity = 1 - weights / weights.max()
        gain = gain - (gain - 1) * solution.overlap * rarity
    return solution.kernel * gain, solution.bias * gain + offsets


def renamed(priors: Priors, old: np.ndarray, new: np.ndarray, multi_label: bool) -> Priors:
    """Returns the priors after the classes have got new labels. Joined classes add theirs up."""
    if isinstance(priors, str):
        return priors
    found: dict[Any, float] = {}
    for label, weight in zip(new.tolist(), _weights(priors, old).tolist(), strict=True):
        found[label] = min(found.get(label, 0) + weight, 0.999 if multi_label else math.inf)
    same_kind = (old.dtype.kind == "U") == (new.dtype.kind == "U")
    return {k: v for k, v in priors.items() if same_kind and k not in old.tolist()} | found


def _weights(priors: dict[Any, float], classes: np.ndarray) -> np.ndarray:
    known, given = labels.aligned(classes, labels.as_labels(list(priors)))
    weights = dict(zip(given.tolist(), priors.values(), strict=True))
    for label in known.tolist():
        if label not in weights:
            raise ValueError(
                f"`priors` has no weight for the class {label!r}. Set `head.priors` to a dict "
                "with every class; it may name some that are still to come. The head is unchanged."
            )
    return np.array([weights[label] for label in known.tolist()])
