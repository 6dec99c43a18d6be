"""Makes the memory of a merged model from those of its sources."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator

import keras
import numpy as np

from gpm_tf.core.adapters import lora
from gpm_tf.core.adapters.layers import layer_paths
from gpm_tf.core.anchored import tasks
from gpm_tf.core.backend import internals
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.slots import mark_folded
from gpm_tf.core.memory.state import BoundLayer, LayerMemory
from gpm_tf.core.merging.sources import Members, Source
from gpm_tf.core.subspace import Curvature, MatrixMemory


def merge_memories(merged: keras.Model, sources: list[Source], members: Members) -> None:
    """Gives the merged model all tasks' records, and the sum of their curvatures."""
    paths = layer_paths(merged)
    layers = {
        id(layer): _merge_layer_memories(layer, paths[id(layer)], originals)
        for layer, originals in members.items()
    }
    records = _rename_namesakes(_collect_tasks(sources, paths))
    live = LiveMemory(provisional=True)
    live.configure(**sources[0].live.settings)
    if any(source.live.unconcealed for source in sources):
        live.note_unconcealed()
    live.commit(layers, tasks.within_budget(records), [merged])
    live.bind(internals.all_layers(merged))
    adapted = [layer for layer in members if getattr(layer, "lora_enabled", False)]
    for layer in adapted:
        lora.fold(layer)
    if adapted:
        mark_folded(internals.all_layers(merged))


def _collect_tasks(sources: list[Source], paths: dict[int, str]) -> list[tuple[tasks.Task, str]]:
    """Returns each task once, as old as it is in its own model, and with that model's title."""
    by_fingerprint: dict[str, tuple[tasks.Task, str]] = {}
    for source in sources:
        names = {name: paths[id(source.twins[id(layer)])] for name, layer in source.named.items()}
        ages = tasks.ages(source.live.tasks)
        for task in source.live.tasks:
            answers = tuple(
                answer
                for answer in task.answers
                if id(source.named[answer.head]) not in source.idle
            )
            task = dataclasses.replace(task, answers=answers, time=-ages[task.name])
            if task.features:  # Nothing shows how merging has moved its features.
                task = dataclasses.replace(task, held_out=None)
            by_fingerprint.setdefault(task.fingerprint, (task.on_layers(names), source.title))
    return list(by_fingerprint.values())


def _rename_namesakes(titled_tasks: list[tuple[tasks.Task, str]]) -> tasks.Tasks:
    """Returns the tasks. Those that share a name get their model's title after it."""
    uses = collections.Counter(task.name for task, _ in titled_tasks)
    records = []
    for task, title in titled_tasks:
        name = task.name
        if uses[name] > 1:
            while name in uses:  # An earlier merge may have used the title too.
                name = f"{name} ({title})"
            uses[name] = 1
        records.append(dataclasses.replace(task, name=name))
    return tuple(records)


def _uninherited_share(source: Source, layer: str) -> float:
    """Returns what to scale a curvature by, so that the sum has each task's trace once."""
    traces = {task.name: task.traces.get(layer, 0.0) for task in source.live.tasks}
    if not any(traces.values()):  # Formats before 6 did not keep them.
        traces = dict.fromkeys(traces, 1.0)
    return sum(trace * source.shares[name] for name, trace in traces.items()) / sum(traces.values())


def _merge_layer_memories(
    layer: keras.Layer, name: str, originals: list[tuple[Source, keras.Layer]]
) -> BoundLayer:
    """Returns a layer's memory, anchored at its present weights, with the sum of the curvatures."""
    memories = []
    shares = []
    for source, original in originals:
        memory = source.bound(original).memory
        memories.append(memory)
        shares.append(_uninherited_share(source, memory.name))
    matrices = {}
    for site, merged in BoundLayer(layer, memories[0]).sites():
        anchor = site.matrix()
        curvatures = []
        for memory, share in zip(memories, shares, strict=True):
            if site.name in memory.matrices:
                curvature = memory.matrices[site.name].cover_new_outputs(anchor).curvature
                if curvature:
                    curvatures.append(curvature.scaled(share))
        if curvatures:
            merged = MatrixMemory(merged.subspace, None, _add_curvatures(curvatures, anchor))
        matrices[site.name] = merged
    # A weight is frozen if any model froze it, and free only if all of them left it free.
    frozen = {key: reason for memory in memories for key, reason in memory.frozen.items()}
    free = {
        key: reason
        for key, reason in memories[0].free.items()
        if all(key in memory.free for memory in memories)
    }
    return BoundLayer(layer, LayerMemory(name, matrices, frozen, free))


def _add_curvatures(curvatures: list[Curvature], anchor: np.ndarray) -> Curvature:
    """Adds K-FAC curvatures factor by factor, so that the sum is a Kronecker product again."""
    inputs = functools.reduce(operator.add, (curvature.inputs for curvature in curvatures))
    outputs = functools.reduce(operator.add, (curvature.outputs for curvature in curvatures))
    return Curvature(inputs, outputs, anchor, curvatures[0].uses)
