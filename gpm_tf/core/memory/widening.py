"""Extends a layer's memory to a wider layer, which has the old weights among its own.

It works for any layer with an adapter: the adapter's `Part` tells which rows and columns of each
matrix the old entries of a weight are in. It changes nothing.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np

from gpm_tf.core.adapters.base import known_sites, loose_sites
from gpm_tf.core.adapters.layers import old_entries, weighted_layers
from gpm_tf.core.anchored import signatures
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import StandIns
from gpm_tf.core.anchored.tasks import Task, Tasks
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.state import BoundLayer, Identity, LayerMemory, Layers, current
from gpm_tf.core.subspace import History, MatrixMemory, Moment, Subspace

# A wider weight begins with a recorded one if they differ by less than this share of its length.
CLOSE = 0.5


def with_widened(layers: Layers, model: keras.Layer) -> Layers:
    """Adds those layers of `model` that have the weights of a narrower recorded one."""
    live = weighted_layers(model)
    inside, new = set(map(id, live)), [layer for layer in live if id(layer) not in layers]
    for old in current(layers) if new else []:
        if old.memory.matrices and id(old.layer) not in inside:
            for heir in (one for one in new if id(one) not in layers):
                if (places := _old_places(old.layer, heir)) is not None:
                    layers = handed_over(layers, old, heir, places)
                    break
    return layers


def _old_places(old: keras.Layer, new: keras.Layer) -> np.ndarray | None:
    """Marks where a wider layer has the old one's inputs or outputs, unless it is unrelated."""
    narrow, wide = Identity.of(old), Identity.of(new)
    key = max(narrow.shapes, key=lambda key: np.prod(narrow.shapes[key]))
    if narrow.kind != wide.kind or np.prod(wide.shapes.get(key, 0)) <= np.prod(narrow.shapes[key]):
        return None
    before, after = (backend.to_numpy(internals.own_weights(one)[key]) for one in (old, new))
    if narrow.fits(wide, wider=True):
        axis = int(np.argmax(np.subtract(after.shape, before.shape)))
        before, after = np.moveaxis(before, axis, 0), np.moveaxis(after, axis, 0)
        places, found = np.zeros(len(after), bool), 0
        for place, one in enumerate(after):
            places[place] = found < len(before) and np.array_equal(one, before[found])
            found += places[place]
        if found == len(before):
            return places
        if np.linalg.norm(after[: len(before)] - before) < CLOSE * np.linalg.norm(before):
            return np.arange(len(after)) < len(before)
    if before.std() > 0 and np.isin(before, after).mean() > 0.9:
        raise _refusal(new)
    return None


def _refusal(layer: keras.Layer) -> ValueError:
    return ValueError(
        f"'{layer.name}' is wider than a recorded layer in a way that the memory cannot follow. A "
        "layer may gain inputs, or outputs after its old ones, and the old ones must keep their "
        "order. Recurrent and grouped layers cannot gain outputs, nor depthwise ones inputs."
    )


def handed_over(
    layers: Layers, old: BoundLayer, new: keras.Layer, places: np.ndarray | None = None
) -> Layers:
    """Extends the memory of `old` to `new`, which takes over. See `old_entries` for `places`."""
    heir = fitted(old.memory, Identity.of(old.layer), new, places)
    superseded = {
        key: dataclasses.replace(bound, superseded=True)
        for key, bound in layers.items()
        if bound.memory.name == old.memory.name
    }
    return {**layers, **superseded, id(new): heir}


def fitted(
    memory: LayerMemory, stored: Identity, layer: keras.Layer, places: np.ndarray | None = None
) -> BoundLayer:
    """Leaves free the inputs or outputs that `layer` has gained since it was `stored`."""
    weights, live = internals.own_weights(layer), Identity.of(layer)
    if live.fits(stored) or getattr(layer, "quantization_mode", None):
        return BoundLayer(layer, memory)
    if not stored.fits(live, wider=True):
        raise _refusal(layer)
    masks = {
        id(weights[k]): old_entries(v, live.shapes[k], places) for k, v in stored.shapes.items()
    }
    matrices, frozen, inputs = dict(memory.matrices), dict(memory.frozen), None
    for site in [*(sites := known_sites(layer)), *loose_sites(layer, sites)]:
        if id(site.kernel.variable) not in masks:
            continue
        old = np.concatenate([part.to_matrix(masks[id(part.variable)]) for part in site.parts], 1)
        groups, rows, columns = (
            np.asarray(old.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1))
        )
        if site.lookup and not rows.all() and frozen.get(site.name, "").startswith("tied"):
            matrices[site.name] = _fixed_rows(site.matrix()[:, rows])
            frozen = {key: why for key, why in frozen.items() if not why.startswith("tied")}
        if (matrix := matrices.get(site.name)) is None:
            continue
        count, size = int(columns.sum()), matrix.subspace.dim
        grouped = len(groups) > 1 and not columns.all()
        if grouped or not groups.all() or not columns[:count].all() or rows.sum() != size:
            raise _refusal(layer)
        if not rows.all():
            matrix, kernel = matrix.longer(rows), masks[id(site.kernel.variable)]
            axes = range(kernel.ndim)
            along = (np.asarray(kernel.any(tuple({*axes} - {axis}))) for axis in axes)
            inputs = inputs if site.lookup else next(one for one in along if not one.all())
        if not columns.all():
            matrix = dataclasses.replace(matrix, outputs=matrix.outputs or count)
        matrices[site.name] = matrix
    memory = dataclasses.replace(memory, matrices=matrices, frozen=frozen)
    return BoundLayer(layer, memory, old_inputs=inputs)


def _fixed_rows(table: np.ndarray) -> MatrixMemory:
    """Protects every row of a frozen table, so that the rows that it has gained can be free."""
    rows = np.ones(table.shape[:2], table.dtype)
    return MatrixMemory(Subspace(rows), History.of(Moment("counts", rows), table))


def with_new_columns(tasks: Tasks, layers: Layers, models: Sequence[keras.Layer]) -> Tasks:
    """Gives the stand-ins zeros in the columns that the models' layers have gained."""
    if not any(bound.old_inputs is not None for bound in current(layers)):
        return tasks
    named = {bound.memory.name: bound.layer for bound in current(layers)}
    chains = list(map(Chain, models))

    def entrance(rows: StandIns) -> tuple[Chain, int] | None:
        for chain in chains:
            if (start := chain.start(named.get(rows.place.entry))) is not None:
                return chain, 0 if rows.place.at_inputs else start
        return None

    def lengthen(rows: StandIns) -> StandIns:
        stage = None if rows.origin == "features" else entrance(rows)
        return _lengthen(rows, layers, *stage) if stage else rows

    def grow(task: Task) -> Task:
        grown = task.map_rows(lengthen)
        if (
            grown.held_out is not task.held_out
            and task.held_out
            and (stage := entrance(task.held_out))
        ):
            # A Normalization before the stand-ins has grown too.
            return signatures.signed(grown, *stage)
        return grown

    return tuple(map(grow, tasks))


def _lengthen(rows: StandIns, layers: Layers, chain: Chain, start: int) -> StandIns:
    """The layer that has gained inputs may come later, after a batch norm or a concatenation."""
    bounds = (layers.get(id(layer)) for layer in chain.layers(start))
    masks = [bound.old_inputs for bound in bounds if bound and bound.old_inputs is not None]
    known = {(int(mask.sum()), len(mask)): mask for mask in masks}
    shapes = rows.place.shapes
    lengths = dict(known.keys())
    guessed = [(*shape[:-1], *(lengths.get(n, n) for n in shape[-1:])) for shape in shapes]
    for leaf, (shape, wanted) in enumerate(
        zip(shapes, chain.shapes(start) or guessed, strict=False)
    ):
        for axis, (old, new) in enumerate(zip(shape, wanted, strict=False)):
            if masks and new is not None and new > old:
                rows = rows.lengthen(leaf, axis, known.get((old, new), np.arange(new) < old))
    return rows
