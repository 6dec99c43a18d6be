"""Brings the task records of older formats up to date.

A memory of format 5 or older only counted its tasks. Each curvature there has its own strength, and
counts of tasks and of updates. Each layer has one pool for all tasks, and each head counts the
tasks that it has answered. The records that are made of these give the same weights.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from gpm_tf.anchored import tasks
from gpm_tf.anchored.pools import Pool
from gpm_tf.anchored.tasks import EVEN_TASKS, Answer, Task, Tasks
from gpm_tf.memory.state import LayerMemory
from gpm_tf.subspace import AnchoredRule, rules

# No file has more tasks than this, unless it is damaged.
MAX_TASKS = 100_000


def with_times(records: Tasks) -> Tasks:
    """Before format 7, tasks counted as learned one after another."""
    stamped: Tasks = ()
    for task in records:
        stamped += (tasks.stamped(task, stamped),)
    return stamped


def with_records(
    manifest: Any, pools: list[Pool], memories: list[LayerMemory]
) -> tuple[AnchoredRule, Tasks, list[LayerMemory]]:
    """Returns the anchored rule's settings, the records, and the layers' memories for those."""
    if not 0 <= (count := int(manifest["tasks"])) <= MAX_TASKS:
        raise ValueError(f"it counts {count} tasks")
    records = [Task(str(number + 1)) for number in range(count)]
    sites = {
        (layer["name"], name): site
        for layer in manifest["layers"]
        for name, site in layer["sites"].items()
        if "curvature" in site
    }
    rule = rules.get(manifest["settings"].get("rule", "gpm"))
    if not isinstance(rule, AnchoredRule):
        _, strength, interval = next((site["curvature"] for site in sites.values()), (0, 1, None))
        rule = AnchoredRule(strength, interval, rehearse=False)
    # Version 3 has no counts, and pulled by the plain sum.
    counts = {
        k: (t := s.get("tasks", EVEN_TASKS), s.get("recordings", t)) for k, s in sites.items()
    }
    if not counts:
        return rule, tuple(records), memories
    if min(count, *map(min, counts.values())) < 1:
        raise ValueError("a curvature counts no task")

    def change(number: int, **fields: Any) -> None:
        records[number] = dataclasses.replace(records[number], **fields)

    learned, updates = (min(count, max(column)) for column in zip(*counts.values(), strict=True))
    for number in range(count - updates, count):
        layers = (layer for (layer, _), (_, own) in counts.items() if number >= count - own)
        change(number, anchored=tuple(dict.fromkeys(layers)))
        change(number, continues=number >= count - updates + learned)

    # Which task a pool or a head came from is unknown, so they are dealt out in turn.
    turns = itertools.cycle(range(count - updates, count))
    for _, group in itertools.groupby(pools, lambda pool: pool.entry):
        alike = list(group)
        owners = int(np.clip(round(sum(float(pool.shares.sum()) for pool in alike)), 1, updates))
        shared = tuple(pool.with_arrays({"shares": pool.shares / owners}) for pool in alike)
        for number in itertools.islice(turns, owners):
            share = tasks.pull_share(shared, math.inf)
            change(number, pools=records[number].pools + shared, pull_share=share)
    turns = itertools.cycle(range(count - updates, count - updates + learned))
    for layer in manifest["layers"]:
        for position, one in enumerate(layer.get("answers", ())):
            for first in itertools.islice(turns, min(learned, one["tasks"]) if one else 0):
                answer = Answer(layer["name"], position, one["kind"], one["weight"], one["width"])
                last = first == count - updates + learned - 1
                for number in range(first, count if last else first + 1):
                    change(number, answers=(*records[number].answers, answer))

    weights, scaled = tasks.weights(tuple(records), AnchoredRule()).pull, []
    for memory in memories:
        matrices = dict(memory.matrices)
        for name, matrix in memory.matrices.items():
            if curvature := matrix.curvature:
                own_tasks, own_updates = counts[memory.name, name]
                factor = (EVEN_TASKS * own_tasks) ** 0.5 / own_updates / weights[memory.name]
                outputs = curvature.outputs.scaled(np.full(len(curvature.outputs.rest), factor))
                curvature = dataclasses.replace(curvature, outputs=outputs)
                matrices[name] = dataclasses.replace(matrix, curvature=curvature)
        scaled.append(dataclasses.replace(memory, matrices=matrices))
    return rule, tuple(records), scaled
