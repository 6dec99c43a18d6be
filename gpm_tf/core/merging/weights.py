"""Makes one model of several that have learned apart, from their memories alone."""

from __future__ import annotations

from collections.abc import Sequence

import keras
import numpy as np
from keras import ops

from gpm_tf.core.adapters.sites import split_rows
from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.state import BoundLayer
from gpm_tf.core.memory.surgery import compile_like
from gpm_tf.core.merging.heads import refit_heads
from gpm_tf.core.merging.lesson import Lesson
from gpm_tf.core.merging.memories import remember
from gpm_tf.core.merging.sources import Source, skeleton, sources_of
from gpm_tf.core.subspace import Curvature

# The steps of teaching, and the stand-ins of each model in a step: for a small and a costly model.
SMALL, LARGE = (2000, 64), (200, 8)
# Adam's first rate, against the root mean square distance of the models' weights from their mean.
# It is the first value that was tried, and has not been tuned.
RATE = 0.05
# The least-squares fit has a ridge of this share of the mean eigenvalue, and at most this width.
RIDGE, MAX_DIM = 0.01, 2**13


def merge(
    models: Sequence[keras.Model], steps: int | None = None, seed: int = 0, verbose: bool = True
) -> keras.Model:
    """Returns one model that does what each of several does. It needs none of their data.

    Each matrix starts as the least-squares fit to all models' responses (RegMean; Jin and others,
    2023). The result is then taught each model's answers on that model's stand-ins. Classifiers
    that are rehearsed at the head get the mean of their backbones, and a head for all their rows.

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
            their settings, its frozen weights or its vocabulary.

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
    sources = sources_of(models)
    merged, members = skeleton(sources)
    spread = np.concatenate([_fit(layer, pairs) for layer, pairs in members.items()])
    matrices = (m for b in sources[0].live.layers.values() for s, m in b.sites() if not s.lookup)
    cost = sum(m.curvature.uses * m.curvature.anchor.size for m in matrices if m.curvature)
    default, rows = LARGE if cost > objective.TUNING.costly else SMALL
    steps = default if steps is None else steps
    if steps and spread.any() and any(source.stand_ins for source in sources):
        lesson = Lesson(merged, sources, members)
        rate = RATE * float(np.sqrt(np.mean(spread[spread > 0])))
        lesson.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)))
        batches = lesson.batches(rows, np.random.default_rng(seed))
        lesson.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=int(verbose))
    refit_heads(merged, sources)
    remember(merged, sources, members)
    if len(Chain(merged).layers()) == len(sources[0].chain.layers()):
        compile_like(merged, models[0])
    return merged


def _fit(layer: keras.Layer, pairs: list[tuple[Source, keras.Layer]]) -> np.ndarray:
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
            # Tasks that are rehearsed at the head know too little of a matrix's inputs.
            is_known = not any(source.holds_features for source, _ in pairs)
            curvatures = [matrix.curvature if is_known else None for _, matrix in own]
            change = _least_squares(matrices, curvatures, counts) - site.matrix()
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
