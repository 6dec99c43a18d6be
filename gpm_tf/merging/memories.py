"""Makes the memory of a merged model from those of its sources."""

from __future__ import annotations

import collections
import dataclasses
import functools
import operator

import keras

from gpm_tf.adapters import lora
from gpm_tf.adapters.layers import layer_paths
from gpm_tf.backend import internals
from gpm_tf.memory.live import LiveMemory, slots_for
from gpm_tf.memory.state import BoundLayer, LayerMemory
from gpm_tf.merging.sources import Members, Source
from gpm_tf.rehearsal import tasks
from gpm_tf.subspace import Curvature, MatrixMemory


def remember(merged: keras.Model, sources: list[Source], members: Members) -> None:
    """Gives the merged model all tasks' records, and the sum of their curvatures."""
    paths = layer_paths(merged)
    layers = {
        id(layer): _joined(layer, paths[id(layer)], [s.bound(one).memory for s, one in pairs])
        for layer, pairs in members.items()
    }
    found: dict[tuple[str, bytes], tuple[tasks.Task, str]] = {}  # A common ancestor's count once.
    for source in sources:
        names = {name: paths[id(source.twins[id(one)])] for name, one in source.named.items()}
        for task in source.live.tasks:
            kept = (one for one in task.answers if id(source.named[one.head]) not in source.idle)
            task = dataclasses.replace(task, answers=tuple(kept)).on_layers(names)
            found.setdefault((task.name, task.pools[0].means.tobytes()), (task, source.title))
    uses = collections.Counter(name for name, _ in found)
    records = tuple(
        dataclasses.replace(task, name=f"{task.name} ({title})") if uses[task.name] > 1 else task
        for task, title in found.values()
    )
    live = LiveMemory(provisional=True)
    live.configure(**sources[0].live.settings)
    live.unconcealed = any(source.live.unconcealed for source in sources)
    live.commit(layers, tasks.within_budget(records), [merged])
    live.take(internals.all_layers(merged))
    adapted = [layer for layer in members if getattr(layer, "lora_enabled", False)]
    for layer in adapted:
        lora.fold(layer)
    for slot in slots_for(internals.all_layers(merged)) if adapted else ():
        slot.folded = True


def _joined(layer: keras.Layer, name: str, memories: list[LayerMemory]) -> BoundLayer:
    """Returns a layer's memory, anchored at its present weights, with the sum of the curvatures."""
    matrices = {}
    for site, first in BoundLayer(layer, memories[0]).sites():
        anchor, matrices[site.name] = site.matrix(), first
        own = (one.matrices[site.name] for one in memories if site.name in one.matrices)
        if curvatures := [found for one in own if (found := one.covering(anchor).curvature)]:
            inputs = functools.reduce(operator.add, (one.inputs for one in curvatures))
            errors = functools.reduce(operator.add, (one.outputs for one in curvatures))
            curvature = Curvature(inputs, errors, anchor, curvatures[0].uses)
            matrices[site.name] = MatrixMemory(first.subspace, None, curvature)
    frozen = {key: why for memory in memories for key, why in memory.frozen.items()}
    free = {k: why for k, why in memories[0].free.items() if all(k in m.free for m in memories)}
    return BoundLayer(layer, LayerMemory(name, matrices, frozen, free))
