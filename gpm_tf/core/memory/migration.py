"""Brings the task records of older formats up to date.

Up to format 6, a task had *pools*: Gaussians that were drawn from while training, or rows. Each is
drawn from once when it is read, and the anchor answers the rows once the memory meets its model.

A memory of format 5 or older only counted its tasks. Each curvature there has its own strength, and
counts of tasks and of updates. Each layer has one pool for all tasks, and each head counts the
tasks that it has answered. The records that are made of these give the same weights.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import json
import math
from typing import Any

import keras
import numpy as np

from gpm_tf.core.anchored import answers, drawing, encoding, objective, tasks, teacher
from gpm_tf.core.anchored.gaussians import Columns, Gaussian, Mixture
from gpm_tf.core.anchored.stand_ins import Leaf, Place, StandIns, shorten
from gpm_tf.core.anchored.tasks import Answer, Task, Tasks
from gpm_tf.core.anchored.teacher import NamedLayers
from gpm_tf.core.memory.state import LayerMemory, Layers, anchor_values
from gpm_tf.core.subspace import AnchoredRule, rules

# No file has more tasks than this, unless it is damaged.
MAX_TASKS = 100_000


def with_times(records: Tasks) -> Tasks:
    """Before format 7, tasks counted as learned one after another."""
    stamped: Tasks = ()
    for task in records:
        stamped += (tasks.stamp(task, stamped),)
    return tasks.within_budget(stamped)


def with_stand_ins(task: Task, entry: Any, arrays: Any) -> Task:
    """Gives a task of format 6 the stand-ins of its pools."""
    sets = [rows for pool in entry["pools"] for rows in _read_pool(pool, pool["entry"], arrays)[0]]
    held_out = None
    if pool := entry["held_out"]:
        (rows, *_), _ = _read_pool(pool, pool["entry"], arrays)
        pairs = zip(task.answers, entry["answers"], strict=True)
        decisions = {answer.key: arrays[stored["decisions"]] for answer, stored in pairs}
        is_refined = any(rows.origin == "refined" for rows in sets)
        origin = "refined" if is_refined else "drawn"
        held_out = dataclasses.replace(rows, origin=origin, scores=decisions)
    return dataclasses.replace(task, stand_ins=tuple(sets), held_out=held_out)


def _read_pool(entry: Any, layer: str, arrays: Any) -> tuple[list[StandIns], float]:
    """Returns a pool's rows, in a set for each weight, and the share of the pull that they need."""
    leaves = tuple(Leaf(tuple(leaf["shape"]), leaf["dtype"]) for leaf in entry["leaves"])
    place = Place(layer, leaves, json.dumps(entry["structure"]))
    shares = arrays[f"{entry['arrays']}.shares"]
    origin = entry["kind"].replace("sampled", "written")
    if origin != "drawn":
        rows = StandIns(origin, place, tuple(place.split(arrays[f"{entry['arrays']}.means"])))
        groups = (np.flatnonzero(shares == share) for share in np.unique(shares))
        sets = [dataclasses.replace(rows.take(g), share=float(shares[g].sum())) for g in groups]
        return sets, 1.0
    mixture = _mixture(entry, place, arrays)
    count = drawing.row_count(place, 0, is_cheap=True)
    values = place.split(mixture.draw(count, np.random.default_rng(0)))
    for number, stored in enumerate(entry["leaves"]):
        if stored["padded"]:
            values[number] = encoding.padding_last(values[number], 0)
        values[number] = shorten(encoding.as_leaf(values[number], leaves[number]))
    rows = StandIns(origin, place, tuple(values), float(shares.sum()))
    return [rows], objective.pull_beside_draws(mixture.missed, math.inf)


def _mixture(entry: Any, place: Place, arrays: Any) -> Mixture:
    prefix = entry["arrays"]
    parts = [arrays[f"{prefix}.{name}"] for name in ("means", "directions", "margins", "tables")]
    if (gaps := arrays.get(f"{prefix}.gaps")) is not None:
        parts.append(gaps)
    sizes = [leaf.size for leaf in place.leaves]
    is_discrete = np.repeat([leaf["discrete"] for leaf in entry["leaves"]], sizes)
    choices = [
        slice(offset + start, offset + end)
        for leaf, offset in zip(entry["leaves"], np.cumsum([0, *sizes]), strict=False)
        for start, end in leaf.get("choices", ())
    ]
    columns = Columns(np.flatnonzero(is_discrete), choices)
    return Mixture(list(map(Gaussian, *parts)), list(arrays[f"{prefix}.shares"]), columns)


def answer(records: Tasks, layers: Layers, named: NamedLayers, model: keras.Layer) -> Tasks:
    """Has the anchor answer the stand-ins that still lack their scores.

    Those that cannot be run yet go on waiting. A `fit` then says what is wrong with them.
    """
    if all(rows.scores is not None for rows in tasks.stand_ins_of(records)):
        return records
    anchors = anchor_values(layers)
    held = teacher.held_outputs(model, tasks.answers_of(records), named)

    def with_scores(rows: StandIns, task: Task) -> StandIns:
        outputs = [h for h in held if any(a.key == h.answer.key for a in task.answers)]
        if rows.scores is None and len(outputs) == len(task.answers):
            with contextlib.suppress(Exception):  # The user's layers may raise anything.
                scores = {h.answer.key: _scores(rows, h, named, anchors) for h in outputs}
                return dataclasses.replace(rows, scores={k: v for k, v in scores.items() if len(v)})
        return rows

    return tuple(task.map_rows(functools.partial(with_scores, task=task)) for task in records)


def _scores(rows: StandIns, held: teacher.Held, named: NamedLayers, anchors: Any) -> np.ndarray:
    """Returns the anchor's scores for one output, or none if they are too many to store."""
    if rows.origin == "written":
        return np.zeros(0)
    start = held.start(rows.place, named)
    assert start is not None
    kinds = {held.index: held.answer.kind}
    answerer = answers.Answerer(held.chain, start, rows.place, kinds, scored=kinds)
    if not answers.are_storable(answerer(rows.take(np.arange(1)))[held.index].size, rows.place):
        return np.zeros(0)
    return answerer(rows, anchors)[held.index][..., : held.answer.width]


def with_records(
    manifest: Any, arrays: Any, memories: list[LayerMemory]
) -> tuple[AnchoredRule, Tasks, list[LayerMemory]]:
    """Returns the anchored rule's settings, the records, and the layers' memories for those."""
    even_tasks = objective.TUNING.even_tasks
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
        k: (t := s.get("tasks", even_tasks), s.get("recordings", t)) for k, s in sites.items()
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
    for layer in manifest["layers"]:
        pools = [_read_pool(entry, layer["name"], arrays) for entry in layer.get("pools", ())]
        sets = [rows for of_pool, _ in pools for rows in of_pool]
        owners = int(np.clip(round(sum(rows.share for rows in sets)), bool(sets), updates))
        shared = tuple(dataclasses.replace(rows, share=rows.share / owners) for rows in sets)
        for number in itertools.islice(turns, owners):
            share = min(share for _, share in pools)
            change(number, stand_ins=records[number].stand_ins + shared, pull_share=share)
    turns = itertools.cycle(range(count - updates, count - updates + learned))
    for layer in manifest["layers"]:
        for position, one in enumerate(layer.get("answers", ())):
            for first in itertools.islice(turns, min(learned, one["tasks"]) if one else 0):
                answer = Answer(layer["name"], position, one["kind"], one["weight"], one["width"])
                last = first == count - updates + learned - 1
                for number in range(first, count if last else first + 1):
                    change(number, answers=(*records[number].answers, answer))

    weights, scaled = objective.weights(tuple(records), AnchoredRule()).pull, []
    for memory in memories:
        matrices = dict(memory.matrices)
        for name, matrix in memory.matrices.items():
            if curvature := matrix.curvature:
                own_tasks, own_updates = counts[memory.name, name]
                factor = (even_tasks * own_tasks) ** 0.5 / own_updates / weights[memory.name]
                outputs = curvature.outputs.scaled(np.full(len(curvature.outputs.rest), factor))
                curvature = dataclasses.replace(curvature, outputs=outputs)
                matrices[name] = dataclasses.replace(matrix, curvature=curvature)
        scaled.append(dataclasses.replace(memory, matrices=matrices))
    return rule, tuple(records), scaled
