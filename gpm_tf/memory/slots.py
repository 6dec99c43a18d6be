"""Each layer's slot, which says what memory is in force on it. So the memory lives in the model."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar

import keras

from gpm_tf.adapters import lora
from gpm_tf.backend import backend, internals
from gpm_tf.memory import hub_files
from gpm_tf.memory.records import BoundLayer

if TYPE_CHECKING:
    from gpm_tf.memory.binding import Binding

_NAME = "_gpm_slot"


class Slot:
    """One layer's slot. It is no container, since Keras would try to save one.

    Attributes:
        binding: The memory in force, which need not have recorded the layer yet.
        protects: Whether that memory restricts any of the layer's weights.
        held: Whether it keeps the layer in inference mode, so that its forward pass does not
            rewrite its own weights. Setting `trainable = False` would do that too, but the next
            `model.trainable = True` would undo it in silence.
        copied: Whether the layer was given protected weights without their memory.
        folded: Whether LoRA factors have been folded into the layer's weight.
        model: The last recorded or loaded model that has one of its outputs from this layer.
        changes: Counts the changes of all slots, so that an optimizer knows when to look again.
    """

    changes = 0
    _all: ClassVar[weakref.WeakSet[Slot]] = weakref.WeakSet()

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.binding: Binding | None = None
        self.model: keras.Layer | None = None
        self.protects = self.held = self.copied = self.folded = self._shadowed = False
        Slot._all.add(self)
        hub_files.watch(self)

    @classmethod
    def of(cls, layer: keras.Layer) -> Slot:
        return cls.peek(layer) or vars(layer).setdefault(_NAME, cls(layer))

    @staticmethod
    def peek(layer: keras.Layer) -> Slot | None:
        return vars(layer).get(_NAME)

    @classmethod
    def within(cls, model: keras.Layer) -> list[Slot]:
        """Returns the slots that the layers of `model` have."""
        return list(filter(None, map(cls.peek, internals.all_layers(model))))

    @classmethod
    def owning(cls, variables: Iterable[Any]) -> list[Slot]:
        """Returns the slots of the layers that own `variables`, in their order."""
        places = {backend.key(variable): place for place, variable in enumerate(variables)}
        found = {
            places[key]: slot
            for slot in list(cls._all)
            for key in map(backend.key, internals.own_weights(slot.layer).values())
            if key in places
        }
        return list(dict.fromkeys(found[place] for place in sorted(found)))

    def fill(self, binding: Binding, bound: BoundLayer | None) -> bool:
        """Puts a memory in force. Returns whether traces of the layer are now out of date."""
        before = self.protects, self.held
        self.protects = bound is not None and bound.memory.protects
        self.held = bound is not None and bound.stays_in_inference
        self.copied = self.copied and bound is None
        if self.binding is None:
            self.revive()
        if self.held and not self._shadowed:
            self._shadow()
        if self.binding is not binding or before != (self.protects, self.held):
            self.binding, Slot.changes = binding, Slot.changes + 1
        return self.protects > before[0] or self.held != before[1]

    def revive(self) -> None:
        """Starts fresh LoRA factors, if loading has left the layer with two that cannot learn."""
        if lora.is_dead(self.layer):
            lora.restart(self.layer)
            self.folded = True

    def _shadow(self) -> None:
        layer, original = self.layer, self.layer.call
        signature = inspect.signature(type(layer).call)

        @backend.untraced
        def arguments(args: Any, kwargs: Any) -> tuple[Any, Any]:
            if not self.held:
                return args, kwargs
            bound = signature.bind(layer, *args, **kwargs)
            bound.arguments["training"] = False
            return bound.args[1:], bound.kwargs

        def call(*args: Any, **kwargs: Any) -> Any:
            args, kwargs = arguments(args, kwargs)
            return original(*args, **kwargs)

        call.__signature__ = inspect.signature(original)  # type: ignore[attr-defined]
        vars(layer)["call"], self._shadowed = call, True


def bindings_of(slots: Iterable[Slot]) -> list[Binding]:
    """Returns the memories in these slots, once each, those with the most tasks first."""
    found = dict.fromkeys(slot.binding for slot in slots if slot.binding is not None)
    return sorted(found, key=lambda binding: -binding.tasks)
