"""Chooses how an update records a task, and gives each matrix's statistics. It changes nothing.

There are three routes. A pretrained backbone needs no data. A task that is rehearsed at the head
needs its features, and little else. Any other task takes one or more passes over its data.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.anchored.recorder import OwnInputs, Recorder
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.anchored.teacher import Anchors
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Workers
from gpm_tf.core.messages import warn
from gpm_tf.core.privacy.copies import Distinct
from gpm_tf.core.privacy.ids import Ids
from gpm_tf.core.privacy.limits import MIN_HOLDERS
from gpm_tf.core.recording import backbone, budget, own_inputs
from gpm_tf.core.recording.at_head import CURVATURE_RANK, AtHead
from gpm_tf.core.recording.batches import MAX_UNKNOWN_BATCHES, Batches, Data
from gpm_tf.core.recording.data_pass import GRADIENTS, DataPass
from gpm_tf.core.recording.survey import Survey, Target
from gpm_tf.core.subspace import Statistics

# A language model rehearses all of its own texts, so the curvature of the pull is measured on only
# this many batches of them.
OWN_BATCHES = 4
# A random sample of this many distinct examples gives the variance of a Gaussian input to within
# about 1%. It was not tuned.
ENOUGH_EXAMPLES = 2**16
# The sample for a wide matrix has this many examples for each of its inputs. It was not tuned.
EXAMPLES_PER_INPUT = 16


@dataclasses.dataclass(frozen=True)
class Recording:
    """The outcome of one pass over the data.

    Attributes:
        examples: How many were read, by all workers together.
        called: Ids of the layers that ran.
        tied: Ids of the weights that were also read outside their layer.
        input_spec: The structure, shapes and types of a batch.
        statistics: Yields each target of this pass that the data reached. A target's sums are
            released as it is yielded, so this can be read only once.
        task: What the task leaves to rehearse, with each layer named by its `id` as a string.
        obstacle: Why that has no stand-ins, if it should have some.
        moved: Earlier tasks whose rows have followed the features, by name, and likewise named.
    """

    examples: int
    called: frozenset[int]
    tied: frozenset[int]
    input_spec: Any
    statistics: Iterator[tuple[Target, Statistics]]
    task: Task = dataclasses.field(default_factory=lambda: Task(""))
    obstacle: str = ""
    moved: dict[str, Task] = dataclasses.field(default_factory=dict)


def record(
    survey: Survey, data: Data, statistics: bool, earlier: Tasks, anchors: Anchors
) -> Iterator[Recording]:
    """Yields one recording, or one for every few layers if RAM is short.

    Args:
        survey: What to record.
        data: The task's inputs, or `None` if the model is to do without.
        statistics: Whether the memory keeps what `drift` needs.
        earlier: The tasks so far, with each layer named by its `id` as a string.
        anchors: Returns the weights as they were after the last task.
    """
    workers = backend.workers(survey.model.weights[0])
    with _reporting_failure(workers):
        made = own_inputs.make(survey, has_data=data is not None)
        if data is None and made is None and backbone.is_backbone(survey, earlier):
            layers = frozenset(map(id, survey.layers))
            uniform = backbone.yield_statistics(survey)
            yield Recording(0, layers, frozenset(), None, uniform, backbone.make_task())
            return
        batches = _make_batches(survey, data, made)
        at_head = AtHead() if made else AtHead.plan(survey, batches, earlier, anchors, workers)
    conceals = survey.conceals and data is not None  # A model's own texts are nobody's.
    if at_head.recorder:
        yield _record_at_head(survey, batches, earlier, at_head, conceals)
    else:
        yield from _record_in_passes(
            survey, batches, statistics, earlier, made, at_head, conceals, workers
        )


def _record_in_passes(
    survey: Survey,
    batches: Batches,
    statistics: bool,
    earlier: Tasks,
    made: OwnInputs | None,
    at_head: AtHead,
    conceals: bool,
    workers: Workers,
) -> Iterator[Recording]:
    """Yields a recording for each pass. The first pass also makes what the task rehearses."""
    recorder = None
    if survey.rehearses:
        keep = survey.request.keep or 0
        seed = survey.request.seed
        recorder = Recorder(survey.model, earlier, keep, made, seed, draws=made is None)
    passes = [survey.targets]
    if not workers.several:
        passes = budget.plan_passes(survey.targets, statistics, batches)
    share = 1.0
    if conceals and not survey.request.steps and not workers.several:
        share = _choose_share(survey, batches)

    rehearsal: dict[str, Any] = {}  # The fields that all of the recordings share.
    for number, targets in enumerate(passes, 1):
        title = _title_pass(survey, number, len(passes))
        data_pass = DataPass(survey, targets, workers, conceals, share, warns=number == 1)
        with _reporting_failure(workers), backend.exact():
            data_pass.read(batches.inputs(title), batches.count, recorder)
        if number == 1:
            _warn_if_cut_short(batches)
        recording = _conclude(data_pass)
        if recorder is not None:
            ids = data_pass.lookups.ids() if conceals else Ids([], as_they_are=True)
            rehearsal["task"] = recorder.task(data_pass.answers, ids, workers)
            rehearsal["obstacle"] = recorder.obstacle
            if recorder.caution:
                warn(recorder.caution)
            recorder = None  # Later passes read the same examples.
        if at_head.follower and number == 1:
            rehearsal["moved"] = at_head.follower.moved(workers)
        yield dataclasses.replace(recording, **rehearsal)


def _make_batches(survey: Survey, data: Data, made: OwnInputs | None) -> Batches:
    """Returns the batches of the data or, if there is none, of the inputs that the model `made`."""
    request = survey.request
    steps = request.steps
    is_raw = data is not None
    if data is None:
        if made is None or request.keep:
            raise ValueError(
                "Pass the inputs of the task that the model has learned. Only a language model "
                'that takes text alone can do without, or under rule="anchored" an image '
                "classifier. There is then nothing to `keep`. Before the first task, that rule can "
                "also hold a pretrained backbone, without its head."
            )
        data = made.data
        if survey.rehearses and not steps and not survey.has_quantized:
            steps = OWN_BATCHES
    return Batches(survey.model, data, request.batch_size, steps, is_raw=is_raw)


def _record_at_head(
    survey: Survey, batches: Batches, earlier: Tasks, at_head: AtHead, conceals: bool
) -> Recording:
    """Records a task that is rehearsed at the head, in one process."""
    assert at_head.recorder is not None and at_head.follower is not None
    request = survey.request
    workers = Workers()
    measured = at_head.read(batches.inputs(_title_pass(survey, 1, 1)), bool(request.keep))
    _warn_if_cut_short(batches)
    at_head.hold_out(survey)
    if all(task.holds_features for task in earlier):
        survey.limit_rank(CURVATURE_RANK)
    recorder = Recorder(survey.model, earlier, request.keep or 0, None, request.seed, draws=False)
    data_pass = DataPass(survey, survey.targets, workers, conceals)
    with backend.exact():
        data_pass.read(iter(measured), max(len(measured), GRADIENTS), recorder)
    recording = _conclude(data_pass)
    task = recorder.task(data_pass.answers, Ids([], as_they_are=True), workers)
    task = at_head.recorder.into(task, earlier)
    if at_head.recorder.caution and not request.keep:
        warn(at_head.recorder.caution)
    return dataclasses.replace(
        recording,
        examples=at_head.recorder.examples,
        task=task,
        obstacle=f"no class has {MIN_HOLDERS} distinct examples. Record more, or use `keep=N`",
        moved=at_head.follower.moved(workers),
    )


def _title_pass(survey: Survey, number: int, count: int) -> str | None:
    """Returns the title of a pass's progress bar, or `None` if it shows none."""
    if not survey.request.verbose:
        return None
    if count > 1:
        return f"Recording, pass {number} of {count}"
    return "Recording"


def _conclude(data_pass: DataPass) -> Recording:
    data_pass.finish()
    return Recording(
        data_pass.examples + data_pass.dropped,
        data_pass.called,
        data_pass.tied,
        data_pass.input_spec,
        data_pass.yield_statistics(),
    )


def _warn_if_cut_short(batches: Batches) -> None:
    if batches.cut_short:
        warn(
            f"The data's length is unknown, and only its first {MAX_UNKNOWN_BATCHES:,} batches "
            "were recorded. Pass `steps` to read another number."
        )


def _choose_share(survey: Survey, batches: Batches) -> float:
    """Returns the share of the distinct examples that a recording must run the model on.

    The sample is from all of the data, since sorted data may keep a class for its end. That takes
    arrays, which cost little to read twice. Every example counts where the model may look ids up,
    as each protects a row of its own.
    """
    targets = survey.targets
    widest = max((target.site.dim for target in targets), default=0)
    enough = max(ENOUGH_EXAMPLES, EXAMPLES_PER_INPUT * widest)
    has_tables = any(
        target.site.lookup or (target.loose and target.site.dim > 1) for target in targets
    )
    if has_tables or batches.examples < 2 * enough or not takes_any_batch(survey.model):
        return 1.0
    return enough / max(enough, Distinct(batches.inputs()).count())


@contextlib.contextmanager
def _reporting_failure(workers: Workers) -> Iterator[None]:
    """Reports a failure to the other workers, who would wait for ever in `DataPass.finish`."""
    try:
        yield
    except BaseException:
        workers.sum([1.0, 0.0])
        raise
