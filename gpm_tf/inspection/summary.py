"""The memory as a table of each weight's treatment, and its size."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import keras
import numpy as np

from gpm_tf.adapters.layers import layer_paths, weighted_layers
from gpm_tf.backend import internals
from gpm_tf.memory.records import BoundLayer, LayerMemory, Layers, current
from gpm_tf.memory.reports import SATURATED, table
from gpm_tf.subspace import MatrixMemory, Rule


def sizes(memories: Sequence[LayerMemory]) -> tuple[int, int]:
    """Returns the bytes of protection and of statistics. An array that is shared counts once."""
    protection = {id(a): a for m in memories for pool in m.pools for a in pool.arrays.values()}
    statistics: dict[int, np.ndarray] = {}
    for matrix in (matrix for memory in memories for matrix in memory.matrices.values()):
        protection.update((id(array), array) for array in matrix.arrays)
        statistics.update((id(a), a) for a in (matrix.history.arrays if matrix.history else []))
    return sum(a.nbytes for a in protection.values()), sum(a.nbytes for a in statistics.values())


def summary(layers: Layers, models: Sequence[keras.Layer], tasks: int, rule: Rule) -> str:
    """Lists every recorded weight, then the weights of `models` that have no record."""
    rows = [row for bound in current(layers) for row in _rows(bound, rule)]
    paths = {key: path for model in models for key, path in layer_paths(model).items()}
    why = "new since the last update" if tasks else "no memory yet"
    for layer in (layer for layer in weighted_layers(*models) if id(layer) not in layers):
        rows += [(f"{paths[id(layer)]}/{key}", "free", why) for key in internals.own_weights(layer)]
    bases, statistics = sizes(memories := [bound.memory for bound in current(layers)])
    return (
        table(("Weight", "Treatment", "Why"), rows)
        + "".join(f"\nRehearses {p}, from '{m.name}' on." for m in memories for p in m.pools)
        + f"\nTasks recorded: {tasks}. Bases: {bases:,} bytes. Statistics: {statistics:,} bytes."
    )


def _rows(bound: BoundLayer, rule: Rule) -> Iterable[tuple[str, str, str]]:
    weights, sites = internals.own_weights(bound.layer), list(bound.sites())
    for key, (treatment, reason) in bound.treatment().items():
        if treatment == "protected":
            own = [m for site, m in sites if any(v is weights[key] for v in site.variables)]
            treatment, reason = _described([rule.adopted(matrix) for matrix in own])
        yield f"{bound.memory.name}/{key}", treatment, reason


def _described(matrices: list[MatrixMemory]) -> tuple[str, str]:
    first, spaces = matrices[0], [matrix.directions for matrix in matrices]
    rank = sum(int(space.ranks.sum()) for space in spaces)
    dim = sum(len(space.ranks) * space.dim for space in spaces)
    filled = sum(float(space.importances().sum()) for space in spaces) / dim
    notes = [f"the first {first.outputs} outputs"] if first.outputs else []
    notes += [f"anchored at strength {first.curvature.strength:g}"] if first.curvature else []
    if first.directions is not first.subspace:
        treatment = "anchored" if first.is_vector else f"anchored ({rank} of {dim})"
        return treatment, ", ".join(notes).replace("anchored at ", "")
    words = [f"{filled:.0%} full"] + ["saturated"] * (filled >= SATURATED)
    words += ["soft"] * any(space.importance is not None for space in spaces)
    return f"projected ({rank} of {dim})", ", ".join(words + notes)
