"""Makes the record of a task that is rehearsed at the head."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np

from gpm_tf.core.anchored import answers, objective
from gpm_tf.core.anchored.at_head import rows
from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.anchored.at_head.following import Follower
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.reservoir import Reservoir
from gpm_tf.core.anchored.stand_ins import Leaf, Place
from gpm_tf.core.anchored.tasks import Answer, Task, Tasks, known_classes
from gpm_tf.core.messages import join_names
from gpm_tf.core.privacy.limits import MIN_HOLDERS
from gpm_tf.core.privacy.screening import find_unexposed

# A task holds out this many rows for each class.
HELD_OUT_OF_A_CLASS = 64


class _Classified:
    """A sample of some inputs' features, and how often the head gives each class."""

    def __init__(self, classifier: Classifier, rng: np.random.Generator) -> None:
        self.counts = np.zeros(classifier.classes, int)
        self._classifier = classifier
        self._rng = rng
        self._reservoir = Reservoir(0, rng)
        self._place = Place("", (Leaf((classifier.width,), "float32"),), "0")

    def add(self, features: np.ndarray) -> None:
        labels = self._classifier.logits(features).argmax(axis=1)
        np.add.at(self.counts, labels, 1)
        self._reservoir.add((features,), labels, self._place)

    def groups(self, is_present: np.ndarray) -> dict[int, np.ndarray]:
        """Gives each example the best of the present classes, and returns those with enough."""
        _, (features,) = self._reservoir.sample(self._place)
        labels = np.where(is_present, self._classifier.logits(features), -np.inf).argmax(axis=1)
        groups = {}
        for label in np.unique(labels).tolist():
            distinct = self._rng.permutation(np.unique(features[labels == label], axis=0))
            if len(distinct) > 2 * MIN_HOLDERS:
                distinct = distinct[find_unexposed(distinct)]
            if len(distinct) >= MIN_HOLDERS:
                groups[label] = distinct
        return groups


class FeatureRecorder:
    """Is given each batch of a task, and then adds rows of features to its record.

    Args:
        follower: Runs the batches.
        tap: On the model's head.
        classifier: That head, unless it keeps its classes by itself.
        seed: For the sample and the rows.

    Attributes:
        caution: Names any class that is too small to have rows.
        examples: How many it has read.
    """

    def __init__(
        self, follower: Follower, tap: Tap, classifier: Classifier | None, seed: int
    ) -> None:
        self.caution = ""
        self.examples = 0
        self._follower = follower
        self._maker = str(id(tap.body[-1]))
        self._classifier = classifier
        self._rng = np.random.default_rng(seed)
        self._training: _Classified | None = None
        self._validation: _Classified | None = None
        if classifier:
            self._training = _Classified(classifier, self._rng)
            self._validation = _Classified(classifier, np.random.default_rng(seed))

    def add(self, batch: Any) -> None:
        features = self._follower.run(batch)
        self.examples += len(features)
        if self._training:
            self._training.add(features)

    def hold_out(self, batch: Any) -> None:
        """Takes a batch that the model has not learned. Only the check gains by it."""
        if self._validation:
            self._validation.add(self._follower.features(batch))

    def into(self, task: Task, earlier: Tasks) -> Task:
        """Returns the record with its rows. Each class is the one that the model gives.

        A few examples of an earlier task's class are the model's mistakes.
        """
        tuning = objective.TUNING
        task = dataclasses.replace(task, holds_features=True, pull_share=tuning.head_pull)
        if self._training is None:
            return dataclasses.replace(task, answers=(), stand_ins=())
        (answer,) = task.answers
        counts = self._training.counts
        is_known = np.isin(np.arange(len(counts)), [*known_classes(earlier)[answer.key]])
        is_rare = counts < tuning.rare_below * (counts @ counts / counts.sum())
        is_present = (counts > 0) & ~(is_known & is_rare)
        groups = self._training.groups(is_present)
        new_classes = np.flatnonzero(is_present & ~is_known).tolist()
        self.caution = _warn_of_small_classes(
            [label for label in new_classes if label not in groups]
        )
        answer = dataclasses.replace(answer, classes=tuple(groups), rare=())
        task = dataclasses.replace(task, answers=(answer,))
        if not groups:
            return dataclasses.replace(task, pull_share=1.0)
        drawn = rows.draw(groups, counts, tuning.spread, self._rng)
        task = dataclasses.replace(task, features=drawn.stored(self._maker, answer.key))
        return self._with_held_out(task, answer)

    def _with_held_out(self, task: Task, answer: Answer) -> Task:
        """Draws as widely as the held-out features lie, and keeps the head's decisions."""
        assert self._validation is not None and self._classifier is not None
        counts = self._validation.counts
        is_own = np.isin(np.arange(len(counts)), answer.classes)
        if not counts.any():
            return task
        groups = self._validation.groups(is_own)
        if not groups:
            return task
        drawn = rows.draw(groups, np.ones(len(counts)), 1.0, self._rng)
        count = HELD_OUT_OF_A_CLASS * len(groups)
        labelled = rows.Labelled(drawn.features[:count], drawn.labels[:count])
        # Rounding must not change a decision, so those are made on the stored values.
        held_out = labelled.stored(self._maker, answer.key)
        (stored,) = held_out.values(slice(None))
        scores = self._classifier.by_unit(self._classifier.logits(stored))
        decisions = {answer.key: answers.decisions(scores, answer.kind)}
        held_out = dataclasses.replace(held_out, scores=decisions)
        return self._follower.signed(dataclasses.replace(task, held_out=held_out))


def _warn_of_small_classes(classes: list[int]) -> str:
    if not classes:
        return ""
    return (
        f"The model gives class {join_names(list(map(str, classes)))} "
        f"to under {MIN_HOLDERS} distinct "
        "examples of this task. Their mean would give them away, so such a class is not protected. "
        "Record more of it, or store some examples with `keep=N`."
    )
