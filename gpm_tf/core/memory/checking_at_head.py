"""Gives today's decisions for a task's held-out rows of features."""

from __future__ import annotations

import numpy as np

from gpm_tf.core.adapters import hub
from gpm_tf.core.anchored import answers, signatures
from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.anchored.at_head.old_classes import DRIFT_EXAMPLES
from gpm_tf.core.anchored.at_head.rows import Drift, Labelled
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.tasks import Answer, Task
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.recording.batches import Batches, Data, size_of
from gpm_tf.core.subspace.drift import FEWEST_EXAMPLES

NEEDS_INPUTS = (
    "The layers before the head have changed since the last update. Pass some current inputs, as "
    "in `check(model, x)`, to show how its features have moved."
)
RECORDED_MODEL_CHANGED = (
    "The recorded model's preprocessing, or a weight that the memory has no copy of, has changed. "
    "Load the model as it was recorded, and check this one against that one's memory."
)


class Unknown(Exception):
    """A task cannot be checked. The message says why, and what would make it known."""


class HeadChecker:
    """Moves held-out rows as the features have moved, and then runs the head on them.

    Args:
        tap: On the head of the model to check.
        index: The number of that head's output.
        recorded: On the same head of the recorded model, which may be the same.
        anchors: That model's weights at the last update.
    """

    def __init__(self, tap: Tap, index: int, recorded: Tap, anchors: dict[int, Tensor]) -> None:
        self._tap = tap
        self._index = index
        self._recorded = recorded
        self._anchors = anchors
        # The model's checksum and signatures, each made when a task first needs it.
        self._checksum: int | None = None
        self._signatures: dict[tuple[bool, int], signatures.Signature] = {}
        self._answerer: answers.Answerer | None = None

    def restart(self) -> None:
        """Forgets what it knows of the present weights. That of the anchors still holds."""
        self._checksum = None
        self._signatures = {key: value for key, value in self._signatures.items() if key[0]}

    def read_batches(self, x: Data) -> list[object]:
        """Returns enough batches of `x` to measure a drift on."""
        batches = Batches(self._recorded.chain.model, x, steps=DRIFT_EXAMPLES)
        return batches.leading(DRIFT_EXAMPLES)

    def measure_drift(self, batches: list[object]) -> Drift | None:
        """Returns how the features have moved, or `None` if the new ones are not finite."""
        if hub.get_preprocessor_config(self._tap.chain.model) != hub.get_preprocessor_config(
            self._recorded.chain.model
        ):
            raise Unknown("This model has another preprocessor than the recorded one.")
        if sum(map(size_of, batches)) < FEWEST_EXAMPLES:
            raise Unknown(
                f"Pass at least {FEWEST_EXAMPLES} inputs, to show how features have moved."
            )
        before = _compute_features(self._recorded, batches, self._anchors)
        after = _compute_features(self._tap, batches, {})
        if before.shape != after.shape:
            raise Unknown("This model has another number of features than the recorded one.")
        if not np.isfinite(before).all():
            raise Unknown("The recorded model's features for these inputs are not finite.")
        if not np.isfinite(after).all():
            return None
        return Drift(before, after)

    def move_rows(self, task: Task, drift: Drift | None) -> Labelled:
        """Returns a task's held-out rows as this model's features, if they can be known."""
        assert task.held_out is not None
        width = task.held_out.place.width
        if drift is not None:
            if self._differs(task, self._recorded, self._anchors, width):
                raise Unknown(RECORDED_MODEL_CHANGED)
            return drift.move(task.held_out, np.random.default_rng(0), is_held_out=True)
        if self._checksum is None:
            self._checksum = answers.checksum(self._tap.body)
        is_comparable = task.signature or self._tap.chain.model is self._recorded.chain.model
        is_unchanged = self._checksum == task.checksum and is_comparable
        if not is_unchanged or self._differs(task, self._tap, {}, width):
            raise Unknown(NEEDS_INPUTS)
        return Labelled.of(task.held_out, width)

    def _differs(self, task: Task, tap: Tap, weights: dict[int, Tensor], width: int) -> bool:
        """Whether the layers before the head compute otherwise than when the task was recorded."""
        key = bool(weights), width
        if key not in self._signatures:
            self._signatures[key] = signatures.of_features(tap, weights, width)
        return signatures.differs(task, self._signatures[key], tap.chain)

    def run_head(self, features: np.ndarray, answer: Answer) -> np.ndarray:
        """Returns the decisions of the head, and in a graph of whatever follows it."""
        chain = self._tap.chain
        start = chain.start(self._tap.head) or 0
        rows = Labelled(features, np.zeros(0)).stored("", answer.key)
        if chain.shapes(start) == [features.shape[1:]] and chain.layers(start) == [self._tap.head]:
            if self._answerer is None:
                kinds = {self._index: answer.kind}
                self._answerer = answers.Answerer(chain, start, rows.place, kinds)
            return self._answerer(rows)[self._index]
        classifier = Classifier.of(self._tap.head, answer.kind)
        if classifier is None:
            raise Unknown("This model's head is no plain Dense layer.")
        return answers.decisions(classifier.by_unit(classifier.logits(features)), answer.kind)


def _compute_features(tap: Tap, batches: list[object], weights: dict[int, Tensor]) -> np.ndarray:
    return np.concatenate([tap.compute_features(tap.entering(batch), weights) for batch in batches])
