"""Finds the live layer of each stored one, and puts its memory there. It changes nothing.

Keras' own files say where each layer lies. For any other file, each layer keeps its place if the
model is laid out as the saved one was. Otherwise a layer goes by the name that its user gave it,
and those without one go in the order in which they were made. Either way its type and the shapes
of its weights must fit, though it may have grown.
"""

from __future__ import annotations

from collections.abc import Sequence

import keras

from gpm_tf.core.adapters.layers import weighted_layers
from gpm_tf.core.memory import widening
from gpm_tf.core.memory.state import (
    Identity,
    Layers,
    Snapshot,
)
from gpm_tf.core.messages import listed, warn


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
        id(layer): widening.fitted(memory, one, layer)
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
    if grown := [layers[key].layer.name for key in strangers if layers[key].old_inputs is not None]:
        raise ValueError(
            f"The memory belongs to another model: {listed(grown)} have more inputs than were "
            "recorded, and do not begin with the recorded weights. Add inputs by `gpm_tf.widen`."
        )
    if strangers:
        warn(
            f"The weights of {listed([layers[key].layer.name for key in strangers])} are not those "
            "that the memory was saved with. It protects old tasks only on the weights that "
            "learned them: load those first. To drop a replaced layer, pass `skip_missing=True`."
        )
    return layers
