"""Keeps an optimizer's memory in force on the weights that it trains, and prepares its steps."""

from __future__ import annotations

import contextlib
import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf import outputs
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.memory import matching
from gpm_tf.memory.live import LiveMemory, Slot, memories_in
from gpm_tf.messages import listed, warn
from gpm_tf.optimizer import checks
from gpm_tf.optimizer.plan import Plan
from gpm_tf.optimizer.step import protected_apply, scales_the_gradient, sgd_members
from gpm_tf.rehearsal.buffer import Rehearsal
from gpm_tf.rehearsal.loss import LossScale


@dataclasses.dataclass(frozen=True)
class _Note:
    """What a step's loss tells the step.

    Attributes:
        rehearsal: What it has rehearsed, if anything.
        scale: The scale that a custom loop gave. Keras' own loss is measured instead.
        measured: Under JAX, the new state of that measurement, which only the step can assign.
    """

    rehearsal: Rehearsal | None
    scale: float | None = None
    measured: Tensor = None


@dataclasses.dataclass
class _Prepared:
    """What an optimizer has derived from one shape of a memory. A new shape drops it all.

    Attributes:
        notes: One for each replica whose loss waits for its step. A custom loop's note stays,
            since its loss and its step may be traced apart.
        state: Under JAX, the variables that a step must be given.
    """

    key: tuple[LiveMemory, int]
    plans: dict[frozenset[int], Plan] = dataclasses.field(default_factory=dict)
    rehearsals: dict[Hashable, Rehearsal] = dataclasses.field(default_factory=dict)
    copies: list[_Copy] = dataclasses.field(default_factory=list)
    notes: list[_Note] = dataclasses.field(default_factory=list)
    state: list[Any] | None = None


class Guard:
    """What a `GPMOptimizer` knows beyond its memory. Keras neither tracks nor saves it.

    Attributes:
        told: The warnings that it gives only once, and has given.
        step_values: Under JAX, the values of the optimizer's variables while `fit` computes a loss.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)
        self._inner, self._variables = optimizer.inner_optimizer, list[Any]()
        self._model: Callable[[], keras.Layer | None] = lambda: None
        self._first_rate = checks.rate_of(self._inner)
        self._scale: LossScale | None = None
        self._kept: _Prepared | None = None
        # The state of the slots, and that of the memory, when it last caught up with them.
        self._slots_seen: int | None = None
        self._memory_seen: tuple[LiveMemory, int] | None = None
        self._state_seen: list[Any] | None = None
        self.told: set[str] = set()
        self.step_values: dict[int, Any] | None = None

    @property
    def live(self) -> LiveMemory:
        return self._optimizer.memory.live

    @property
    def step_count(self) -> int:
        return int(backend.to_numpy(internals.step_counter(self._inner)))

    @property
    def _prepared(self) -> _Prepared:
        if self._kept is None or self._kept.key != (self.live, self.live.shape_version):
            self._kept = _Prepared((self.live, self.live.shape_version))
            self.live.readers.add(self)
        return self._kept

    # Keeping the memory in force.

    def compiled(self, model: keras.Layer) -> None:
        self._model = weakref.ref(model)
        self.enter(model)

    def built(self, variables: list[Any]) -> None:
        self._variables, self._slots_seen = variables, None
        if backend.is_eager():
            self.enter(self._model())

    def enter(self, model: keras.Layer | None, recording: bool = False) -> list[keras.Layer]:
        """Takes up the memory that the model carries, or else puts its own in force there.

        Returns the layers that only now stay in inference mode.
        """
        slots = Slot.owning(self._variables) if model is None else Slot.within(model)
        layers = [slot.layer for slot in slots] if model is None else internals.all_layers(model)
        own, found = self.live, [one for one in memories_in(slots) if one.tasks or one.unrecorded]
        if own.waiting and model is None:
            return []
        if own.waiting:
            own.attach(model)
        joins = own.provisional
        if own.blank and found:
            if own.rule_chosen:
                found[0].use(own.rule)
            own = self._optimizer.memory.live = found[0]
        own.readers.add(self)
        for other in found if joins else ():
            own.absorb(other)
        wider = own.layers if model is None else matching.with_widened(own.layers, model)
        if wider is not own.layers:
            own.commit(wider, own.tasks, [model])
        if own.layers and own.layers.keys().isdisjoint(map(id, layers)) and not recording:
            layers = []  # It is another model's, which `check_coverage` will say.
        elif model is not None:
            own.roots = [model]
        for slot in slots if not own.provisional and not own.tasks else ():
            slot.copied = False  # The user has asked to start afresh.
        return own.take(layers)

    def follow(self, handle: Any, model: keras.Layer) -> None:
        """Goes on with the memory that the user has attached to `model`, if it trains only that."""
        own = self._model()
        weights = self._variables if own is None else own.weights
        weights = weights or [weight for root in self.live.roots for weight in root.weights]
        if set(map(backend.key, weights)) <= set(map(backend.key, model.weights)):
            old, self._optimizer.memory = self.live, handle
            old.readers.discard(self)
            old.traces.retire()
            self.live.readers.add(self)

    def catch_up(self) -> list[keras.Layer]:
        """Takes in any change of the slots or the memory, and checks what will train."""
        late: list[keras.Layer] = []
        if self._slots_seen != Slot.changes or self._memory_seen != (self.live, self.live.version):
            with backend.outside_trace():
                late = self.enter(self._model())
                checks.check_copies(Slot.owning(self._variables))
                if self._memory_seen != (now := (self.live, self.live.version)):
                    checks.check_coverage(self.live, self._variables, self._model())
                    if self.live.tasks:
                        checks.check_rate(self._inner, self._first_rate)
            self._slots_seen, self._memory_seen = Slot.changes, now
        return late

    # Preparing steps.

    def plan(self, variables: Sequence[Any]) -> Plan:
        """Returns what a step on `variables` must do, and ties the current trace to it."""
        live, plans, keys = self.live, self._prepared.plans, frozenset(map(backend.key, variables))
        if not (backend.stateless and live.learning):  # `fit` reads `state` anew by itself.
            live.traces.stamp()
        if keys not in plans:
            with backend.outside_trace():
                plan = Plan(live, set(keys))
                if not (plan.gradients_suffice and scales_the_gradient(self._inner, variables)):
                    plan.prepare_roots()
            plans[keys] = plan
        return plans[keys]

    def rehearsal(self, model: keras.Layer) -> Rehearsal | None:
        """Returns what `model` rehearses, with its buffers filled, if the memory has anything."""
        live, variables = self.live, model.trainable_variables
        wanted = live.anchoring.rehearse and any(task.answers for task in live.tasks)
        if not wanted or (pull := self.plan(variables).pull) is None:
            return None
        rehearsals, key = self._prepared.rehearsals, (id(model), *map(backend.key, variables))
        if key not in rehearsals:
            # A copy or a wider layer has the name of the layer that it took over from.
            inside = set(map(id, internals.all_layers(model)))
            ranked = sorted(
                live.layers.values(), key=lambda b: (id(b.layer) in inside, not b.superseded)
            )
            layers = {
                b.memory.name: (b.layer, getattr(Slot.of(b.layer), "model", None)) for b in ranked
            }
            with backend.outside_trace():
                stores = model is self._model()
                new = Rehearsal(model, live.tasks, layers, pull.anchors, pull.example_cost, stores)
                self.fill(new)
            rehearsals[key] = new
        return rehearsals[key]

    def fill(self, rehearsal: Rehearsal) -> None:
        """Fills the buffers with new stand-ins. Call it between steps."""
        sgd = bool(sgd_members(self._inner))
        rehearsal.fill(self.live.tasks, self.live.anchoring, sgd, self.step_count)

    def refresh(self) -> None:
        """Takes in a new task that has left the shape of its steps as it was."""
        for plan in self._prepared.plans.values():
            if plan.pull:
                plan.pull.weigh(self.live.pull_weights())
        for rehearsal in self._prepared.rehearsals.values():
            self.fill(rehearsal)

    def state(self) -> list[Any]:
        """Returns the variables that a stateless step needs beside those of the inner optimizer.

        One is empty, and has the memory's `shape_version` in its shape. So JAX traces again after
        such a change, and values that were read before one are known for what they are.
        """
        self.catch_up()
        prepared, beside = self._prepared, self._variables[0]
        if prepared.state is None:
            plan, model = (
                self.plan(self._variables),
                self._model() or next(iter(self.live.roots), None),
            )
            rehearsal = None if model is None else self.rehearsal(model)
            prepared.copies = list(map(_Copy, plan.fixed))
            prepared.state = [
                backend.variable(np.zeros((0, self.live.shape_version), np.float32), beside),
                *self.live.variables,
                *([self._loss_scale(beside).state, *plan.pull.state] if plan.pull else []),
                *(rehearsal.variables if rehearsal else []),
                *(copy.variable for copy in prepared.copies),
            ]
        for copy in prepared.copies:
            copy.refresh()
        return prepared.state

    def has_new_state(self) -> bool:
        """Whether `state` has other variables than at the last call of this method."""
        state = self.state()
        changed, self._state_seen = state is not self._state_seen, state
        return changed

    def _loss_scale(self, beside: keras.Variable) -> LossScale:
        self._scale = self._scale or LossScale(beside)
        return self._scale

    # The loss.

    def _pulls(self, model: keras.Layer) -> bool:
        """Catches up before a loss is computed. Returns whether the model's steps are pulled."""
        with backend.outside_trace():
            _check_in_time(self.catch_up() if self._variables else self.enter(model))
        anchored = any(
            m.curvature for b in self.live.layers.values() for m in b.memory.matrices.values()
        )
        return anchored and self.plan(model.trainable_variables).pull is not None

    def with_rehearsal(
        self, loss: Tensor, model: keras.Model, x: Any, batch: tuple[Any, ...]
    ) -> Tensor:
        """Returns Keras' `loss` with its own value, and with the gradient of rehearsal added.

        `batch` is the labels, outputs and sample weights, by which the loss's scale is measured.
        """
        scored = next(filter(outputs.is_scored, tree.flatten(batch[1])), None)
        unseen = backend.stateless and self.step_values is None
        if scored is None or unseen or not self._pulls(model):
            return loss
        rehearsal, scale = self.rehearsal(model), self._loss_scale(model.trainable_variables[0])
        found = outputs.describe(model, batch[1], None)
        found = rehearsal.described(found) if rehearsal else found
        values = internals.scope_values() | self.step_values if self.step_values else None
        with internals.stateless_scope(values) if values else contextlib.nullcontext():
            step = backend.read(internals.step_counter(self._inner))
            if internals.loss_function(model) is not None:
                with backend.in_step():
                    scale.measure(model, found, batch, step)
            measured = backend.snapshot(scale.state)
            term = rehearsal.term(found, x, ops.shape(scored)[0], step) if rehearsal else None
        note = _Note(None if term is None else rehearsal, None, measured if values else None)
        waiting = [one for one in self._prepared.notes if one.scale is None]
        self._prepared.notes = [*waiting, note][-backend.replicas() :]
        if term is None:
            return loss
        term = term * (measured[0] / backend.replicas())
        return loss + ops.cast(term - ops.stop_gradient(term), loss.dtype)

    def rehearsal_loss(self, model: keras.Layer, x: Any, scale: float) -> Tensor:
        """See `GPMOptimizer.rehearsal_loss`."""
        if not isinstance(scale, int | float) or not 0 < scale < float("inf"):
            raise ValueError(f"`scale` must be a number above 0. Received: {scale!r}")
        term, rehearsal = None, self.rehearsal(model) if self._pulls(model) else None
        if rehearsal:
            step = backend.read(internals.step_counter(self._inner))
            term = rehearsal.term(
                outputs.of_graph(model), x, ops.shape(tree.flatten(x)[0])[0], step
            )
        self._prepared.notes = [_Note(None if term is None else rehearsal, float(scale))]
        return ops.zeros((), "float32") if term is None else scale * term

    # The step.

    def apply(self, grads: list[Any], variables: list[Any], build: Callable[[], None]) -> None:
        """Makes one protected step, whose forward pass has run already."""
        late: list[keras.Layer] = []
        if not self._variables:
            with backend.outside_trace():
                late = self.live.take()
            build()
        _check_in_time(late + self.catch_up())
        checks.check_known(self._inner, variables)
        self.live.copied_out |= backend.stateless and not self.live.learning
        for copy in self._prepared.copies:
            copy.stand_in()
        token = checks.GUARDED.set(True)
        try:
            with backend.in_step():
                protected_apply(self._inner, grads, variables, self.plan, self._balance)
        finally:
            checks.GUARDED.reset(token)

    def _balance(self) -> tuple[Tensor, float | None]:
        """See `step.Balance`."""
        notes, live = self._prepared.notes, self.live
        has_stand_ins = live.anchoring.rehearse and any(task.pools for task in live.tasks)
        if has_stand_ins and not notes and "no rehearsal" not in self.told:
            self.told.add("no rehearsal")
            warn(
                "This loop does not rehearse, so only the pull protects the old tasks. Add "
                "`optimizer.rehearsal_loss(model, x)` to its loss, or to go without, use "
                "AnchoredRule(rehearse=False)."
            )
        note = _Note(None) if not notes else notes[0] if notes[0].scale else notes.pop(0)
        if note.measured is not None and self._scale:
            self._scale.state.assign(note.measured)
        scale = note.scale or (self._scale.read() if self._scale else 1.0)
        if note.rehearsal is None:
            return scale, None
        return scale * note.rehearsal.pull_share, max(1.0, live.anchoring.strength)

    def finish(self, variables: Sequence[Any]) -> Plan:
        """Ends a run of steps on `variables`, and returns their plan.

        It pulls for the steps that are still waiting, and gives a custom loop new stand-ins. The
        loss's scale is forgotten, since the next `fit` may have other weights or labels.
        """
        self.catch_up()
        result = self.plan(variables)
        for plan in self._prepared.plans.values():
            if plan.pull:
                plan.guard(plan.pull.settle, list(plan.variables.values()))
        if self._scale:
            self._scale.restart()
        between_steps = backend.is_eager() and not self.live.learning
        for rehearsal in self._prepared.rehearsals.values() if between_steps else ():
            if rehearsal.filled_at != self.step_count:
                self.fill(rehearsal)
        return result


def _check_in_time(late: list[keras.Layer]) -> None:
    if late:
        raise RuntimeError(
            f"This step ran before the memory could freeze {listed([x.name for x in late])}. "
            "Load the weights again, and call `optimizer.memory.attach(model)` first."
        )


class _Copy:
    """A weight that does not train, for a stateless step, which is not given such weights."""

    def __init__(self, weight: keras.Variable) -> None:
        self._weight, self._source = weight, internals.held_value(weight)
        self.variable = backend.variable(np.array(weight), weight)

    def refresh(self) -> None:
        source = internals.held_value(self._weight)
        if source is not None and source is not self._source:
            with backend.outside_trace():
                self.variable.assign(ops.copy(source))
            self._source = source

    def stand_in(self) -> None:
        if internals.scope_values():
            self._weight.assign(self.variable)
