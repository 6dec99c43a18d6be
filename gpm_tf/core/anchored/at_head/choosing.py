"""Measures whether a task is to be rehearsed at the head, on its first examples."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.core import outputs
from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.anchored import answers, features, gaussians, objective
from gpm_tf.core.anchored.at_head.classifier import Classifier, learns_as_keras_does
from gpm_tf.core.anchored.at_head.taps import Tap, head_of
from gpm_tf.core.anchored.encoding import Encoding
from gpm_tf.core.anchored.entering import Entrance, NoStandIns
from gpm_tf.core.anchored.reservoir import Reservoir
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Arrays, Place
from gpm_tf.core.backend import backend
from gpm_tf.core.privacy.limits import MIN_HOLDERS


@dataclasses.dataclass(frozen=True)
class Candidate:
    """A model that could be rehearsed at its head.

    Attributes:
        classifier: The head, unless it keeps its classes by itself.
    """

    tap: Tap
    classifier: Classifier | None


def may_qualify(model: keras.Layer) -> bool:
    """Whether the model could be a `Candidate`, as far as that shows without any data."""
    chain = Chain(model)
    head = head_of(chain)
    if head is None or not takes_any_batch(model) or chain.layers() == [head]:
        return False
    if getattr(head, "keeps_its_classes", False):
        return True
    kinds = [output.kind for output in outputs.describe_graph(model)] or outputs.KINDS
    return learns_as_keras_does(model) and any(Classifier.of(head, kind) for kind in kinds)


def candidate(model: keras.Layer, batch: Any, given: outputs.Kinds) -> Candidate | None:
    """Proves on a batch that the model's one output is what its head makes of the features."""
    chain = Chain(model)
    head = head_of(chain)
    assert head is not None
    tap = Tap(chain, head)
    with backend.in_step():
        seen, results = tap.run(tap.entering(batch), {})
        if seen is None or len(seen.shape) != 2 or len(results) != 1:
            return None
        if getattr(head, "keeps_its_classes", False):
            return Candidate(tap, None)
        (output,) = outputs.describe(model, results[0], given)
        classifier = Classifier.of(head, output.kind)
        if classifier is None:
            return None
        expected = outputs.from_scores(classifier.scores(seen), classifier.kind)
        if not answers.agree(results, [expected], chain):
            return None
        return Candidate(tap, classifier)


def needs_head_rehearsal(
    candidate: Candidate, batches: Sequence[Any], share_of_data: float, is_first: bool
) -> bool:
    """Whether Gaussians describe the inputs in these batches badly, and their features could do.

    `share_of_data` is the part of the task that the batches are, or 0 if that is unknown.
    """
    tap = candidate.tap
    entrance = Entrance(tap.chain, tap.chain.entry())
    rng = np.random.default_rng(0)
    try:
        place, classes, arrays = _sample(candidate, entrance, batches, rng)
    except NoStandIns:
        return True
    sizes = np.bincount(classes)[classes]
    covered = np.mean(sizes >= MIN_HOLDERS * share_of_data)
    if len(classes) < MIN_HOLDERS or covered < objective.TUNING.covered:
        return False
    encoding = Encoding(place, arrays, lambda values: values, has_ids=False)
    # A class that is too small for moments of its own joins the largest one.
    classes = np.where(sizes >= 2 * MIN_HOLDERS, classes, np.bincount(classes).argmax())
    strata = [
        (np.flatnonzero(classes == label), np.mean(classes == label))
        for label in np.unique(classes)
    ]
    mixture = gaussians.fit(encoding.rows, encoding.gaps, encoding.columns, strata, rng)
    activations = features.Features(tap.chain, entrance.start, place)
    real = activations.of(encoding.decode(encoding.rows))
    made = activations.of(encoding.decode(mixture.draw(len(classes), rng)))
    if not any(activations.has_positions):
        return features.mismatch(real, made) > objective.TUNING.very_poor_if_dense
    bounds = np.full(len(real), objective.TUNING.very_poor)
    if is_first:
        bounds[np.flatnonzero(activations.has_positions)[1:]] = objective.TUNING.very_poor_at_first
    depths = zip(real, made, bounds, strict=True)
    return any(features.mismatch([wanted], [drawn]) > bound for wanted, drawn, bound in depths)


def _sample(
    candidate: Candidate, entrance: Entrance, batches: Sequence[Any], rng: np.random.Generator
) -> tuple[Place, np.ndarray, Arrays]:
    """Returns what enters the first stage that trains, and the class of each example."""
    reservoir = Reservoir(0, rng)
    place = None
    for batch in batches:
        batch_place, arrays = entrance.take(batch)
        place = batch_place.holding(place or batch_place)
        classes = np.zeros(len(arrays[0]), int)
        if classifier := candidate.classifier:
            with backend.in_step():
                seen, _ = candidate.tap.run(batch_place.nest(arrays), {})
                classes = classifier.decisions(classifier.scores(seen))
        reservoir.add(arrays, classes, place)
    assert place is not None
    classes, arrays = reservoir.sample(place)
    first = slice(features.MEASURED)
    return place, classes[first], tuple(array[first] for array in arrays)
