"""The one owner of live state: keeps a memory on its layers, and its arrays on the devices.

Each layer that a memory is in force on has a `Slot`, which points to the `LiveMemory`. So the
memory lives in the model, and a `ProjectionMemory` is only a handle on it.
"""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, Protocol

import keras
import numpy as np

from gpm_tf.core.adapters import lora
from gpm_tf.core.adapters.layers import weighted_layers
from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored import tasks as records
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Tasks
from gpm_tf.core.anchored.teacher import NamedLayers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory import matching, migration, widening
from gpm_tf.core.memory.state import (
    BoundLayer,
    Identity,
    Layers,
    Snapshot,
    current,
    joined,
    with_part,
)
from gpm_tf.core.messages import warn
from gpm_tf.core.subspace import AnchoredRule, MatrixMemory, Rule, rules

POLICIES = ("freeze", "free", "error")
_SHAPE_VERSIONS = itertools.count()


class Slot:
    """What is in force on one layer. It is no container, since Keras would try to save one.

    Attributes:
        live: The memory in force, which need not have recorded the layer yet.
        protects: Whether that memory restricts any of the layer's weights.
        held: Whether it keeps the layer in inference mode, so that its forward pass does not
            rewrite its own weights. Setting `trainable = False` would do that too, but the next
            `model.trainable = True` would undo it in silence.
        copied: Whether the layer was given protected weights without their memory.
        folded: Whether LoRA factors have been folded into the layer's weight.
        model: The last recorded or loaded model that has one of its outputs from this layer.
        changes: Counts the changes of all slots, so that an optimizer knows when to catch up.
        on_new: Is called with the layers that have just been given slots.
    """

    changes = 0
    on_new: ClassVar[Callable[[list[keras.Layer]], None]]
    _all: ClassVar[weakref.WeakSet[Slot]] = weakref.WeakSet()

    def __init__(self, layer: keras.Layer) -> None:
        self.layer = layer
        self.live: LiveMemory | None = None
        self.model: keras.Layer | None = None
        self.protects = self.held = self.copied = self.folded = False
        vars(layer)["_gpm_slot"] = self
        Slot._all.add(self)

    @staticmethod
    def of(layer: keras.Layer) -> Slot | None:
        return vars(layer).get("_gpm_slot")

    @classmethod
    def within(cls, model: keras.Layer) -> list[Slot]:
        """Returns the slots that the layers of `model` have."""
        return list(filter(None, map(cls.of, internals.all_layers(model)))) if cls._all else []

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

    def fill(self, live: LiveMemory, bound: BoundLayer | None) -> bool:
        """Puts a memory in force. Returns whether traces of the layer are now out of date."""
        before = self.protects, self.held
        self.protects = bound is not None and bound.memory.protects
        self.held = bound is not None and bound.stays_in_inference
        self.copied = self.copied and bound is None
        if self.live is None:
            self.revive()
        if self.held:
            internals.extend(self.layer, "call", _call_in_inference)
        if self.live is not live or before != (self.protects, self.held):
            self.live, Slot.changes = live, Slot.changes + 1
        return self.protects > before[0] or self.held != before[1]

    def revive(self) -> None:
        """Starts fresh LoRA factors, if loading has left the layer with two that cannot learn."""
        if lora.is_dead(self.layer):
            lora.restart(self.layer)
            self.folded = True


def _call_in_inference(layer: keras.Layer, call: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = _without_training(layer, args, kwargs)
    return call(*args, **kwargs)


@backend.untraced
def _without_training(layer: keras.Layer, args: Any, kwargs: Any) -> tuple[Any, Any]:
    if not (slot := Slot.of(layer)) or not slot.held:
        return args, kwargs
    given = inspect.signature(type(layer).call).bind(layer, *args, **kwargs)
    given.arguments["training"] = False
    return given.args[1:], given.kwargs


def slots_for(layers: Iterable[keras.Layer]) -> list[Slot]:
    """Returns each layer's slot, and makes those that are missing."""
    layers = list(layers)
    new = [layer for layer in layers if Slot.of(layer) is None]
    slots = [Slot.of(layer) or Slot(layer) for layer in layers]
    if new:
        Slot.on_new(new)
    return slots


def named_layers(layers: Layers, model: keras.Layer) -> NamedLayers:
    """A copy or a wider layer has the name of the one that it took over from. The model's wins."""
    inside = set(map(id, internals.all_layers(model)))
    ordered = sorted(layers.values(), key=lambda b: (id(b.layer) in inside, not b.superseded))
    return {b.memory.name: (b.layer, getattr(Slot.of(b.layer), "model", None)) for b in ordered}


def memories_in(slots: Iterable[Slot]) -> list[LiveMemory]:
    """Returns the memories in these slots, once each, those with the most tasks first."""
    found = dict.fromkeys(slot.live for slot in slots if slot.live is not None)
    return sorted(found, key=lambda live: -len(live.tasks))


class Reader(Protocol):
    """An optimizer whose steps read a memory."""

    def refresh(self) -> None:
        """Takes in a change of the memory that has left the shape of a step as it was."""

    def follow(self, handle: Any, model: keras.Layer) -> None:
        """Hears that the user has put another memory in force on `model`."""


class LiveMemory:
    """All that a `ProjectionMemory` holds. Only `commit` changes its layers and tasks.

    Attributes:
        provisional: Whether it was made for want of one, by an optimizer or a loading. Such a
            memory joins those that it finds in a model, and any other replaces them.
        chosen_rule: The rule as the user gave it, if at all. It outlasts such a joining.
        anchoring: The anchored rule's settings. Under another rule they are the last ones that it
            had, without rehearsal, since the anchored tasks are still pulled.
        tasks: A record of each update.
        version: Counts every change.
        shape_version: Is new after each change for which a step must be planned and traced again.
            No two memories have the same.
        projectors: Those of the optimizers' steps, until such a change. Each is found by its
            subspace's `identity`, and the rows of it that move.
        readers: Those optimizers.
        copied_out: Whether a stateless loop may hold the variables' values, and so would miss an
            assignment.
        roots: The models that were last compiled, recorded or loaded with it.
        input_specs: What the batches of the last recorded model looked like, by its id.
        waiting: A memory that was restored without its model.
        learning: Whether a `fit` is teaching its model a task that is not recorded yet.
        unrecorded: Whether it was loaded from a file that was saved in such a `fit`.
        unconcealed: See `Snapshot`.
        told: The fingerprints of the tasks of which the user knows that they are not rehearsed.
        saved: Whether a file of its own has all of its tasks.
    """

    def __init__(self, provisional: bool = False) -> None:
        self.provisional = provisional
        self.chosen_rule: rules.RuleLike | None = None
        self.unprojectable, self.keep_statistics = "freeze", True
        self.rule, self.anchoring = Rule(), AnchoredRule(rehearse=False)
        self.tasks: Tasks = ()
        self.version, self.shape_version = 0, next(_SHAPE_VERSIONS)
        self.projectors: dict[tuple[tuple[int, int], tuple[int, int, int]], Any] = {}
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self.traces, self.copied_out = backend.Traces(), False
        self.roots: list[keras.Layer] = []
        self.input_specs: dict[int, Any] = {}
        self.waiting: Snapshot | None = None
        self.learning = self.unrecorded = self.unconcealed = self.saved = False
        self.told: set[str] = set()
        self._layers: Layers = {}
        self._outline: Any = None
        # By the array's id. Each value keeps its array alive, so that the id stays its own.
        self._variables: dict[int, tuple[np.ndarray, Any]] = {}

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

    def choose(self, rule: rules.RuleLike) -> None:
        """Changes to the user's rule. A name says nothing of the settings, so those stay."""
        if rule == AnchoredRule.name != self.rule.name:
            self.use(dataclasses.replace(self.anchoring, rehearse=True))
        elif rule != self.rule.name:
            self.use(rules.get(rule))
        self.chosen_rule = rule

    def use(self, rule: Rule) -> None:
        """Changes the rule."""
        if rule != self.rule:
            pull_alone = dataclasses.replace(self.anchoring, rehearse=False)
            self.rule, self.anchoring = rule, rule if isinstance(rule, AnchoredRule) else pull_alone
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

    def pull_weights(self) -> dict[str, float]:
        """Returns the weight of each anchored layer's curvature, by the layer's name."""
        return objective.weights(self.tasks, self.anchoring).pull

    @property
    def variables(self) -> list[Any]:
        """The variables that `hold` has made."""
        return [variable for _, variable in self._variables.values()]

    def hold(self, beside: keras.Variable) -> Callable[[np.ndarray], Any]:
        """Returns what puts an array into a variable beside a weight. Each is put only once."""
        return functools.partial(self._variable, beside)

    def _variable(self, beside: keras.Variable, array: np.ndarray) -> Any:
        if id(array) not in self._variables:
            self._variables[id(array)] = array, backend.constant(array, beside)
        return self._variables[id(array)][1]

    def commit(
        self,
        layers: Layers,
        tasks: Tasks,
        roots: list[keras.Layer],
        waiting: Snapshot | None = None,
    ) -> None:
        """Replaces the memory, also where it is in force.

        If only values have changed, as from one anchored task to the next or in a narrow layer's
        basis, they are assigned to the variables that compiled steps read. Otherwise those steps
        are traced again.
        """
        if waiting is None:
            names = {bound.memory.name: bound.memory.name for bound in layers.values()}
            tasks = tuple(task.on_layers(names) for task in tasks)
            tasks = widening.with_new_columns(tasks, layers, roots)
        touched = slots_for(bound.layer for bound in {**self._layers, **layers}.values())
        old, self.saved = _matrices(self._layers), self.saved and len(tasks) == len(self.tasks)
        for root in reversed(roots) if records.answers_of(tasks) else ():  # The outermost wins.
            for slot in slots_for(head for head in Chain(root).heads() if head is not None):
                slot.model = root
        if waiting is None and roots:
            tasks = migration.answer(tasks, layers, named_layers(layers, roots[0]), roots[0])
        outline = self.rule, id(waiting), records.outline(tasks), _outline(layers)
        same_shape, self._outline = outline == self._outline and not self.copied_out, outline
        self._layers, self.tasks, self.roots, self.waiting = layers, tasks, roots, waiting
        self.version += 1
        changed = self._fill(slot for slot in touched if slot.live is self)
        new = _matrices(layers)
        if same_shape := same_shape and not changed and self._follow(old, new):
            self._assign(_pull_arrays(old), _pull_arrays(new))
        gone = {id(one.subspace.basis) for one in old} if same_shape else set(self._variables)
        gone -= {*map(id, _pull_arrays(new)), *(id(one.subspace.basis) for one in new)}
        self._variables = {key: pair for key, pair in self._variables.items() if key not in gone}
        if same_shape:
            for reader in list(self.readers):
                reader.refresh()
            return
        self.shape_version, self.projectors, self.copied_out = next(_SHAPE_VERSIONS), {}, False
        self.traces.retire(changed)

    def _follow(self, old: list[MatrixMemory], new: list[MatrixMemory]) -> bool:
        """Turns each projector to its new subspace. Returns whether all of them could."""
        pairs = zip(old, new, strict=True)
        after, followed = {a.subspace.identity: b.subspace for a, b in pairs}, {}
        for (identity, rows), projector in self.projectors.items():
            subspace = after[identity]
            followed[subspace.identity, rows] = projector
            changed = subspace.identity != identity
            if changed and not projector.follow(subspace.restricted(slice(*rows))):
                return False
        self.projectors = followed
        return True

    def _assign(self, old: list[np.ndarray], new: list[np.ndarray]) -> None:
        for before, after in zip(old, new, strict=True):
            if before is not after and id(before) in self._variables:
                _, variable = self._variables.pop(id(before))
                backend.replace(variable, after)
                self._variables[id(after)] = after, variable

    def take(self, more: Iterable[keras.Layer] = ()) -> list[keras.Layer]:
        """Puts the memory in force on its layers and on `more`.

        Returns those that only now stay in inference mode.
        """
        slots = slots_for([*(bound.layer for bound in self._layers.values()), *more])
        free = [slot for slot in slots if not slot.held]
        ousted = [one for one in memories_in(slots) if one is not self]
        if changed := self._fill(slot for slot in slots if slot.live is not self):
            for live in self, *ousted:
                live.traces.retire(changed)
        return [slot.layer for slot in free if slot.held]

    def take_if_free(self, model: keras.Layer) -> bool:
        """Puts the memory in force on `model`, unless another one is. Returns whether it did."""
        if free := all(one is self or one.blank for one in memories_in(Slot.within(model))):
            self.take(internals.all_layers(model))
        return free

    def _fill(self, slots: Iterable[Slot]) -> list[keras.Variable]:
        """Returns the weights of the layers whose traces are now out of date."""
        changed = [s.layer for s in list(slots) if s.fill(self, self._layers.get(id(s.layer)))]
        return [weight for layer in changed for weight in internals.own_weights(layer).values()]

    def in_force(self) -> Layers:
        """Returns those of its layers on which no other memory has taken its place."""
        slots = slots_for(bound.layer for bound in self.layers.values())
        return {id(slot.layer): self.layers[id(slot.layer)] for slot in slots if slot.live is self}

    def absorb(self, other: LiveMemory) -> None:
        """Adds the layers on which `other` is in force, and that this memory lacks."""
        if (theirs := other.in_force()).keys() - self.layers.keys():
            self.unconcealed |= other.unconcealed
            self.commit(*with_part(self.layers, self.tasks, theirs, other.tasks), self.roots)

    def attach(self, *models: keras.Layer, restored: bool = False) -> None:
        """Puts the memory in force on its models, or on a copy of one, or on a wider one.

        Models that were `restored` with it have the right weights, and may lack old heads.
        """
        layers, snapshot = self._layers, self.waiting
        protecting = any(bound.memory.protects for bound in current(layers))
        elsewhere = layers.keys().isdisjoint(map(id, weighted_layers(*models)))
        if not snapshot and protecting and elsewhere:
            snapshot = self.snapshot()
            layers = {key: dataclasses.replace(b, superseded=True) for key, b in layers.items()}
        if snapshot:
            placed = matching.matched(snapshot, models, skip_missing=restored, check=not restored)
            layers = _replaced(layers, placed, models)
        self.commit(widening.with_widened(layers, models[0]), self.tasks, list(models))
        self.take(internals.all_layers(*models))

    def restore(self, snapshot: Snapshot, placed: Layers | None, models: list[keras.Layer]) -> None:
        """Takes a stored memory, already `placed` on `models`, or else to wait for its own."""
        if len(snapshot.tasks) < len(self.tasks):
            warn(
                f"The loaded file is older than the memory, which goes back from {len(self.tasks)} "
                f"recorded tasks to {len(snapshot.tasks)}. Call `update_memory` after loading."
            )
        self.configure(**snapshot.settings)
        self.anchoring = snapshot.anchoring
        if placed is None:
            layers, waiting = (self._layers, snapshot) if snapshot.memories else ({}, None)
            self.commit(layers, snapshot.tasks, self.roots, waiting)
        else:
            self.commit(_replaced(self._layers, placed, models), snapshot.tasks, models)
        self.unrecorded = snapshot.unrecorded
        self.chosen_rule = None
        self.unconcealed = snapshot.unconcealed

    def snapshot(
        self, models: Sequence[keras.Layer] = (), paths: Mapping[int, str] | None = None
    ) -> Snapshot:
        """Describes the memory of `models`, or by default all of it.

        Given Keras' `paths` of the layers that it is saving, it describes what is in force on them.
        """
        positions = {id(one): n for n, one in enumerate(weighted_layers(*(models or self.roots)))}
        tasks, heads = self.tasks, {head for head, _ in records.answers_of(self.tasks)}
        if paths is not None:
            layers = {key: bound for key, bound in self.in_force().items() if key in paths}
            for other in (one for one in memories_in(Slot.within(models[0])) if one is not self):
                more = {key: bound for key, bound in other.in_force().items() if key in paths}
                layers, tasks = with_part(layers, tasks, more, other.tasks)
        else:
            needed = (
                b for b in current(self.layers) if b.memory.protects or b.memory.name in heads
            )
            wanted = positions.keys() | ({id(b.layer) for b in needed} if not models else set())
            layers = {key: bound for key, bound in self.layers.items() if key in wanted}
        identities = [
            Identity.of(bound.layer, positions.get(key), paths[key] if paths else None)
            for key, bound in layers.items()
        ]
        memories = [bound.memory for bound in layers.values()]
        names = {memory.name for memory in memories}
        tasks = tuple(t.map_rows(lambda r: r if r.place.entry in names else None) for t in tasks)
        described = self.settings, self.anchoring, tasks, len(positions), identities, memories
        return Snapshot(*described, self.learning or self.unrecorded, self.unconcealed)


def _replaced(old: Layers, new: Layers, models: Sequence[keras.Layer]) -> Layers:
    """Returns `new`, with what `old` has of layers outside `models`."""
    inside = set(map(id, weighted_layers(*models)))
    return joined(new, {key: bound for key, bound in old.items() if key not in inside})


def _matrices(layers: Layers) -> list[MatrixMemory]:
    return [matrix for bound in layers.values() for matrix in bound.memory.matrices.values()]


def _pull_arrays(matrices: list[MatrixMemory]) -> list[np.ndarray]:
    return [array for matrix in matrices for array in matrix.pull_arrays]


def _outline(layers: Layers) -> Any:
    """Is equal for two states that differ only in their bases, and their curvatures' values."""
    first: dict[Any, int] = {}  # Tells which arrays and subspaces are shared.
    arrays, spaces = _pull_arrays(_matrices(layers)), [one.subspace for one in _matrices(layers)]
    found: list[Any] = [(a.shape, a.dtype, first.setdefault(id(a), len(first))) for a in arrays]
    for one in spaces:
        form = one.basis.shape[:2], one.basis.dtype, one.importance is None
        found.append((form, first.setdefault(one.identity, len(first))))
    for key, bound in layers.items():
        memory, model = bound.memory, getattr(Slot.of(bound.layer), "model", None)
        sites = [(name, one.outputs, not one.curvature) for name, one in memory.matrices.items()]
        found.append((key, bound.superseded, memory.frozen, memory.free, sites, id(model)))
    return found
