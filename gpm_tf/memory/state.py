"""Holds the records on their layers, and keeps traces, projectors and layer modes in step."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.hold import set_held
from gpm_tf.adapters.internals import variable_key
from gpm_tf.memory import binding, low_rank, tracing
from gpm_tf.memory.plan import Plan
from gpm_tf.memory.records import Entries, Entry, SiteState, some, warn, weighted_layers
from gpm_tf.memory.storage import Snapshot
from gpm_tf.memory.workers import variable_beside
from gpm_tf.subspace import Projector

_PROTECTED = "_gpm_protected"  # Set on weights, to notice an optimizer that lacks their memory.


class State:
    """The changing part of a `ProjectionMemory`.

    Attributes:
        tasks: Updates so far.
        roots: The models that were last recorded or loaded.
        trained: The variables of the last optimizer that was built with this memory.
    """

    def __init__(self) -> None:
        self.tasks = 0
        self.roots: list[keras.Layer] = []
        self.trained: list[Any] = []
        self._entries: Entries = {}
        self._projectors: dict[SiteState, Projector] = {}
        self._plans: dict[frozenset[int], Plan] = {}
        self._unchecked: Snapshot | None = None
        self._guess: list[keras.Layer] | None = None
        self._seal = tracing.Seal()
        self._token = object()

    def entries(self, model: keras.Layer | None = None) -> Entries:
        """Returns the entries, after settling what a restore or a new LoRA adapter left open."""
        with tf.init_scope():
            if self._unchecked is not None:
                self._settle(self._unchecked, model)
            entries = {
                key: low_rank.make_room(e, only_new=True) for key, e in self._entries.items()
            }
            if any(entries[key] is not entry for key, entry in self._entries.items()):
                self._install(entries)
        return self._entries

    def projector(self, state: SiteState) -> Projector:
        return self._projectors[state]

    def commit(self, entries: Entries, tasks: int, roots: list[keras.Layer]) -> None:
        """Replaces the entries, and retires every trace that was made with the old ones."""
        self._seal.break_(self._install(entries))
        self.tasks, self.roots, self._unchecked = tasks, roots, None

    def _install(self, entries: Entries) -> list[keras.Variable]:
        """Returns the state of the layers whose mode changed."""
        projectors = {
            state: self._projectors.get(state)
            or Projector(state.subspace, functools.partial(variable_beside, entry.layer.weights[0]))
            for entry in entries.values()
            for state in entry.record.states.values()
        }
        changed = []
        for key, entry in {**self._entries, **entries}.items():
            held = key in entries and entry.held
            if held != (key in self._entries and self._entries[key].held):
                set_held(entry.layer, self._token, held)
                changed.extend(internals.state_weights(entry.layer))
            for weight in internals.own_weights(entry.layer).values():
                vars(weight)[_PROTECTED] = key in entries and entry.protects
        self._entries, self._projectors, self._plans = entries, projectors, {}
        return changed

    def plan(self, variables: Sequence[Any]) -> Plan:
        """Returns what a step on `variables` must do, and ties the current trace to it."""
        self._seal.stamp()
        keys = frozenset(map(variable_key, variables))
        if keys not in self._plans or self._unchecked is not None:
            was_held = {key for key, entry in self._entries.items() if entry.held}
            entries = self.entries()
            late = [e.record.name for key, e in entries.items() if e.held and key not in was_held]
            if late:
                raise RuntimeError(
                    f"This step ran before the restored memory could freeze {some(late)}. Restore "
                    "again, then call `optimizer.memory.attach(model)` before training."
                )
            with tf.init_scope():
                self._plans[keys] = Plan(entries, set(keys), self.projector)
        return self._plans[keys]

    def check_covers(self, variables: Sequence[Any]) -> None:
        """Notices training that the memory was meant to protect, and does not."""
        known = self.keys()
        others = [v for v in variables if vars(v).get(_PROTECTED) and variable_key(v) not in known]
        if others:
            warn(
                f"{some([v.path for v in others], 3)} were protected by another memory, which "
                "this optimizer does not have. To keep the protection, use "
                "GPMOptimizer(..., memory=old_optimizer.memory)."
            )
        if not known or known.intersection(map(variable_key, variables)):
            return
        models = tracing.enclosing_models()
        if not models:
            warn("The memory covers none of the variables being trained. Is it another model's?")
        elif not known.intersection(map(variable_key, models[0].weights)):
            raise ValueError(
                f"The memory belongs to another model: it covers no weight of '{models[0].name}'. "
                "To move it to a copy of its model, save it and use ProjectionMemory.load."
            )

    def keys(self) -> set[int]:
        """Returns the keys of all weights that have a record."""
        layers = [entry.layer for entry in self.entries().values()]
        return {variable_key(w) for layer in layers for w in internals.own_weights(layer).values()}

    def snapshot(
        self, settings: dict[str, Any], roots: list[keras.Layer], trained: Sequence[Any]
    ) -> Snapshot:
        """Describes the memory. Given `roots`, only of the layers in them or being `trained`."""
        entries = list(self.entries().values())
        layers = weighted_layers(*(roots or self.roots))
        positions = {id(layer): position for position, layer in enumerate(layers)}
        keys = set(map(variable_key, trained))

        def wanted(entry: Entry) -> bool:
            if id(entry.layer) in positions:
                return True
            in_use = keys.intersection(map(variable_key, entry.layer.weights))
            return entry.protects and bool(in_use or not roots)

        entries = list(filter(wanted, entries))
        identities = [binding.Identity.of(e.layer, positions.get(id(e.layer))) for e in entries]
        return Snapshot(settings, self.tasks, len(layers), identities, [e.record for e in entries])

    def restore(self, snapshot: Snapshot, roots: list[keras.Layer]) -> None:
        """Takes a snapshot while Keras or a checkpoint is still loading the model.

        The weights may come later, so layers are matched by position now, and that match is
        checked against their values on first use.
        """
        if snapshot.tasks < self.tasks:
            warn(
                f"The loaded file is older than the memory, which goes back from {self.tasks} "
                f"recorded tasks to {snapshot.tasks}. Call `update_memory` after loading."
            )
        layers = weighted_layers(*roots)
        guess = binding.by_position(snapshot.identities, layers)
        loaded = set(map(id, layers))
        kept = {key: e for key, e in self._entries.items() if roots and key not in loaded}
        self.commit({**kept, **place(snapshot, guess or [])}, snapshot.tasks, roots)
        self._unchecked, self._guess = snapshot if snapshot.records else None, guess

    def _settle(self, snapshot: Snapshot, model: keras.Layer | None) -> None:
        roots = self.roots
        if self._guess is None:
            roots = [model] if model is not None else tracing.enclosing_models() or roots
        if not roots:
            raise RuntimeError(
                "The memory was restored without its model. Put the model in the same "
                "checkpoint, or call `optimizer.memory.attach(model)` before training."
            )
        layers = weighted_layers(*roots)
        try:
            found = binding.bind(snapshot.identities, snapshot.layer_count, layers)
        except ValueError:
            if self._guess is None:
                raise
            found = list(self._guess)  # The weights were changed after they were loaded.
        guess = list(map(id, self._guess or []))
        if list(map(id, found)) != guess:
            kept = {key: entry for key, entry in self._entries.items() if key not in guess}
            self._install({**kept, **place(snapshot, found)})
        self.roots, self._unchecked = roots, None


def place(snapshot: Snapshot, layers: Sequence[keras.Layer | None]) -> Entries:
    """Puts each record on its layer, and checks that the layer has the recorded matrices."""
    entries = {
        id(layer): Entry(layer, record)
        for layer, record in zip(layers, snapshot.records, strict=False)
        if layer is not None
    }
    for entry in entries.values():
        live = {site.name for site, _ in entry.sites()}
        lost = [name for name in entry.record.states if name not in live and "lora_" not in name]
        if lost:
            raise ValueError(
                f"The memory projects {some(lost)} of '{entry.record.name}', which that layer "
                "does not offer here. If it has an adapter of yours, register it before loading."
            )
    return entries
