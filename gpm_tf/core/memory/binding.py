"""The ways in which a memory comes to a model, or takes in another memory.

Each computes the next layers and tasks, and leaves the change to `LiveMemory.commit` and `bind`.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import keras

from gpm_tf.core.adapters.layers import weighted_layers
from gpm_tf.core.backend import internals
from gpm_tf.core.memory import matching, widening
from gpm_tf.core.memory.live import LiveMemory, memories_in
from gpm_tf.core.memory.slots import Slot
from gpm_tf.core.memory.state import Layers, add_part, replace_within, reported_layers


def attach(live: LiveMemory, *models: keras.Layer, restored: bool = False) -> None:
    """Puts a memory in force on its models, or on a copy of one, or on a wider one.

    Models that were `restored` with it have the right weights, and may lack old heads.
    """
    layers = widening.add_widened_layers(_place_on(live, models, restored), models[0])
    live.commit(layers, live.tasks, list(models))
    live.bind(internals.all_layers(*models))


def _place_on(live: LiveMemory, models: Sequence[keras.Layer], restored: bool) -> Layers:
    """Returns the layers that a memory would have on `models`. It changes nothing."""
    layers = live.last_layers
    snapshot = live.waiting
    if snapshot is None:
        protects = any(bound.memory.protects for bound in reported_layers(layers))
        is_elsewhere = layers.keys().isdisjoint(map(id, weighted_layers(*models)))
        if not (protects and is_elsewhere):
            return layers
        # The models are copies. They take over, and the original layers stay protected.
        snapshot = live.snapshot()
        layers = {key: dataclasses.replace(bound, superseded=True) for key, bound in layers.items()}
    placed = matching.match_and_place(snapshot, models, skip_missing=restored, check=not restored)
    return replace_within(layers, placed, models)


def bind_if_free(live: LiveMemory, model: keras.Layer) -> bool:
    """Puts a memory in force on `model`, unless another one is. Returns whether it did."""
    is_free = all(other is live or other.is_blank for other in memories_in(Slot.within(model)))
    if is_free:
        live.bind(internals.all_layers(model))
    return is_free


def absorb(live: LiveMemory, others: Sequence[LiveMemory]) -> None:
    """Adds to a memory the layers that it lacks and that others are in force on, with their tasks.

    Those others stay in force until the caller binds this memory.
    """
    for other in others:
        part = other.layers_in_force()
        if part.keys() - live.layers.keys():
            if other.unconcealed:
                live.note_unconcealed()
            layers, tasks = add_part(live.layers, live.tasks, part, other.tasks)
            live.commit(layers, tasks, live.roots)


def unite_memories(model: keras.Layer) -> LiveMemory | None:
    """Returns the model's memory with the most tasks, if any, once it has absorbed the others."""
    memories = memories_in(Slot.within(model))
    if not memories:
        return None
    absorb(memories[0], memories[1:])
    return memories[0]
