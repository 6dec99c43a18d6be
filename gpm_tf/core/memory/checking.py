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
from gpm_tf.core.anchored.features import POOR
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Place, StandIns
from gpm_tf.core.anchored.tasks import Answer, Task
from gpm_tf.core.backend import internals
from gpm_tf.core.memory.check import Check, Row
from gpm_tf.core.memory.checking_at_head import HeadChecker, Unknown, inputs_for
from gpm_tf.core.memory.live import LiveMemory, Slot
from gpm_tf.core.memory.state import anchor_values, current
from gpm_tf.core.recording.batches import Data

# The figure that `fit` logs is from about this many stand-ins, so its cost does not grow.
LOGGED_ROWS = 2**12
# It takes at least this many of each class.
LOGGED_OF_A_CLASS = 16

NEEDS_STAND_INS = (
    'needs stand-ins for the old inputs, which only rule="anchored" records, with `rehearse=True` '
    "and from 40 examples or more. An export has none."
)
NEEDS_VALIDATION = "It was recorded without held-out inputs. Pass `validation=` to `update_memory`."

# A model, the stage where stand-ins enter it, and their place.
_Run = tuple[Chain, int, Place]
# An output of a task.
_Part = tuple[Task, Answer]


class Checker:
    """Finds where each task's stand-ins enter a model, so that it can be checked again and again.

    Another model than the recorded one stands for the model of the last task, layer by layer.
    """

    def __init__(self, live: LiveMemory, model: keras.Layer) -> None:
        self._live = live
        self._model = model
        inside = (live.layers.get(id(layer)) for layer in internals.all_layers(model))
        own = {bound.memory.name: bound.layer for bound in inside if bound}
        self._layers = {bound.memory.name: bound.layer for bound in current(live.layers)} | own
        self._is_own = bool(own)
        self._chains: dict[int, Chain] = {}
        self._prefixes: dict[Hashable, tuple[int, signatures.Signature]] = {}
        # The outputs that run together, each with its number in the model.
        self._runs: dict[_Run, dict[_Part, int]] = collections.defaultdict(dict)
        self._answerers: dict[_Run, answers.Answerer] = {}
        # The outputs whose rows are features, by the model and the number of their head.
        self._heads: dict[tuple[Chain, int], list[_Part]] = collections.defaultdict(list)
        self._doubts: dict[_Part, str] = {}
        for task in live.tasks:
            for answer in _checked(task):
                try:
                    self._plan(task, answer)
                except Unknown as doubt:
                    self._doubts[task, answer] = str(doubt)

    def _chain(self, model: keras.Layer) -> Chain:
        return self._chains.get(id(model)) or self._chains.setdefault(id(model), Chain(model))

    def _plan(self, task: Task, answer: Answer) -> None:
        assert task.held_out is not None
        place = task.held_out.place
        entry = self._layers[place.entry]
        chain, start, index = self._place(entry, answer)
        if start is None or index is None:
            raise Unknown("This model lacks that output.")
        if task.held_out.origin == "features":
            self._heads[chain, index].append((task, answer))
            return
        start = 0 if place.at_inputs else start
        if not chain.takes(place.shapes, start):
            raise Unknown(f"This model takes other inputs at '{entry.name}'.")
        if (chain, start) not in self._prefixes:
            checksum = answers.checksum(chain.layers(0, start))
            self._prefixes[chain, start] = checksum, signatures.before(chain, start)
        checksum, signature = self._prefixes[chain, start]
        if checksum != task.checksum or signatures.differs(task, signature, chain):
            raise Unknown(
                f"The layers before '{entry.name}' have changed too, and its stand-ins enter only "
                "there. Give the model the preprocessing and the frozen weights that it had."
            )
        # Refined stand-ins resemble the rehearsed ones more than real inputs do, so they move less.
        if task.mismatch > POOR or task.held_out.origin == "refined":
            raise Unknown("Its stand-ins are too unlike its real inputs. Test on real ones.")
        self._runs[chain, start, place][task, answer] = index

    def _place(self, entry: keras.Layer, answer: Answer) -> tuple[Chain, int | None, int | None]:
        """Returns the model to run, the stage to start at, and the number of the output."""
        given = self._chain(self._model)
        chain, index = self._recorded(entry, answer)
        if chain is None:
            return given, None, None
        start = chain.start(entry)
        if self._is_own:
            return chain, start, index
        twins = given.layers()[len(chain.layers(0, start)) :]
        has_output = index < len(given.heads(index + 1))
        return given, given.start(twins[0]) if twins and has_output else None, index

    def _recorded(self, entry: keras.Layer, answer: Answer) -> tuple[Chain | None, int]:
        """Returns a model that has the recorded layers themselves, and the output's number."""
        head = self._layers[answer.head]
        last = getattr(Slot.of(head), "model", None)
        if not self._is_own:
            owners = self._live.roots[:1]
        elif internals.nodes_of(self._model):
            owners = [self._model, last]
        else:  # A subclassed model may only hold the recorded one, and take other inputs itself.
            owners = [last, self._model]
        for chain in (self._chain(owner) for owner in owners if owner is not None):
            places = [n for n, one in enumerate(chain.heads(answer.position + 1)) if one is head]
            if places[answer.position :] and chain.start(entry) is not None:
                return chain, places[answer.position]
        return None, 0

    @property
    def fits(self) -> bool:
        """Whether any task's outputs are in the model."""
        return bool(self._runs or self._heads or self._prefixes)

    def check(
        self, x: Data = None, drift: Drift | None = None, most_rows: float = math.inf
    ) -> Check:
        """Takes about `most_rows` of each task. `x` or `drift` shows how features have moved."""
        known = {part: changes.unknown(doubt) for part, doubt in self._doubts.items()}
        for run, parts in self._runs.items():
            known |= self._from_stand_ins(run, parts, most_rows)
        batches = None
        for (chain, index), of_head in self._heads.items():
            checker, recorded = self._head_checker(chain, index, *of_head[0])
            if x is not None and batches is None:
                batches = inputs_for(recorded, x)
            known |= _from_features(
                checker, of_head, batches, drift if chain.model is self._model else None
            )
        rows = []
        for task in self._live.tasks:
            for answer in _checked(task):
                rows.append(Row(task.name, answer, known[task, answer], _spread(task, answer)))
            if task.has_data and not _checked(task):
                doubt = NEEDS_VALIDATION if task.features else "It has no held-out stand-ins."
                rows.append(Row(task.name, None, changes.unknown(doubt)))
        return Check(rows)

    def _from_stand_ins(
        self, run: _Run, parts: dict[_Part, int], most_rows: float
    ) -> dict[_Part, Change]:
        sets = {task: _some_rows(task, most_rows) for task, _ in parts}
        ends = dict(zip(sets, np.cumsum(list(map(len, sets.values()))), strict=True))
        values = (rows.values(slice(None)) for rows in sets.values())
        arrays = tuple(map(np.concatenate, zip(*values, strict=True)))
        if run not in self._answerers:
            kinds = {index: answer.kind for (_, answer), index in parts.items()}
            self._answerers[run] = answers.Answerer(*run, kinds)
        try:
            now = self._answerers[run](StandIns("drawn", run[2], arrays))
        except Exception as error:  # The user's layers may raise anything.
            doubt = f"The model fails on its stand-ins with {error!r:.200}."
            return dict.fromkeys(parts, changes.unknown(doubt))
        known = {}
        for (task, answer), index in parts.items():
            rows = sets[task]
            own = now[index][ends[task] - len(rows) : ends[task]]
            then = (rows.scores or {})[answer.key]
            known[task, answer] = changes.between(then, own, answer, rows.origin != "written")
        return known

    def _head_checker(
        self, chain: Chain, index: int, task: Task, answer: Answer
    ) -> tuple[HeadChecker, Tap]:
        assert task.held_out is not None
        recorded, _ = self._recorded(self._layers[task.held_out.place.entry], answer)
        head = chain.heads(index + 1)[index]
        assert recorded is not None and head is not None
        old_tap = Tap(recorded, self._layers[answer.head])
        return HeadChecker(
            Tap(chain, head), index, old_tap, anchor_values(self._live.layers)
        ), old_tap

    def forgetting(self, drift: Drift | None = None) -> float | None:
        """Returns the worst task's figure, less what that task is meant to fade by.

        It is NaN if that of some rehearsed task is. It is `None` if the model has no such task.
        """
        tasks = [task for task in self._live.tasks if task.held_out or task.features]
        if not self.fits and not any(task.features for task in tasks):
            return None
        check = self.check(drift=drift, most_rows=max(1, LOGGED_ROWS // len(tasks)))
        fades = objective.fading(self._live.tasks, self._live.anchoring)
        newest = max(fades[task.name] for task in tasks) or 1.0
        return float(np.max([check[task.name] * fades[task.name] / newest for task in tasks]))


def _checked(task: Task) -> list[Answer]:
    decisions = (task.held_out and task.held_out.scores) or {}
    return [answer for answer in task.answers if answer.key in decisions]


def _spread(task: Task, answer: Answer) -> float:
    if answer.kind not in outputs.CONTINUOUS or task.held_out is None:
        return 0.0
    return float(np.sqrt((task.held_out.scores or {})[answer.key].var(axis=0).mean()))


def _some_rows(task: Task, count: float) -> StandIns:
    """Returns a task's first held-out rows, and a few more of each class that is scarce there."""
    rows = task.held_out
    assert rows is not None
    is_taken = np.arange(len(rows)) < count
    for answer in _checked(task):
        for label in answer.own:
            is_member = changes.members((rows.scores or {})[answer.key], answer, label)
            is_taken[np.flatnonzero(is_member)[:LOGGED_OF_A_CLASS]] = True
    return rows.take(np.flatnonzero(is_taken))


def _from_features(
    checker: HeadChecker, parts: list[_Part], batches: list[object] | None, drift: Drift | None
) -> dict[_Part, Change]:
    try:
        if batches is not None:
            drift = checker.drift_on(batches)
    except Unknown as doubt:
        return dict.fromkeys(parts, changes.unknown(str(doubt)))
    known = {}
    for task, answer in parts:
        assert task.held_out is not None
        then = (task.held_out.scores or {})[answer.key]
        try:
            if batches is not None and drift is None:  # Its features are not finite.
                now = np.full(then.shape, answers.NOT_FINITE)
            else:
                now = checker.decisions(checker.rows(task, drift).features, answer)
            known[task, answer] = changes.between(then, now, answer)
        except Unknown as doubt:
            known[task, answer] = changes.unknown(str(doubt))
    return known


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
