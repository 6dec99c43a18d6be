"""Brings earlier tasks' rows up to date at an update, as the anchor is about to move."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np

from gpm_tf.core.anchored import answers, signatures
from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.anchored.at_head.converting import convert_task
from gpm_tf.core.anchored.at_head.old_classes import DRIFT_EXAMPLES
from gpm_tf.core.anchored.at_head.rows import Drift
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.stand_ins import StandIns
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.anchored.teacher import Anchors
from gpm_tf.core.backend.base import Workers
from gpm_tf.core.subspace.drift import Sample


class Follower:
    """Measures on a task's batches how the features have moved since the last update.

    Args:
        tap: On the model's head.
        earlier: The tasks so far, with each layer named by its `id` as a string.
        anchors: Gives the weights of the last update.
        seed: For the sample and the noise.
    """

    def __init__(self, tap: Tap, earlier: Tasks, anchors: Anchors, seed: int) -> None:
        self._tap = tap
        self._weights = anchors() if earlier else {}
        self._earlier = earlier
        self._rng = np.random.default_rng(seed)
        self._sample: Sample | None = None
        self._examples = 0
        self._checksum = 0
        self._signature = functools.cache(self._sign)

    @property
    def has_rows(self) -> bool:
        """Whether any earlier task has rows of this model's features."""
        return any(task.features and self._is_ours(task.features) for task in self._earlier)

    def convert(self, classifier: Classifier) -> None:
        """Has the earlier tasks of this head rehearsed at the head too."""
        self._earlier = tuple(
            convert_task(task, self._tap, classifier, self._weights, self._rng)
            for task in self._earlier
        )

    def _is_ours(self, stored: StandIns) -> bool:
        """Whether some rows are of this model's features. Another head may have other ones."""
        return stored.origin == "features" and stored.place.entry == str(id(self._tap.body[-1]))

    def features(self, batch: Any) -> np.ndarray:
        return self._features(self._tap.entering(batch), {})

    def run(self, batch: Any) -> np.ndarray:
        """As `features`. A falling share of the batches also go to the teacher, for the drift."""
        entering = self._tap.entering(batch)
        after = self._features(entering, {})
        if self.has_rows and self._rng.random() * self._examples < DRIFT_EXAMPLES / 2:
            self._sample = self._sample or Sample(after.shape[1])
            self._sample.add(self._features(entering, self._weights), after)
        self._examples += len(after)
        return after

    def _features(self, entering: Any, weights: dict[int, Any]) -> np.ndarray:
        features = self._tap.compute_features(entering, weights)
        if not np.isfinite(features).all():
            raise ValueError(
                "The model's features hold NaN or infinity. Check the data, and whether training "
                "has diverged. The memory is unchanged."
            )
        return features

    def moved(self, workers: Workers) -> dict[str, Task]:
        """Returns the earlier tasks whose rows it has moved to today's features, by their names."""
        if self._sample is None:
            return {}
        drift = Drift(
            workers.from_chief(self._sample.before), workers.from_chief(self._sample.after)
        )
        moved = {}
        for task in self._earlier:
            if task.features and self._is_ours(task.features):
                rows = drift.follow(task.features, self._rng, is_held_out=False)
                task = dataclasses.replace(task, features=rows)
                # Rows that are left as they are no longer fit their checksum, as a check will say.
                if task.held_out and self._is_unchanged(task, task.held_out.place.width):
                    rows = drift.follow(task.held_out, self._rng, is_held_out=True)
                    task = self.signed(dataclasses.replace(task, held_out=rows))
                moved[task.name] = task
        return moved

    def _is_unchanged(self, task: Task, width: int) -> bool:
        """Whether the teacher still gives the features that a task's rows stand for."""
        return not signatures.differs(task, self._signature(True, width), self._tap.chain)

    def _sign(self, is_anchored: bool, width: int) -> signatures.Signature:
        weights = self._weights if is_anchored else {}
        return signatures.of_features(self._tap, weights, width)

    def signed(self, task: Task) -> Task:
        """Returns a record whose held-out rows are known to be of the model as it is now."""
        assert task.held_out is not None
        self._checksum = self._checksum or answers.checksum(self._tap.body)
        signature = self._signature(False, task.held_out.place.width)
        return dataclasses.replace(task, checksum=self._checksum, signature=signature)
