"""How far an output's decisions have changed, with each class counting alike."""

from __future__ import annotations

import dataclasses
import math

import numpy as np

from gpm_tf.core import outputs
from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.tasks import Answer

# Where a task's classes were not counted, those with this many decisions are judged.
FEWEST_DECISIONS = 8


@dataclasses.dataclass(frozen=True)
class Change:
    """One output's change on one task.

    Attributes:
        figure: The mean of `by_class`, or for numbers their root mean square change.
        by_class: The share of each class's decisions that differ.
        doubt: Why the figure is NaN, and what would make it known.
    """

    figure: float
    by_class: dict[int, float] = dataclasses.field(default_factory=dict)
    doubt: str = ""


def unknown(doubt: str) -> Change:
    return Change(math.nan, doubt=doubt)


def compare(then: np.ndarray, now: np.ndarray, answer: Answer, has_classes: bool = True) -> Change:
    """Compares decisions. Outputs that were added since `then` do not count.

    A language model has too many tokens to judge each, and so `has_classes` is False for it.
    """
    now = now[..., : then.shape[-1]]
    if now.shape != then.shape:
        return unknown("The output has another shape than it had.")
    if answer.kind in outputs.CONTINUOUS:
        error = float(np.sqrt(np.mean(np.square(now - then, dtype=np.float64))))
        if not math.isfinite(error):
            return Change(math.inf)
        return Change(error)
    has_changed = now != then
    if not has_classes:
        return Change(float(has_changed.mean()))
    if is_multi_label(then, answer):
        by_class = _by_label(then, has_changed)
        missing = [label for label in answer.all_classes if label < then.shape[-1]]
        missing = [label for label in missing if not then[..., label].any()]
    else:
        present, counts = np.unique_counts(then.astype(int))
        fewest: float = min(FEWEST_DECISIONS, int(counts.max()))
        if answer.all_classes:  # A few decisions for any other class were mistakes.
            fewest = objective.TUNING.rare_below * float(counts @ counts / counts.sum())
        judged = sorted({*answer.all_classes, *present[counts >= fewest].tolist()})
        by_class = {
            label: float(has_changed[then == label].mean()) for label in judged if label in present
        }
        missing = [label for label in judged if label not in present]
    if missing:
        return unknown(
            f"Too few held-out examples are of class {', '.join(map(str, missing[:8]))}. Record "
            "the task with more of them."
        )
    return Change(float(np.mean(list(by_class.values()))), by_class)


def is_multi_label(decisions: np.ndarray, answer: Answer) -> bool:
    return answer.kind not in outputs.SOFTMAX and decisions.shape[-1] > 1


def _by_label(then: np.ndarray, has_changed: np.ndarray) -> dict[int, float]:
    """Returns the share of each label's decisions that differ. On and off count alike."""
    by_label = {}
    for label in range(then.shape[-1]):
        is_on = then[..., label] > 0
        sides = [side for side in (is_on, ~is_on) if side.any()]
        by_label[label] = float(np.mean([has_changed[..., label][side].mean() for side in sides]))
    return by_label


def members(decisions: np.ndarray, answer: Answer, label: int) -> np.ndarray:
    """Marks the examples that have a class, or a label. Those with no label are the last class."""
    if not is_multi_label(decisions, answer):
        return decisions.ravel() == label
    if label == decisions.shape[1]:
        return np.asarray((decisions <= 0).all(axis=1))
    return decisions[:, label] > 0
