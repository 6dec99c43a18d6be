"""The models of a merge, each with its memory, and the new model that is laid out like them."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters import vocabularies
from gpm_tf.core.adapters.layers import made_up_batch
from gpm_tf.core.anchored import answers, tasks
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import internals
from gpm_tf.core.memory import binding
from gpm_tf.core.memory.checking import NEEDS_STAND_INS
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.state import BoundLayer, Identity, LayerMemory
from gpm_tf.core.merging import likeness
from gpm_tf.core.messages import warn
from gpm_tf.core.projection_memory import memory_of

# A matrix whose responses have moved by less than this share has only been rounded.
UNCHANGED = 1e-3


class Source:
    """One of the models, with its memory.

    Attributes:
        twins: The merged model's layer for each of its own, by their ids.
        holds_features: Whether some task of it is rehearsed at the head.
        idle: The ids of its heads that no task of it has trained.
        shares: For each task's name, 1 over the number of models that have that task. So a task
            that they all inherited counts once in the merge.
    """

    def __init__(self, number: int, model: Any) -> None:
        self.title, self.model, self.twins = f"model {number}", model, dict[int, keras.Layer]()
        if not isinstance(model, keras.Model) or not model.built:
            raise self.refusal(f"it is no built Keras model, but {model!r}.")
        self.chain, memory = Chain(model), memory_of(model)
        self.live = memory.live if memory else LiveMemory()
        self.named = {self.bound(layer).memory.name: layer for layer in self.chain.layers()}
        if any(getattr(layer, "quantization_mode", None) for layer in self.chain.layers()):
            raise self.refusal("it is quantized. Merge first, and quantize the result.")
        learned = [task for task in self.live.tasks if task.has_data]
        if not learned or not all(task.rehearsed and task.answers for task in learned):
            raise self.refusal(f"each task {NEEDS_STAND_INS}")
        matrices = [pair for one in self.named.values() for pair in self.bound(one).sites()]
        if any(matrix.subspace.ranks.any() for _, matrix in matrices):
            raise self.refusal(
                'it protects some weights by projection, and not by rule="anchored".'
            )
        found = [one for task in self.live.tasks for one in task.answers]
        self.stand_ins = tasks.stand_ins_of(self.live.tasks)
        entries = {rows.place.entry for rows in self.stand_ins}
        self.shares: dict[str, float] = {}
        if not {one.head for one in found} | entries <= self.named.keys():
            raise self.refusal("some task's head is not in it. Pass a model with all of its heads.")
        idle = {one.head for one in found} - {one.head for one in found if one.trained}
        self.idle = {id(self.named[name]) for name in idle}
        self.holds_features = any(task.features for task in learned)
        firsts = [self.named[entry] for entry in entries] or [self.chain.entry()]
        self.start = max(self.chain.start(layer) or 0 for layer in firsts)
        if any((matrix.drift(site.matrix()) or 0) > UNCHANGED for site, matrix in matrices):
            warn(
                f"The weights of {self.title} have changed since its last update, and what it has "
                "learned since may be lost in merging. Call `update_memory` on that task first."
            )

    def bound(self, layer: keras.Layer) -> BoundLayer:
        return self.live.layers.get(id(layer)) or BoundLayer(layer, LayerMemory(layer.name))

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"Cannot merge {self.title}: {reason}")

    def copy(self) -> keras.Model:
        """Returns the model's weights in new layers, with no memory and no optimizer."""
        classes = {type(layer).__name__: type(layer) for layer in internals.all_layers(self.model)}
        own = {name: one for name, one in classes.items() if not one.__module__.startswith("keras")}
        with (
            keras.saving.custom_object_scope(own),
            internals.shadowed(self.model, "compiled", False),
        ):
            new = copy.deepcopy(self.model)
        binding.attach(LiveMemory(provisional=True), new)
        return new


def sources_of(models: Sequence[Any]) -> list[Source]:
    """Returns the models as sources, which share the tasks that they have in common."""
    sources = [Source(number, model) for number, model in enumerate(models, 1)]
    holders = collections.Counter(task.fingerprint for s in sources for task in s.live.tasks)
    for source in sources:
        source.shares = {task.name: 1 / holders[task.fingerprint] for task in source.live.tasks}
    return sources


# For each layer of the merged model, the layers that it is made of.
Members = dict[keras.Layer, list[tuple[Source, keras.Layer]]]


def skeleton(sources: list[Source]) -> tuple[keras.Model, Members]:
    """Returns a model with the first's layers and any separate heads. It refuses a misfit."""
    first, fork = sources[0], _fork(sources)
    for source in sources[1:]:
        _check_fit(first, source, fork)
    body, heads, members = Chain(first.copy()), dict[str, Chain](), Members()
    for source in sources:
        name = source.chain.heads()[0].name if fork else ""  # type: ignore[union-attr]
        if name not in heads:
            heads[name] = Chain(source.copy()) if heads else body
        twins = body.layers(0, fork) + (heads[name].layers(fork) if fork else [])
        for layer, twin in zip(source.chain.layers(), twins, strict=True):
            if not Identity.of(layer).fits(Identity.of(twin)):
                raise source.refusal(f"its head '{name}' has another size than its namesake.")
            source.twins[id(layer)] = twin
            members.setdefault(twin, []).append((source, layer))
    for twin, pairs in members.items():
        members[twin] = [pair for pair in pairs if id(pair[1]) not in pair[0].idle] or pairs
    if not fork:
        return body.model, members
    features = body.symbolic(fork)
    ends = {name: chain.outputs(features, fork, {})[0] for name, chain in heads.items()}
    return keras.Model(internals.graph_ends(body.model)[0], ends), members


def _check_fit(first: Source, source: Source, fork: int | None) -> None:
    """Refuses a model that differs from the first before the stage `fork`."""
    pairs = itertools.zip_longest(first.chain.layers(0, fork), source.chain.layers(0, fork))
    for ours, theirs in pairs:
        if ours is None or theirs is None:
            raise source.refusal("it has another number of layers than model 1.")
        if not Identity.of(ours).fits(Identity.of(theirs)):
            raise source.refusal(
                f"it has {Identity.of(theirs)}, and not {Identity.of(ours)}. The models need the "
                "same layers: `widen` a head that is smaller, or name the heads differently."
            )
        activations = (getattr(one, "activation", None) for one in (ours, theirs))
        if len({getattr(one, "__name__", None) for one in activations}) > 1:
            raise source.refusal(f"'{theirs.name}' has another activation than in model 1.")
    stop = max(first.start, source.start)
    checksums = {answers.checksum(one.chain.layers(0, stop)) for one in (first, source)}
    words = {vocabularies.identified(one.model) for one in (first, source)}
    if len(checksums) > 1 or len(words) > 1 or first.chain.shapes(0) != source.chain.shapes(0):
        raise source.refusal(
            "its inputs, its frozen first layers or its vocabularies are not those of model 1. "
            "Start all models from one, and adapt any preprocessing before that."
        )
    if not (
        likeness.preprocess_alike(first.chain, source.chain, stop)
        and likeness.compute_alike(first.chain, source.chain, *_some_inputs(source), fork)
    ):
        raise source.refusal(
            "with the same weights it would not answer as model 1 does. Some layer has other "
            "settings, as a Rescaling or a preprocessor may. Build all models in the same way."
        )


def _some_inputs(source: Source) -> tuple[Any, int]:
    """Returns a batch that a model can run on, if there is any, and the stage where it enters."""
    inputs = getattr(source.model, "inputs", None)
    if not source.stand_ins:
        return inputs and made_up_batch(source.model), 0
    rows = source.stand_ins[-1]
    count = (inputs and inputs[0].shape[0]) or 8
    batch = rows.place.nest(rows.values(np.arange(count) % len(rows)))
    return batch, source.chain.start_for(rows.place, source.named[rows.place.entry]) or 0


def _fork(sources: list[Source]) -> int | None:
    """If the heads were given different names, returns the stage from which the names differ."""
    chains = [source.chain for source in sources]
    if any(len(chain.heads()) > 1 or chain.shapes(0) is None for chain in chains):
        return None
    names = [[Identity.of(layer).given_name for layer in chain.layers()] for chain in chains]
    if len({one[-1] for one in names}) == 1:
        return None
    places = (n for n, found in enumerate(zip(*names, strict=False)) if len(set(found)) > 1)
    place = next(places, min(map(len, names)) - 1)
    stages = {chain.start(chain.layers()[place]) or 0 for chain in chains}
    return min(stages) if len(stages) == 1 and min(stages) > sources[0].start else None
