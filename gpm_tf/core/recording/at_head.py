"""The part of a recording that concerns tasks which are rehearsed at the head."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import Any

from gpm_tf.core.anchored import features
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
from gpm_tf.core.recording.batches import Batches, size_of, slice_batch
from gpm_tf.core.recording.survey import Survey

# For a task that is rehearsed at the head, the pull towards the old weights adds next to nothing,
# and only guards a loop that does not rehearse. So its curvature is measured on this many examples.
CURVATURE_EXAMPLES = 16
# Each Kronecker factor of that curvature keeps this many eigenvectors.
CURVATURE_RANK = 4


@dataclasses.dataclass(frozen=True)
class AtHead:
    """What an update does at the head.

    Attributes:
        follower: Moves earlier tasks' rows along with the features.
        recorder: Collects this task's features, if it is rehearsed at the head too.
    """

    follower: Follower | None = None
    recorder: FeatureRecorder | None = None

    @classmethod
    def plan(
        cls, survey: Survey, batches: Batches, earlier: Tasks, anchors: Anchors, workers: Workers
    ) -> AtHead:
        """Decides whether to rehearse the task at the head, and whether earlier rows must move."""
        seed = survey.request.seed
        candidate = _find_candidate(survey, batches, earlier, workers)
        if candidate:
            follower = Follower(candidate.tap, earlier, anchors, seed)
            if candidate.classifier:
                follower.convert(candidate.classifier)
            return cls(
                follower, FeatureRecorder(follower, candidate.tap, candidate.classifier, seed)
            )

        chain = Chain(survey.model)
        head = head_of(chain)
        if (
            head is None
            or not survey.rule.needs_errors
            or not any(task.features for task in earlier)
        ):
            return cls()
        follower = Follower(Tap(chain, head), earlier, anchors, seed)
        if follower.has_rows:
            for batch in batches.leading(features.MEASURED):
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
                measured.append(slice_batch(batch, slice(min(room, size_of(batch)))))
            self.recorder.add(batch)
        return measured

    def hold_out(self, survey: Survey) -> None:
        """Gives the recorder the validation data, if there is any. It may be endless."""
        assert self.recorder is not None
        request = survey.request
        if request.validation is None:
            return
        batches = Batches(survey.model, request.validation, request.batch_size, MAX_EXAMPLES)
        examples = 0
        for batch in batches.inputs():
            self.recorder.hold_out(batch)
            examples += size_of(batch)
            if examples >= MAX_EXAMPLES:
                break


def _find_candidate(
    survey: Survey, batches: Batches, earlier: Tasks, workers: Workers
) -> choosing.Candidate | None:
    """Returns the head at which to rehearse the task, if the task allows that and needs it.

    Once a memory holds features, it goes on doing so wherever it can.
    """
    is_plain = not workers.several and not survey.has_quantized
    if not (survey.rehearses and is_plain and choosing.may_qualify(survey.model)):
        return None
    leading = batches.leading(1)
    if not leading:
        return None
    candidate = choosing.candidate(survey.model, leading[0], survey.request.outputs)
    if not candidate or any(task.holds_features for task in earlier):
        return candidate
    leading = batches.leading(features.MEASURED)
    share = 1.0  # Of the data, that the leading batches are.
    if sum(map(size_of, leading)) >= features.MEASURED:
        share = len(leading) / (batches.count or float("inf"))
    if choosing.needs_head_rehearsal(candidate, leading, share, is_first=not earlier):
        return candidate
    return None
