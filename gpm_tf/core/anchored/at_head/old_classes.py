"""What the old tasks ask of one `Dense` head: within a step, and when it is fitted again."""

from __future__ import annotations

from typing import Any

import numpy as np
from keras import ops

from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.at_head import refitting, rows
from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.anchored.at_head.converting import features_of, show_their_classes
from gpm_tf.core.anchored.at_head.recent import Recent
from gpm_tf.core.anchored.at_head.rows import Drift, Labelled
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.stand_ins import OutputKey, StandIns, apportion, interleave
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.anchored.teacher import NamedLayers
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor

# The steps take their rows from a buffer of this many.
BUFFER_ROWS = 2**11
# Each step takes this many.
STEP_ROWS = 2**7
# The drift is measured on at most this many of the new task's examples.
DRIFT_EXAMPLES = 2**10


class OldClasses:
    """Rehearses one head on the old tasks' rows of features. Call `fill` before it is used.

    Args:
        classifier: The head.
        key: The memory's name for its output.
        tap: On that head.
        layers: The memory's layers.

    Attributes:
        recent: The features of the task that is being learned.
    """

    def __init__(
        self, classifier: Classifier, key: OutputKey, tap: Tap, layers: NamedLayers
    ) -> None:
        self.classifier = classifier
        self.recent = Recent(classifier)
        self._key = key
        self._tap = tap
        self._layers = layers
        # The tasks that have trained this head, each with its weight.
        self._tasks: list[tuple[Task, float]] = []
        # A row has features, a class and a weight.
        self._buffer: Any = None

    @property
    def variables(self) -> list[Any]:
        return [self._buffer, *self.recent.variables]

    def fill(self, records: Tasks, weights: dict[str, float], in_refit: dict[str, float]) -> None:
        """See `Holding.fill`."""
        self._tasks = []
        sets = []
        for task in records:
            if any(answer.key == self._key and answer.trained for answer in task.answers):
                self._tasks.append((task, in_refit[task.name]))
                if task.features:
                    sets.append((task.features, weights[task.name] + 1e-30))
        buffer = np.zeros((BUFFER_ROWS, self.classifier.width + 2), np.float32)
        if sets:
            buffer = self._mix_rows(sets)
        if self._buffer is None:
            self._buffer = backend.variable(buffer, self.classifier.layer.kernel)
        else:
            self._buffer.assign(buffer)

    def _mix_rows(self, sets: list[tuple[StandIns, float]]) -> np.ndarray:
        """Returns the buffer's rows, of which each set has a part in proportion to its weight."""
        total = sum(weight for _, weight in sets)
        counts = apportion([weight for _, weight in sets], BUFFER_ROWS, np.random.default_rng(0))
        parts = []
        for (stored, _), count in zip(sets, counts, strict=True):
            labelled = Labelled.of(
                stored.take(np.arange(count) % len(stored)), self.classifier.width
            )
            parts.append(np.c_[labelled.features, labelled.labels, np.full(count, total)])
        return np.concatenate(parts, dtype=np.float32)[interleave(counts, counts)]

    def loss(self, step: Tensor) -> Tensor:
        """Returns the old tasks' weighted cross-entropy, on the rows of a step."""
        start = ops.cast(step % (BUFFER_ROWS // STEP_ROWS), "int32") * STEP_ROWS
        batch = backend.gather(self._buffer, start + ops.arange(STEP_ROWS, dtype="int32"))
        features = batch[:, :-2]
        labels = ops.cast(batch[:, -2], "int32")
        weights = batch[:, -1]
        logits = self.classifier.by_class(self.classifier.scores(features))
        is_label = labels[:, None] == ops.arange(self.classifier.classes, dtype="int32")
        return -ops.mean(weights * ops.sum(ops.where(is_label, ops.log_softmax(logits), 0), axis=1))

    def drift(self) -> Drift | None:
        """Returns how the features have moved, as the `recent` steps show."""
        groups = self.recent.by_class()
        return self._fit_drift(groups) if groups else None

    def _fit_drift(self, groups: dict[int, np.ndarray]) -> Drift:
        pairs = np.random.default_rng(0).permutation(np.concatenate(list(groups.values())))
        return Drift(*np.hsplit(pairs[:DRIFT_EXAMPLES], 2))

    def refit(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Returns the kernel and the bias that serve the old classes and the `recent` ones.

        It is `None` if some task has nothing to show for its classes, which would then be lost.
        """
        groups = self.recent.by_class()
        if not groups:
            return None
        rng = np.random.default_rng(0)
        width = self.classifier.width
        drift = self._fit_drift(groups)
        new = {label: group[:, width:] for label, group in groups.items()}
        parts = [(rows.draw(new, self.recent.shares, objective.TUNING.spread, rng), 1.0)]
        # Stand-ins with too few of each class to fit it. They only keep new classes off old inputs.
        sparse: list[tuple[Labelled, float]] = []
        for task, weight in self._tasks:
            sets = features_of(task, self._key, self._tap, self.classifier, self._layers)
            if task.features:
                sets.append(drift.move(task.features, rng))
            if not sets:
                return None
            weighted = [(labelled, weight) for labelled in sets]
            if task.features or show_their_classes(sets):
                parts += weighted
            else:
                sparse += weighted
        kernel, bias = self.classifier.weights()
        classes = np.unique(np.concatenate([labelled.labels for labelled, _ in parts])).tolist()
        if sparse and len(classes) < len(bias):
            share = _count_rows(parts) / _count_rows(sparse)
            parts += [(labelled, weight * share) for labelled, weight in sparse]
            kernel, bias = refitting.fit_some_classes(parts, classes, kernel, bias, rng)
        else:
            kernel, bias = refitting.fit_head(parts + sparse, len(bias), rng)
        return self.classifier.by_unit(kernel), self.classifier.by_unit(bias)


def _count_rows(parts: list[tuple[Labelled, float]]) -> int:
    return sum(len(labelled.labels) for labelled, _ in parts)
