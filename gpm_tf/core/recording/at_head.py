"""The part of a recording that concerns tasks which are rehearsed at the head."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from keras import tree

from gpm_tf.core.anchored.at_head import choosing
from gpm_tf.core.anchored.at_head.following import Follower
from gpm_tf.core.anchored.at_head.recorder import FeatureRecorder
from gpm_tf.core.anchored.at_head.taps import Tap, head_of
from gpm_tf.core.anchored.reservoir import MAX_EXAMPLES
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Tasks
from gpm_tf.core.anchored.teacher import Anchors
from gpm_tf.core.backend.base import Workers
from gpm_tf.core.privacy.copies import has_rows
from gpm_tf.core.recording.batches import Batches, size_of, take
from gpm_tf.core.recording.survey import Survey

# The pull adds next to nothing to such a task, and only guards a loop that does not rehearse. So
# its curvature is measured on this many examples.
CURVATURE_EXAMPLES = 16
# It has this many eigenvectors.
CURVATURE_RANK = 4


@dataclasses.dataclass(frozen=True)
class AtHead:
    """What an update does at the head.

    Attributes:
        follower: Moves earlier tasks' rows along with the features.
        recorder: Is there if this task is rehearsed at the head too.
    """

    follower: Follower | None = None
    recorder: FeatureRecorder | None = None

    @classmethod
    def of(
        cls, survey: Survey, batches: Batches, earlier: Tasks, anchors: Anchors, workers: Workers
    ) -> AtHead:
        """Once a memory holds features, it goes on doing so wherever it can."""
        model = survey.model
        seed = survey.request.seed
        is_plain = not workers.several and not any(t.site.quantized for t in survey.targets)
        may_qualify = survey.rehearses and is_plain and choosing.may_qualify(model)
        candidate = None
        if may_qualify and (first := batches.leading(1)):
            candidate = choosing.candidate(model, first[0], survey.request.outputs)
        if candidate and not any(task.holds_features for task in earlier):
            first = batches.leading(choosing.EXAMPLES)
            is_all = sum(map(size_of, first)) < choosing.EXAMPLES
            share = 1.0 if is_all else len(first) / (batches.count or float("inf"))
            if not choosing.needs_it(candidate, first, share, is_first=not earlier):
                candidate = None
        if candidate:
            follower = Follower(candidate.tap, earlier, anchors, seed)
            if candidate.classifier:
                follower.convert(candidate.classifier)
            return cls(
                follower, FeatureRecorder(follower, candidate.tap, candidate.classifier, seed)
            )

        chain = Chain(model)
        head = head_of(chain)
        if head is None or not survey.rule.needs_errors or not any(t.features for t in earlier):
            return cls()
        follower = Follower(Tap(chain, head), earlier, anchors, seed)
        for batch in batches.leading(choosing.EXAMPLES) if follower.has_rows else ():
            follower.run(batch)
        return cls(follower)

    def read(self, batches: Iterator[Any], needs_all: bool) -> list[Any]:
        """Gives all batches to the recorder. Returns those on which the curvature is measured."""
        assert self.recorder is not None
        measured = []
        for batch in batches:
            room = CURVATURE_EXAMPLES - self.recorder.examples
            if needs_all or (room > 0 and not has_rows(batch)):
                measured.append(batch)
            elif room > 0:
                rows = slice(min(room, size_of(batch)))
                measured.append(tree.map_structure(lambda leaf, r=rows: take(leaf, r), batch))
            self.recorder.add(batch)
        return measured

    def hold_out(self, survey: Survey) -> None:
        """Gives the recorder the validation data, if there is any. It may be endless."""
        assert self.recorder is not None
        request = survey.request
        if request.validation is None:
            return
        batches = Batches(
            survey.model, request.validation, request.batch_size, MAX_EXAMPLES, small=True
        )
        examples = 0
        for batch in batches.inputs():
            self.recorder.hold_out(batch)
            examples += size_of(batch)
            if examples >= MAX_EXAMPLES:
                break
