"""A task as a record, and the one function that gives the anchored rule's weights.

Records are immutable, and name layers by `LayerMemory.name`. A memory's tasks are a tuple of them,
in the order in which they were recorded.
"""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import itertools
from collections.abc import Collection, Hashable, Mapping, Sequence

import numpy as np

from gpm_tf.anchored import moments
from gpm_tf.anchored.pools import Pool
from gpm_tf.privacy.limits import MIN_EXAMPLES
from gpm_tf.subspace import AnchoredRule

# This many tasks pull as hard as the sum of their curvatures. Fewer pull harder than their sum, and
# more pull less. It was tuned on 10 and on 50 tasks of permuted MNIST.
EVEN_TASKS = 4
# A task that is rehearsed well leaves this share to the pull. More held back the forecaster of
# ETTh1, the digits and SmolLM2, on their validation sets.
LEAST_PULL = 0.001
# A network can tell refined stand-ins from real inputs, so only the pull holds what it makes of the
# real ones. A curvature counts once for each matrix that trains, and beside such stand-ins at least
# this many times. It was chosen on validation images, for networks with 4 and with 11 matrices.
REFINED_PULL = 4
# All tasks' held-out stand-ins take at most this many numbers: 32 or 64 MiB.
HELD_OUT_BUDGET = 2**24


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
        decisions: What it then answered to the task's held-out stand-ins: see `answers.Decider`.
    """

    head: str
    position: int
    kind: str
    weight: float
    width: int | None
    trained: bool = True
    decisions: np.ndarray | None = dataclasses.field(default=None, compare=False)


@dataclasses.dataclass(frozen=True, eq=False)
class Task:
    """What one update has recorded, beside the sums that it added to the layers.

    Attributes:
        name: Unique within a memory.
        anchored: The layers whose curvatures include this task.
        continues: Whether the model had not learned since the update before. The two then count as
            parts of one task.
        pools: What its stand-ins are drawn from. Old tasks share a pool once the budget is spent.
        answers: The outputs that it was recorded with.
        pull_share: The share of the pull that it still needs while it is rehearsed.
        traces: What it added to the trace of each anchored layer's curvatures.
        held_out: Stand-ins that are never rehearsed, by which a model is checked.
        mismatch: How unlike the real inputs its stand-ins are: see `features.mismatch`.
        checksum: That of the weights before the layer where they enter.
        vocabularies: The size and the checksum of each vocabulary in the model.
        time: Orders the tasks by when they were learned. Those of models that have been merged
            may have the same.
        fingerprint: Is equal for copies of this record, whatever has become of their names.
    """

    name: str
    anchored: tuple[str, ...] = ()
    continues: bool = False
    pools: tuple[Pool, ...] = ()
    answers: tuple[Answer, ...] = ()
    pull_share: float = 1.0
    traces: Mapping[str, float] = dataclasses.field(default_factory=dict)
    held_out: Pool | None = None
    mismatch: float = 0.0
    checksum: int = 0
    vocabularies: tuple[tuple[int, int], ...] = ()
    time: int = 0
    fingerprint: str = ""

    def on_layers(self, names: Mapping[str, str]) -> Task:
        """Returns the record with new `names` for its layers, and without the other layers."""
        replace, own = dataclasses.replace, self.held_out
        return replace(
            self,
            traces={names[name]: trace for name, trace in self.traces.items() if name in names},
            held_out=replace(own, entry=names[own.entry]) if own and own.entry in names else None,
            anchored=tuple(names[name] for name in self.anchored if name in names),
            pools=tuple(replace(p, entry=names[p.entry]) for p in self.pools if p.entry in names),
            answers=tuple(replace(a, head=names[a.head]) for a in self.answers if a.head in names),
        )

    def without_pull_on(self, layers: Collection[str]) -> Task:
        """Returns the record for a memory in which these layers have lost their curvatures."""
        anchored = tuple(name for name in self.anchored if name not in layers)
        traces = {name: trace for name, trace in self.traces.items() if name not in layers}
        return dataclasses.replace(self, anchored=anchored, traces=traces)


Tasks = tuple[Task, ...]


@dataclasses.dataclass(frozen=True)
class Weights:
    """How much each part of the anchored rule counts, against the new task's loss.

    Attributes:
        rehearsal: The weight of each task's divergence, by its name.
        pull: The weight of each layer's curvature, in a step that does not rehearse. A layer that
            no record names counts as one task's.
        pull_share: What that is multiplied by in a step that does.
    """

    rehearsal: dict[str, float]
    pull: dict[str, float]
    pull_share: float


def stamped(task: Task, earlier: Tasks) -> Task:
    """Returns a new record with its time and its fingerprint."""
    latest = max((other.time for other in earlier), default=0)
    digest = hashlib.sha256(repr((task.name, sorted(task.traces.values()))).encode())
    for pool in task.pools:
        digest.update(pool.means.tobytes())
    time = latest if task.continues else latest + 1
    return dataclasses.replace(task, time=time, fingerprint=digest.hexdigest()[:16])


def ages(tasks: Tasks) -> dict[str, int]:
    """Returns by each task's name how many came after it, counting the one that is to come."""
    times = sorted({task.time for task in tasks}, reverse=True)
    return {task.name: 1 + times.index(task.time) for task in tasks}


def weights(
    tasks: Tasks, rule: AnchoredRule, rehearsed: Collection[str] = (), sgd: bool = False
) -> Weights:
    """Returns every weight of the anchored rule.

    In rehearsal each old task counts `strength` times as much as the new one. The pull grows only
    as the root of the number of tasks: a plain sum is too weak for the first few, whose weights
    still have far to move, and after dozens it leaves no room to learn. The curvatures are summed
    over the tasks, so the pull is as strong as the task that needs it most. With a half-life, a
    task fades by the number of later ones, which includes the task that is being learned.

    Args:
        tasks: The records.
        rule: Gives the strength and the half-life.
        rehearsed: The names of the tasks whose stand-ins reach all layers that train.
        sgd: Whether the optimizer is SGD, whose steps grow with the gradient. Rehearsal then
            weighs at most as much as the new task, and the pull does the rest.
    """
    runs = list(itertools.accumulate(not task.continues for task in tasks))
    parts = {t.name: 1 / runs.count(run) for t, run in zip(tasks, runs, strict=True)}
    fades = {name: 0.5 ** (age / (rule.half_life or np.inf)) for name, age in ages(tasks).items()}
    anchored = [task for task in tasks if task.anchored]
    total = min(1.0, rule.strength) * sum(parts[t.name] * fades[t.name] for t in anchored)
    allowed = 1 / max(1.0, total) if sgd else 1.0
    in_layer = collections.defaultdict[str, list[str]](list)
    for task in anchored:
        for layer in task.anchored:
            in_layer[layer].append(task.name)

    def pull(names: list[str]) -> float:
        count, fade = sum(parts[name] for name in names), np.mean([fades[name] for name in names])
        return rule.strength * (EVEN_TASKS * count) ** 0.5 / len(names) * float(fade)

    newest = max((fades[task.name] for task in anchored), default=1.0) or 1.0
    needed = (
        (task.pull_share if task.name in rehearsed else 1.0) * fades[task.name] / newest
        for task in anchored
    )
    single = rule.strength * EVEN_TASKS**0.5
    return Weights(
        {name: rule.strength * allowed * part * fades[name] for name, part in parts.items()},
        collections.defaultdict(lambda: single, {k: pull(v) for k, v in in_layer.items()}),
        max(1 - allowed, max(needed, default=1.0)),
    )


def pull_share(
    pools: Sequence[Pool],
    examples: float,
    mismatch: float = 0.0,
    matrices: int = 1,
    lora: bool = False,
) -> float:
    """Returns the share of the pull that a task needs, beside rehearsal from its `pools`.

    The pull makes up for the variance that the moments miss, for the `mismatch` of refined
    stand-ins, and for moments of few examples. Its share falls smoothly from all of it, at the
    fewest examples that have moments at all. A language model needs all of it, since whole
    matrices can learn its few texts by heart, unless it trains only through LoRA.

    Args:
        pools: Those of the task.
        examples: How many their moments were taken from.
        mismatch: See `Task`.
        matrices: The number of those that train.
        lora: Whether they all are LoRA factors.
    """
    if lora and any(pool.kind == "sampled" for pool in pools):
        return LEAST_PULL
    missed = [pool.missed**3 for pool in pools if pool.kind == "drawn"]
    refined = min(1.0, max(mismatch, REFINED_PULL / max(1, matrices)))
    missed += [refined for pool in pools if pool.kind == "refined"]
    if not missed:
        return 1.0
    return max(LEAST_PULL, *missed, min(1.0, MIN_EXAMPLES / examples) ** 4)


def free_name(tasks: Tasks, wanted: str | None) -> str:
    """Returns the name of the next task: `wanted`, or else the next number."""
    taken = [task.name for task in tasks]
    if wanted is None:
        return next(str(n) for n in itertools.count(len(tasks) + 1) if str(n) not in taken)
    if not isinstance(wanted, str) or not wanted:
        raise ValueError(f'`name` must be a string, such as "2026-03". Received: {wanted!r}')
    if wanted in taken:
        raise ValueError(f"The memory has a task named {wanted!r} already. Choose another `name`.")
    return wanted


def joined(ours: Tasks, theirs: Tasks) -> Tasks:
    """Joins the records of two parts of one model. Those with the same name become one."""
    found = {task.name: task for task in ours}
    for task in theirs:
        if own := found.get(task.name):
            task = dataclasses.replace(
                own if own.held_out else task,
                traces={**own.traces, **task.traces},
                anchored=own.anchored + task.anchored,
                pools=own.pools + task.pools,
                answers=own.answers + task.answers,
                pull_share=max(own.pull_share, task.pull_share),
            )
        found[task.name] = task
    return tuple(found.values())


def pools_of(tasks: Tasks) -> list[Pool]:
    """Returns the tasks' pools, the oldest first. One that several tasks share is listed once."""
    return list({id(pool.means): pool for task in tasks for pool in task.pools}.values())


def answers_of(tasks: Tasks) -> dict[tuple[str, int], Answer]:
    """Returns the newest record of each output, by its head and position."""
    return {(one.head, one.position): one for task in tasks for one in task.answers}


def outline(tasks: Tasks) -> Hashable:
    """Is equal for two sets of records that the same compiled step can rehearse."""
    answers = ((key, one.kind, one.width) for key, one in answers_of(tasks).items())
    pools = pools_of(tasks)
    refined = frozenset(pool.place for pool in pools if pool.kind == "refined")
    return frozenset(pool.place for pool in pools), refined, frozenset(answers)


def within_budget(tasks: Tasks) -> Tasks:
    """Shrinks the pools until all tasks' moments, and all their rows, fit into their budgets.

    The pools with the most groups lose some first. Once each has only one, the oldest are joined.
    """
    rng = np.random.default_rng(0)
    for drawn, budget in (True, moments.MOMENTS_BUDGET), (False, moments.KEPT_BUDGET):
        while True:
            pools = [pool for pool in pools_of(tasks) if (pool.kind == "drawn") == drawn]
            sizes = np.array([sum(array[0].size for array in p.arrays.values()) for p in pools])
            alike = (pair for pair in itertools.combinations(pools, 2) if _alike(*pair))
            if sizes.sum() <= budget or (oldest := next(alike, None)) is None:
                break
            tasks = _with_one_pool(tasks, oldest, 1, rng)
        counts = np.array([len(pool.shares) for pool in pools])
        most = int(counts.max(initial=1))
        while most > 1 and sizes @ np.minimum(counts, most) > budget:
            most -= 1
        for pool in (pool for pool in pools if len(pool.shares) > most):
            tasks = _with_one_pool(tasks, [pool], most, rng)
    widths = sum(task.held_out.layout.width for task in tasks if task.held_out)
    return tuple(with_held_out(task, max(1, HELD_OUT_BUDGET // max(1, widths))) for task in tasks)


def with_held_out(task: Task, rows: int) -> Task:
    """Returns the record with at most so many held-out stand-ins, and with 0, none."""
    if task.held_out is None or len(task.held_out.means) <= rows:
        return task
    answers = tuple(
        dataclasses.replace(one, decisions=one.decisions[:rows].copy() if rows else None)
        if one.decisions is not None
        else one
        for one in task.answers
    )
    held_out = task.held_out.only(np.arange(rows)) if rows else None
    return dataclasses.replace(task, answers=answers, held_out=held_out)


def _alike(one: Pool, other: Pool) -> bool:
    return (one.entry, one.kind, one.layout) == (other.entry, other.kind, other.layout)


def _with_one_pool(
    tasks: Tasks, pools: Sequence[Pool], groups: int, rng: np.random.Generator
) -> Tasks:
    """Puts one pool, of at most so many `groups`, in the place of `pools` in every task."""
    old = {id(pool.means) for pool in pools}
    uses = collections.Counter(id(p.means) for t in tasks for p in t.pools if id(p.means) in old)
    parts = [p.with_arrays({"shares": p.shares * uses[id(p.means)] / uses.total()}) for p in pools]
    new = moments.reduced(sum(parts[1:], parts[0]), groups, rng)
    return tuple(
        dataclasses.replace(t, pools=tuple(new if id(p.means) in old else p for p in t.pools))
        for t in tasks
    )
