"""Fits a merged classifier's head to the rows of all tasks that are rehearsed at the head."""

from __future__ import annotations

import collections

import keras
import numpy as np

from gpm_tf.core.anchored.at_head import refitting
from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.anchored.at_head.converting import features_of
from gpm_tf.core.anchored.at_head.rows import Labelled
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.merging.sources import Source


def refit_heads(merged: keras.Model, sources: list[Source]) -> None:
    """A head that only one model has stays as it is."""
    parts = collections.defaultdict[Classifier, list[tuple[Labelled, float]]](list)
    owners = collections.defaultdict[Classifier, set[Source]](set)
    if not any(source.holds_features for source in sources):
        return
    for source in sources:
        layers = {name: (source.twins[id(layer)], None) for name, layer in source.named.items()}
        for task in source.live.tasks:
            for answer in task.answers:
                head = layers[answer.head][0]
                if (classifier := Classifier.of(head, answer.kind)) is None:
                    continue
                sets = features_of(task, answer.key, Tap(Chain(merged), head), classifier, layers)
                if task.features:
                    sets.append(Labelled.of(task.features, classifier.width))
                parts[classifier] += [(rows, source.shares[task.name]) for rows in sets]
                owners[classifier].add(source)
    for classifier, weighted in parts.items():
        if len(owners[classifier]) > 1:
            fitted = refitting.fit_head(weighted, classifier.classes, np.random.default_rng(0))
            classifier.layer.set_weights([classifier.by_unit(values) for values in fitted])
