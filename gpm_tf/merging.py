"""Makes one model of several that have learned apart, from their memories alone."""

from __future__ import annotations

import collections
import copy
import dataclasses
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf import outputs
from gpm_tf.adapters import lora, vocabularies
from gpm_tf.adapters.layers import layer_paths
from gpm_tf.adapters.sites import split_rows
from gpm_tf.backend import backend, internals
from gpm_tf.memory.checking import NEEDS_STAND_INS
from gpm_tf.memory.live import LiveMemory, slots_for
from gpm_tf.memory.state import BoundLayer, Identity, LayerMemory
from gpm_tf.memory.surgery import compile_like
from gpm_tf.messages import warn
from gpm_tf.projection_memory import memory_of
from gpm_tf.rehearsal import answers, pools, tasks
from gpm_tf.rehearsal.buffer import COSTLY
from gpm_tf.rehearsal.loss import softened_divergence
from gpm_tf.rehearsal.stages import Chain
from gpm_tf.subspace import Curvature, MatrixMemory

# The steps of teaching, and the stand-ins of each model in a step: for a small and a costly model.
SMALL, LARGE = (2000, 64), (200, 8)
# Adam's first rate, against the root mean square distance of the models' weights from their mean.
# It is the first value that was tried, and has not been tuned.
RATE = 0.05
# The least-squares fit has a ridge of this share of the mean eigenvalue, and at most this width.
RIDGE, MAX_DIM = 0.01, 2**13
# A matrix whose responses have moved by less than this share has only been rounded.
UNCHANGED = 1e-3


def merge(
    models: Sequence[keras.Model], steps: int | None = None, seed: int = 0, verbose: bool = True
) -> keras.Model:
    """Returns one model that does what each of several does. It needs none of their data.

    Each matrix starts as the least-squares fit to all models' responses (RegMean; Jin and others,
    2023). The result is then taught each model's answers on that model's stand-ins.

    Args:
        models: Two or more with the same layers, each recorded under the anchored rule since it
            last learned. They stay as they are. Their heads stay separate if you have named them
            differently: the result then gives a dict of outputs, by those names.
        steps: Of the teaching. By default 2,000, or 200 for a costly model.
        seed: For the stand-ins.
        verbose: Whether to show a progress bar.

    Returns:
        A new model, with all of their tasks in its memory. A name that several have becomes
        `"name (model 2)"`. It is compiled as the first is, unless it has separate heads. LoRA
        factors are folded into their weights, and start afresh.

    Raises:
        ValueError: A model has no stand-ins, is quantized, or differs from the first in its layers,
            its frozen weights or its vocabulary.

    Example:

    >>> def site(centre):
    ...     model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    ...     x = np.random.default_rng(0).normal(centre, size=(100, 2))
    ...     gpm_tf.ProjectionMemory(rule="anchored").update(model, x, outputs="regression")
    ...     return model
    >>> merged = gpm_tf.merge([site(-3), site(3)], steps=10, verbose=False)
    >>> merged.compile(gpm_tf.GPMOptimizer("adam"), loss="mse")
    >>> merged.optimizer.memory.names
    ['1 (model 1)', '1 (model 2)']
    """
    if not isinstance(models, Sequence) or len(models) < 2:
        raise ValueError(f"`models` must be a list of two or more models. Received: {models!r}")
    if steps is not None and (type(steps) is not int or steps < 0):
        raise ValueError(f"`steps` must be a whole number, or 0. Received: {steps!r}")
    sources = [_Source(number, model) for number, model in enumerate(models, 1)]
    merged, members = _skeleton(sources)
    spread = np.concatenate([_fit(layer, pairs) for layer, pairs in members.items()])
    matrices = (m for b in sources[0].live.layers.values() for s, m in b.sites() if not s.lookup)
    cost = sum(m.curvature.uses * m.curvature.anchor.size for m in matrices if m.curvature)
    default, rows = LARGE if cost > COSTLY else SMALL
    if (steps := default if steps is None else steps) and spread.any():
        lesson = _Lesson(merged, sources, members)
        rate = RATE * float(np.sqrt(np.mean(spread[spread > 0])))
        lesson.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)))
        batches = lesson.batches(rows, np.random.default_rng(seed))
        lesson.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=int(verbose))
    _remember(merged, sources, members)
    if len(Chain(merged).layers()) == len(sources[0].chain.layers()):
        compile_like(merged, models[0])
    return merged


class _Source:
    """One of the models, with its memory.

    Attributes:
        twins: The merged model's layer for each of its own, by their ids.
        idle: The ids of its heads that no task of it has trained.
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
        if not self.live.tasks or not all(task.pools and task.answers for task in self.live.tasks):
            raise self.refusal(f"each task {NEEDS_STAND_INS}")
        matrices = [pair for one in self.named.values() for pair in self.bound(one).sites()]
        if any(matrix.subspace.ranks.any() for _, matrix in matrices):
            raise self.refusal(
                'it protects some weights by projection, and not by rule="anchored".'
            )
        found = [one for task in self.live.tasks for one in task.answers]
        self.pools = [pool for task in self.live.tasks for pool in task.pools]
        if not {one.head for one in found} | {one.entry for one in self.pools} <= self.named.keys():
            raise self.refusal("some task's head is not in it. Pass a model with all of its heads.")
        idle = {one.head for one in found} - {one.head for one in found if one.trained}
        self.idle = {id(self.named[name]) for name in idle}
        self.start = max(self.chain.start(self.named[pool.entry]) or 0 for pool in self.pools)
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
        LiveMemory(provisional=True).attach(new)
        return new


# For each layer of the merged model, the layers that it is made of.
_Members = dict[keras.Layer, list[tuple[_Source, keras.Layer]]]


def _skeleton(sources: list[_Source]) -> tuple[keras.Model, _Members]:
    """Returns a model with the first's layers and any separate heads. It refuses a misfit."""
    first, fork = sources[0], _fork(sources)
    for source in sources[1:]:
        _check_fit(first, source, fork)
    body, heads, members = Chain(first.copy()), dict[str, Chain](), _Members()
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


def _check_fit(first: _Source, source: _Source, fork: int | None) -> None:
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
    checksums = {answers.checksum(one.chain, stop) for one in (first, source)}
    words = {vocabularies.identified(one.model) for one in (first, source)}
    if len(checksums) > 1 or len(words) > 1 or first.chain.shapes(0) != source.chain.shapes(0):
        raise source.refusal(
            "its inputs, its frozen first layers or its vocabularies are not those of model 1. "
            "Start all models from one, and adapt any preprocessing before that."
        )


def _fork(sources: list[_Source]) -> int | None:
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


def _fit(layer: keras.Layer, pairs: list[tuple[_Source, keras.Layer]]) -> np.ndarray:
    """Gives a layer its first weights. Returns each matrix's variance over the models."""
    counts, spreads = [len(source.live.tasks) for source, _ in pairs], []
    for key, weight in internals.own_weights(layer).items():
        found = [internals.own_weights(one).get(key) for _, one in pairs if "lora_" not in key]
        values = list(map(backend.to_numpy, found))
        if any(not np.array_equal(value, backend.to_numpy(weight)) for value in values):
            weight.assign(np.average(values, axis=0, weights=counts).astype(values[0].dtype))
    bounds = [source.bound(one) for source, one in pairs]
    theirs = [{site.name: (site, m) for site, m in bound.sites()} for bound in bounds]
    for site, _ in BoundLayer(layer, bounds[0].memory).sites():
        own = [found[site.name] for found in theirs if site.name in found]
        matrices = np.array([one.matrix() for one, _ in own])
        if len(own) == len(pairs) and (site.lora or (matrices != matrices[0]).any()):
            change = _least_squares(matrices, [m.curvature for _, m in own], counts) - site.matrix()
            for part, piece in zip(site.parts, split_rows(change, site.parts), strict=True):
                part.variable.assign_add(part.from_matrix(ops.cast(piece, part.variable.dtype)))
            spreads.append(matrices.var(axis=0).mean())
    return np.array(spreads)


def _least_squares(
    matrices: np.ndarray, curvatures: list[Curvature | None], counts: list[int]
) -> np.ndarray:
    """Returns the matrix whose responses to each model's inputs are closest to that model's."""
    mean, dim = np.average(matrices, axis=0, weights=counts), matrices.shape[2]
    pairs = zip(curvatures, counts, strict=True)
    moments = [c.inputs.normalised().scaled(np.full(len(mean), n)) for c, n in pairs if c]
    diagonal = all(one.vectors is None for one in moments)
    if len(moments) < len(matrices) or (dim > MAX_DIM and not diagonal):
        return mean
    wanted = sum(one.times(matrix - mean) for one, matrix in zip(moments, matrices, strict=True))
    ridge = RIDGE * sum(counts) / dim
    if diagonal:
        return mean + wanted / (sum(one.values for one in moments) + ridge)[:, :, None]
    identity = np.eye(dim, dtype=np.float32)[None]
    whole = sum(one.times(identity) for one in moments) + ridge * identity
    return mean + np.linalg.solve(whole, wanted)


class _Lesson(keras.Model):
    """Takes a batch of stand-ins for each model, and gives the student's divergence from all."""

    def __init__(self, student: keras.Model, sources: list[_Source], members: _Members) -> None:
        super().__init__(name="lesson")
        self.student, self.built = student, True
        parts = collections.defaultdict[tuple[_Source, Any], list[tuple[pools.Pool, float]]](list)
        for source in sources:
            for pool in source.pools:
                parts[source, pool.place].append((pool, 1.0))
        # Keras would take the weights of the other models for its own, and train them too.
        self.__dict__.update(parts=dict(parts), members=members, chain=Chain(student))

    def batches(self, rows: int, rng: np.random.Generator) -> Iterator[Any]:
        while True:
            drawn = [np.split(pools.draw(own, 16 * rows, rng), 16) for own in self.parts.values()]
            yield from ((batch,) for batch in zip(*drawn, strict=True))

    def call(self, batches: Any) -> Any:
        terms = []
        for ((source, _), own), rows in zip(self.parts.items(), batches, strict=True):
            entry, values = source.named[own[0][0].entry], own[0][0].layout.unpacked(rows)
            then = source.chain.outputs(values, source.chain.start(entry) or 0, {})
            now = self.chain.outputs(values, self.chain.start(source.twins[id(entry)]), {})
            for (name, position), one in tasks.answers_of(source.live.tasks).items():
                head, twin = source.named[name], source.twins[id(source.named[name])]
                if (source, head) in self.members[twin]:
                    pair = (
                        _output(self.chain, now, twin, position),
                        _output(source.chain, then, head, position),
                    )
                    ours, theirs = (outputs.scores(value, one.kind) for value in pair)
                    weight = one.weight * sum(float(pool.shares.sum()) for pool, _ in own)
                    terms.append(weight * softened_divergence(ours, theirs, one.kind, None))
        return sum(terms)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any
    ) -> Any:
        return y_pred


def _output(chain: Chain, values: list[Any], head: keras.Layer, position: int) -> Any:
    pairs = zip(values, chain.heads(len(values)), strict=True)
    return [value for value, one in pairs if one is head][position]


def _remember(merged: keras.Model, sources: list[_Source], members: _Members) -> None:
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
