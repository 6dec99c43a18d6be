"""Bind: keeps the memory on its live layers. Only this changes a model's modes and traces."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.hold import set_held
from gpm_tf.adapters.internals import variable_key
from gpm_tf.memory import marks, matching, tracing
from gpm_tf.memory.devices import Devices
from gpm_tf.memory.matching import Identity
from gpm_tf.memory.plan import Plan
from gpm_tf.memory.records import (
    BoundLayer,
    LayerMemory,
    Layers,
    current,
    listed,
    warn,
    weighted_layers,
)
from gpm_tf.memory.storage import Snapshot
from gpm_tf.subspace import Rule

# Every binding in this process, so that a weight's protectors can be found from the weight.
BINDINGS: weakref.WeakSet[Binding] = weakref.WeakSet()


class Binding:
    """The changing part of a `ProjectionMemory`.

    Attributes:
        tasks: Updates so far.
        version: Counts every change, so that an optimizer knows when to check again.
        roots: The models that were last recorded or loaded.
        input_specs: What the batches of the last recorded model looked like, by its id.
        trained: The variables of the last optimizer that was built with this memory.
        in_use: Whether a step has run with this memory, or it came from a file.
        learning: Whether a `fit` is running whose task will be recorded when it ends.
        unrecorded: Whether the memory was loaded from a file that was saved in such a `fit`.
        devices: The memory's arrays in TensorFlow.
    """

    def __init__(self) -> None:
        self.tasks = self.version = 0
        self.roots: list[keras.Layer] = []
        self.input_specs: dict[int, Any] = {}
        self.trained: list[Any] = []
        self.in_use = self.learning = self.unrecorded = False
        self.devices = Devices([])
        self._rule = Rule()
        self._layers: Layers = {}
        self._plans: dict[frozenset[int], Plan] = {}
        # A restored snapshot whose layers have not been checked yet, and their provisional match.
        self._unchecked: Snapshot | None = None
        self._guess: list[keras.Layer] | None = None
        self._traces, self._token = tracing.TraceGuard(), object()
        BINDINGS.add(self)

    @property
    def rule(self) -> Rule:
        return self._rule

    @rule.setter
    def rule(self, rule: Rule) -> None:
        matrices = (m for bound in self._layers.values() for m in bound.memory.matrices.values())
        if rule != self._rule and any(matrix.curvature for matrix in matrices):
            self.settle()
            self._plans = {}
            self._traces.retire()
        self._rule = rule

    @property
    def installed(self) -> Layers:
        """The layers as they are bound now, which after a restore is provisional."""
        return self._layers

    def layers(self, model: keras.Layer | None = None) -> Layers:
        """Returns the memory on its layers. This changes nothing."""
        return self._layers if self._unchecked is None else self._checked(self._unchecked, model)[0]

    def commit(self, layers: Layers, tasks: int, roots: list[keras.Layer]) -> None:
        """Replaces the memory, and retires every trace that was made with the old one."""
        self._traces.retire(self._install(layers))
        self.tasks, self.roots, self._unchecked = tasks, roots, None

    def _install(self, layers: Layers) -> list[keras.Variable]:
        """Returns the state of the layers whose mode changed."""
        matrices = [
            (matrix, bound.layer.weights[0])
            for bound in layers.values()
            for matrix in bound.memory.matrices.values()
        ]
        devices, changed = Devices(matrices, self.devices), []
        for key, bound in {**self._layers, **layers}.items():
            held = key in layers and bound.stays_in_inference
            if held != (key in self._layers and self._layers[key].stays_in_inference):
                set_held(bound.layer, self._token, held)
                changed.extend(internals.state_weights(bound.layer))
            marks.set_protected(bound.layer, key in layers and bound.memory.protects)
        self._layers, self.devices, self._plans = layers, devices, {}
        self.version += 1
        return changed

    def prepare(self) -> None:
        """Makes a restored memory's match final, at the start of a training step."""
        if self._unchecked is None:
            return
        held = {key for key, bound in self._layers.items() if bound.stays_in_inference}
        with tf.init_scope():
            layers, roots = self._checked(self._unchecked, None)
            if layers is not self._layers:
                self._install(layers)
        self.roots, self._unchecked = roots, None
        late = [b.memory.name for k, b in layers.items() if b.stays_in_inference and k not in held]
        if late:
            raise RuntimeError(
                f"This step ran before the restored memory could freeze {listed(late)}. Restore "
                "again, then call `optimizer.memory.attach(model)` before training."
            )

    def plan(self, variables: Sequence[Any]) -> Plan:
        """Returns what a step on `variables` must do, and ties the current trace to it."""
        self.prepare()
        self._traces.stamp()
        self.in_use = True
        keys = frozenset(map(variable_key, variables))
        if keys not in self._plans:
            with tf.init_scope():
                self._plans[keys] = Plan(self._layers, set(keys), self.devices, self._rule)
        return self._plans[keys]

    def settle(self) -> None:
        """Pulls anchored weights back for the steps that are still waiting."""
        for plan in self._plans.values():
            if plan.pull:
                plan.guard(plan.pull.settle, list(plan.variables.values()))

    def attach(self, model: keras.Layer) -> None:
        """Extends the memory to `model`, if that is a copy of its model or has wider layers."""
        layers, live = self.layers(model), weighted_layers(model)
        protecting = [bound for bound in current(layers) if bound.memory.protects]
        if protecting and layers.keys().isdisjoint(map(id, live)):
            snapshot = self.snapshot({})
            found = matching.match(snapshot.identities, snapshot.layer_count, live)
            old = {key: dataclasses.replace(b, superseded=True) for key, b in layers.items()}
            layers = old | place(snapshot, found)
        self.commit(with_widened(layers, model), self.tasks, [model])

    def follow_widened(self, model: keras.Layer) -> None:
        """Extends the memory to layers of `model` that are recorded ones with more outputs or rows.

        No trace can have used those layers with this memory, so this is safe during a trace.
        """
        layers = with_widened(self._layers, model)
        if layers is not self._layers:
            self._install(layers)
            self.roots = [model]

    def follow(self, old: keras.Layer, new: keras.Layer, model: keras.Layer) -> None:
        """Extends the memory of `old` to `new`, which takes its place in `model`."""
        layers = self.layers()
        if id(old) in layers:
            self.commit(_handed_over(layers, layers[id(old)], new), self.tasks, [model])

    def snapshot(
        self,
        settings: dict[str, Any],
        roots: Sequence[keras.Layer] = (),
        trained: Sequence[Any] = (),
    ) -> Snapshot:
        """Describes the memory. Given `roots`, only of the layers in them or being `trained`."""
        live = weighted_layers(*(roots or self.roots))
        positions = {id(layer): position for position, layer in enumerate(live)}
        keys, layers = set(map(variable_key, trained)), self.layers()
        for root in roots:
            layers = with_widened(layers, root)

        def wanted(bound: BoundLayer) -> bool:
            if id(bound.layer) in positions:
                return True
            in_use = keys.intersection(map(variable_key, bound.layer.weights))
            return bound.memory.protects and not bound.superseded and bool(in_use or not roots)

        chosen = list(filter(wanted, layers.values()))
        identities = [Identity.of(b.layer, positions.get(id(b.layer))) for b in chosen]
        memories, unrecorded = [b.memory for b in chosen], self.learning or self.unrecorded
        return Snapshot(settings, self.tasks, len(live), identities, memories, unrecorded)

    def restore(self, snapshot: Snapshot, roots: list[keras.Layer]) -> None:
        """Takes a snapshot while Keras or a checkpoint is still loading the model.

        The weights may come later, so layers are matched by position now, and that match is
        checked against their values when the memory is used.
        """
        if snapshot.tasks < self.tasks:
            warn(
                f"The loaded file is older than the memory, which goes back from {self.tasks} "
                f"recorded tasks to {snapshot.tasks}. Call `update_memory` after loading."
            )
        live = weighted_layers(*roots)
        guess, loaded = matching.by_position(snapshot.identities, live), set(map(id, live))
        kept = {key: bound for key, bound in self._layers.items() if roots and key not in loaded}
        self.commit({**kept, **place(snapshot, guess or [])}, snapshot.tasks, roots)
        self._unchecked, self._guess = snapshot if snapshot.memories else None, guess
        resumes = tracing.called_from("keras.src.callbacks.backup_and_restore")
        self.in_use, self.unrecorded = True, snapshot.unrecorded and not resumes

    def _checked(
        self, snapshot: Snapshot, model: keras.Layer | None
    ) -> tuple[Layers, list[keras.Layer]]:
        """Returns a restored snapshot on the layers that its weights' values point to."""
        roots = self.roots
        if self._guess is None:
            roots = [model] if model is not None else tracing.enclosing_models() or roots
        if not roots:
            raise RuntimeError(
                "The memory was restored without its model. Put the model in the same "
                "checkpoint, or call `optimizer.memory.attach(model)` before training."
            )
        try:
            with tf.init_scope():
                live = weighted_layers(*roots)
                found = matching.match(snapshot.identities, snapshot.layer_count, live)
        except ValueError:
            if self._guess is None:
                raise
            found = list(self._guess)  # The weights were changed after they were loaded.
        guess = list(map(id, self._guess or []))
        if list(map(id, found)) == guess:
            return self._layers, roots
        kept = {key: bound for key, bound in self._layers.items() if key not in guess}
        return {**kept, **place(snapshot, found)}, roots


def place(snapshot: Snapshot, live: Sequence[keras.Layer | None]) -> Layers:
    """Puts each stored memory on its layer, and checks that the layer has the recorded matrices."""
    layers = {
        id(layer): BoundLayer(layer, _fitted(memory, identity, layer))
        for layer, memory, identity in zip(
            live, snapshot.memories, snapshot.identities, strict=False
        )
        if layer is not None
    }
    for bound in layers.values():
        offered = {site.name for site, _ in bound.sites()}
        lost = [
            name for name in bound.memory.matrices if name not in offered and "lora_" not in name
        ]
        if lost and not getattr(bound.layer, "quantization_mode", None):
            raise ValueError(
                f"The memory projects {listed(lost)} of '{bound.memory.name}', which that layer "
                "does not offer here. If it has an adapter of yours, register it before loading."
            )
    return layers


def with_widened(layers: Layers, model: keras.Layer) -> Layers:
    """Adds those layers of `model` that start with the very weights of a narrower recorded one."""
    live = weighted_layers(model)
    inside, new = set(map(id, live)), [layer for layer in live if id(layer) not in layers]
    for old in list(layers.values()) if new else []:
        gone = old.memory.matrices and id(old.layer) not in inside and not old.superseded
        if gone and type(old.layer).__name__ in matching.WIDENING_AXIS:
            identity = Identity.of(old.layer, None)
            for layer in new:
                if id(layer) not in layers and matching.widened_from(identity, layer, 1e-6):
                    layers = _handed_over(layers, old, layer)
                    break
    return layers


def _handed_over(layers: Layers, old: BoundLayer, new: keras.Layer) -> Layers:
    memory = _fitted(old.memory, Identity.of(old.layer, None), new)
    superseded = {
        key: dataclasses.replace(bound, superseded=True)
        for key, bound in layers.items()
        if bound.memory.name == memory.name
    }
    return {**layers, **superseded, id(new): BoundLayer(new, memory)}


def _fitted(memory: LayerMemory, stored: Identity, layer: keras.Layer) -> LayerMemory:
    """Leaves free the rows or outputs that `layer` has gained since it was `stored`."""
    matrices, kind = dict(memory.matrices), type(layer).__name__
    if kind == "Embedding" and "embeddings" in matrices:
        if layer.input_dim > matrices["embeddings"].subspace.dim:
            matrices["embeddings"] = matrices["embeddings"].longer(layer.input_dim)
    elif kind == "Dense" and "kernel" in matrices and not layer.quantization_mode:
        matrix, units = matrices["kernel"], stored.shapes["kernel"][-1]
        if layer.units > units:
            matrices["kernel"] = dataclasses.replace(matrix, outputs=matrix.outputs or units)
    return dataclasses.replace(memory, matrices=matrices)
