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
from gpm_tf.core.memory.state import BoundLayer, Identity, LayerMemory, Layers, reported_layers
from gpm_tf.core.subspace import History, MatrixMemory, Moment, Subspace

# A wider weight begins with a recorded one if they differ by less than this share of its length.
CLOSE = 0.5


def add_widened_layers(layers: Layers, model: keras.Layer) -> Layers:
    """Adds those layers of `model` that have the weights of a narrower recorded one."""
    live = weighted_layers(model)
    live_ids = set(map(id, live))
    newcomers = [layer for layer in live if id(layer) not in layers]
    for old in reported_layers(layers):
        if not old.memory.matrices or id(old.layer) in live_ids:
            continue
        for heir in newcomers:
            if id(heir) in layers:  # It has just taken over from another layer.
                continue
            places = _find_old_places(old.layer, heir)
            if places is not None:
                layers = hand_over(layers, old, heir, places)
                break
    return layers


def _find_old_places(old: keras.Layer, new: keras.Layer) -> np.ndarray | None:
    """Marks where a wider layer has the old one's inputs or outputs, unless it is unrelated.

    It goes by the largest weight.
    """
    narrow = Identity.of(old)
    wide = Identity.of(new)
    key = max(narrow.shapes, key=lambda key: np.prod(narrow.shapes[key]))
    if narrow.kind != wide.kind or np.prod(wide.shapes.get(key, 0)) <= np.prod(narrow.shapes[key]):
        return None
    before = backend.to_numpy(internals.own_weights(old)[key])
    after = backend.to_numpy(internals.own_weights(new)[key])
    if narrow.fits(wide, wider=True):
        axis = int(np.argmax(np.subtract(after.shape, before.shape)))
        before = np.moveaxis(before, axis, 0)
        after = np.moveaxis(after, axis, 0)
        places = _mark_subsequence(before, after)
        if places.sum() == len(before):
            return places
        if np.linalg.norm(after[: len(before)] - before) < CLOSE * np.linalg.norm(before):
            return np.arange(len(after)) < len(before)
    # Nearly all of the old values are there, but not in an order that can be followed.
    if before.std() > 0 and np.isin(before, after).mean() > 0.9:
        raise _refusal(new)
    return None


def _mark_subsequence(old_rows: np.ndarray, new_rows: np.ndarray) -> np.ndarray:
    """Marks the new rows that repeat the old ones in their order, as far as they do."""
    is_old = np.zeros(len(new_rows), bool)
    matched = 0
    for index, row in enumerate(new_rows):
        if matched < len(old_rows) and np.array_equal(row, old_rows[matched]):
            is_old[index] = True
            matched += 1
    return is_old


def _refusal(layer: keras.Layer) -> ValueError:
    return ValueError(
        f"'{layer.name}' is wider than a recorded layer in a way that the memory cannot follow. A "
        "layer may gain inputs, or outputs after its old ones, and the old ones must keep their "
        "order. Recurrent and grouped layers cannot gain outputs, nor depthwise ones inputs."
    )


def hand_over(
    layers: Layers, old: BoundLayer, new: keras.Layer, places: np.ndarray | None = None
) -> Layers:
    """Extends the memory of `old` to `new`, which takes over. See `old_entries` for `places`."""
    heir = extend_memory(old.memory, Identity.of(old.layer), new, places)
    superseded = {
        key: dataclasses.replace(bound, superseded=True)
        for key, bound in layers.items()
        if bound.memory.name == old.memory.name
    }
    return {**layers, **superseded, id(new): heir}


def extend_memory(
    memory: LayerMemory, stored: Identity, layer: keras.Layer, places: np.ndarray | None = None
) -> BoundLayer:
    """Leaves free the inputs or outputs that `layer` has gained since it was `stored`."""
    live = Identity.of(layer)
    if live.fits(stored) or getattr(layer, "quantization_mode", None):
        return BoundLayer(layer, memory)
    if not stored.fits(live, wider=True):
        raise _refusal(layer)
    weights = internals.own_weights(layer)
    # By the id of each weight, True for the entries that it had.
    masks = {
        id(weights[key]): old_entries(shape, live.shapes[key], places)
        for key, shape in stored.shapes.items()
    }
    matrices = dict(memory.matrices)
    frozen = dict(memory.frozen)
    old_inputs = None
    sites = known_sites(layer)
    for site in [*sites, *loose_sites(layer, sites)]:
        if id(site.kernel.variable) not in masks:
            continue
        is_old = np.concatenate(
            [part.to_matrix(masks[id(part.variable)]) for part in site.parts], 1
        )
        old_rows = _any_along(is_old, 1)
        has_new_rows = not old_rows.all()
        if site.lookup and has_new_rows and frozen.get(site.name, "").startswith("tied"):
            matrices[site.name] = _protect_all_rows(site.matrix()[:, old_rows])
            frozen = {key: why for key, why in frozen.items() if not why.startswith("tied")}
        if site.name not in matrices:
            continue
        matrices[site.name] = _extend_matrix(matrices[site.name], is_old, layer)
        if has_new_rows and not site.lookup:
            old_inputs = _mask_of_grown_axis(masks[id(site.kernel.variable)])
    memory = dataclasses.replace(memory, matrices=matrices, frozen=frozen)
    return BoundLayer(layer, memory, old_inputs=old_inputs)


def _extend_matrix(matrix: MatrixMemory, is_old: np.ndarray, layer: keras.Layer) -> MatrixMemory:
    """Extends a matrix's memory. `is_old` marks the old entries, by group, row and column."""
    groups, rows, columns = (_any_along(is_old, axis) for axis in range(3))
    old_outputs = int(columns.sum())
    if not groups.all() or rows.sum() != matrix.subspace.dim:
        raise _refusal(layer)
    if not rows.all():
        matrix = matrix.add_inputs(rows)
    if columns.all():
        return matrix
    if len(groups) > 1 or not columns[:old_outputs].all():
        raise _refusal(layer)
    return dataclasses.replace(matrix, outputs=matrix.outputs or old_outputs)


def _any_along(mask: np.ndarray, axis: int) -> np.ndarray:
    """Returns, for each index of one axis, whether any entry at that index is marked."""
    return np.asarray(mask.any(tuple(set(range(mask.ndim)) - {axis})))


def _mask_of_grown_axis(is_old: np.ndarray) -> np.ndarray:
    """Marks the old indices of the first axis along which a weight has grown."""
    masks = (_any_along(is_old, axis) for axis in range(is_old.ndim))
    return next(mask for mask in masks if not mask.all())


def _protect_all_rows(table: np.ndarray) -> MatrixMemory:
    """Protects every row of a frozen table, so that the rows that it has gained can be free."""
    rows = np.ones(table.shape[:2], table.dtype)
    return MatrixMemory(Subspace(rows), History.of(Moment("counts", rows), table))


def widen_stand_ins(tasks: Tasks, layers: Layers, models: Sequence[keras.Layer]) -> Tasks:
    """Gives the stand-ins zeros in the columns that the models' layers have gained."""
    if not any(bound.old_inputs is not None for bound in reported_layers(layers)):
        return tasks
    named = {bound.memory.name: bound.layer for bound in reported_layers(layers)}
    chains = list(map(Chain, models))
    return tuple(_widen_task(task, layers, named, chains) for task in tasks)


def _widen_task(
    task: Task, layers: Layers, named: dict[str, keras.Layer], chains: list[Chain]
) -> Task:
    def widen_rows(rows: StandIns) -> StandIns:
        if rows.origin == "features":
            return rows
        entrance = _find_entrance(rows, named, chains)
        return _add_columns(rows, layers, *entrance) if entrance else rows

    widened = task.map_rows(widen_rows)
    if not task.held_out or widened.held_out is task.held_out:
        return widened
    # The signature is made again, since a Normalization before the stand-ins has grown too.
    entrance = _find_entrance(task.held_out, named, chains)
    assert entrance is not None
    return signatures.sign(widened, *entrance)


def _find_entrance(
    rows: StandIns, named: dict[str, keras.Layer], chains: list[Chain]
) -> tuple[Chain, int] | None:
    """Returns the model that the rows enter, and the stage where they do."""
    for chain in chains:
        start = chain.start(named.get(rows.place.entry))
        if start is None:
            continue
        if rows.place.at_inputs:
            return chain, 0
        return chain, start
    return None


def _add_columns(rows: StandIns, layers: Layers, chain: Chain, start: int) -> StandIns:
    """Lengthens each axis of the rows that is shorter than the stage at `start` now takes.

    The layer that has gained inputs may come later, after a batch norm or a concatenation.
    """
    bounds = (layers.get(id(layer)) for layer in chain.layers(start))
    masks = [bound.old_inputs for bound in bounds if bound and bound.old_inputs is not None]
    if not masks:
        return rows
    mask_by_lengths = {(int(mask.sum()), len(mask)): mask for mask in masks}
    new_lengths = dict(mask_by_lengths.keys())
    shapes = rows.place.shapes
    # A model that does not tell its shapes is taken to have grown along the last axis.
    guessed = [
        (*shape[:-1], *(new_lengths.get(old, old) for old in shape[-1:])) for shape in shapes
    ]
    wanted_shapes = chain.shapes(start) or guessed
    for leaf, (shape, wanted) in enumerate(zip(shapes, wanted_shapes, strict=False)):
        for axis, (old, new) in enumerate(zip(shape, wanted, strict=False)):
            if new is not None and new > old:
                is_old = mask_by_lengths.get((old, new), np.arange(new) < old)
                rows = rows.lengthen(leaf, axis, is_old)
    return rows
