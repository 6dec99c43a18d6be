"""What each Keras layer knows of the memory that is in force on it.

Only this file assigns to a slot. Only `LiveMemory.bind` points one to a memory.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import keras

from gpm_tf.core.adapters import lora
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.state import BoundLayer

# Every slot, for as long as its layer exists.
_SLOTS: weakref.WeakSet[Slot] = weakref.WeakSet()
# Each of these is called with the layers that have just been given slots.
_WATCHERS: list[Callable[[list[keras.Layer]], None]] = []


class Slot:
    """What is in force on one layer. It is no container, since Keras would try to save one.

    Attributes:
        live: The `LiveMemory` in force, if any. It need not have recorded the layer yet.
        protects: Whether that memory restricts any of the layer's weights.
        held: Whether it keeps the layer in inference mode, so that its forward pass does not
            rewrite its own weights. Setting `trainable = False` would do that too, but the next
            `model.trainable = True` would undo it in silence.
        copied: Whether the layer was given protected weights without their memory.
        folded: Whether LoRA factors have been folded into the layer's weight.
        model: The last recorded or loaded model that has one of its outputs from this layer.
        changes: Counts the changes of all slots, so that an optimizer knows when to catch up.
    """

    changes = 0

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.live: Any = None
        self.model: keras.Layer | None = None
        self.protects = False
        self.held = False
        self.copied = False
        self.folded = False
        vars(layer)["_gpm_slot"] = self
        _SLOTS.add(self)

    @staticmethod
    def of(layer: keras.Layer) -> Slot | None:
        return vars(layer).get("_gpm_slot")

    @classmethod
    def among(cls, layers: Iterable[keras.Layer]) -> list[Slot]:
        """Returns the slots that these layers have."""
        return list(filter(None, map(cls.of, layers)))

    @classmethod
    def within(cls, model: keras.Layer) -> list[Slot]:
        """Returns the slots that the layers of `model` have."""
        if not _SLOTS:  # A program that has no memory need not pay for walking its models.
            return []
        return cls.among(internals.all_layers(model))

    @staticmethod
    def owning(variables: Iterable[Any]) -> list[Slot]:
        """Returns the slots of the layers that own `variables`, in their order."""
        indices = {backend.key(variable): index for index, variable in enumerate(variables)}
        owners = {}
        for slot in list(_SLOTS):
            for key in map(backend.key, internals.own_weights(slot.layer).values()):
                if key in indices:
                    owners[indices[key]] = slot
        return list(dict.fromkeys(owners[index] for index in sorted(owners)))

    def point_to(self, live: Any) -> None:
        """Changes the memory in force. It is for `LiveMemory.bind` alone."""
        if self.live is None:
            self.revive_lora()
        self.live = live
        Slot.changes += 1

    def protect(self, bound: BoundLayer | None) -> bool:
        """Takes in what the memory holds of the layer. Returns whether its traces are outdated."""
        was_protected = self.protects
        was_held = self.held
        self.protects = bound is not None and bound.memory.protects
        self.held = bound is not None and bound.stays_in_inference
        if bound is not None:
            self.copied = False
        if self.held:
            internals.extend(self.layer, "call", _call_in_inference)
        if self.protects != was_protected or self.held != was_held:
            Slot.changes += 1
        return (self.protects and not was_protected) or self.held != was_held

    def revive_lora(self) -> None:
        """Starts fresh LoRA factors, if loading has left the layer with two that cannot learn."""
        if lora.has_zero_factors(self.layer):
            lora.restart(self.layer)
            self.folded = True

    def clear_copied(self) -> None:
        """Notes that the user need no longer be warned of copied weights in this layer."""
        self.copied = False


def watch_new_slots(watcher: Callable[[list[keras.Layer]], None]) -> None:
    """Has `watcher` called with the layers that are given slots from now on."""
    _WATCHERS.append(watcher)


def slots_for(layers: Iterable[keras.Layer]) -> list[Slot]:
    """Returns each layer's slot, and makes those that are missing."""
    layers = list(layers)
    new_layers = [layer for layer in layers if Slot.of(layer) is None]
    slots = [Slot.of(layer) or Slot(layer) for layer in layers]
    if new_layers:
        for watcher in _WATCHERS:
            watcher(new_layers)
    return slots


def mark_copied(layers: Iterable[keras.Layer]) -> None:
    """Notes that these layers were given protected weights, unless a memory protects them too."""
    for slot in slots_for(layers):
        slot.copied = not slot.protects
        Slot.changes += 1


def mark_folded(layers: Iterable[keras.Layer]) -> None:
    """Notes that LoRA factors have been folded into the weights of these layers."""
    for slot in slots_for(layers):
        slot.folded = True


def mark_heads(model: keras.Layer, heads: Iterable[keras.Layer]) -> None:
    """Notes that these layers make the outputs of `model`."""
    for slot in slots_for(heads):
        slot.model = model


def model_of(head: keras.Layer) -> keras.Layer | None:
    """Returns the last model that `mark_heads` was given with this layer."""
    return getattr(Slot.of(head), "model", None)


def _call_in_inference(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _switch_off_training(layer, args, kwargs)
    return call(*args, **kwargs)


@backend.untraced
def _switch_off_training(layer: keras.Layer, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Returns the arguments of a layer's `call`, with `training=False` while it is held."""
    slot = Slot.of(layer)
    if slot is None or not slot.held:
        return args, kwargs
    call = inspect.signature(type(layer).call).bind(layer, *args, **kwargs)
    call.arguments["training"] = False
    return call.args[1:], call.kwargs
