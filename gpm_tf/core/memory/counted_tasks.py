"""Makes task records for a memory of format 5 or older, which only counted its tasks.

Each curvature there has its own strength, and counts of tasks and of updates. Each layer has one
pool for all tasks, and each head counts the tasks that it has answered. The records that are made
of these give the pull and the rehearsal the same weights as before.
"""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np

from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.tasks import Answer, Task, Tasks
from gpm_tf.core.memory.migration import read_pool
from gpm_tf.core.memory.state import LayerMemory
from gpm_tf.core.subspace import AnchoredRule, rules

# No file has more tasks than this, unless it is damaged.
MAX_TASKS = 100_000

# Each curvature's numbers of tasks and of updates, by the names of its layer and its site.
_Counts = dict[tuple[str, str], tuple[int, int]]


def make_records(
    manifest: Any, arrays: Any, memories: list[LayerMemory]
) -> tuple[AnchoredRule, Tasks, list[LayerMemory]]:
    """Returns the anchored rule's settings, the records, and the layers' memories for those."""
    count = int(manifest["tasks"])
    if not 0 <= count <= MAX_TASKS:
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
    if not sites:
        return rule, tuple(records), memories
    counts = {key: _read_counts(site) for key, site in sites.items()}
    if min(count, *map(min, counts.values())) < 1:
        raise ValueError("a curvature counts no task")

    # The last updates were anchored. The first of those are tasks, and the rest continue the last.
    tasks, updates = (min(count, max(column)) for column in zip(*counts.values(), strict=True))
    anchored = range(count - updates, count)
    learned = range(anchored.start, anchored.start + tasks)
    for number in anchored:
        layers = (layer for (layer, _), (_, recent) in counts.items() if number >= count - recent)
        records[number] = dataclasses.replace(
            records[number], anchored=tuple(dict.fromkeys(layers)), continues=number >= learned.stop
        )
    _deal_pools(records, anchored, manifest["layers"], arrays)
    _deal_answers(records, learned, manifest["layers"])
    pulls = objective.weights(tuple(records), AnchoredRule()).pull
    return rule, tuple(records), [_rescale(memory, counts, pulls) for memory in memories]


def _read_counts(site: Any) -> tuple[int, int]:
    """Version 3 has no counts. It pulled by the plain sum, as a memory of `even_tasks` does."""
    tasks = site.get("tasks", objective.TUNING.even_tasks)
    return tasks, site.get("recordings", tasks)


def _deal_pools(records: list[Task], anchored: range, layers: Any, arrays: Any) -> None:
    """Which task a pool came from is unknown, so the `anchored` records take them in turn."""
    turns = itertools.cycle(anchored)
    for layer in layers:
        pools = [read_pool(entry, layer["name"], arrays) for entry in layer.get("pools", ())]
        sets = [rows for pool_sets, _ in pools for rows in pool_sets]
        if not sets:
            continue
        # Each task's shares add up to 1, so the sum of all shares counts the tasks.
        owners = int(np.clip(round(sum(rows.share for rows in sets)), 1, len(anchored)))
        shared = tuple(dataclasses.replace(rows, share=rows.share / owners) for rows in sets)
        pull_share = min(share for _, share in pools)
        for number in itertools.islice(turns, owners):
            task = records[number]
            records[number] = dataclasses.replace(
                task, stand_ins=task.stand_ins + shared, pull_share=pull_share
            )


def _deal_answers(records: list[Task], learned: range, layers: Any) -> None:
    """Which tasks a head has answered is unknown, so the `learned` records take them in turn."""
    turns = itertools.cycle(learned)
    for layer in layers:
        for position, entry in enumerate(layer.get("answers", ())):
            if not entry:
                continue
            answer = Answer(layer["name"], position, entry["kind"], entry["weight"], entry["width"])
            for first in itertools.islice(turns, min(len(learned), entry["tasks"])):
                # The updates that continue the last task have its answers too.
                stop = len(records) if first == learned[-1] else first + 1
                for number in range(first, stop):
                    task = records[number]
                    records[number] = dataclasses.replace(task, answers=(*task.answers, answer))


def _rescale(memory: LayerMemory, counts: _Counts, pulls: dict[str, float]) -> LayerMemory:
    """Scales a layer's curvatures, so that they pull as hard with the records as they did."""
    matrices = dict(memory.matrices)
    for name, matrix in memory.matrices.items():
        if curvature := matrix.curvature:
            tasks, updates = counts[memory.name, name]
            factor = (objective.TUNING.even_tasks * tasks) ** 0.5 / updates / pulls[memory.name]
            outputs = curvature.outputs.scaled(np.full(len(curvature.outputs.rest), factor))
            curvature = dataclasses.replace(curvature, outputs=outputs)
            matrices[name] = dataclasses.replace(matrix, curvature=curvature)
    return dataclasses.replace(memory, matrices=matrices)
