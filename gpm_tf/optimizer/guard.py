"""Keeps an optimizer's memory in force on the weights that it trains, and plans its steps."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.backend import backend, internals
from gpm_tf.memory import placing
from gpm_tf.memory.binding import Binding
from gpm_tf.memory.slots import Slot, bindings_of
from gpm_tf.messages import listed
from gpm_tf.optimizer import checks
from gpm_tf.optimizer.plan import Plan
from gpm_tf.optimizer.rehearser import Rehearser
from gpm_tf.optimizer.room import Room
from gpm_tf.optimizer.step import scales_the_gradient

# Whether the optimizer that is stepping is within a GPMOptimizer.
GUARDED = contextvars.ContextVar("guarded", default=False)


class Guard:
    """What a `GPMOptimizer` knows beyond its memory. Keras neither tracks nor saves it."""

    def __init__(self, optimizer: Any) -> None:
        self._optimizer = weakref.proxy(optimizer)
        self._inner, self._variables = optimizer.inner_optimizer, list[Any]()
        self._model: Callable[[], keras.Layer | None] = lambda: None
        self._first_rate = checks.rate_of(self._inner)
        self.rehearser = Rehearser(self, self._inner)
        self._plans: dict[frozenset[int], Plan] = {}
        self._copies: dict[int, _Copy] = {}
        self._state: list[Any] | None = None
        self._fitted_state: list[Any] | None = None
        self._blocked = False
        # The state of the slots that it last looked at, and that of the memory it planned for.
        self._seen: int | None = None
        self._planned: tuple[Binding, int] | None = None

    @property
    def binding(self) -> Binding:
        return self._optimizer.memory.binding

    def compiled(self, model: keras.Layer) -> None:
        self._model = weakref.ref(model)
        self.enter(model)

    def built(self, variables: list[Any]) -> None:
        self._variables, self._seen = variables, None
        if backend.is_eager():
            self.enter(self._model())

    @contextlib.contextmanager
    def fit(self, model: keras.Model, x: Any, y: Any) -> Iterator[None]:
        """The context of a `fit`. Warns, once, if the memory has left a task no room."""
        binding = self.binding
        watch = binding.tasks and not binding.waiting and not self._blocked
        room = Room(model, binding.layers, x, y) if watch else None
        yield
        if room is not None:
            self._blocked = room.warn_if_blocked()

    def before_epoch(self, model: keras.Model) -> None:
        """Tells a stateless `fit` if the memory has changed the variables that its step takes."""
        if backend.stateless and self._variables and self.state() is not self._fitted_state:
            self._fitted_state = self._state
            backend.renew_step(model)

    def before_update(self, model: keras.Layer) -> None:
        """Takes up the memory that `model` carries, or replaces it."""
        self.enter(model, recording=True)
        checks.check_copies(Slot.within(model))

    def enter(self, model: keras.Layer | None, recording: bool = False) -> list[keras.Layer]:
        """Puts the memory in force. Returns the layers that only now stay in inference mode."""
        slots = Slot.owning(self._variables) if model is None else Slot.within(model)
        layers = [slot.layer for slot in slots] if model is None else internals.all_layers(model)
        own, found = (
            self.binding,
            [one for one in bindings_of(slots) if one.tasks or one.unrecorded],
        )
        if own.waiting and model is None:
            return []
        if own.waiting:
            own.attach(model)
        joins = own.provisional
        if own.blank and found:
            if own.rule_chosen:
                found[0].use(own.rule)
            own = self._optimizer.memory.binding = found[0]
        for other in found if joins else ():
            own.absorb(other)
        if (
            model is not None
            and (wider := placing.with_widened(own.layers, model)) is not own.layers
        ):
            own.commit(wider, own.tasks, [model])
        if own.layers and own.layers.keys().isdisjoint(map(id, layers)) and not recording:
            layers = []  # It is another model's, which `check_coverage` will say.
        elif model is not None:
            own.roots = [model]
        for slot in slots if not own.provisional and not own.tasks else ():
            slot.copied = False  # The user has asked to start afresh.
        return own.take(layers)

    def look(self) -> list[keras.Layer]:
        """Catches up with any change of the slots or the memory, and checks what will train."""
        late: list[keras.Layer] = []
        if self._seen != Slot.changes or self._planned != (self.binding, self.binding.version):
            with backend.outside_trace():
                late = self.enter(self._model())
                checks.check_copies(Slot.owning(self._variables))
                if self._planned != (planned := (self.binding, self.binding.version)):
                    checks.check_coverage(self.binding, self._variables, self._model())
                    if self.binding.tasks:
                        checks.check_rate(self._inner, self._first_rate)
                    self._plans, self._copies, self._state = {}, {}, None
            self._seen, self._planned = Slot.changes, planned
        return late

    @contextlib.contextmanager
    def step(self, build: Callable[[], None]) -> Iterator[None]:
        """The context of a step, whose forward pass has run already."""
        _check_in_time(self._look_after(build))
        for copy in self._copies.values():
            copy.stand_in()
        token = GUARDED.set(True)
        try:
            with backend.in_step():
                yield
        finally:
            GUARDED.reset(token)

    def before_loss(self, model: keras.Layer) -> None:
        """As `step`, for the part of a step that comes before the gradients."""
        if self._variables:
            _check_in_time(self.look())
        else:
            with backend.outside_trace():
                _check_in_time(self.enter(model))
            self._plans = {}

    def _look_after(self, build: Callable[[], None]) -> list[keras.Layer]:
        if self._variables:
            return self.look()
        with backend.outside_trace():
            late = self.binding.take()
        build()
        return late + self.look()

    def plan(self, variables: Sequence[Any]) -> Plan:
        """Returns what a step on `variables` must do, and ties the current trace to it."""
        binding, keys = self.binding, frozenset(map(backend.key, variables))
        if not (backend.stateless and binding.learning):  # `fit` reads `state` anew by itself.
            binding.traces.stamp()
        if keys not in self._plans:
            with backend.outside_trace():
                plan = Plan(binding.layers, set(keys), binding.devices, binding.rule)
                if not (plan.gradients_suffice and scales_the_gradient(self._inner, variables)):
                    plan.prepare_roots()
            self._plans[keys] = plan
        return self._plans[keys]

    def settled(self, variables: Sequence[Any]) -> Plan:
        """Pulls anchored weights back for the steps that are still waiting, and returns `plan`."""
        self.look()
        result = self.plan(variables)
        for plan in self._plans.values():
            if plan.pull:
                plan.guard(plan.pull.settle, list(plan.variables.values()))
        return result

    def state(self) -> list[Any]:
        """Returns the variables that a stateless step needs beside those of the inner optimizer.

        One is empty, and has the memory's version in its shape. So JAX traces again after any
        change, and values that were read before one are known for what they are.
        """
        self.look()
        if self._state is None:
            plan, beside = self.plan(self._variables), self._variables[0]
            self._copies = {id(weight): _Copy(weight) for weight in plan.fixed}
            self._state = [
                backend.variable(np.zeros((0, self.binding.version), np.float32), beside),
                *(self.rehearser.state(beside) if plan.pull else []),
                *self.binding.devices.variables,
                *(plan.pull.state if plan.pull else []),
                *(copy.variable for copy in self._copies.values()),
            ]
        for copy in self._copies.values():
            copy.refresh()
        return self._state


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
                self.variable.assign(keras.ops.copy(source))
            self._source = source

    def stand_in(self) -> None:
        if internals.scope_values():
            self._weight.assign(self.variable)
