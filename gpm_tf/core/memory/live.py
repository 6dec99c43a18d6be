"""The one owner of live state: keeps a memory on its layers, and its arrays on the devices.

Each layer that a memory is in force on has a `Slot`, which points to the `LiveMemory`. So the
memory lives in the model, and a `ProjectionMemory` is only a handle on it.

Every change takes the same three steps:

1. A pure function computes the next layers and tasks.
2. `LiveMemory.commit` makes them the memory's content.
3. `LiveMemory.bind` puts the memory in force on layers where it is not yet.

Only this file assigns to a `LiveMemory`. `binding.py` has the changes that several callers make.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np

from gpm_tf.core.adapters.layers import weighted_layers
from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored import tasks as records
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.tasks import Tasks
from gpm_tf.core.anchored.teacher import NamedLayers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory import migration, widening
from gpm_tf.core.memory.slots import Slot, mark_heads, model_of, slots_for
from gpm_tf.core.memory.state import (
    Identity,
    Layers,
    Snapshot,
    add_part,
    list_matrices,
    replace_within,
    reported_layers,
)
from gpm_tf.core.messages import warn
from gpm_tf.core.subspace import AnchoredRule, MatrixMemory, Rule, rules

# What an update may do with weights that its rule cannot protect.
POLICIES = ("freeze", "free", "error")
# All memories draw from this counter, so that no two have the same `shape_version`.
_SHAPE_VERSIONS = itertools.count()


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
        last_layers: The same as `layers`, but it can be read while the memory is `waiting` too.
        tasks: A record of each update.
        roots: The models that were last compiled, recorded or loaded with it.
        waiting: A memory that was restored without its model.
        version: Counts every change.
        shape_version: Is new after each change for which a step must be planned and traced again.
        projectors: Those of the optimizers' steps, until such a change. Each is found by its
            subspace's `identity`, and the rows of it that move.
        readers: Those optimizers.
        traces: Their compiled steps.
        input_specs: What the batches of the last recorded model looked like, by its id.
        learning: Whether a `fit` is teaching its model a task that is not recorded yet.
        unrecorded: Whether it was loaded from a file that was saved in such a `fit`.
        unconcealed: See `Snapshot`.
        saved: Whether a file of its own has all of its tasks.
        told: The fingerprints of the tasks of which the user knows that they are not rehearsed.
    """

    def __init__(self, provisional: bool = False) -> None:
        self.provisional = provisional
        self.unprojectable = "freeze"
        self.keep_statistics = True
        self.rule = Rule()
        self.chosen_rule: rules.RuleLike | None = None
        self.anchoring = AnchoredRule(rehearse=False)

        self.last_layers: Layers = {}
        self.tasks: Tasks = ()
        self.roots: list[keras.Layer] = []
        self.waiting: Snapshot | None = None

        self.version = 0
        self.shape_version = next(_SHAPE_VERSIONS)
        self.projectors: dict[tuple[tuple[int, int], tuple[int, int, int]], Any] = {}
        self.readers: weakref.WeakSet[Reader] = weakref.WeakSet()
        self.traces = backend.Traces()
        self._outline: Any = None
        self._copied_out = False
        # By the array's id. Each value keeps its array alive, so that the id stays its own.
        self._variables: dict[int, tuple[np.ndarray, Any]] = {}

        self.input_specs: dict[int, Any] = {}
        self.learning = False
        self.unrecorded = False
        self.unconcealed = False
        self.saved = False
        self.told: set[str] = set()

    # Settings.

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `configure`."""
        return {
            "unprojectable": self.unprojectable,
            "keep_statistics": self.keep_statistics,
            "rule": self.rule.get_config(),
        }

    def configure(self, unprojectable: str, keep_statistics: bool, rule: Any = "gpm") -> None:
        """Takes the arguments of `ProjectionMemory`."""
        if unprojectable not in POLICIES:
            raise ValueError(
                f"`unprojectable` must be one of {POLICIES}. Received: {unprojectable!r}"
            )
        self.unprojectable = unprojectable
        self.keep_statistics = bool(keep_statistics)
        self._use_rule(rules.get(rule))

    def choose_rule(self, rule: rules.RuleLike) -> None:
        """Changes to the user's rule. A name says nothing of the settings, so those stay."""
        if rule != self.rule.name:
            if rule == AnchoredRule.name:
                self._use_rule(dataclasses.replace(self.anchoring, rehearse=True))
            else:
                self._use_rule(rules.get(rule))
        self.chosen_rule = rule

    def _use_rule(self, rule: Rule) -> None:
        if rule == self.rule:
            return
        self.rule = rule
        if isinstance(rule, AnchoredRule):
            self.anchoring = rule
        else:
            self.anchoring = dataclasses.replace(self.anchoring, rehearse=False)
        self.commit(self.last_layers, self.tasks, self.roots, self.waiting)

    # Reading.

    @property
    def is_blank(self) -> bool:
        """Whether nothing is lost if another memory takes its place."""
        return self.provisional and not self.tasks

    @property
    def layers(self) -> Layers:
        """The recorded layers, each with its memory."""
        if self.waiting is not None:
            raise RuntimeError(
                "The memory was restored without its model. Put the model in the same "
                "checkpoint, or call `optimizer.memory.attach(model)` before training."
            )
        return self.last_layers

    def layers_in_force(self) -> Layers:
        """Returns those of its layers on which no other memory has taken its place."""
        slots = slots_for(bound.layer for bound in self.layers.values())
        return {id(slot.layer): self.layers[id(slot.layer)] for slot in slots if slot.live is self}

    def pull_weights(self) -> dict[str, float]:
        """Returns the weight of each anchored layer's curvature, by the layer's name."""
        return objective.weights(self.tasks, self.anchoring).pull

    # Changing what the memory holds, and where it is in force.

    def commit(
        self,
        layers: Layers,
        tasks: Tasks,
        roots: list[keras.Layer],
        waiting: Snapshot | None = None,
    ) -> None:
        """Replaces what the memory holds. That acts at once wherever it is in force.

        If only values have changed, as from one anchored task to the next or in a narrow layer's
        basis, they are assigned to the variables that compiled steps read. Otherwise those steps
        are traced again.
        """
        if waiting is None:
            names = {bound.memory.name: bound.memory.name for bound in layers.values()}
            tasks = tuple(task.on_layers(names) for task in tasks)
            tasks = widening.widen_stand_ins(tasks, layers, roots)
        slots = slots_for(bound.layer for bound in (self.last_layers | layers).values())
        if len(tasks) != len(self.tasks):
            self.saved = False
        if records.answers_of(tasks):
            for root in reversed(roots):  # The first root is the outermost, and wins.
                mark_heads(root, (head for head in Chain(root).heads() if head is not None))
        if waiting is None and roots:
            tasks = migration.score_stand_ins(
                tasks, layers, named_layers(layers, roots[0]), roots[0]
            )

        outline = self.rule, id(waiting), records.outline(tasks), _outline_layers(layers)
        same_shape = outline == self._outline and not self._copied_out
        old_matrices = list_matrices(self.last_layers)
        self._outline = outline
        self.last_layers = layers
        self.tasks = tasks
        self.roots = roots
        self.waiting = waiting
        self.version += 1

        outdated = self._protect([slot for slot in slots if slot.live is self])
        new_matrices = list_matrices(layers)
        if same_shape and not outdated and self._turn_projectors(old_matrices, new_matrices):
            self._refresh_steps(old_matrices, new_matrices)
        else:
            self._retire_steps(outdated, new_matrices)

    def bind(self, other_layers: Iterable[keras.Layer] = ()) -> list[keras.Layer]:
        """Puts the memory in force on its own layers and on `other_layers`, in place of any other.

        Nothing else changes which memory is in force on a layer.

        Returns:
            The layers that only now stay in inference mode.
        """
        slots = slots_for([*(bound.layer for bound in self.last_layers.values()), *other_layers])
        unheld = [slot for slot in slots if not slot.held]
        taken = [slot for slot in slots if slot.live is not self]
        ousted = memories_in(taken)
        for slot in taken:
            slot.point_to(self)
        if outdated := self._protect(taken):
            for live in self, *ousted:
                live.traces.retire(outdated)
        return [slot.layer for slot in unheld if slot.held]

    def _protect(self, slots: list[Slot]) -> list[keras.Variable]:
        """Tells slots what the memory holds. Returns the weights whose traces are now outdated."""
        outdated: list[keras.Variable] = []
        for slot in slots:
            if slot.protect(self.last_layers.get(id(slot.layer))):
                outdated.extend(internals.own_weights(slot.layer).values())
        return outdated

    # What others tell the memory. None of it changes its layers or its tasks.

    def add_reader(self, reader: Reader) -> None:
        self.readers.add(reader)

    def drop_reader(self, reader: Reader) -> None:
        """Lets an optimizer go on to another memory, for which its steps must be traced again."""
        self.readers.discard(reader)
        self.traces.retire()

    def note_root(self, model: keras.Layer) -> None:
        self.roots = [model]

    def begin_learning(self, unrecorded: bool) -> None:
        self.learning = True
        self.unrecorded = unrecorded

    def end_learning(self) -> None:
        self.learning = False

    def clear_unrecorded(self) -> None:
        self.unrecorded = False

    def note_recorded(self, model: keras.Layer, input_spec: Any, rehearses: bool) -> None:
        """Notes that an update, under a rule that `rehearses` or not, has added the last task."""
        task = self.tasks[-1]
        if rehearses and not task.can_be_rehearsed:  # The update has told the user so.
            self.told.add(task.fingerprint)
        self.input_specs = {id(model): input_spec}
        self.learning = False
        self.unrecorded = False

    def note_saved(self) -> None:
        self.saved = True

    def note_unconcealed(self) -> None:
        self.unconcealed = True

    def note_copied_out(self) -> None:
        """Notes that a stateless loop holds the variables' values, and would miss an assignment."""
        self._copied_out = True

    # The arrays on the devices.

    @property
    def variables(self) -> list[Any]:
        """The variables that `hold` has made."""
        return [variable for _, variable in self._variables.values()]

    def hold(self, beside: keras.Variable) -> Callable[[np.ndarray], Any]:
        """Returns what puts an array into a variable beside a weight. Each is put only once."""
        return functools.partial(self._hold_array, beside)

    def _hold_array(self, beside: keras.Variable, array: np.ndarray) -> Any:
        if id(array) not in self._variables:
            self._variables[id(array)] = array, backend.constant(array, beside)
        return self._variables[id(array)][1]

    def _turn_projectors(self, old: list[MatrixMemory], new: list[MatrixMemory]) -> bool:
        """Turns each projector to its new subspace. Returns whether all of them could follow."""
        successors = {
            before.subspace.identity: after.subspace for before, after in zip(old, new, strict=True)
        }
        turned = {}
        for (identity, rows), projector in self.projectors.items():
            subspace = successors[identity]
            has_changed = subspace.identity != identity
            if has_changed and not projector.follow(subspace.restrict(slice(*rows))):
                return False
            turned[subspace.identity, rows] = projector
        self.projectors = turned
        return True

    def _refresh_steps(self, old: list[MatrixMemory], new: list[MatrixMemory]) -> None:
        """Assigns the new arrays to the variables that the compiled steps already read."""
        for before, after in zip(_list_pull_arrays(old), _list_pull_arrays(new), strict=True):
            if before is not after and id(before) in self._variables:
                _, variable = self._variables.pop(id(before))
                backend.replace(variable, after)
                self._variables[id(after)] = after, variable
        self._drop_variables({id(matrix.subspace.basis) for matrix in old}, new)
        for reader in list(self.readers):
            reader.refresh()

    def _retire_steps(self, outdated: list[keras.Variable], new: list[MatrixMemory]) -> None:
        """Has every step planned and traced again, and every function that uses these weights."""
        self._drop_variables(set(self._variables), new)
        self.shape_version = next(_SHAPE_VERSIONS)
        self.projectors = {}
        self._copied_out = False
        self.traces.retire(outdated)

    def _drop_variables(self, array_ids: set[int], matrices: list[MatrixMemory]) -> None:
        """Frees the variables of these arrays, except for those that `matrices` still have."""
        bases = [matrix.subspace.basis for matrix in matrices]
        unused = array_ids - set(map(id, bases + _list_pull_arrays(matrices)))
        self._variables = {key: pair for key, pair in self._variables.items() if key not in unused}

    # To and from files.

    def restore(self, snapshot: Snapshot, placed: Layers | None, models: list[keras.Layer]) -> None:
        """Commits a stored memory that is `placed` on `models`, or else waits for its model."""
        if len(snapshot.tasks) < len(self.tasks):
            warn(
                f"The loaded file is older than the memory, which goes back from {len(self.tasks)} "
                f"recorded tasks to {len(snapshot.tasks)}. Call `update_memory` after loading."
            )
        self.configure(**snapshot.settings)
        self.anchoring = snapshot.anchoring
        if placed is not None:
            self.commit(replace_within(self.last_layers, placed, models), snapshot.tasks, models)
        elif snapshot.memories:
            self.commit(self.last_layers, snapshot.tasks, self.roots, waiting=snapshot)
        else:
            self.commit({}, snapshot.tasks, self.roots)
        self.unrecorded = snapshot.unrecorded
        self.chosen_rule = None
        self.unconcealed = snapshot.unconcealed

    def snapshot(
        self, models: Sequence[keras.Layer] = (), paths: Mapping[int, str] | None = None
    ) -> Snapshot:
        """Describes the memory of `models`, or by default all of it.

        Given Keras' `paths` of the layers that it is saving, it describes what is in force on them.
        """
        in_models = weighted_layers(*(models or self.roots))
        positions = {id(layer): position for position, layer in enumerate(in_models)}
        if paths is None:
            wanted = set(positions)
            if not models:
                wanted |= self._needed_layer_ids()
            layers = _select(self.layers, wanted)
            tasks = self.tasks
        else:
            layers, tasks = self._gather_in_force(models[0], set(paths))
        identities = [
            Identity.of(bound.layer, positions.get(key), paths[key] if paths else None)
            for key, bound in layers.items()
        ]
        memories = [bound.memory for bound in layers.values()]
        names = {memory.name for memory in memories}

        def keep_if_entry_is_saved(rows: Any) -> Any:
            return rows if rows.place.entry in names else None

        return Snapshot(
            settings=self.settings,
            anchoring=self.anchoring,
            tasks=tuple(task.map_rows(keep_if_entry_is_saved) for task in tasks),
            layer_count=len(positions),
            identities=identities,
            memories=memories,
            unrecorded=self.learning or self.unrecorded,
            unconcealed=self.unconcealed,
        )

    def _needed_layer_ids(self) -> set[int]:
        """Returns the ids of the layers that are protected, or are the head of some task."""
        heads = {head for head, _ in records.answers_of(self.tasks)}
        return {
            id(bound.layer)
            for bound in reported_layers(self.layers)
            if bound.memory.protects or bound.memory.name in heads
        }

    def _gather_in_force(self, model: keras.Layer, layer_ids: set[int]) -> tuple[Layers, Tasks]:
        """Returns what is in force on these layers of `model`, be it this memory or another."""
        layers = _select(self.layers_in_force(), layer_ids)
        tasks = self.tasks
        for other in memories_in(Slot.within(model)):
            if other is not self:
                part = _select(other.layers_in_force(), layer_ids)
                layers, tasks = add_part(layers, tasks, part, other.tasks)
        return layers, tasks


def memories_in(slots: Iterable[Slot]) -> list[LiveMemory]:
    """Returns the memories in these slots, once each, those with the most tasks first."""
    memories = dict.fromkeys(slot.live for slot in slots if slot.live is not None)
    return sorted(memories, key=lambda live: -len(live.tasks))


def named_layers(layers: Layers, model: keras.Layer) -> NamedLayers:
    """Returns each layer by its name in the memory, with the last model that it was a head of.

    A copy or a wider layer has the name of the one that it took over from. Of such namesakes, the
    one in `model` wins.
    """
    inside = set(map(id, internals.all_layers(model)))
    winners_last = sorted(
        layers.values(), key=lambda bound: (id(bound.layer) in inside, not bound.superseded)
    )
    return {bound.memory.name: (bound.layer, model_of(bound.layer)) for bound in winners_last}


def _select(layers: Layers, layer_ids: set[int]) -> Layers:
    return {key: bound for key, bound in layers.items() if key in layer_ids}


def _list_pull_arrays(matrices: list[MatrixMemory]) -> list[np.ndarray]:
    return [array for matrix in matrices for array in matrix.pull_arrays]


def _outline_layers(layers: Layers) -> list[Any]:
    """Returns what is equal for two states that differ only in their bases' and pulls' values."""
    matrices = list_matrices(layers)
    # Arrays and subspaces are numbered as they first appear, which shows those that are shared.
    numbers: dict[Any, int] = {}
    outline: list[Any] = []
    for array in _list_pull_arrays(matrices):
        outline.append((array.shape, array.dtype, numbers.setdefault(id(array), len(numbers))))
    for matrix in matrices:
        subspace = matrix.subspace
        form = subspace.basis.shape[:2], subspace.basis.dtype, subspace.importance is None
        outline.append((form, numbers.setdefault(subspace.identity, len(numbers))))
    for key, bound in layers.items():
        memory = bound.memory
        sites = [
            (name, matrix.outputs, not matrix.curvature) for name, matrix in memory.matrices.items()
        ]
        model_id = id(model_of(bound.layer))
        outline.append((key, bound.superseded, memory.frozen, memory.free, sites, model_id))
    return outline
