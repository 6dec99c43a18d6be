"""Measures how far a model's answers have moved, on stand-ins that were never rehearsed."""

from __future__ import annotations

import collections
import math
from collections.abc import Hashable

import keras
import numpy as np

from gpm_tf.core import outputs
from gpm_tf.core.anchored import answers, changes, objective, signatures
from gpm_tf.core.anchored.at_head.rows import Drift
from gpm_tf.core.anchored.at_head.taps import Tap
from gpm_tf.core.anchored.changes import Change
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Place, StandIns
from gpm_tf.core.anchored.tasks import Answer, Task
from gpm_tf.core.backend import internals
from gpm_tf.core.memory.check import Check, Row
from gpm_tf.core.memory.checking_at_head import HeadChecker, Unknown
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.slots import model_of
from gpm_tf.core.memory.state import anchor_values, reported_layers
from gpm_tf.core.recording.batches import Data

# The figure that `fit` logs is from about this many stand-ins, so its cost does not grow.
LOGGED_ROWS = 2**12
# That figure takes at least this many stand-ins of each class, so that no class goes unseen.
LOGGED_OF_A_CLASS = 16

NEEDS_STAND_INS = (
    'needs stand-ins for the old inputs, which only rule="anchored" records, with `rehearse=True` '
    "and from 40 examples or more. An export has none."
)
NEEDS_VALIDATION = "It was recorded without held-out inputs. Pass `validation=` to `update_memory`."

# One forward pass: a model, the stage where stand-ins enter it, and their place.
_Run = tuple[Chain, int, Place]
# One output of one task, which is the unit that is checked.
_TaskOutput = tuple[Task, Answer]


class Checker:
    """Finds where each task's stand-ins enter a model, so that it can be checked again and again.

    A model that has none of the recorded layers, such as a quantized copy, is matched layer by
    layer with the model of the last task.
    """

    def __init__(self, live: LiveMemory, model: keras.Layer) -> None:
        self._live = live
        self._model = model
        self._layers = {bound.memory.name: bound.layer for bound in reported_layers(live.layers)}
        self._has_recorded_layers = False
        for layer in internals.all_layers(model):
            if bound := live.layers.get(id(layer)):
                self._layers[bound.memory.name] = bound.layer
                self._has_recorded_layers = True
        self._chains: dict[int, Chain] = {}
        # The checksum and the signature of the layers before a stage, by the model and the stage.
        self._prefixes: dict[Hashable, tuple[int, signatures.Signature]] = {}
        # The outputs that run together, each with its number in the model.
        self._runs: dict[_Run, dict[_TaskOutput, int]] = collections.defaultdict(dict)
        self._answerers: dict[_Run, answers.Answerer] = {}
        self._head_checkers: dict[tuple[Chain, int], HeadChecker] = {}
        # The outputs whose rows are features, by the model and the number of their head.
        self._heads: dict[tuple[Chain, int], list[_TaskOutput]] = collections.defaultdict(list)
        self._doubts: dict[_TaskOutput, str] = {}
        for task in live.tasks:
            for answer in _checked_answers(task):
                try:
                    self._plan(task, answer)
                except Unknown as doubt:
                    self._doubts[task, answer] = str(doubt)

    def _chain(self, model: keras.Layer) -> Chain:
        if id(model) not in self._chains:
            self._chains[id(model)] = Chain(model)
        return self._chains[id(model)]

    def _plan(self, task: Task, answer: Answer) -> None:
        """Notes how an output of a task will be checked, or raises `Unknown` if it cannot be."""
        assert task.held_out is not None
        place = task.held_out.place
        entry = self._layers[place.entry]
        chain, start, index = self._locate(entry, answer)
        if start is None or index is None:
            raise Unknown("This model lacks that output.")
        if task.held_out.origin == "features":
            self._heads[chain, index].append((task, answer))
            return
        if place.at_inputs:
            start = 0
        if not chain.takes(place.shapes, start):
            raise Unknown(f"This model takes other inputs at '{entry.name}'.")
        if (chain, start) not in self._prefixes:
            checksum = answers.checksum(chain.layers(0, start))
            self._prefixes[chain, start] = checksum, signatures.describe_preprocessing(chain, start)
        checksum, signature = self._prefixes[chain, start]
        if checksum != task.checksum or signatures.differs(task, signature, chain):
            raise Unknown(
                f"The layers before '{entry.name}' have changed too, and its stand-ins enter only "
                "there. Give the model the preprocessing and the frozen weights that it had."
            )
        # Refined stand-ins resemble the rehearsed ones more than real inputs do, so they move less.
        if task.mismatch > objective.TUNING.very_poor or task.held_out.origin == "refined":
            raise Unknown("Its stand-ins are too unlike its real inputs. Test on real ones.")
        self._runs[chain, start, place][task, answer] = index

    def _locate(self, entry: keras.Layer, answer: Answer) -> tuple[Chain, int | None, int | None]:
        """Returns the model to run, the stage to start at, and the number of the output."""
        given = self._chain(self._model)
        chain, index = self._find_recorded(entry, answer)
        if chain is None:
            return given, None, None
        start = chain.start(entry)
        if self._has_recorded_layers:
            return chain, start, index
        twins = given.layers()[len(chain.layers(0, start)) :]
        has_output = index < len(given.heads(index + 1))
        if twins and has_output:
            return given, given.start(twins[0]), index
        return given, None, index

    def _find_recorded(self, entry: keras.Layer, answer: Answer) -> tuple[Chain | None, int]:
        """Returns a model that has the recorded layers themselves, and the output's number."""
        head = self._layers[answer.head]
        last_model = model_of(head)
        if not self._has_recorded_layers:
            owners = self._live.roots[:1]
        elif internals.nodes_of(self._model):
            owners = [self._model, last_model]
        else:  # A subclassed model may only hold the recorded one, and take other inputs itself.
            owners = [last_model, self._model]
        for owner in owners:
            if owner is None:
                continue
            chain = self._chain(owner)
            heads = chain.heads(answer.position + 1)
            indices = [index for index, layer in enumerate(heads) if layer is head]
            if len(indices) > answer.position and chain.start(entry) is not None:
                return chain, indices[answer.position]
        return None, 0

    @property
    def fits(self) -> bool:
        """Whether any task's outputs are in the model."""
        return bool(self._runs or self._heads or self._prefixes)

    def check(
        self, x: Data = None, drift: Drift | None = None, most_rows: float = math.inf
    ) -> Check:
        """Checks each task on about `most_rows` of its held-out rows.

        For tasks that are rehearsed at the head, current inputs `x` or a measured `drift` show how
        the features have moved.
        """
        measured = {output: changes.unknown(doubt) for output, doubt in self._doubts.items()}
        for run, indices in self._runs.items():
            measured |= self._measure_on_stand_ins(run, indices, most_rows)
        batches = None
        for (chain, index), task_outputs in self._heads.items():
            if (chain, index) not in self._head_checkers:
                self._head_checkers[chain, index] = self._make_head_checker(
                    chain, index, *task_outputs[0]
                )
            checker = self._head_checkers[chain, index]
            checker.restart()
            if x is not None and batches is None:
                batches = checker.read_batches(x)
            known_drift = drift if chain.model is self._model else None
            measured |= _measure_on_features(checker, task_outputs, batches, known_drift)
        return Check([row for task in self._live.tasks for row in _report_rows(task, measured)])

    def _measure_on_stand_ins(
        self, run: _Run, indices: dict[_TaskOutput, int], most_rows: float
    ) -> dict[_TaskOutput, Change]:
        """Runs the held-out stand-ins of several tasks through the model together."""
        chain, start, place = run
        samples = {task: _sample_held_out(task, most_rows) for task, _ in indices}
        ends = dict(zip(samples, np.cumsum(list(map(len, samples.values()))), strict=True))
        values = (rows.values(slice(None)) for rows in samples.values())
        arrays = tuple(map(np.concatenate, zip(*values, strict=True)))
        if run not in self._answerers:
            kinds = {index: answer.kind for (_, answer), index in indices.items()}
            self._answerers[run] = answers.Answerer(chain, start, place, kinds)
        try:
            decisions = self._answerers[run](StandIns("drawn", place, arrays))
        except Exception as error:  # The user's layers may raise anything.
            doubt = f"The model fails on its stand-ins with {error!r:.200}."
            return dict.fromkeys(indices, changes.unknown(doubt))
        measured = {}
        for (task, answer), index in indices.items():
            rows = samples[task]
            then = _recorded_decisions(rows, answer)
            now = decisions[index][ends[task] - len(rows) : ends[task]]
            measured[task, answer] = changes.compare(then, now, answer, rows.origin != "written")
        return measured

    def _make_head_checker(
        self, chain: Chain, index: int, task: Task, answer: Answer
    ) -> HeadChecker:
        assert task.held_out is not None
        recorded, _ = self._find_recorded(self._layers[task.held_out.place.entry], answer)
        head = chain.heads(index + 1)[index]
        assert recorded is not None and head is not None
        old_tap = Tap(recorded, self._layers[answer.head])
        return HeadChecker(Tap(chain, head), index, old_tap, anchor_values(self._live.layers))

    def forgetting(self, drift: Drift | None = None) -> float | None:
        """Returns the worst task's figure, discounted by how far that task is meant to fade.

        It is NaN if the figure of any rehearsed task is, and `None` if the model has no such task.
        """
        tasks = [task for task in self._live.tasks if task.held_out or task.features]
        if not self.fits and not any(task.features for task in tasks):
            return None
        check = self.check(drift=drift, most_rows=max(1, LOGGED_ROWS // len(tasks)))
        fades = objective.fading(self._live.tasks, self._live.anchoring)
        newest = max(fades[task.name] for task in tasks) or 1.0
        return float(np.max([check[task.name] * fades[task.name] / newest for task in tasks]))


def _checked_answers(task: Task) -> list[Answer]:
    """Returns the outputs whose decisions on the task's held-out rows were recorded."""
    if not task.held_out or not task.held_out.scores:
        return []
    return [answer for answer in task.answers if answer.key in task.held_out.scores]


def _recorded_decisions(rows: StandIns | None, answer: Answer) -> np.ndarray:
    assert rows is not None and rows.scores is not None
    return rows.scores[answer.key]


def _report_rows(task: Task, measured: dict[_TaskOutput, Change]) -> list[Row]:
    """Returns a row for each checked output of a task, or one that says why there is none."""
    checked = _checked_answers(task)
    if task.has_data and not checked:
        doubt = NEEDS_VALIDATION if task.features else "It has no held-out stand-ins."
        return [Row(task.name, None, changes.unknown(doubt))]
    return [
        Row(task.name, answer, measured[task, answer], _spread(task, answer)) for answer in checked
    ]


def _spread(task: Task, answer: Answer) -> float:
    if answer.kind not in outputs.CONTINUOUS:
        return 0.0
    return float(np.sqrt(_recorded_decisions(task.held_out, answer).var(axis=0).mean()))


def _sample_held_out(task: Task, count: float) -> StandIns:
    """Returns a task's first held-out rows, and a few more of each class that is scarce there."""
    rows = task.held_out
    assert rows is not None
    is_taken = np.arange(len(rows)) < count
    for answer in _checked_answers(task):
        for label in answer.all_classes:
            is_member = changes.members(_recorded_decisions(rows, answer), answer, label)
            is_taken[np.flatnonzero(is_member)[:LOGGED_OF_A_CLASS]] = True
    return rows.take(np.flatnonzero(is_taken))


def _measure_on_features(
    checker: HeadChecker,
    task_outputs: list[_TaskOutput],
    batches: list[object] | None,
    drift: Drift | None,
) -> dict[_TaskOutput, Change]:
    """Measures the outputs of one head. A drift on `batches` takes the place of the given one."""
    if batches is not None:
        try:
            drift = checker.measure_drift(batches)
        except Unknown as doubt:
            return dict.fromkeys(task_outputs, changes.unknown(str(doubt)))
    measured = {}
    for task, answer in task_outputs:
        then = _recorded_decisions(task.held_out, answer)
        try:
            if batches is not None and drift is None:  # The model's features are not finite.
                now = np.full(then.shape, answers.NOT_FINITE)
            else:
                now = checker.run_head(checker.move_rows(task, drift).features, answer)
            measured[task, answer] = changes.compare(then, now, answer)
        except Unknown as doubt:
            measured[task, answer] = changes.unknown(str(doubt))
    return measured


def check(live: LiveMemory, model: keras.Layer, x: Data) -> Check:
    """See `ProjectionMemory.check`."""
    if not isinstance(model, keras.Layer) or not model.weights:
        raise ValueError(f"`model` must be a built Keras model. Received: {model!r}")
    if not any(task.held_out or task.holds_features for task in live.tasks if task.has_data):
        raise ValueError(f"A check {NEEDS_STAND_INS} Under another rule, see `memory.drift()`.")
    checker = Checker(live, model)
    result = checker.check(x)
    if not checker.fits and not any(task.holds_features for task in live.tasks):
        raise ValueError(f"No task can be checked on model '{model.name}':\n{result}")
    return result
