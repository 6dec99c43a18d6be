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
from gpm_tf.core.merging.memories import merge_memories
from gpm_tf.core.merging.sources import Source, build_skeleton, sources_of
from gpm_tf.core.subspace import Curvature

# The default number of distillation steps.
STEPS = 2000
# The stand-ins of each model in one distillation step.
BATCH_SIZE = 64
# The default number of distillation steps for a model that `objective.TUNING` counts as costly.
STEPS_IF_COSTLY = 200
# The stand-ins of each such model in one step.
BATCH_SIZE_IF_COSTLY = 8
# Adam's first rate, against the root mean square distance of the models' weights from their mean.
# It is the first value that was tried, and has not been tuned.
RATE = 0.05
# RegMean's ridge regression has a penalty of this share of the inputs' mean eigenvalue.
RIDGE = 0.01
# A matrix with more inputs than this gets the plain mean, unless its inputs' moments are diagonal.
MAX_DIM = 2**13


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
    merged, members = build_skeleton(sources)
    variances = np.concatenate([_merge_layer(layer, pairs) for layer, pairs in members.items()])
    if _is_costly(sources[0]):
        default_steps = STEPS_IF_COSTLY
        batch_size = BATCH_SIZE_IF_COSTLY
    else:
        default_steps = STEPS
        batch_size = BATCH_SIZE
    if steps is None:
        steps = default_steps
    if steps and variances.any() and any(source.stand_ins for source in sources):
        lesson = Lesson(merged, sources, members)
        rate = RATE * float(np.sqrt(np.mean(variances[variances > 0])))
        lesson.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps)))
        batches = lesson.batches(batch_size, np.random.default_rng(seed))
        lesson.fit(batches, steps_per_epoch=steps, shuffle=False, verbose=int(verbose))
    refit_heads(merged, sources)
    merge_memories(merged, sources, members)
    if len(Chain(merged).layers()) == len(sources[0].chain.layers()):
        compile_like(merged, models[0])
    return merged


def _is_costly(source: Source) -> bool:
    """Whether a model takes many multiply-adds for an example. A table's lookups take none."""
    multiply_adds = 0.0
    for bound in source.live.layers.values():
        for site, matrix in bound.sites():
            if matrix.curvature and not site.lookup:
                multiply_adds += matrix.curvature.uses * matrix.curvature.anchor.size
    return multiply_adds > objective.TUNING.costly


def _merge_layer(layer: keras.Layer, pairs: list[tuple[Source, keras.Layer]]) -> np.ndarray:
    """Gives a merged layer its first weights. Returns each matrix's variance over the models.

    `pairs` has each model that has the layer, with its version of it.
    """
    task_counts = [len(source.live.tasks) for source, _ in pairs]
    _average_weights(layer, [version for _, version in pairs], task_counts)
    # Tasks that are rehearsed at the head know too little of a matrix's inputs.
    knows_inputs = not any(source.holds_features for source, _ in pairs)
    bounds = [source.bound(version) for source, version in pairs]
    recorded = [{site.name: (site, matrix) for site, matrix in bound.sites()} for bound in bounds]
    variances = []
    for site, _ in BoundLayer(layer, bounds[0].memory).sites():
        versions = [by_name[site.name] for by_name in recorded if site.name in by_name]
        if len(versions) < len(pairs):
            continue
        matrices = np.array([version.matrix() for version, _ in versions])
        if not site.lora and (matrices == matrices[0]).all():
            continue
        curvatures = [matrix.curvature for _, matrix in versions if matrix.curvature]
        wanted = np.average(matrices, axis=0, weights=task_counts)
        if knows_inputs and len(curvatures) == len(versions):
            wanted = _solve_regmean(matrices, wanted, curvatures, task_counts)
        changes = split_rows(wanted - site.matrix(), site.parts)
        for part, change in zip(site.parts, changes, strict=True):
            part.variable.assign_add(part.from_matrix(ops.cast(change, part.variable.dtype)))
        variances.append(matrices.var(axis=0).mean())
    return np.array(variances)


def _average_weights(layer: keras.Layer, versions: list[keras.Layer], counts: list[int]) -> None:
    """Gives a layer the weighted mean of its versions. Weights that are equal in all stay exact."""
    for key, weight in internals.own_weights(layer).items():
        if "lora_" in key:
            continue
        values = [backend.to_numpy(internals.own_weights(version).get(key)) for version in versions]
        if any(not np.array_equal(value, backend.to_numpy(weight)) for value in values):
            weight.assign(np.average(values, axis=0, weights=counts).astype(values[0].dtype))


def _solve_regmean(
    matrices: np.ndarray, mean: np.ndarray, curvatures: list[Curvature], counts: list[int]
) -> np.ndarray:
    """Returns the matrix whose responses to each model's inputs are closest to that model's.

    This is a ridge regression towards the matrices' `mean`. The second moment of each model's
    inputs is its K-FAC input factor, weighted by its number of tasks.
    """
    dim = matrices.shape[2]
    moments = [
        curvature.inputs.normalised().scaled(np.full(len(mean), count))
        for curvature, count in zip(curvatures, counts, strict=True)
    ]
    is_diagonal = all(moment.vectors is None for moment in moments)
    if dim > MAX_DIM and not is_diagonal:
        return mean
    right_side = sum(
        moment.times(matrix - mean) for moment, matrix in zip(moments, matrices, strict=True)
    )
    ridge = RIDGE * sum(counts) / dim
    if is_diagonal:
        return mean + right_side / (sum(moment.values for moment in moments) + ridge)[:, :, None]
    identity = np.eye(dim, dtype=np.float32)[None]
    gram = sum(moment.times(identity) for moment in moments) + ridge * identity
    return mean + np.linalg.solve(gram, right_side)
