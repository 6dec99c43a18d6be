"""Keeps an optimizer's memory in force on the weights that it trains, and prepares its steps."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.anchored.rehearsal import Rehearsal
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.memory import binding, widening
from gpm_tf.core.memory.live import LiveMemory, memories_in
from gpm_tf.core.memory.slots import Slot
from gpm_tf.core.memory.state import list_matrices
from gpm_tf.core.messages import join_names
from gpm_tf.core.optimizer import background, checks
from gpm_tf.core.optimizer.plan import Plan
from gpm_tf.core.optimizer.pull import Pull
from gpm_tf.core.optimizer.rehearser import Rehearser
from gpm_tf.core.optimizer.step import protected_apply, scales_the_gradient


@dataclasses.dataclass
class _Prepared:
    """What an optimizer has derived from one shape of a memory. A new shape drops it all.

    Attributes:
        key: The memory, and its `shape_version`.
        plans: By the keys of the variables that a step trains.
        state: Under JAX, the variables that a step must be given.
        copies: Those among them that stand for weights that do not train.
    """

    key: tuple[LiveMemory, int]
    rehearser: Rehearser
    plans: dict[frozenset[int], Plan] = dataclasses.field(default_factory=dict)
    state: list[Any] | None = None
    copies: list[_FixedWeightCopy] = dataclasses.field(default_factory=list)


class Guard:
    """What a `GPMOptimizer` knows beyond its memory. Keras neither tracks nor saves it.

    Attributes:
        inner: The wrapped optimizer.
        told: The warnings that it gives only once, and has given.
        step_values: Under JAX, the values of the optimizer's variables while `fit` computes a loss.
    """

    def __init__(self, optimizer: Any) -> None:
        self._optimizer: Any = weakref.proxy(optimizer)
        self.inner = optimizer.inner_optimizer
        self._variables: list[Any] = []  # Those that it was built for.
        # A weak reference to the model that it was last compiled with, if any.
        self._model: Callable[[], keras.Layer | None] = lambda: None
        self._prepared: _Prepared | None = None
        # The versions of the slots and of the memory when it last caught up with them.
        self._slots_seen: int | None = None
        self._memory_seen: tuple[LiveMemory, int] | None = None
        # What `gather_state` returned at the last call of `renew_state`.
        self._state_seen: list[Any] | None = None
        self.told: set[str] = set()
        self.step_values: dict[int, Any] = {}

    @property
    def live(self) -> LiveMemory:
        return self._optimizer.memory.live

    def _prepare(self) -> _Prepared:
        """Returns what is derived from the memory's present shape, and starts anew on a new one."""
        live = self.live
        key = live, live.shape_version
        if self._prepared is None or self._prepared.key != key:
            self._prepared = _Prepared(key, Rehearser(live, self.inner, self.told))
            live.add_reader(self)
        return self._prepared

    # Keeping the memory in force.

    def note_compiled(self, model: keras.Layer) -> None:
        self._model = weakref.ref(model)
        self.enter(model)

    def note_built(self, variables: list[Any]) -> None:
        self._variables = variables
        self._slots_seen = None
        if backend.is_eager():
            self.enter(self._model())

    def enter(self, model: keras.Layer | None, recording: bool = False) -> list[keras.Layer]:
        """Takes up the memory that the model carries, or else puts its own in force there.

        Args:
            model: The model, if it is known. Otherwise the optimizer's variables tell the layers.
            recording: Whether an update is about to record the model, which may so be new to it.

        Returns:
            The layers that only now stay in inference mode.
        """
        if model is None:
            slots = Slot.owning(self._variables)
            layers = [slot.layer for slot in slots]
        else:
            slots = Slot.within(model)
            layers = internals.all_layers(model)
        carried = [live for live in memories_in(slots) if live.tasks or live.unrecorded]
        if self.live.waiting:
            if model is None:
                return []
            binding.attach(self.live, model)
        live = self._take_up(carried)
        if model is not None:
            widened = widening.add_widened_layers(live.layers, model)
            if widened is not live.layers:
                live.commit(widened, live.tasks, [model])
        if live.layers and live.layers.keys().isdisjoint(map(id, layers)) and not recording:
            layers = []  # The memory is another model's, which `check_coverage` will say.
        elif model is not None:
            live.note_root(model)
        if not live.provisional and not live.tasks:  # The user has asked to start afresh.
            for slot in slots:
                slot.clear_copied()
        return live.bind(layers)

    def _take_up(self, carried: list[LiveMemory]) -> LiveMemory:
        """Joins the memories that a model carries, unless the user has given the optimizer one.

        Returns the optimizer's memory from now on.
        """
        before = self.live
        if before.is_blank and carried:
            if before.chosen_rule is not None:
                carried[0].choose_rule(before.chosen_rule)
            self._optimizer.memory.live = carried[0]
        self.live.add_reader(self)
        if before.provisional:
            binding.absorb(self.live, carried)
        return self.live

    def follow(self, handle: Any, model: keras.Layer) -> None:
        """Goes on with the memory that the user has attached to `model`, if it trains only that."""
        compiled_model = self._model()
        trained = self._variables if compiled_model is None else compiled_model.weights
        if not trained:
            trained = [weight for root in self.live.roots for weight in root.weights]
        if set(map(backend.key, trained)) <= set(map(backend.key, model.weights)):
            self.live.drop_reader(self)
            self._optimizer.memory = handle
            self.live.add_reader(self)

    def catch_up(self) -> list[keras.Layer]:
        """Takes in any change of the slots or the memory, and checks what will train.

        Returns the layers that only now stay in inference mode.
        """
        if self._slots_seen == Slot.changes and self._memory_seen == (self.live, self.live.version):
            return []
        with backend.outside_trace():
            newly_held = self.enter(self._model())
            checks.check_copies(Slot.owning(self._variables))
            memory_now = self.live, self.live.version
            if self._memory_seen != memory_now:
                checks.check_coverage(self.live, self._variables, self._model())
        self._slots_seen = Slot.changes
        self._memory_seen = memory_now
        return newly_held

    # Preparing steps.

    def plan(self, variables: Sequence[Any]) -> Plan:
        """Returns what a step on `variables` must do, and ties the current trace to it."""
        live = self.live
        plans = self._prepare().plans
        keys = frozenset(map(backend.key, variables))
        if not (backend.stateless and live.learning):  # `fit` reads the state anew by itself.
            live.traces.stamp()
        if keys not in plans:
            with backend.outside_trace():
                plan = Plan(live, set(keys))
                if not (plan.gradients_suffice and scales_the_gradient(self.inner, variables)):
                    plan.prepare_roots()
            plans[keys] = plan
        return plans[keys]

    def _find_pull(self, model: keras.Layer) -> Pull | None:
        """Returns the pull on a model's weights, if the memory has anchored any."""
        if not any(matrix.curvature for matrix in list_matrices(self.live.layers)):
            return None
        return self.plan(model.trainable_variables).pull

    def rehearsal(self, model: keras.Layer) -> Rehearsal | None:
        """Returns what a model rehearses, if anything."""
        pull = self._find_pull(model)
        if pull is None:
            return None
        return self._prepare().rehearser.of(model, pull)

    def refresh(self) -> None:
        """Takes in a new task that has left the shape of its steps as it was."""
        prepared = self._prepare()
        for plan in prepared.plans.values():
            if plan.pull:
                plan.pull.weigh(self.live.pull_weights())
        prepared.rehearser.fill()

    def gather_state(self) -> list[Any]:
        """Returns the variables that a stateless step needs beside those of the inner optimizer.

        It only fills caches, and neither commits nor binds. Call `catch_up` first.
        """
        prepared = self._prepare()
        if prepared.state is None:
            prepared.state = self._make_state(prepared)
        for copy in prepared.copies:
            copy.refresh()
        return prepared.state

    def _make_state(self, prepared: _Prepared) -> list[Any]:
        beside = self._variables[0]
        plan = self.plan(self._variables)
        model = self._model() or next(iter(self.live.roots), None)
        rehearsal = None if model is None else self.rehearsal(model)
        prepared.copies = list(map(_FixedWeightCopy, plan.fixed))
        # This variable is empty, and has the memory's `shape_version` in its shape. So JAX traces
        # again after such a change, and `stateless_apply` knows values that were read before one.
        marker = backend.variable(np.zeros((0, self.live.shape_version), np.float32), beside)
        state = [marker, *self.live.variables]
        if plan.pull:
            loss_scale = prepared.rehearser.loss_scale(beside)
            state.extend([loss_scale.state, loss_scale.steps, *plan.pull.state])
        if rehearsal:
            state.extend(rehearsal.variables)
        return state + [copy.variable for copy in prepared.copies]

    def renew_state(self) -> bool:
        """Catches up. Returns whether a step needs other variables than at the last call."""
        self.catch_up()
        state = self.gather_state()
        is_new = state is not self._state_seen
        self._state_seen = state
        return is_new

    # The loss.

    def _catch_up_before_loss(self, model: keras.Layer) -> None:
        with backend.outside_trace():
            newly_held = self.catch_up() if self._variables else self.enter(model)
        _check_in_time(newly_held)

    @property
    def _lacks_step_values(self) -> bool:
        """Whether JAX computes a loss outside `fit`'s step, and so without our variables."""
        return backend.stateless and not self.step_values

    def label_old_classes(self, model: keras.Model, x: Any, y: Any) -> Any:
        """Returns a batch's labels, with old classes where they have the rule's `background`."""
        label = self.live.anchoring.background
        if label is None or self._lacks_step_values:
            return y
        self._catch_up_before_loss(model)
        rehearsal = self.rehearsal(model)
        if rehearsal is None:
            return y
        with internals.stateless_scope(internals.scope_values() | self.step_values):
            return background.fill_in_old_classes(rehearsal, label, x, y)

    def add_rehearsal(
        self, loss: Tensor, model: keras.Model, x: Any, batch: tuple[Any, ...]
    ) -> Tensor:
        """Adds rehearsal to Keras' `loss` of a `batch` of labels, outputs and sample weights."""
        if self._lacks_step_values or not any(map(outputs.is_scored, tree.flatten(batch[1]))):
            return loss
        self._catch_up_before_loss(model)
        pull = self._find_pull(model)
        if pull is None:
            return loss
        return self._prepare().rehearser.added(loss, model, pull, x, batch, self.step_values)

    def rehearsal_loss(self, model: keras.Layer, x: Any, scale: float) -> Tensor:
        """See `GPMOptimizer.rehearsal_loss`."""
        if not isinstance(scale, int | float) or not 0 < scale < float("inf"):
            raise ValueError(f"`scale` must be a number above 0. Received: {scale!r}")
        self._catch_up_before_loss(model)
        return self._prepare().rehearser.compute_loop_term(
            model, self.rehearsal(model), x, float(scale)
        )

    # The step.

    def apply(self, grads: list[Any], variables: list[Any], build: Callable[[], None]) -> None:
        """Makes one protected step, whose forward pass has run already."""
        newly_held: list[keras.Layer] = []
        if not self._variables:
            with backend.outside_trace():
                newly_held = self.live.bind()
            build()
        _check_in_time(newly_held + self.catch_up())
        checks.check_known(self.inner, variables)
        if backend.stateless and not self.live.learning:
            self.live.note_copied_out()
        prepared = self._prepare()
        for copy in prepared.copies:
            copy.stand_in()
        token = checks.GUARDED.set(True)
        try:
            with backend.in_step():
                protected_apply(self.inner, grads, variables, self.plan, prepared.rehearser.balance)
        finally:
            checks.GUARDED.reset(token)

    def settle(self, variables: Sequence[Any]) -> Plan:
        """Makes any pull that is due. Returns the plan of steps on `variables`."""
        self.catch_up()
        wanted_plan = self.plan(variables)
        for plan in self._prepare().plans.values():
            if plan.pull:
                plan.guard(plan.pull.settle, list(plan.variables.values()))
        return wanted_plan

    def finish_steps(self, variables: Sequence[Any]) -> Plan:
        """Like `settle`, but at the end of a run of steps, whose loss's scale is then forgotten."""
        plan = self.settle(variables)
        self._prepare().rehearser.finish()
        return plan


def _check_in_time(newly_held: list[keras.Layer]) -> None:
    """Refuses a step whose forward pass ran before these layers were put in inference mode."""
    if newly_held:
        names = join_names([layer.name for layer in newly_held])
        raise RuntimeError(
            f"This step ran before the memory could freeze {names}. "
            "Load the weights again, and call `optimizer.memory.attach(model)` first."
        )


class _FixedWeightCopy:
    """A weight that does not train, for a stateless step, which is not given such weights."""

    def __init__(self, weight: keras.Variable) -> None:
        self._weight = weight
        self._copied_value = internals.held_value(weight)
        self.variable = backend.variable(np.array(weight), weight)

    def refresh(self) -> None:
        """Copies the weight again, if it has been assigned to."""
        value = internals.held_value(self._weight)
        if value is not None and value is not self._copied_value:
            with backend.outside_trace():
                self.variable.assign(ops.copy(value))
            self._copied_value = value

    def stand_in(self) -> None:
        """Within a stateless step, makes the weight read as this copy."""
        if internals.scope_values():
            self._weight.assign(self.variable)
