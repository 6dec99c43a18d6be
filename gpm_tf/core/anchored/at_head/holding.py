"""The extra loss of a step, for tasks that are rehearsed at the head."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.at_head.classifier import Classifier, learns_as_keras_does
from gpm_tf.core.anchored.at_head.old_classes import OldClasses
from gpm_tf.core.anchored.at_head.recent import Addition
from gpm_tf.core.anchored.at_head.taps import Seen, Tap, head_of
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Tasks, answers_of, features_for
from gpm_tf.core.anchored.teacher import Anchors, Held, NamedLayers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor


@dataclasses.dataclass(frozen=True)
class Terms:
    """What one step adds to its loss.

    Attributes:
        rehearsal: Is to be multiplied by the scale of the user's loss.
        correction: Has that scale already.
        addition: What the step has seen of the new classes.
    """

    rehearsal: Tensor
    correction: Tensor = 0.0
    addition: Addition | None = None


class Holding:
    """Holds a model's features on the new inputs, and rehearses its head. Call `fill` next.

    Args:
        tap: On the model's head.
        anchors: Gives the teacher's weights.
        old_classes: Those of the head, if any task has rows for it.
    """

    def __init__(self, tap: Tap, anchors: Anchors, old_classes: OldClasses | None) -> None:
        self.tap = tap
        self.old_classes = old_classes
        self._anchors = anchors
        self._weight: Any = None
        self._scarcity = backend.schedule(np.ones(1, np.float32), tap.chain.model.weights[0])

    @classmethod
    def of(
        cls,
        model: keras.Layer,
        records: Tasks,
        held: Sequence[Held],
        layers: NamedLayers,
        anchors: Anchors,
    ) -> Holding | None:
        """Returns `None` if no task holds features, or if the model has no head."""
        if not any(task.holds_features for task in records):
            return None
        chain = Chain(model)
        head = head_of(chain)
        if head is None:
            return None
        tap = Tap(chain, head)
        for output in held:
            key = output.answer.key
            widths = [rows.place.width for rows in features_for(records, key)]
            is_held = any(task.holds_features and key in answers_of((task,)) for task in records)
            if is_held and layers[output.answer.head][0] is head:
                classifier = Classifier.of(head, output.answer.kind)
                if classifier and max(widths, default=0) <= classifier.width:
                    return cls(tap, anchors, OldClasses(classifier, key, tap, layers))
        return cls(tap, anchors, None)

    @property
    def variables(self) -> list[Any]:
        variables = [self._weight, self._scarcity]
        if self.old_classes:
            variables += self.old_classes.variables
        return variables

    @property
    def scarcity(self) -> Tensor:
        """See `objective.scarcity`."""
        return backend.read(self._scarcity)[0]

    def expect(self, examples: float) -> None:
        """Takes note of how many examples the new task has."""
        self._scarcity.assign(np.array([objective.scarcity(examples)], np.float32))

    def fill(self, records: Tasks, weights: dict[str, float], in_refit: dict[str, float]) -> None:
        """Takes in the tasks' rows, and by name their weights in a step and in a refit."""
        has_backbone = any(task.is_pretrained for task in records)
        hold = objective.TUNING.backbone_hold if has_backbone else objective.TUNING.hold
        total = sum(weights[task.name] for task in records if task.holds_features)
        weight = np.array([hold * total], np.float32)
        if self._weight is None:  # Within a replica's step, an assignment would miss the others.
            self._weight = backend.variable(weight, self.tap.chain.model.weights[0])
        else:
            self._weight.assign(weight)
        if self.old_classes:
            self.old_classes.fill(records, weights, in_refit)

    def in_a_loop(self, x: Any, step: Tensor) -> Terms | None:
        """Returns the terms for a step that is not Keras' own, which takes one more pass."""
        if x is None:
            return None
        entering = self.tap.entering(x)
        features, _ = self.tap.run(entering, {})
        if features is None:
            return None
        return Terms(self._rehearsal(features, self._teacher_features(entering), step))

    def in_fit(self, x: Any, batch: tuple[Any, ...], step: Tensor) -> Terms | None:
        """Likewise for Keras' loss of a `batch` of labels, outputs and sample weights.

        It must be called just after the forward pass.
        """
        seen = self.tap.latest()
        if seen is None or not learns_as_keras_does(self.tap.chain.model):
            return self.in_a_loop(x, step)
        before = self._teacher_features(seen.entering or self.tap.entering(x))
        rehearsal = self._rehearsal(seen.features, before, step)
        y, predictions, sample_weights = batch
        if self.old_classes is None or y is None or len(tree.flatten(predictions)) > 1:
            return Terms(rehearsal)
        labels = self.old_classes.classifier.labels(y)
        weights = ops.ones(ops.shape(labels))
        given = next(iter(tree.flatten(sample_weights)), None)
        if given is not None:
            weights *= ops.reshape(ops.cast(given, "float32"), [-1])
        addition = self.old_classes.recent.addition(before, seen.features, labels, weights)
        return Terms(rehearsal, self._correction(seen, batch, addition.tallies[1]), addition)

    def remember(self, addition: Addition) -> None:
        assert self.old_classes is not None
        with backend.in_step():
            self.old_classes.recent.add(addition)

    def _teacher_features(self, entering: Any) -> Tensor:
        """Returns the teacher's features."""
        with backend.in_step():
            features, _ = self.tap.run(
                tree.map_structure(ops.stop_gradient, entering), self._anchors()
            )
        return ops.stop_gradient(features)

    def _rehearsal(self, features: Tensor, before: Tensor, step: Tensor) -> Tensor:
        weight = backend.read(self._weight)[0] * self.scarcity
        term = weight * objective.feature_change(features, before)
        if self.old_classes:
            term += self.old_classes.loss(step)
        return term

    def _correction(self, seen: Seen, batch: tuple[Any, ...], shares: Tensor) -> Tensor:
        """Turns the gradient of the user's loss into two others.

        The body learns only to tell the new task's classes apart: its loss has the logarithm of
        their shares added to the scores (logit adjustment; Menon and others, 2021). Otherwise it
        would push all features away from the absent classes. The head also learns by the plain
        loss, on features that pass no gradient back.
        """
        assert self.old_classes is not None
        classifier = self.old_classes.classifier
        y, predictions, sample_weights = batch
        loss = internals.loss_function(self.tap.chain.model)

        def loss_of(scores: Tensor) -> Tensor:
            values = outputs.from_scores(scores, classifier.kind)
            if classifier.kind == "probabilities":
                values = outputs.lift_clipped_probabilities(values)
            return loss(y, tree.pack_sequence_as(predictions, [values]), sample_weights)

        offsets = classifier.by_unit(ops.log(shares / (ops.sum(shares) + 1e-30) + 1e-9))
        # The scope keeps these calls out of the losses that `fit` logs.
        with internals.stateless_scope(internals.scope_values()):
            for_body = loss_of(classifier.scores(seen.head_input) + offsets)
            for_head = loss_of(classifier.scores(ops.stop_gradient(seen.head_input)))
            return for_body + for_head - loss(y, predictions, sample_weights)
