"""Adds a task's pools and answers to the layers where its inputs enter and its outputs leave."""

from __future__ import annotations

import dataclasses
import itertools
from typing import Any

import numpy as np

from gpm_tf.memory.records import Layers
from gpm_tf.recording.recording import Rehearsed
from gpm_tf.rehearsal import moments, pools
from gpm_tf.rehearsal.pools import Answer, Pool


def remembered(layers: Layers, found: Rehearsed, new_task: bool) -> Layers:
    """Returns the layers with what was `found`. More data of the last task is no `new_task`."""
    layers, rng = dict(layers), np.random.default_rng(0)

    def change(key: int, **fields: Any) -> None:
        memory = dataclasses.replace(layers[key].memory, **fields)
        layers[key] = dataclasses.replace(layers[key], memory=memory)

    for pool in found.pools:
        change(id(found.entry), pools=_with_pool(layers[id(found.entry)].memory.pools, pool, rng))
    for key in {id(head) for head, _ in found.answers if head is not None}:
        new = [answer for head, answer in found.answers if id(head) == key]
        pairs = itertools.zip_longest(layers[key].memory.answers, new)
        change(key, answers=tuple(_answer(*pair, new_task) for pair in pairs))
    return layers


def _with_pool(old: tuple[Pool, ...], new: Pool, rng: np.random.Generator) -> tuple[Pool, ...]:
    alike = [pool for pool in old if (pool.kind, pool.layout) == (new.kind, new.layout)]
    whole = alike[0] + new if alike else new
    whole = (moments.merged if new.kind == "drawn" else pools.thinned)(whole, rng)
    return *(pool for pool in old if pool not in alike), whole


def _answer(old: Answer | None, new: Answer | None, new_task: bool) -> Answer | None:
    return dataclasses.replace(new, tasks=old.tasks + new_task) if old and new else new or old


def described(layers: Layers, found: Rehearsed) -> str:
    """Says what later training will rehearse."""
    memory = layers[id(found.entry)].memory
    if not found.pools:
        return (
            f"No inputs of this task are rehearsed, since {found.obstacle}. The pull protects it."
        )
    return f"Rehearses {' and '.join(map(str, memory.pools))}, from '{memory.name}' on."
