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
from gpm_tf.core.memory.state import BoundLayer, Identity, Layers, Snapshot
from gpm_tf.core.messages import join_names, warn

# Weights that have drifted further than this are not the recorded ones. Unrelated weights have a
# drift of about 1.4, and protected training moves them far less.
UNRELATED = 0.8


def _find_layers(
    stored: list[Identity], layer_count: int, layers: list[keras.Layer]
) -> list[keras.Layer | None]:
    """Returns the layer of each stored identity, or `None` where there is none.

    Args:
        stored: The layers to find.
        layer_count: The number of layers with weights in the model that was saved.
        layers: Those of the live model.
    """
    live = [Identity.of(layer) for layer in layers]
    positions = _unchanged_positions(stored, layer_count, live)
    untaken = set(range(len(live))) - set(positions.values())
    free = sorted(untaken, key=lambda index: (live[index].age, index))
    waiting = sorted(stored, key=lambda old: (old.position is None, old.age, old.position))
    for wider in False, True:  # A layer of the same shapes goes before one that has grown.
        for old in waiting:
            if old in positions:
                continue
            for index in free:
                if old.given_name == live[index].given_name and old.fits(live[index], wider):
                    positions[old] = index
                    free.remove(index)
                    break
    return [layers[positions[old]] if old in positions else None for old in stored]


def _unchanged_positions(
    stored: list[Identity], layer_count: int, live: list[Identity]
) -> dict[Identity, int]:
    """Returns the stored positions if the model is laid out as the saved one was, or else none."""
    if layer_count != len(live):
        return {}
    given_names = {identity.given_name for identity in live}
    positions = {old: old.position for old in stored if old.position is not None}
    for old, position in positions.items():
        has_moved = old.name in given_names and old.name != live[position].name
        if has_moved or not old.fits(live[position], wider=True):
            return {}
    return positions


def place(snapshot: Snapshot, live: Sequence[keras.Layer | None]) -> Layers:
    """Puts each stored memory on its layer, and checks that the layer has the recorded matrices."""
    triples = zip(snapshot.memories, snapshot.identities, live, strict=True)
    layers = {
        id(layer): widening.extend_memory(memory, identity, layer)
        for memory, identity, layer in triples
        if layer is not None
    }
    for bound in layers.values():
        lost = sorted(bound.memory.matrices.keys() - {site.name for site, _ in bound.sites()})
        lost = [name for name in lost if "lora_" not in name]  # Saving has merged the factors.
        if lost and not getattr(bound.layer, "quantization_mode", None):
            raise ValueError(
                f"The memory projects {join_names(lost)} of "
                f"'{bound.memory.name}', which that layer "
                "does not offer here. If it has an adapter of yours, register it before loading."
            )
    return layers


def match_and_place(
    snapshot: Snapshot, models: Sequence[keras.Layer], skip_missing: bool, check: bool = True
) -> Layers:
    """Puts a memory on models by the module's rules. With `check`, their weights must fit too."""
    live = _find_layers(snapshot.identities, snapshot.layer_count, weighted_layers(*models))
    triples = zip(snapshot.identities, snapshot.memories, live, strict=True)
    missing = [
        str(identity) for identity, memory, layer in triples if memory.protects and layer is None
    ]
    has_any_match = live.count(None) < len(live)
    if missing and not (skip_missing and has_any_match):
        raise ValueError(
            f"The memory belongs to another model: no layer here is "
            f"like {join_names(missing, 4)}. If "
            "these were removed on purpose, pass `skip_missing=True` to `ProjectionMemory.load`."
        )
    layers = place(snapshot, live)
    strangers = [key for key, bound in layers.items() if check and _has_unrelated_weights(bound)]
    recorded_count = sum(bool(bound.memory.matrices) for bound in layers.values())
    if skip_missing and len(strangers) < recorded_count:
        return {key: bound for key, bound in layers.items() if key not in strangers}
    grown = [layers[key].layer.name for key in strangers if layers[key].old_inputs is not None]
    if grown:
        raise ValueError(
            f"The memory belongs to another model: {join_names(grown)} have more inputs than were "
            "recorded, and do not begin with the recorded weights. Add inputs by `gpm_tf.widen`."
        )
    if strangers:
        warn(
            f"The weights of {join_names([layers[key].layer.name for key in strangers])} "
            f"are not those "
            "that the memory was saved with. It protects old tasks only on the weights that "
            "learned them: load those first. To drop a replaced layer, pass `skip_missing=True`."
        )
    return layers


def _has_unrelated_weights(bound: BoundLayer) -> bool:
    """Whether each matrix whose drift is known is too far from the recorded one."""
    drifts = [drift for drift in bound.drifts().values() if drift is not None]
    return min(drifts, default=0) > UNRELATED
