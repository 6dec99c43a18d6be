"""Makes the memory of a merged model from those of its sources."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator

import keras

from gpm_tf.core.adapters import lora
from gpm_tf.core.adapters.layers import layer_paths
from gpm_tf.core.anchored import tasks
from gpm_tf.core.backend import internals
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.slots import mark_folded
from gpm_tf.core.memory.state import BoundLayer, LayerMemory
from gpm_tf.core.merging.sources import Members, Source
from gpm_tf.core.subspace import Curvature, MatrixMemory


def remember(merged: keras.Model, sources: list[Source], members: Members) -> None:
    """Gives the merged model all tasks' records, and the sum of their curvatures."""
    paths = layer_paths(merged)
    layers = {
        id(layer): _joined(layer, paths[id(layer)], pairs) for layer, pairs in members.items()
    }
    records = _records(sources, paths)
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


def _records(sources: list[Source], paths: dict[int, str]) -> tasks.Tasks:
    """Returns each task once, as old as it is in its own model, under a name of its own."""
    originals: dict[str, tuple[tasks.Task, str]] = {}
    for source in sources:
        names = {name: paths[id(source.twins[id(layer)])] for name, layer in source.named.items()}
        ages = tasks.ages(source.live.tasks)
        for task in source.live.tasks:
            answers = (a for a in task.answers if id(source.named[a.head]) not in source.idle)
            task = dataclasses.replace(task, answers=tuple(answers), time=-ages[task.name])
            if task.features:  # Nothing shows how merging has moved its features.
                task = dataclasses.replace(task, held_out=None)
            originals.setdefault(task.fingerprint, (task.on_layers(names), source.title))
    uses = collections.Counter(task.name for task, _ in originals.values())
    records = []
    for task, title in originals.values():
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


def _joined(layer: keras.Layer, name: str, pairs: list[tuple[Source, keras.Layer]]) -> BoundLayer:
    """Returns a layer's memory, anchored at its present weights, with the sum of the curvatures."""
    memories = [source.bound(original).memory for source, original in pairs]
    shares = [
        _uninherited_share(source, memory.name)
        for (source, _), memory in zip(pairs, memories, strict=True)
    ]
    matrices = {}
    for site, first in BoundLayer(layer, memories[0]).sites():
        anchor, matrices[site.name] = site.matrix(), first
        curvatures = []
        for memory, share in zip(memories, shares, strict=True):
            matrix = memory.matrices.get(site.name)
            if matrix and (curvature := matrix.covering(anchor).curvature):
                curvatures.append(curvature.scaled(share))
        if curvatures:
            inputs = functools.reduce(operator.add, (one.inputs for one in curvatures))
            errors = functools.reduce(operator.add, (one.outputs for one in curvatures))
            curvature = Curvature(inputs, errors, anchor, curvatures[0].uses)
            matrices[site.name] = MatrixMemory(first.subspace, None, curvature)
    frozen = {key: why for memory in memories for key, why in memory.frozen.items()}
    free = {k: why for k, why in memories[0].free.items() if all(k in m.free for m in memories)}
    return BoundLayer(layer, LayerMemory(name, matrices, frozen, free))
