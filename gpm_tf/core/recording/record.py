"""Record: runs a model over data, and gives each matrix's statistics. It changes nothing."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.adapters.layers import is_stateful, takes_any_batch
from gpm_tf.core.adapters.lora import trains_factors_alone
from gpm_tf.core.anchored.recorder import Recorder
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Answer, Task, Tasks
from gpm_tf.core.anchored.teacher import Anchors
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor, Workers
from gpm_tf.core.messages import listed, warn
from gpm_tf.core.privacy import tokens
from gpm_tf.core.privacy.concealing import concealed
from gpm_tf.core.privacy.copies import Distinct, marked_examples
from gpm_tf.core.privacy.ids import Ids
from gpm_tf.core.privacy.limits import MIN_HOLDERS
from gpm_tf.core.recording import backbone, budget, own_inputs
from gpm_tf.core.recording.at_head import CURVATURE_RANK, AtHead
from gpm_tf.core.recording.batches import MAX_UNKNOWN_BATCHES, Batches, Data, size_of
from gpm_tf.core.recording.capture import Capture
from gpm_tf.core.recording.lookups import Lookups
from gpm_tf.core.recording.sifting import Sieve
from gpm_tf.core.recording.sums import GradientSum, InputSums, Summed, too_large
from gpm_tf.core.recording.survey import Survey, Target
from gpm_tf.core.subspace import Moment, Statistics, TooLargeError

# Each draw of errors gives one gradient to learn from, at each position that an example has. If the
# batches are too few to give this many, each draws several times, up to this many.
GRADIENTS, MAX_DRAWS = 16, 8
# A language model rehearses all of its own texts, so the pull is measured on only so many batches.
# Under LoRA the pull matters little, and fewer do.
OWN_BATCHES, OWN_BATCHES_UNDER_LORA = 8, 4
# A random sample of this many distinct examples gives the variance of a Gaussian input to within
# about 1%. A wide matrix takes this many for each of its inputs. Neither was tuned.
ENOUGH_EXAMPLES, EXAMPLES_PER_INPUT = 2**16, 16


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
    """Yields one recording, or one for every few layers if RAM is short. See `Recorder`."""
    request, workers = survey.request, backend.workers(survey.model.weights[0])
    with _telling_others(workers):
        made = own_inputs.make(survey, has_data=data is not None)
        if data is None and made is None and backbone.is_backbone(survey, earlier):
            layers = frozenset(map(id, survey.layers))
            yield Recording(
                0, layers, frozenset(), None, backbone.statistics(survey), backbone.task()
            )
            return
        if data is None and (made is None or request.keep):
            raise ValueError(
                "Pass the inputs of the task that the model has learned. Only a language model "
                'that takes text alone can do without, or under rule="anchored" an image '
                "classifier. There is then nothing to `keep`. Before the first task, that rule can "
                "also hold a pretrained backbone, without its head."
            )
        steps = request.steps
        if data is None and survey.rehearses and not any(t.site.quantized for t in survey.targets):
            lora = trains_factors_alone(survey.model)
            steps = steps or (OWN_BATCHES_UNDER_LORA if lora else OWN_BATCHES)
        conceals = survey.conceals and data is not None  # A model's own texts are nobody's.
        is_raw = data is not None
        if made and data is None:
            data = made.data
        small = survey.rule.needs_errors
        batches = Batches(survey.model, data, request.batch_size, steps, small=small, is_raw=is_raw)
        at_head = AtHead() if made else AtHead.of(survey, batches, earlier, anchors, workers)
    if at_head.recorder:
        yield _at_head(survey, batches, earlier, at_head, conceals)
        return
    sample = None
    rehearsed: dict[str, Any] = {}
    if survey.rehearses:
        keep = request.keep or 0
        sample = Recorder(survey.model, earlier, keep, made, request.seed, draws=made is None)
    passes = [survey.targets]
    if not workers.several:
        passes = budget.passes(survey.targets, statistics, batches)
    share = _needed_share(survey, batches) if conceals and not (steps or workers.several) else 1.0
    for number, targets in enumerate(passes, 1):
        title = "Recording" + (f", pass {number} of {len(passes)}" if passes[1:] else "")
        one = _Pass(survey, targets, workers, conceals, share, announces=number == 1)
        with _telling_others(workers), backend.exact():
            one.read(batches.inputs(title if request.verbose else None), batches.count, sample)
        if number == 1:
            _warn_if_cut_short(batches)
        outcome = one.outcome()
        if sample is not None:
            ids = one.lookups.ids() if conceals else Ids([], as_they_are=True)
            task = sample.task(one.answers, ids, workers)
            if sample.caution:
                warn(sample.caution)
            rehearsed = {"task": task, "obstacle": sample.obstacle}
            sample = None
        if at_head.follower and number == 1:
            rehearsed["moved"] = at_head.follower.moved(workers)
        yield dataclasses.replace(outcome, **rehearsed)


def _at_head(
    survey: Survey, batches: Batches, earlier: Tasks, at_head: AtHead, conceals: bool
) -> Recording:
    """Records a task that is rehearsed at the head, in one process."""
    assert at_head.recorder is not None and at_head.follower is not None
    request = survey.request
    workers = Workers()
    measured = at_head.read(batches.inputs("Recording" * request.verbose), bool(request.keep))
    _warn_if_cut_short(batches)
    at_head.hold_out(survey)
    if all(task.holds_features for task in earlier):
        survey.limit_rank(CURVATURE_RANK)
    sample = Recorder(survey.model, earlier, request.keep or 0, None, request.seed, draws=False)
    one = _Pass(survey, survey.targets, workers, conceals, 1.0, announces=True)
    with backend.exact():
        one.read(iter(measured), max(len(measured), GRADIENTS), sample)
    outcome = one.outcome()
    task = sample.task(one.answers, Ids([], as_they_are=True), workers)
    task = at_head.recorder.into(task, earlier)
    if at_head.recorder.caution and not request.keep:
        warn(at_head.recorder.caution)
    return dataclasses.replace(
        outcome,
        examples=at_head.recorder.examples,
        task=task,
        obstacle=f"no class has {MIN_HOLDERS} distinct examples. Record more, or use `keep=N`",
        moved=at_head.follower.moved(workers),
    )


def _warn_if_cut_short(batches: Batches) -> None:
    if batches.cut_short:
        warn(
            f"The data's length is unknown, and only its first {MAX_UNKNOWN_BATCHES:,} batches "
            "were recorded. Pass `steps` to read another number."
        )


def _needed_share(survey: Survey, batches: Batches) -> float:
    """Returns the share of the distinct examples that a recording must run the model on.

    The sample is from all of the data, since sorted data may keep a class for its end. That takes
    arrays, which cost little to read twice. Every example counts where the model may look ids up,
    as each protects a row of its own.
    """
    targets = survey.targets
    enough = max([ENOUGH_EXAMPLES, *(EXAMPLES_PER_INPUT * one.site.dim for one in targets)])
    tables = any(one.site.lookup or (one.loose and one.site.dim > 1) for one in targets)
    if tables or batches.examples < 2 * enough or not takes_any_batch(survey.model):
        return 1.0
    return enough / max(enough, Distinct(batches.inputs()).count())


@contextlib.contextmanager
def _telling_others(workers: Workers) -> Iterator[None]:
    """Reports a failure to the other workers, who would wait for ever."""
    try:
        yield
    except BaseException:
        workers.sum([1.0, 0.0])
        raise


class _Pass:
    """One reading of a `share` of the data, for some of the targets."""

    def __init__(
        self,
        survey: Survey,
        targets: list[Target],
        workers: Workers,
        conceals: bool,
        share: float,
        announces: bool,
    ) -> None:
        self._survey, self._targets, self._workers = survey, targets, workers
        self._rng, self._announces = np.random.default_rng(survey.request.seed), announces
        self._inputs = InputSums(targets, survey.request, not workers.several, conceals)
        self._conceals = conceals
        self._share = share
        self.lookups = Lookups(survey.model if conceals else None, survey.request.seed)
        anchored = [t for t in targets if survey.rule.needs_errors and not t.site.quantized]
        self._gradients = {target: GradientSum(target, self._rng) for target in anchored}
        self._weights = {
            id(p.variable): p.variable for target in anchored for p in target.site.parts
        }
        self._capture = Capture(survey.model, self._inputs.layers)
        self._sieve = Sieve(self.lookups, self._capture.quietly, survey.request.seed)
        self._outputs: list[outputs.Output] | None = None
        self._examples = self._dropped = 0
        self._input_spec: Any = None
        self._chain = Chain(survey.model)
        self.answers: dict[int, Answer] = {}  # By the output's number.

    def read(self, batches: Iterator[Any], count: int | None, sample: Recorder | None) -> None:
        """Reads the batches, whose `count` may be unknown."""
        distinct = Distinct(batches, self._share, self._survey.request.seed)
        if self._conceals:
            batches = self._sifted(distinct)
        with self.lookups.hooks(), self._capture.hooks():
            for number, batch in enumerate(batches, 1):
                self.lookups.next_batch()
                if not self._examples and all(map(ops.is_tensor, tree.flatten(batch))):
                    self._input_spec = tree.map_structure(
                        lambda x: keras.KerasTensor([None, *x.shape[1:]], x.dtype), batch
                    )
                results = self._read(batch, math.ceil(self._share * count) if count else 2 * number)
                if sample is not None:
                    with self._capture.muted():
                        undisguised = self.lookups.as_they_are if self.lookups else None
                        sample.add(batch, results, self.answers, undisguised)
                self._examples += size_of(batch)
        self._dropped = distinct.examples - self._examples if self._conceals else 0

    def _sifted(self, distinct: Distinct) -> Iterator[Any]:
        """Returns the batches without what would give an example away."""
        if is_stateful(self._survey.model):
            # Each row goes on in the next batch, so none can be dropped.
            return (batch for batch, _ in self._sieve.sift(distinct))
        marked = self._sieve.sift((batch, marks) for batch, marks in distinct if marks.any())
        return marked_examples(marked, whole=not takes_any_batch(self._survey.model))

    def _read(self, batch: Any, batches: int) -> Any:
        """Adds a batch to the sums, and returns the model's outputs for it."""
        weights, found = list(self._weights.values()), None
        scored: list[tuple[Tensor, str, float, np.ndarray | None]] = []

        def run(values: list[Tensor]) -> list[Tensor]:
            nonlocal found
            found = self._capture.run(batch, list(zip(weights, values, strict=True)))
            scored.extend(self._scores(found) if weights else [])
            return [scores for scores, *_ in scored]

        pullback = backend.differentiate(run, weights)
        rows = self._inputs.add(self._capture.calls(batch, found), self._examples, size_of(batch))
        if not scored:
            return found
        positions = max(math.prod(scores.shape[:-1] or scores.shape) for scores, *_ in scored)
        draws = min(MAX_DRAWS, math.ceil(GRADIENTS * size_of(batch) / max(1, positions * batches)))
        for _ in range(draws):
            errors = [outputs.errors(*arguments, self._rng) for arguments in scored]
            gradients = dict(zip(self._weights, pullback(errors), strict=True))
            for target, total in self._gradients.items():
                if (matrix := _matrix(target, gradients)) is not None:
                    total.add(matrix, 1 / draws, rows.get(target, positions))
        return found

    def _scores(self, found: Any) -> list[tuple[Tensor, str, float, np.ndarray | None]]:
        """Returns the arguments of `outputs.errors` for each output that has a gradient."""
        pairs = [pair for pair in enumerate(tree.flatten(found)) if outputs.is_scored(pair[1])]
        if self._outputs is None:
            model, given = self._survey.model, self._survey.request.outputs
            self._outputs = outputs.describe(model, found, given)
            unknown = [f"'{self._outputs[i].name}'" for i, _ in pairs if not self._outputs[i].kind]
            if unknown and self._announces:
                warn(
                    f"Neither a compiled loss nor an activation tells what the output "
                    f"{listed(unknown)} is, so it is protected as a regression. Compile the model "
                    f"with its loss, or pass `outputs=` as one of {outputs.KINDS}."
                )
        scored, self.answers = [], {}
        heads = self._chain.heads(len(self._outputs))
        for index, value in pairs:
            kind, weight = self._outputs[index].kind or "regression", self._outputs[index].weight
            width = self._chain.width(index)
            if index < len(heads) and heads[index] is not None:
                head, position = str(id(heads[index])), heads[:index].count(heads[index])
                width = width if width == value.shape[-1] else None
                trained = self._outputs[index].trained
                self.answers[index] = Answer(head, position, kind, weight, width, trained)
            mask = self._capture.mask_of_output(value, index)
            scored.append((outputs.scores(value, kind), kind, weight, mask))
        return scored

    def outcome(self) -> Recording:
        """Agrees on the outcome with the other workers."""
        failed, examples = self._workers.sum([0.0, self._examples])
        if failed:
            raise ValueError("The memory update failed on another worker. The memory is unchanged.")
        if not examples:
            raise ValueError("The data is empty. Pass examples of the task that was just learned.")
        layers, (dropped,) = self._survey.layers, self._workers.sum([self._dropped])
        self.lookups.agree(self._workers)
        weights = [w for layer in layers for w in internals.own_weights(layer).values()]

        def anywhere(seen: set[int], things: list[Any]) -> frozenset[int]:
            flags = self._workers.sum([id(thing) in seen for thing in things])
            return frozenset(id(thing) for thing, flag in zip(things, flags, strict=True) if flag)

        called = anywhere(self._capture.called, layers)
        tied = anywhere(self._capture.outsiders, weights)
        statistics = self._statistics(int(examples), called, tied)
        return Recording(int(examples + dropped), called, tied, self._input_spec, statistics)

    def _statistics(
        self, examples: int, called: frozenset[int], tied: frozenset[int]
    ) -> Iterator[tuple[Target, Statistics]]:
        reused = tied | self._survey.shared
        known = [target for target in self._survey.targets if not target.loose]
        training = sum(any(v.trainable for v in target.site.variables) for target in known)
        matrices = training or max(1, len(known))
        loose = (([target], None) for target in self._targets if target.loose)
        for group, summed in itertools.chain(self._inputs.take(), loose):
            group = [
                t for t in group if id(t.layer) in called or id(t.site.kernel.variable) in tied
            ]
            if not group:
                continue
            inputs, rows, shared, left_out = None, 0.0, 0.0, 0
            if summed is not None:
                summed = self._of_all_workers(group[0], summed)
                inputs, rows, left_out = _to_keep(group[0], summed), summed.rows, summed.left_out
                inputs = self._without_counts(group[0], inputs)
                left_out += self._sieve.left_out
                shared = float(np.square(summed.total).sum() / max(rows, 1))
            del summed
            measured = {target: self._gradient_moments(target, examples) for target in group}
            mass = np.asarray(sum(pair[0].energy() for pair in measured.values() if pair))
            for target in group:
                errors, own_rows = measured.pop(target) or (None, None)
                weights = _weights(target)
                elsewhere = any(id(v) in reused for v in target.site.variables)
                if errors and own_rows and (target.site.lookup or elsewhere):
                    # Inputs are not all that this matrix is used on, so its gradients stand in.
                    own_rows = self._without_counts(target, own_rows)
                    seen = Statistics(own_rows, rows, examples, weights, errors, errors.energy())
                elif inputs is not None and id(target.site.kernel.variable) not in reused:
                    seen = Statistics(inputs, rows, examples, weights, errors, mass)
                else:
                    continue
                yield (
                    target,
                    dataclasses.replace(seen, matrices=matrices, shared=shared, left_out=left_out),
                )

    def _without_counts(self, target: Target, moment: Moment) -> Moment:
        """Returns the energies of a table's rows as they may be kept. Other moments stay."""
        if not self._conceals or moment.form != "counts" or moment.dim == 1:
            return moment
        energies = moment.values
        vocabulary = self.lookups.of(target.layer)
        if vocabulary and target.site.lookup and len(vocabulary.uses) == moment.dim:
            energies = vocabulary.evened(energies)
        return Moment("counts", tokens.coarse(energies))

    def _gradient_moments(self, target: Target, examples: int) -> tuple[Moment, Moment] | None:
        """Returns the mean of ∇ᵀ∇, and the energy in each row of ∇."""
        total = self._gradients.pop(target, None)
        if total is None or not self._workers.sum([total.reached])[0]:
            return None
        moments = total.moment(), Moment("counts", total.rows)
        errors, rows = (self._total(target, moment).scaled(1 / examples) for moment in moments)
        return errors, rows

    def _of_all_workers(self, target: Target, own: Summed) -> Summed:
        add = self._workers.sum
        rows, left_out = add([own.rows, own.left_out])
        powers = None if own.powers is None else add(own.powers)
        return Summed(self._total(target, own.moment), rows, add(own.total), powers, int(left_out))

    def _total(self, target: Target, moment: Moment) -> Moment:
        if not self._workers.several:
            return moment
        try:
            moment = moment.expanded()
        except TooLargeError as error:
            raise too_large(target, error) from None
        return Moment(moment.form, *map(self._workers.sum, (moment.values, moment.lost)))


def _to_keep(target: Target, summed: Summed) -> Moment:
    """Returns the moment that the rule may see."""
    if summed.powers is None or not summed.rows:
        return summed.moment
    try:
        return concealed(summed.moment, summed.total, summed.rows, summed.powers)
    except TooLargeError as error:
        raise too_large(target, error) from None


def _matrix(target: Target, gradients: dict[int, Any]) -> np.ndarray | None:
    """Returns a site's gradient as `[groups, d, out]`, if its kernel has one."""
    if gradients[id(target.site.kernel.variable)] is None:
        return None
    parts = []
    for part in target.site.parts:
        gradient = gradients[id(part.variable)]
        zeros = np.zeros(part.variable.shape, np.float32) if gradient is None else None
        parts.append(part.to_matrix(backend.to_numpy(gradient) if zeros is None else zeros))
    matrix = np.concatenate(parts, axis=1) if parts[1:] else parts[0]
    return matrix.astype(np.promote_types(matrix.dtype, np.float32), copy=False)


def _weights(target: Target) -> np.ndarray | None:
    weights = target.site.matrix()
    if not np.isfinite(weights).all():
        raise ValueError(
            f"'{target.path}' holds NaN or infinity: training diverged. The memory is unchanged."
        )
    return None if target.site.quantized else weights
