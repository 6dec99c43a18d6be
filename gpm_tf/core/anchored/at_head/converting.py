"""Turns a task's stand-ins for inputs into rows of features."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.at_head import rows
from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.anchored.at_head.rows import Labelled
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.stand_ins import OutputKey
from gpm_tf.core.anchored.tasks import Task
from gpm_tf.core.anchored.teacher import NamedLayers
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.privacy.limits import MIN_HOLDERS


def features_of(
    task: Task,
    key: OutputKey,
    tap: Tap,
    classifier: Classifier,
    layers: NamedLayers,
    weights: dict[int, Tensor] | None = None,
) -> list[Labelled]:
    """Returns the features of a task's stand-ins under `weights`, with the task's own answers.

    Each set gives as many rows as the task would have drawn.
    """
    classes = max(1, *(len(answer.classes) for answer in task.answers))
    parts = []
    for stored in task.stand_ins:
        start = tap.chain.start_for(stored.place, layers.get(stored.place.entry, (None,))[0])
        if start is None or key not in (stored.scores or ()):
            continue
        stored = stored.take(np.arange(min(len(stored), objective.TUNING.rows_per_class * classes)))
        labels = classifier.decisions((stored.scores or {})[key])
        for batch in stored.place.batches(tap.chain.model, len(stored)):
            with backend.in_step():
                features, _ = tap.run(stored.place.nest(stored.values(batch)), weights or {}, start)
            parts.append(Labelled(backend.to_numpy(features), labels[batch]))
    return parts


def show_their_classes(parts: list[Labelled]) -> bool:
    """Whether most rows share their class with enough others.

    A few hundred images of a thousand classes do not. A head that is fitted to them alone would
    lose the other classes.
    """
    if not parts:
        return False
    labels = np.concatenate([part.labels for part in parts])
    return bool(np.mean(np.bincount(labels)[labels] >= MIN_HOLDERS) >= objective.TUNING.covered)


def convert_task(
    task: Task,
    tap: Tap,
    classifier: Classifier,
    anchors: dict[int, Tensor],
    rng: np.random.Generator,
) -> Task:
    """Returns a task, whose layers are named by their ids, as if it had been recorded at the head.

    A network may learn to tell stand-ins from real inputs, and they then stop serving. The anchor
    could not yet, so its features for them are still like the real ones. Kept inputs stay.
    """
    key = str(id(tap.head)), 0
    if task.holds_features or [answer.key for answer in task.answers] != [key]:
        return task
    layers = {str(id(layer)): (layer, None) for layer in tap.chain.layers()}
    parts = features_of(task, key, tap, classifier, layers, anchors)
    if not show_their_classes(parts):
        return task
    features = np.concatenate([part.features for part in parts])
    labels = np.concatenate([part.labels for part in parts])
    counts = np.bincount(labels)
    large_classes = np.flatnonzero(counts >= MIN_HOLDERS).tolist()
    groups = {label: features[labels == label] for label in large_classes}
    drawn = rows.draw(groups, counts, objective.TUNING.spread, rng)
    return dataclasses.replace(
        task,
        stand_ins=tuple(stored for stored in task.stand_ins if stored.origin == "kept"),
        held_out=None,
        holds_features=True,
        features=drawn.stored(str(id(tap.body[-1])), key),
        pull_share=objective.TUNING.head_pull,
    )
