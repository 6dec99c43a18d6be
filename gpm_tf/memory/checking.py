"""Measures how far a model's answers have moved, on stand-ins that were never rehearsed."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from gpm_tf.anchored import answers, objective
from gpm_tf.anchored.features import POOR
from gpm_tf.anchored.stages import Chain
from gpm_tf.anchored.stand_ins import Place, StandIns
from gpm_tf.anchored.tasks import Answer, Task
from gpm_tf.backend import internals
from gpm_tf.memory.live import LiveMemory, Slot
from gpm_tf.memory.reports import table
from gpm_tf.memory.state import current

# The figure that `fit` logs is from at most this many stand-ins, so its cost does not grow.
LOGGED_ROWS = 2**12

NEEDS_STAND_INS = (
    'needs stand-ins for the old inputs, which only rule="anchored" records, with `rehearse=True` '
    "and from 40 examples or more. An export has none."
)


@dataclasses.dataclass(frozen=True)
class Row:
    """One output's change on one task. `then` has its decisions at the update.

    `doubt` says why the figure may be wrong, or is missing.
    """

    task: str
    answer: Answer | None
    then: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0))
    change: float = math.nan
    doubt: str = ""

    def __str__(self) -> str:
        if math.isnan(self.change):
            return "not checked"
        if self.then.dtype.kind != "f":
            return f"{self.change:.1%} of its answers have changed"
        spread = float(np.sqrt(self.then.var(axis=0).mean()))
        return f"its answers have moved by {self.change:.3g}, and vary by {spread:.3g}"


class Check(Mapping[str, float]):
    """What `ProjectionMemory.check` returns: a figure for each task's name. It prints as a table.

    Attributes:
        doubts: By the task's name, why its figure is missing or not to be trusted.
    """

    def __init__(self, rows: list[Row]) -> None:
        self._rows, self.doubts = rows, {row.task: row.doubt for row in rows if row.doubt}
        self._changes = dict.fromkeys((row.task for row in rows), math.nan)
        ranked = sorted(rows, key=lambda row: _importance(row.answer), reverse=True)
        self._changes.update((row.task, row.change) for row in reversed(ranked))

    def __getitem__(self, name: str) -> float:
        return self._changes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._changes)

    def __len__(self) -> int:
        return len(self._changes)

    def __repr__(self) -> str:
        rows = [(r.task, r.answer.head if r.answer else "", str(r), r.doubt) for r in self._rows]
        return table(
            ("Task", "Output", "Since it was recorded", "Caution" * bool(self.doubts)), rows
        )


def _importance(answer: Answer | None) -> tuple[bool, float]:
    return (answer.trained, answer.weight) if answer else (False, 0.0)


# A model, the stage where stand-ins enter it, and their place.
_Run = tuple[Chain, int, Place]


class Checker:
    """Finds where each task's stand-ins enter a model, so that it can be checked again and again.

    Another model than the recorded one stands for the model of the last task, layer by layer.
    """

    def __init__(self, live: LiveMemory, model: keras.Layer) -> None:
        self._live, self._model, self._rows = live, model, list[Row]()
        self._layers = {bound.memory.name: bound.layer for bound in current(live.layers)}
        inside = (live.layers.get(id(layer)) for layer in internals.all_layers(model))
        own = {bound.memory.name: bound.layer for bound in inside if bound}
        self._layers, self._is_own = self._layers | own, bool(own)
        self._chains, self._checksums = dict[int, Chain](), dict[tuple[Chain, int], int]()
        # The tasks that run together, each with its row and its output's number.
        self._runs: dict[_Run, list[tuple[Task, int, int]]] = collections.defaultdict(list)
        self._answerers: dict[_Run, answers.Answerer] = {}
        for task in live.tasks:
            decisions = (task.held_out and task.held_out.scores) or {}
            checked = [answer for answer in task.answers if answer.key in decisions]
            if not checked:
                self._rows.append(Row(task.name, None, doubt="It has no held-out stand-ins."))
            for answer in checked:
                doubt = self._planned(task, answer)
                self._rows.append(Row(task.name, answer, decisions[answer.key], doubt=doubt))

    def _chain(self, model: keras.Layer) -> Chain:
        return self._chains.get(id(model)) or self._chains.setdefault(id(model), Chain(model))

    def _planned(self, task: Task, answer: Answer) -> str:
        """Plans the check of one output, and returns any doubt about it."""
        assert task.held_out is not None
        place = task.held_out.place
        entry = self._layers[place.entry]
        chain, start, index = self._place(entry, answer)
        start = start and (0 if place.at_inputs else start)
        if start is None or index is None or not chain.takes(place.shapes, start):
            return f"This model lacks that output, or takes other inputs at '{entry.name}'."
        self._runs[chain, start, place].append((task, len(self._rows), index))
        if (chain, start) not in self._checksums:
            self._checksums[chain, start] = answers.checksum(chain, start)
        if self._checksums[chain, start] != task.checksum:
            return f"The layers before '{entry.name}' have changed too, which this does not see."
        # Refined stand-ins resemble the rehearsed ones more than real inputs do, so they move less.
        if task.mismatch > POOR or task.held_out.origin == "refined":
            return "Its stand-ins are too unlike its real inputs to trust."
        return ""

    def _place(self, entry: keras.Layer, answer: Answer) -> tuple[Chain, int | None, int | None]:
        """Returns the model to run, the stage to start at, and the number of the output."""
        given, head = self._chain(self._model), self._layers[answer.head]
        last = getattr(Slot.of(head), "model", None)
        recorded = self._live.roots[0] if self._live.roots else None
        # A subclassed model may only hold the recorded one, and take other inputs itself.
        own = (self._model, last) if internals.nodes_of(self._model) else (last, self._model)
        owners = own if self._is_own else (recorded,)
        for chain in (self._chain(owner) for owner in owners if owner is not None):
            places = [n for n, one in enumerate(chain.heads(answer.position + 1)) if one is head]
            if places[answer.position :] and (start := chain.start(entry)) is not None:
                if self._is_own:
                    return chain, start, places[answer.position]
                twins = given.layers()[len(chain.layers(0, start)) :]
                index = places[answer.position]
                has_output = index < len(given.heads(index + 1))
                return given, given.start(twins[0]) if twins and has_output else None, index
        return given, None, None

    def check(self, most_rows: float = math.inf) -> Check:
        """Takes at most so many stand-ins of each task."""
        rows = list(self._rows)
        for run, parts in self._runs.items():
            sets = {task.name: task.held_out for task, *_ in parts if task.held_out}
            counts = {name: int(min(most_rows, len(held))) for name, held in sets.items()}
            starts = dict(zip(counts, np.cumsum([0, *counts.values()]), strict=False))
            values = (held.values(slice(counts[name])) for name, held in sets.items())
            arrays = tuple(map(np.concatenate, zip(*values, strict=True)))
            if run not in self._answerers:
                kinds = {index: answer.kind for _, n, index in parts if (answer := rows[n].answer)}
                self._answerers[run] = answers.Answerer(*run, kinds)
            try:
                now = self._answerers[run](StandIns("drawn", run[2], arrays))
            except Exception as error:  # The user's layers may raise anything.
                for _, number, _ in parts:
                    doubt = f"The model fails on its stand-ins with {error!r:.200}."
                    rows[number] = dataclasses.replace(rows[number], doubt=doubt)
                continue
            for task, number, index in parts:
                row = rows[number]
                count = counts[task.name]
                change = answers.change(row.then[:count], now[index][starts[task.name] :][:count])
                doubt = "The output has another shape, or is not finite." * math.isnan(change)
                rows[number] = dataclasses.replace(row, change=change, doubt=doubt or row.doubt)
        return Check(rows)

    def forgetting(self) -> float | None:
        """Returns the mean over the tasks that can be checked, each as it counts in rehearsal."""
        checked = {task.name for parts in self._runs.values() for task, *_ in parts}
        if not checked:
            return None
        check = self.check(max(1, LOGGED_ROWS // len(checked)))
        weights = objective.weights(self._live.tasks, self._live.anchoring)
        pairs = [(check[name], weights.rehearsal[name] + 1e-300) for name in sorted(checked)]
        return sum(change * weight for change, weight in pairs) / sum(w for _, w in pairs)


def check(live: LiveMemory, model: keras.Layer) -> Check:
    """See `ProjectionMemory.check`."""
    if not isinstance(model, keras.Layer) or not model.weights:
        raise ValueError(f"`model` must be a built Keras model. Received: {model!r}")
    if not any(task.held_out for task in live.tasks):
        raise ValueError(f"A check {NEEDS_STAND_INS} Under another rule, see `memory.drift()`.")
    found = Checker(live, model).check()
    if all(map(math.isnan, found.values())):
        raise ValueError(f"No task can be checked on model '{model.name}':\n{found}")
    return found
