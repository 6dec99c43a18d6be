"""Fits a merged classifier's head to the rows of all tasks that are rehearsed at the head."""

from __future__ import annotations

import collections
from collections.abc import Iterator

import keras
import numpy as np

from gpm_tf.core.anchored.at_head import refitting
from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.anchored.at_head.converting import features_of
from gpm_tf.core.anchored.at_head.rows import Labelled
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Task
from gpm_tf.core.merging.sources import Source


def refit_heads(merged: keras.Model, sources: list[Source]) -> None:
    """Refits each head that several models share. One that a single model has stays as it is."""
    if not any(source.holds_features for source in sources):
        return
    weighted_rows: dict[Classifier, list[tuple[Labelled, float]]] = collections.defaultdict(list)
    owners: dict[Classifier, set[Source]] = collections.defaultdict(set)
    for source in sources:
        for task in source.live.tasks:
            for classifier, sets in _rows_by_head(merged, source, task):
                weighted_rows[classifier] += [(rows, source.shares[task.name]) for rows in sets]
                owners[classifier].add(source)
    for classifier, weighted in weighted_rows.items():
        if len(owners[classifier]) > 1:
            fitted = refitting.fit_head(weighted, classifier.classes, np.random.default_rng(0))
            classifier.layer.set_weights([classifier.by_unit(values) for values in fitted])


def _rows_by_head(
    merged: keras.Model, source: Source, task: Task
) -> Iterator[tuple[Classifier, list[Labelled]]]:
    """Yields each merged classifier that a task has used, with the task's rows of features."""
    layers = {name: (source.twins[id(layer)], None) for name, layer in source.named.items()}
    for answer in task.answers:
        head, _ = layers[answer.head]
        classifier = Classifier.of(head, answer.kind)
        if classifier is None:
            continue
        sets = features_of(task, answer.key, Tap(Chain(merged), head), classifier, layers)
        if task.features:
            sets.append(Labelled.of(task.features, classifier.width))
        yield classifier, sets
