"""Bind: keeps a memory on its live layers. Only this changes a model's slots and traces."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras

from gpm_tf.adapters.layers import weighted_layers
from gpm_tf.backend import backend, internals
from gpm_tf.memory import placing
from gpm_tf.memory.devices import Devices
from gpm_tf.memory.matching import Identity
from gpm_tf.memory.records import Layers, current, joined
from gpm_tf.memory.slots import Slot, bindings_of
from gpm_tf.memory.storage import Snapshot
from gpm_tf.messages import warn
from gpm_tf.rehearsal.stages import Chain
from gpm_tf.subspace import rules

POLICIES = ("freeze", "free", "error")


class Binding:
    """All that a `ProjectionMemory` holds, and what the slots of its layers point to.

    Attributes:
        provisional: Whether it was made for want of one, by an optimizer or a loading. Such a
            memory joins those that it finds in a model, and any other replaces them.
        rule_chosen: Whether the user set its rule, which then outlasts such a joining.
        tasks: Updates so far.
        version: Counts every change, so that an optimizer knows when to plan again.
        roots: The models that were last compiled, recorded or loaded with it.
        input_specs: What the batches of the last recorded model looked like, by its id.
        waiting: A memory that was restored without its model.
        learning: Whether a `fit` is teaching its model a task that is not recorded yet.
        unrecorded: Whether it was loaded from a file that was saved in such a `fit`.
        unconcealed: See `Snapshot`.
        saved: Whether a file of its own has all of its tasks.
    """

    def __init__(self, provisional: bool = False) -> None:
        self.provisional, self.rule_chosen = provisional, False
        self.tasks = self.version = 0
        self.roots: list[keras.Layer] = []
        self.input_specs: dict[int, Any] = {}
        self.waiting: Snapshot | None = None
        self.learning = self.unrecorded = self.unconcealed = self.saved = False
        self.devices, self.traces = Devices(), backend.Traces()
        self.rule = rules.Rule()
        self._layers: Layers = {}
        self.configure("freeze", True)

    def configure(self, unprojectable: str, keep_statistics: bool, rule: Any = "gpm") -> None:
        if unprojectable not in POLICIES:
            raise ValueError(
                f"`unprojectable` must be one of {POLICIES}. Received: {unprojectable!r}"
            )
        self.unprojectable, self.keep_statistics = unprojectable, bool(keep_statistics)
        self.use(rules.get(rule))

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `configure`."""
        policy = {"unprojectable": self.unprojectable, "keep_statistics": self.keep_statistics}
        return {**policy, "rule": self.rule.get_config()}

    def use(self, rule: rules.Rule) -> None:
        if rule != self.rule:
            self.rule = rule
            self.commit(self._layers, self.tasks, self.roots, self.waiting)

    @property
    def blank(self) -> bool:
        """Whether nothing is lost if another memory takes its place."""
        return self.provisional and not self.tasks

    @property
    def layers(self) -> Layers:
        if self.waiting is not None:
            raise RuntimeError(
                "The memory was restored without its model. Put the model in the same "
                "checkpoint, or call `optimizer.memory.attach(model)` before training."
            )
        return self._layers

    def commit(
        self, layers: Layers, tasks: int, roots: list[keras.Layer], waiting: Snapshot | None = None
    ) -> None:
        """Replaces the memory, also where it is in force, and retires the old one's traces."""
        touched = [Slot.of(bound.layer) for bound in {**self._layers, **layers}.values()]
        self.saved = self.saved and tasks == self.tasks
        self._layers, self.tasks, self.roots, self.waiting = layers, tasks, roots, waiting
        self.devices.keep_only(bound.memory for bound in layers.values())
        answering = any(bound.memory.answers for bound in layers.values())
        for root in reversed(roots) if answering else ():  # The outermost comes first, and wins.
            for head in (one for one in Chain(root).heads() if one is not None):
                Slot.of(head).model = root
        self.version += 1
        self.traces.retire(self._fill(slot for slot in touched if slot.binding is self))

    def take(self, more: Iterable[keras.Layer] = ()) -> list[keras.Layer]:
        """Puts the memory in force on its layers and on `more`. Returns those that it now holds."""
        slots = list(map(Slot.of, [*(bound.layer for bound in self._layers.values()), *more]))
        free = [slot for slot in slots if not slot.held]
        ousted = [one for one in bindings_of(slots) if one is not self]
        if changed := self._fill(slot for slot in slots if slot.binding is not self):
            for binding in self, *ousted:
                binding.traces.retire(changed)
        return [slot.layer for slot in free if slot.held]

    def offer(self, model: keras.Layer) -> bool:
        """Puts the memory in force on `model`, unless another one is. Returns whether it did."""
        if vacant := all(one is self or one.blank for one in bindings_of(Slot.within(model))):
            self.take(internals.all_layers(model))
        return vacant

    def _fill(self, slots: Iterable[Slot]) -> list[keras.Variable]:
        """Returns the weights of the layers whose traces are now out of date."""
        changed = [s.layer for s in list(slots) if s.fill(self, self._layers.get(id(s.layer)))]
        return [weight for layer in changed for weight in internals.own_weights(layer).values()]

    def absorb(self, other: Binding) -> None:
        """Adds the layers on which `other` is in force, and that this memory lacks."""
        theirs = {k: b for k, b in other.layers.items() if Slot.of(b.layer).binding is other}
        if theirs.keys() - self.layers.keys():
            self.unconcealed |= other.unconcealed
            self.commit(joined(self.layers, theirs), max(self.tasks, other.tasks), self.roots)

    def attach(self, *models: keras.Layer, restored: bool = False) -> None:
        """Puts the memory in force on its models, or on a copy of one, or on a wider one.

        Models that were `restored` with it have the right weights, and may lack old heads.
        """
        layers, snapshot = self._layers, self.waiting
        protecting = any(bound.memory.protects for bound in current(layers))
        if (
            not snapshot
            and protecting
            and layers.keys().isdisjoint(map(id, weighted_layers(*models)))
        ):
            snapshot = self.snapshot()
            layers = {key: dataclasses.replace(b, superseded=True) for key, b in layers.items()}
        if snapshot:
            placed = placing.matched(snapshot, models, skip_missing=restored, check=not restored)
            layers = _replaced(layers, placed, models)
        self.commit(placing.with_widened(layers, models[0]), self.tasks, list(models))
        self.take(internals.all_layers(*models))

    def restore(self, snapshot: Snapshot, placed: Layers | None, models: list[keras.Layer]) -> None:
        """Takes a stored memory, already `placed` on `models`, or else to wait for its own."""
        if snapshot.tasks < self.tasks:
            warn(
                f"The loaded file is older than the memory, which goes back from {self.tasks} "
                f"recorded tasks to {snapshot.tasks}. Call `update_memory` after loading."
            )
        self.configure(**snapshot.settings)
        if placed is None:
            layers, waiting = (self._layers, snapshot) if snapshot.memories else ({}, None)
            self.commit(layers, snapshot.tasks, self.roots, waiting)
        else:
            self.commit(_replaced(self._layers, placed, models), snapshot.tasks, models)
        self.unrecorded, self.rule_chosen = snapshot.unrecorded, False
        self.unconcealed = snapshot.unconcealed

    def snapshot(
        self, models: Sequence[keras.Layer] = (), paths: Mapping[int, str] | None = None
    ) -> Snapshot:
        """Describes the memory of `models`, or by default all of it.

        Given Keras' `paths` of the layers that it is saving, it describes what is in force on them.
        """
        positions = {id(one): n for n, one in enumerate(weighted_layers(*(models or self.roots)))}
        if paths is not None:
            layers: Layers = {}
            for slot in Slot.within(models[0]):
                key = id(slot.layer)
                if key in paths and slot.binding and key in slot.binding.layers:
                    layers[key] = slot.binding.layers[key]
            layers = joined({}, layers) if len(bindings_of(Slot.within(models[0]))) > 1 else layers
        else:
            layers = {
                key: bound
                for key, bound in self.layers.items()
                if key in positions
                or (not models and bound.memory.protects and not bound.superseded)
            }
        identities = [
            Identity.of(bound.layer, positions.get(key), paths[key] if paths else None)
            for key, bound in layers.items()
        ]
        memories, unrecorded = [b.memory for b in layers.values()], self.learning or self.unrecorded
        described = self.settings, self.tasks, len(positions), identities, memories, unrecorded
        return Snapshot(*described, unconcealed=self.unconcealed)


def _replaced(old: Layers, new: Layers, models: Sequence[keras.Layer]) -> Layers:
    """Returns `new`, with what `old` has of layers outside `models`."""
    inside = set(map(id, weighted_layers(*models)))
    return joined(new, {key: bound for key, bound in old.items() if key not in inside})
