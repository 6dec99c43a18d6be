"""A task as a record.

Records are immutable, and name layers by `LayerMemory.name`. A memory's tasks are a tuple of them,
in the order in which they were recorded.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping

import numpy as np

from gpm_tf.core.anchored.stand_ins import OutputKey, StandIns

# All tasks' stand-ins take at most this many bytes, with their scores.
BUDGET = 2**27
# Those that are held out take at most this many more.
HELD_OUT_BUDGET = 2**25


@dataclasses.dataclass(frozen=True)
class Answer:
    """An output of the model that rehearsal holds.

    Attributes:
        head: The layer that makes it.
        position: Its place among that layer's outputs.
        kind: One of `outputs.KINDS`.
        weight: That of its loss, against the heaviest output's.
        width: The length of its last axis when it was recorded, unless that varies by itself.
        trained: Whether the task had a loss for it.
        classes: Those that it commonly gave to the task's examples, if it is the main classifier.
        rare: Those that it gave to few of them, and that no earlier task commonly had.
    """

    head: str
    position: int
    kind: str
    weight: float
    width: int | None
    trained: bool = True
    classes: tuple[int, ...] = ()
    rare: tuple[int, ...] = ()

    @property
    def all_classes(self) -> tuple[int, ...]:
        """The task's classes. If the model gave it any other, that was a mistake."""
        return tuple(sorted((*self.classes, *self.rare)))

    @property
    def key(self) -> OutputKey:
        return self.head, self.position


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What one update has recorded, beside the sums that it added to the layers.

    Attributes:
        name: Unique within a memory.
        anchored: The layers whose curvatures include this task.
        continues: Whether the model had not learned since the update before. The two then count as
            parts of one task.
        stand_ins: What it is rehearsed on.
        answers: The outputs that it was recorded with.
        pull_share: The share of the pull that it still needs while it is rehearsed.
        traces: What it added to the trace of each anchored layer's curvatures.
        held_out: Stand-ins that are never rehearsed, by which a model is checked.
        mismatch: How unlike the real inputs its stand-ins are: see `features.mismatch`.
        checksum: That of the weights before the layer where they enter.
        signature: Tells the preprocessing before that layer: see `signatures`.
        vocabularies: The size and the checksum of each vocabulary in the model.
        time: Orders the tasks by when they were learned. Those of models that have been merged
            may have the same.
        fingerprint: Is equal for copies of this record, whatever has become of their names.
        awaits_repair: Whether a later task has been forgotten since the last `fit`.
        holds_features: Whether later steps hold what enters the head, on their own inputs.
        features: Made-up rows of that, with their classes in place of scores. Their place names
            the last layer before the head.
        has_data: It is False for a pretrained backbone.
    """

    name: str
    anchored: tuple[str, ...] = ()
    continues: bool = False
    stand_ins: tuple[StandIns, ...] = ()
    answers: tuple[Answer, ...] = ()
    pull_share: float = 1.0
    traces: Mapping[str, float] = dataclasses.field(default_factory=dict)
    held_out: StandIns | None = None
    mismatch: float = 0.0
    checksum: int = 0
    signature: tuple[float, ...] = ()
    vocabularies: tuple[tuple[int, int], ...] = ()
    time: int = 0
    fingerprint: str = ""
    awaits_repair: bool = False
    holds_features: bool = False
    features: StandIns | None = None
    has_data: bool = True

    @property
    def rehearsed(self) -> tuple[StandIns, ...]:
        """All of its rows but the held-out ones."""
        if self.features:
            return (*self.stand_ins, self.features)
        return self.stand_ins

    @property
    def can_be_rehearsed(self) -> bool:
        """Whether it has rows, or needs none, as for a backbone or an `IncrementalHead`."""
        return bool(self.rehearsed) or (self.holds_features and not self.answers)

    @property
    def is_pretrained(self) -> bool:
        """Whether it was recorded from a backbone or a classifier alone, without any data."""
        is_refined = any(rows.origin == "refined" for rows in self.stand_ins)
        return (self.holds_features and is_refined) or not self.has_data

    def map_rows(self, change: Callable[[StandIns], StandIns | None]) -> Task:
        """Changes each set of stand-ins, the held-out one too. `None` drops a set."""
        stand_ins = tuple(filter(None, map(change, self.stand_ins)))
        held_out = self.held_out
        if held_out:
            held_out = change(held_out)
        features = self.features
        if features:
            features = change(features)
        return dataclasses.replace(self, stand_ins=stand_ins, held_out=held_out, features=features)

    def on_layers(self, names: Mapping[str, str]) -> Task:
        """Returns the record with new `names` for its layers, and without the other layers."""

        def rename(rows: StandIns) -> StandIns | None:
            if rows.place.entry not in names:
                return None
            return rows.on_layers(names)

        answers = (answer for answer in self.answers if answer.head in names)
        return dataclasses.replace(
            self.map_rows(rename),
            traces={names[name]: trace for name, trace in self.traces.items() if name in names},
            anchored=tuple(names[name] for name in self.anchored if name in names),
            answers=tuple(
                dataclasses.replace(answer, head=names[answer.head]) for answer in answers
            ),
        )

    def without_pull_on(self, layers: Collection[str]) -> Task:
        """Returns the record for a memory in which these layers have lost their curvatures."""
        anchored = tuple(name for name in self.anchored if name not in layers)
        traces = {name: trace for name, trace in self.traces.items() if name not in layers}
        return dataclasses.replace(self, anchored=anchored, traces=traces)


Tasks = tuple[Task, ...]


def fingerprint(task: Task, arrays: Iterable[np.ndarray]) -> str:
    """Returns a hash of a record's name, its traces, and the first rows of some arrays."""
    digest = hashlib.sha256(repr((task.name, sorted(task.traces.values()))).encode())
    for array in arrays:
        digest.update(array[:64].tobytes())
    return digest.hexdigest()[:16]


def stamp(task: Task, earlier: Tasks) -> Task:
    """Returns a new record with its time and its fingerprint."""
    time = max((other.time for other in earlier), default=0)
    if not task.continues:
        time += 1
    arrays = (rows.arrays[0] for rows in task.rehearsed)
    identity = task.fingerprint or fingerprint(task, arrays)
    return dataclasses.replace(task, time=time, fingerprint=identity)


def ages(tasks: Tasks) -> dict[str, int]:
    """Returns by each task's name how many came after it, counting the one that is to come."""
    times = sorted({task.time for task in tasks}, reverse=True)
    return {task.name: 1 + times.index(task.time) for task in tasks}


def free_name(tasks: Tasks, wanted: str | None) -> str:
    """Returns the name of the next task: `wanted`, or else the next number."""
    taken = [task.name for task in tasks]
    if wanted is None:
        numbers = itertools.count(1 + sum(task.has_data for task in tasks))
        return next(name for name in map(str, numbers) if name not in taken)
    if not isinstance(wanted, str) or not wanted:
        raise ValueError(f'`name` must be a string, such as "2026-03". Received: {wanted!r}')
    if wanted in taken:
        raise ValueError(f"The memory has a task named {wanted!r} already. Choose another `name`.")
    return wanted


def join(ours: Tasks, theirs: Tasks) -> Tasks:
    """Joins the records of two parts of one model. Those with the same name become one."""
    by_name = {task.name: task for task in ours}
    for task in theirs:
        if twin := by_name.get(task.name):
            # The held-out rows go with their checksum and their signature.
            base = twin if twin.held_out else task
            task = dataclasses.replace(
                base,
                traces={**twin.traces, **task.traces},
                anchored=twin.anchored + task.anchored,
                stand_ins=twin.stand_ins + task.stand_ins,
                features=twin.features or task.features,
                answers=twin.answers + task.answers,
                pull_share=max(twin.pull_share, task.pull_share),
            )
        by_name[task.name] = task
    return tuple(by_name.values())


def stand_ins_of(tasks: Tasks) -> list[StandIns]:
    """Returns the tasks' stand-ins for inputs, the oldest first."""
    return [rows for task in tasks for rows in task.stand_ins]


def rows_of(tasks: Tasks) -> list[StandIns]:
    """Returns all rows that the tasks rehearse: stand-ins for inputs, and rows of features."""
    return [rows for task in tasks for rows in task.rehearsed]


def features_for(tasks: Tasks, key: OutputKey) -> list[StandIns]:
    """Returns the tasks' rows of features for one head."""
    sets = (task.features for task in tasks if task.features)
    return [rows for rows in sets if key in (rows.scores or ())]


def answers_of(tasks: Tasks) -> dict[OutputKey, Answer]:
    """Returns the newest record of each output."""
    return {answer.key: answer for task in tasks for answer in task.answers}


def known_classes(tasks: Tasks) -> dict[OutputKey, set[int]]:
    """Returns for each output the classes that some task commonly had."""
    known = collections.defaultdict[OutputKey, set[int]](set)
    for task in tasks:
        for answer in task.answers:
            known[answer.key].update(answer.classes)
    return known


def outline(tasks: Tasks) -> Hashable:
    """Is equal for two sets of records that the same compiled step can rehearse."""
    answers = {(key, answer.kind, answer.width) for key, answer in answers_of(tasks).items()}
    sets = {(rows.place, rows.origin, frozenset(rows.scores or ())) for rows in rows_of(tasks)}
    return frozenset(answers), frozenset(sets), any(task.holds_features for task in tasks)


def within_budget(tasks: Tasks) -> Tasks:
    """Thins the largest sets of stand-ins, until all of them fit."""
    held_out = [task.held_out for task in tasks if task.held_out]
    thinned = _thin(rows_of(tasks), BUDGET) | _thin(held_out, HELD_OUT_BUDGET)
    return tuple(task.map_rows(lambda rows: thinned.get(rows, rows)) for task in tasks)


def _thin(sets: list[StandIns], budget: int) -> dict[StandIns, StandIns]:
    """Returns a shorter replacement for each set that has more than its fair part of the bytes."""
    sizes = [sum(array.nbytes for array in rows.stored) for rows in sets]
    limit = fair_limit(sizes, budget)
    return {
        rows: rows.take(np.arange(max(1, len(rows) * limit // size)))
        for rows, size in zip(sets, sizes, strict=True)
        if size > limit
    }


def fair_limit(sizes: Iterable[int], room: int) -> int:
    """Returns the highest limit on each of the `sizes` under which their sum fits into `room`."""
    ordered = sorted(sizes)
    for index, size in enumerate(ordered):
        even_part = room // (len(ordered) - index)
        if size > even_part:
            return even_part
        room -= size
    return max(ordered, default=0)
