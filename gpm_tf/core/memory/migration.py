"""Brings the task records of older formats up to date.

Up to format 6, a task had *pools*: Gaussians that were drawn from while training, or rows. Each is
drawn from once when it is read, and the anchor answers the rows once the memory meets its model.

A memory of format 5 or older has no records at all. `counted_tasks` makes them.
"""

from __future__ import annotations

import dataclasses
import functools
import json
import math
from typing import Any

import keras
import numpy as np

from gpm_tf.core.anchored import answers, drawing, encoding, objective, tasks, teacher
from gpm_tf.core.anchored.gaussians import Columns, Gaussian, Mixture
from gpm_tf.core.anchored.stand_ins import Leaf, Place, StandIns, shorten
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.anchored.teacher import NamedLayers
from gpm_tf.core.memory.state import Layers, anchor_values


def stamp_in_order(records: Tasks) -> Tasks:
    """Gives times to tasks from before format 7, which counted as learned one after another."""
    stamped: Tasks = ()
    for task in records:
        stamped += (tasks.stamp(task, stamped),)
    return tasks.within_budget(stamped)


def convert_pools(task: Task, entry: Any, arrays: Any) -> Task:
    """Gives a task of format 6 the stand-ins of its pools."""
    sets = []
    for pool in entry["pools"]:
        pool_sets, _ = read_pool(pool, pool["entry"], arrays)
        sets.extend(pool_sets)
    held_out = None
    if pool := entry["held_out"]:
        (rows, *_), _ = read_pool(pool, pool["entry"], arrays)
        pairs = zip(task.answers, entry["answers"], strict=True)
        decisions = {answer.key: arrays[stored["decisions"]] for answer, stored in pairs}
        is_refined = any(rows.origin == "refined" for rows in sets)
        origin = "refined" if is_refined else "drawn"
        held_out = dataclasses.replace(rows, origin=origin, scores=decisions)
    return dataclasses.replace(task, stand_ins=tuple(sets), held_out=held_out)


def read_pool(entry: Any, layer: str, arrays: Any) -> tuple[list[StandIns], float]:
    """Returns a pool's rows, in a set for each weight, and the share of the pull that they need."""
    leaves = tuple(Leaf(tuple(leaf["shape"]), leaf["dtype"]) for leaf in entry["leaves"])
    place = Place(layer, leaves, json.dumps(entry["structure"]))
    shares = arrays[f"{entry['arrays']}.shares"]
    origin = entry["kind"].replace("sampled", "written")
    if origin != "drawn":
        rows = StandIns(origin, place, tuple(place.split(arrays[f"{entry['arrays']}.means"])))
        sets = []
        for share in np.unique(shares):
            indices = np.flatnonzero(shares == share)
            sets.append(dataclasses.replace(rows.take(indices), share=float(shares[indices].sum())))
        return sets, 1.0
    mixture = _read_mixture(entry, place, arrays)
    count = drawing.row_count(place, 0, is_cheap=True)
    values = place.split(mixture.draw(count, np.random.default_rng(0)))
    for number, stored in enumerate(entry["leaves"]):
        if stored["padded"]:
            values[number] = encoding.padding_last(values[number], 0)
        values[number] = shorten(encoding.as_leaf(values[number], leaves[number]))
    rows = StandIns(origin, place, tuple(values), float(shares.sum()))
    return [rows], objective.pull_beside_draws(mixture.missed, math.inf)


def _read_mixture(entry: Any, place: Place, arrays: Any) -> Mixture:
    prefix = entry["arrays"]
    parts = [arrays[f"{prefix}.{name}"] for name in ("means", "directions", "margins", "tables")]
    gaps = arrays.get(f"{prefix}.gaps")
    if gaps is not None:
        parts.append(gaps)
    sizes = [leaf.size for leaf in place.leaves]
    is_discrete = np.repeat([leaf["discrete"] for leaf in entry["leaves"]], sizes)
    choices = []
    for leaf, offset in zip(entry["leaves"], np.cumsum([0, *sizes]), strict=False):
        for start, end in leaf.get("choices", ()):
            choices.append(slice(offset + start, offset + end))
    columns = Columns(np.flatnonzero(is_discrete), choices)
    return Mixture(list(map(Gaussian, *parts)), list(arrays[f"{prefix}.shares"]), columns)


def score_stand_ins(
    records: Tasks, layers: Layers, named: NamedLayers, model: keras.Layer
) -> Tasks:
    """Has the anchor answer the stand-ins that still lack their scores.

    Those that cannot be run yet go on waiting. A `fit` then says what is wrong with them.
    """
    if all(rows.scores is not None for rows in tasks.stand_ins_of(records)):
        return records
    anchors = anchor_values(layers)
    held_outputs = teacher.held_outputs(model, tasks.answers_of(records), named)

    def add_scores(rows: StandIns, task: Task) -> StandIns:
        keys = {recorded.key for recorded in task.answers}
        outputs = [held for held in held_outputs if held.answer.key in keys]
        if rows.scores is not None or len(outputs) != len(task.answers):
            return rows
        try:
            scores = {held.answer.key: _score(rows, held, named, anchors) for held in outputs}
            storable = {key: values for key, values in scores.items() if len(values)}
        except Exception:  # The user's layers may raise anything.
            return rows
        return dataclasses.replace(rows, scores=storable)

    return tuple(task.map_rows(functools.partial(add_scores, task=task)) for task in records)


def _score(rows: StandIns, held: teacher.Held, named: NamedLayers, anchors: Any) -> np.ndarray:
    """Returns the anchor's scores for one output, or none if they are too many to store."""
    if rows.origin == "written":
        return np.zeros(0)
    start = held.start(rows.place, named)
    assert start is not None
    kinds = {held.index: held.answer.kind}
    answerer = answers.Answerer(held.chain, start, rows.place, kinds, scored=kinds)
    first_scores = answerer(rows.take(np.arange(1)))[held.index]
    if not answers.are_storable(first_scores.size, rows.place):
        return np.zeros(0)
    return answerer(rows, anchors)[held.index][..., : held.answer.width]
