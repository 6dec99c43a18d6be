"""The models of a merge, each with its memory, and the new model that is laid out like them."""

from __future__ import annotations

import collections
import copy
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters import vocabularies
from gpm_tf.core.adapters.layers import made_up_batch
from gpm_tf.core.adapters.sites import Site
from gpm_tf.core.anchored import answers, tasks
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import internals
from gpm_tf.core.memory import binding
from gpm_tf.core.memory.checking import NEEDS_STAND_INS
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.state import BoundLayer, Identity, LayerMemory
from gpm_tf.core.merging import likeness
from gpm_tf.core.messages import warn
from gpm_tf.core.subspace import MatrixMemory

# A matrix whose responses have moved by less than this share has only been rounded.
UNCHANGED = 1e-3
# Two models are compared on this many stand-ins.
PROBE_ROWS = 8


class Source:
    """One of the models, with its memory.

    Attributes:
        title: What messages call it.
        named: Its layers with weights, by their names in its memory.
        twins: The merged model's layer for each of its own, by their ids.
        stand_ins: Those of all its tasks.
        start: The last stage at which any stand-ins enter. The stages before it do not train.
        holds_features: Whether some task of it is rehearsed at the head.
        idle: The ids of its heads that no task of it has trained.
        shares: For each task's name, 1 over the number of models that have that task. So a task
            that they all inherited counts once in the merge.
    """

    def __init__(self, number: int, model: Any) -> None:
        self.title = f"model {number}"
        self.model = model
        self.twins: dict[int, keras.Layer] = {}
        self.shares: dict[str, float] = {}
        if not isinstance(model, keras.Model) or not model.built:
            raise self.refusal(f"it is no built Keras model, but {model!r}.")
        self.chain = Chain(model)
        self.live = binding.unite_memories(model) or LiveMemory()
        self.named = {self.bound(layer).memory.name: layer for layer in self.chain.layers()}
        learned = [task for task in self.live.tasks if task.has_data]
        self._check_mergeable(learned)
        self.holds_features = any(task.features for task in learned)

        self.stand_ins = tasks.stand_ins_of(self.live.tasks)
        entries = {rows.place.entry for rows in self.stand_ins}
        recorded = [answer for task in self.live.tasks for answer in task.answers]
        heads = {answer.head for answer in recorded}
        if not self.named.keys() >= heads | entries:
            raise self.refusal("some task's head is not in it. Pass a model with all of its heads.")
        trained_heads = {answer.head for answer in recorded if answer.trained}
        self.idle = {id(self.named[name]) for name in heads - trained_heads}
        entry_layers = [self.named[entry] for entry in entries] or [self.chain.entry()]
        self.start = max(self.chain.start(layer) or 0 for layer in entry_layers)

        if any((matrix.drift(site.matrix()) or 0) > UNCHANGED for site, matrix in self._sites()):
            warn(
                f"The weights of {self.title} have changed since its last update, and what it has "
                "learned since may be lost in merging. Call `update_memory` on that task first."
            )

    def _check_mergeable(self, learned: list[tasks.Task]) -> None:
        """Refuses a model unless the anchored rule has recorded all that it has `learned`."""
        if any(getattr(layer, "quantization_mode", None) for layer in self.chain.layers()):
            raise self.refusal("it is quantized. Merge first, and quantize the result.")
        if not learned or not all(task.rehearsed and task.answers for task in learned):
            raise self.refusal(f"each task {NEEDS_STAND_INS}")
        if any(matrix.subspace.ranks.any() for _, matrix in self._sites()):
            raise self.refusal(
                'it protects some weights by projection, and not by rule="anchored".'
            )

    def _sites(self) -> Iterator[tuple[Site, MatrixMemory]]:
        for layer in self.named.values():
            yield from self.bound(layer).sites()

    def bound(self, layer: keras.Layer) -> BoundLayer:
        """Returns one of its layers with its memory, which is empty if it was not recorded."""
        return self.live.layers.get(id(layer)) or BoundLayer(layer, LayerMemory(layer.name))

    def refusal(self, reason: str) -> ValueError:
        return ValueError(f"Cannot merge {self.title}: {reason}")

    def copy(self) -> keras.Model:
        """Returns the model's weights in new layers, with no memory and no optimizer."""
        classes = {type(layer).__name__: type(layer) for layer in internals.all_layers(self.model)}
        custom = {
            name: cls for name, cls in classes.items() if not cls.__module__.startswith("keras")
        }
        with (
            keras.saving.custom_object_scope(custom),
            internals.shadowed(self.model, "compiled", False),
        ):
            new = copy.deepcopy(self.model)
        binding.attach(LiveMemory(provisional=True), new)
        return new


def sources_of(models: Sequence[Any]) -> list[Source]:
    """Returns the models as sources, which share the tasks that they have in common."""
    sources = [Source(number, model) for number, model in enumerate(models, 1)]
    holders = collections.Counter(
        task.fingerprint for source in sources for task in source.live.tasks
    )
    for source in sources:
        source.shares = {task.name: 1 / holders[task.fingerprint] for task in source.live.tasks}
    return sources


# For each layer of the merged model, the layers that it is made of.
Members = dict[keras.Layer, list[tuple[Source, keras.Layer]]]


def build_skeleton(sources: list[Source]) -> tuple[keras.Model, Members]:
    """Returns a model with the first's layers and any separate heads. It refuses a misfit."""
    first = sources[0]
    fork = _find_fork(sources)
    for source in sources[1:]:
        _check_same_layers(first, source, fork)
        _check_same_answers(first, source, fork)
    body = Chain(first.copy())
    heads: dict[str, Chain] = {}
    members: Members = {}
    for source in sources:
        head_name = ""
        twins = body.layers(0, fork)
        if fork:
            head_name = source.chain.heads()[0].name  # type: ignore[union-attr]
            if head_name not in heads:  # The first head is the body's own.
                heads[head_name] = Chain(source.copy()) if heads else body
            twins = twins + heads[head_name].layers(fork)
        for layer, twin in zip(source.chain.layers(), twins, strict=True):
            if not Identity.of(layer).fits(Identity.of(twin)):
                raise source.refusal(f"its head '{head_name}' has another size than its namesake.")
            source.twins[id(layer)] = twin
            members.setdefault(twin, []).append((source, layer))
    members = {twin: _drop_idle(originals) for twin, originals in members.items()}
    if not fork:
        return body.model, members
    features = body.symbolic(fork)
    outputs = {name: chain.outputs(features, fork, {})[0] for name, chain in heads.items()}
    return keras.Model(internals.graph_ends(body.model)[0], outputs), members


def _drop_idle(originals: list[tuple[Source, keras.Layer]]) -> list[tuple[Source, keras.Layer]]:
    """Leaves out the heads that were never trained, unless there are no others."""
    trained = [(source, layer) for source, layer in originals if id(layer) not in source.idle]
    return trained or originals


def _check_same_layers(first: Source, source: Source, fork: int | None) -> None:
    """Refuses a model whose layers differ from the first's before the stage `fork`."""
    pairs = itertools.zip_longest(first.chain.layers(0, fork), source.chain.layers(0, fork))
    for ours, theirs in pairs:
        if ours is None or theirs is None:
            raise source.refusal("it has another number of layers than model 1.")
        if not Identity.of(ours).fits(Identity.of(theirs)):
            raise source.refusal(
                f"it has {Identity.of(theirs)}, and not {Identity.of(ours)}. The models need the "
                "same layers: `widen` a head that is smaller, or name the heads differently."
            )
        if _name_activation(ours) != _name_activation(theirs):
            raise source.refusal(f"'{theirs.name}' has another activation than in model 1.")


def _name_activation(layer: keras.Layer) -> str | None:
    return getattr(getattr(layer, "activation", None), "__name__", None)


def _check_same_answers(first: Source, source: Source, fork: int | None) -> None:
    """Refuses a model that would answer unlike the first, even with the same trained weights."""
    frozen_stages = max(first.start, source.start)
    pair = first, source
    checksums = {answers.checksum(each.chain.layers(0, frozen_stages)) for each in pair}
    words = {vocabularies.fingerprint(each.model) for each in pair}
    if len(checksums) > 1 or len(words) > 1 or first.chain.shapes(0) != source.chain.shapes(0):
        raise source.refusal(
            "its inputs, its frozen first layers or its vocabularies are not those of model 1. "
            "Start all models from one, and adapt any preprocessing before that."
        )
    if not (
        likeness.preprocess_alike(first.chain, source.chain, frozen_stages)
        and likeness.compute_alike(first.chain, source.chain, *_make_probe(source), fork)
    ):
        raise source.refusal(
            "with the same weights it would not answer as model 1 does. Some layer has other "
            "settings, as a Rescaling or a preprocessor may. Build all models in the same way."
        )


def _make_probe(source: Source) -> tuple[Any, int]:
    """Returns a batch that a model can run on, if there is any, and the stage where it enters."""
    inputs = getattr(source.model, "inputs", None)
    if not source.stand_ins:
        batch = made_up_batch(source.model) if inputs else None
        return batch, 0
    rows = source.stand_ins[-1]
    count = PROBE_ROWS
    if inputs and inputs[0].shape[0]:  # The model takes only batches of one size.
        count = inputs[0].shape[0]
    batch = rows.place.nest(rows.values(np.arange(count) % len(rows)))
    return batch, source.chain.start_for(rows.place, source.named[rows.place.entry]) or 0


def _find_fork(sources: list[Source]) -> int | None:
    """If the heads were given different names, returns the stage from which the names differ."""
    chains = [source.chain for source in sources]
    if any(len(chain.heads()) > 1 or chain.shapes(0) is None for chain in chains):
        return None
    names = [[Identity.of(layer).given_name for layer in chain.layers()] for chain in chains]
    if len({layer_names[-1] for layer_names in names}) == 1:
        return None
    last_common_depth = min(map(len, names)) - 1
    differing_depths = (
        depth
        for depth, names_at_depth in enumerate(zip(*names, strict=False))
        if len(set(names_at_depth)) > 1
    )
    depth = next(differing_depths, last_common_depth)
    stage, *other_stages = {chain.start(chain.layers()[depth]) or 0 for chain in chains}
    if other_stages or stage <= sources[0].start:
        return None
    return stage
