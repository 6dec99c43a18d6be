"""Measures how far a model's answers have moved, on stand-ins that were never rehearsed."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Iterator, Mapping

import keras
import numpy as np

from gpm_tf.anchored import answers, tasks
from gpm_tf.anchored.features import POOR
from gpm_tf.anchored.stages import Chain
from gpm_tf.anchored.tasks import Answer, Task
from gpm_tf.backend import internals
from gpm_tf.memory.live import LiveMemory, Slot
from gpm_tf.memory.reports import table
from gpm_tf.memory.state import current

NEEDS_STAND_INS = (
    'needs stand-ins for the old inputs, which only rule="anchored" records, with `rehearse=True` '
    "and from 40 examples or more. An export has none."
)


@dataclasses.dataclass(frozen=True)
class Row:
    """One output's change on one task. `doubt` says why it may be wrong, or is missing."""

    task: str
    answer: Answer | None
    change: float = math.nan
    doubt: str = ""

    def __str__(self) -> str:
        if self.answer is None or self.answer.decisions is None or math.isnan(self.change):
            return "not checked"
        then = self.answer.decisions
        if then.dtype.kind != "f":
            return f"{self.change:.1%} of its answers have changed"
        spread = float(np.sqrt(then.var(axis=0).mean()))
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
        self._runs = collections.defaultdict[tuple[Chain, int, str], list[tuple[Task, int, int]]](
            list
        )
        self._deciders: dict[tuple[Chain, int, str], answers.Decider] = {}
        for task in live.tasks:
            found = [one for one in task.answers if one.decisions is not None]
            if task.held_out is None or not found:
                self._rows.append(Row(task.name, None, doubt="It has no held-out stand-ins."))
            for answer in found if task.held_out else ():
                self._rows.append(Row(task.name, answer, doubt=self._planned(task, answer)))

    def _chain(self, model: keras.Layer) -> Chain:
        return self._chains.get(id(model)) or self._chains.setdefault(id(model), Chain(model))

    def _planned(self, task: Task, answer: Answer) -> str:
        """Plans the check of one output, and returns any doubt about it."""
        assert task.held_out is not None
        layout, entry = task.held_out.layout, self._layers[task.held_out.entry]
        chain, start, index = self._place(entry, answer)
        if (
            start is None
            or index is None
            or not chain.takes([x.shape for x in layout.leaves], start)
        ):
            return f"This model lacks that output, or takes other inputs at '{entry.name}'."
        self._runs[chain, start, task.held_out.place[2]].append((task, len(self._rows), index))
        if (chain, start) not in self._checksums:
            self._checksums[chain, start] = answers.checksum(chain, start)
        if self._checksums[chain, start] != task.checksum:
            return f"The layers before '{entry.name}' have changed too, which this does not see."
        # Refined stand-ins resemble the rehearsed ones more than real inputs do, so they move less.
        if task.mismatch > POOR or any(pool.kind == "refined" for pool in task.pools):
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

    def check(self) -> Check:
        rows = list(self._rows)
        for run, parts in self._runs.items():
            pools = {task.name: task.held_out for task, *_ in parts if task.held_out}
            ends = dict(zip(pools, np.cumsum([len(p.means) for p in pools.values()]), strict=True))
            kinds = {index: one.kind for _, row, index in parts if (one := rows[row].answer)}
            inputs = np.concatenate([pool.means for pool in pools.values()])
            if run not in self._deciders:
                layout = next(iter(pools.values())).layout
                self._deciders[run] = answers.Decider(*run[:2], layout, kinds)
            now = self._deciders[run](inputs)
            for task, row, index in parts:
                then = getattr(rows[row].answer, "decisions", np.zeros(0))
                change = answers.change(
                    then, now[index][ends[task.name] - len(then) :][: len(then)]
                )
                doubt = "The output has another shape, or is not finite." * math.isnan(change)
                rows[row] = dataclasses.replace(
                    rows[row], change=change, doubt=doubt or rows[row].doubt
                )
        return Check(rows)

    def forgetting(self) -> float | None:
        """Returns the mean over the tasks that can be checked, each as it counts in rehearsal."""
        checked = {task.name for parts in self._runs.values() for task, *_ in parts}
        if not checked:
            return None
        check, weights = self.check(), tasks.weights(self._live.tasks, self._live.anchoring)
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
