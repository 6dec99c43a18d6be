"""Finds the live layer of each stored one, and puts its memory there. It changes nothing.

Keras' own files say where each layer lies. For any other file, each layer keeps its place if the
model is laid out as the saved one was. Otherwise a layer goes by the name that its user gave it,
and those without one go in the order in which they were made. Either way its type and the shapes
of its weights must fit, though it may have grown.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import keras
import numpy as np

from gpm_tf.adapters.base import sites_of
from gpm_tf.adapters.layers import weighted_layers
from gpm_tf.backend import backend, internals
from gpm_tf.memory.state import (
    WIDENING_AXES,
    BoundLayer,
    Identity,
    LayerMemory,
    Layers,
    Snapshot,
    current,
)
from gpm_tf.messages import listed, warn
from gpm_tf.subspace import History, MatrixMemory, Moment, Subspace


def match(
    stored: list[Identity], layer_count: int, layers: list[keras.Layer]
) -> list[keras.Layer | None]:
    """Returns the layer of each stored identity, or `None` where there is none.

    Args:
        stored: The layers to find.
        layer_count: The number of layers with weights in the model that was saved.
        layers: Those of the live model.
    """
    live = [Identity.of(layer) for layer in layers]
    names = {one.given_name for one in live} - {None}
    placed = {one: one.position for one in stored if one.position is not None}
    same_layout = layer_count == len(live) and all(
        one.fits(live[place], wider=True)
        and (one.name not in names or one.name == live[place].name)
        for one, place in placed.items()
    )
    found = placed if same_layout else {}
    free = sorted(set(range(len(live))) - set(found.values()), key=lambda i: (live[i].age, i))
    waiting = sorted(stored, key=lambda one: (one.position is None, one.age, one.position))
    for wider in False, True:
        for one in (one for one in waiting if one not in found):
            alike = (i for i in free if one.given_name == live[i].given_name)
            if (place := next((i for i in alike if one.fits(live[i], wider)), None)) is not None:
                found[one] = free.pop(free.index(place))
    return [layers[found[one]] if one in found else None for one in stored]


# Unrelated weights have a drift of about 1.4. Protected training moves them far less.
UNRELATED = 0.8


def place(snapshot: Snapshot, live: Sequence[keras.Layer | None]) -> Layers:
    """Puts each stored memory on its layer, and checks that the layer has the recorded matrices."""
    triples = zip(snapshot.memories, snapshot.identities, live, strict=True)
    layers = {
        id(layer): _fitted(memory, one, layer)
        for memory, one, layer in triples
        if layer is not None
    }
    for bound in layers.values():
        lost = sorted(bound.memory.matrices.keys() - {site.name for site, _ in bound.sites()})
        lost = [name for name in lost if "lora_" not in name]  # Saving has merged the factors.
        if lost and not getattr(bound.layer, "quantization_mode", None):
            raise ValueError(
                f"The memory projects {listed(lost)} of '{bound.memory.name}', which that layer "
                "does not offer here. If it has an adapter of yours, register it before loading."
            )
    return layers


def matched(
    snapshot: Snapshot, models: Sequence[keras.Layer], skip_missing: bool, check: bool = True
) -> Layers:
    """Puts a memory on models by `matching`. With `check`, it looks at their weights too."""
    live = match(snapshot.identities, snapshot.layer_count, weighted_layers(*models))
    triples = zip(snapshot.identities, snapshot.memories, live, strict=True)
    missing = [str(one) for one, memory, layer in triples if memory.protects and layer is None]
    if missing and not (skip_missing and live.count(None) < len(live)):
        raise ValueError(
            f"The memory belongs to another model: no layer here is like {listed(missing, 4)}. If "
            "these were removed on purpose, pass `skip_missing=True` to `ProjectionMemory.load`."
        )
    layers = place(snapshot, live)
    drifts = {
        key: [d for d in one.drifts().values() if d is not None]
        for key, one in layers.items()
        if check
    }
    strangers = [key for key, found in drifts.items() if found and min(found) > UNRELATED]
    if skip_missing and len(strangers) < sum(bool(b.memory.matrices) for b in layers.values()):
        return {key: bound for key, bound in layers.items() if key not in strangers}
    if strangers:
        warn(
            f"The weights of {listed([layers[key].layer.name for key in strangers])} are not those "
            "that the memory was saved with. It protects old tasks only on the weights that "
            "learned them: load those first. To drop a replaced layer, pass `skip_missing=True`."
        )
    return layers


def with_widened(layers: Layers, model: keras.Layer) -> Layers:
    """Adds those layers of `model` that start with the very weights of a narrower recorded one."""
    live = weighted_layers(model)
    inside, new = set(map(id, live)), [layer for layer in live if id(layer) not in layers]
    for old in current(layers) if new else []:
        if old.memory.matrices and id(old.layer) not in inside:
            heirs = (one for one in new if id(one) not in layers and _widens(old.layer, one))
            if (heir := next(heirs, None)) is not None:
                layers = handed_over(layers, old, heir)
    return layers


def _widens(old: keras.Layer, new: keras.Layer) -> bool:
    narrow, wide = Identity.of(old), Identity.of(new)
    if narrow.fits(wide) or not narrow.fits(wide, wider=True):
        return False
    before, after = internals.own_weights(old), internals.own_weights(new)
    return all(
        np.array_equal(before[key], backend.to_numpy(after[key])[tuple(map(slice, shape))])
        for key, shape in narrow.shapes.items()
    )


def handed_over(layers: Layers, old: BoundLayer, new: keras.Layer) -> Layers:
    """Extends the memory of `old` to `new`, which takes its place."""
    heir = _fitted(old.memory, Identity.of(old.layer), new)
    superseded = {
        key: dataclasses.replace(bound, superseded=True)
        for key, bound in layers.items()
        if bound.memory.name == old.memory.name
    }
    return {**layers, **superseded, id(new): heir}


def _fitted(memory: LayerMemory, stored: Identity, layer: keras.Layer) -> BoundLayer:
    """Leaves free the rows or outputs that `layer` has gained since it was `stored`."""
    matrices, frozen, shapes = dict(memory.matrices), dict(memory.frozen), Identity.of(layer).shapes
    for name, axis in WIDENING_AXES.get(stored.kind, {}).items():
        if name not in shapes or (axis and layer.quantization_mode):  # Outputs may be packed.
            continue
        old, new = stored.shapes[name][axis], shapes[name][axis]
        if axis == 0 and new > old and frozen.get(name, "").startswith("tied"):
            matrices[name] = _fixed_rows(sites_of(layer)[0].matrix()[:, :old])
            frozen = {key: why for key, why in frozen.items() if not why.startswith("tied")}
        if (matrix := matrices.get(name)) and axis == 0 and new > matrix.subspace.dim:
            matrices[name] = matrix.longer(new)
        elif matrix and axis and new > old:
            matrices[name] = dataclasses.replace(matrix, outputs=matrix.outputs or old)
    return BoundLayer(layer, dataclasses.replace(memory, matrices=matrices, frozen=frozen))


def _fixed_rows(table: np.ndarray) -> MatrixMemory:
    """Protects every row of a frozen table, so that the rows that it has gained can be free."""
    rows = np.ones(table.shape[:2], table.dtype)
    return MatrixMemory(Subspace(rows), History.of(Moment("counts", rows), table))
