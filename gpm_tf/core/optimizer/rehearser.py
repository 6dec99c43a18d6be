"""Brings rehearsal into an optimizer's steps, at the scale of the user's loss.

Rehearsal is distillation on the old tasks' stand-ins. The loss adds its term, and leaves a note for
the step that follows, which needs to know how much protection is left to the pull.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Hashable
from typing import Any

import keras
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.anchored.at_head.recent import Addition
from gpm_tf.core.anchored.rehearsal import Rehearsal
from gpm_tf.core.anchored.scale import LossScale, Scales
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.memory.live import LiveMemory, named_layers
from gpm_tf.core.messages import join_names, warn
from gpm_tf.core.optimizer.pull import Pull
from gpm_tf.core.optimizer.step import sgd_members


@dataclasses.dataclass(frozen=True)
class _Note:
    """What a step's loss tells the step.

    Attributes:
        rehearsal: What it has rehearsed, if anything.
        scale: The scale that a custom loop gave. Keras' own loss is measured instead.
        measured: Under JAX, the new state of that measurement, which only the step can assign.
        addition: Likewise, what the step has seen of the new classes.
    """

    rehearsal: Rehearsal | None
    scale: float | None = None
    measured: Tensor = None
    addition: Addition | None = None


class Rehearser:
    """Holds an optimizer's rehearsals, and passes notes from its losses to its steps.

    It lasts for as long as the optimizer's memory keeps its shape.

    Args:
        live: The memory.
        inner: The wrapped optimizer.
        told: The warnings that the optimizer has given already, and must not repeat.
    """

    def __init__(self, live: LiveMemory, inner: keras.optimizers.Optimizer, told: set[str]) -> None:
        self._live = live
        self._inner = inner
        self._told = told
        self._rehearsals: dict[Hashable, Rehearsal] = {}
        self._scale: LossScale | None = None
        # A note for each replica whose loss waits for its step. A custom loop's note stays, since
        # its loss and its step may be traced apart.
        self._notes: list[_Note] = []

    def loss_scale(self, beside: keras.Variable) -> LossScale:
        self._scale = self._scale or LossScale(beside)
        return self._scale

    def of(self, model: keras.Layer, pull: Pull) -> Rehearsal | None:
        """Returns what a model rehearses, if the rule does. `pull` pulls on its weights."""
        live = self._live
        key = id(model), pull
        if not live.anchoring.rehearse:
            return None
        if key not in self._rehearsals:
            with backend.outside_trace():
                layers = named_layers(live.layers, model)
                rehearsal = Rehearsal(
                    model, live.tasks, layers, pull.read_anchors, pull.example_cost
                )
                self.fill(rehearsal)
            self._rehearsals[key] = rehearsal
        self._warn_of_obstacles(self._rehearsals[key])
        return self._rehearsals[key]

    def _warn_of_obstacles(self, rehearsal: Rehearsal) -> None:
        names = collections.defaultdict[str, list[str]](list)
        for task in self._live.tasks:
            if task.name in rehearsal.obstacles and task.fingerprint not in self._live.told:
                self._live.told.add(task.fingerprint)
                names[rehearsal.obstacles[task.name]].append(repr(task.name))
        for obstacle, tasks in names.items():
            warn(
                f"Task {join_names(tasks)} is not rehearsed, and only "
                f"the pull protects it: {obstacle}."
            )

    def fill(self, *rehearsals: Rehearsal) -> None:
        """Puts the memory's present tasks into these rehearsals, or by default into all."""
        uses_sgd = bool(sgd_members(self._inner))
        for rehearsal in rehearsals or self._rehearsals.values():
            rehearsal.fill(self._live.tasks, self._live.anchoring, uses_sgd)

    def finish(self) -> None:
        """Forgets the loss's scale, since the next `fit` may have other weights or labels."""
        if self._scale:
            self._scale.restart()

    def added(
        self,
        loss: Tensor,
        model: keras.Model,
        pull: Pull,
        x: Any,
        batch: tuple[Any, ...],
        values: dict[int, Any],
    ) -> Tensor:
        """Returns Keras' `loss` with its own value, and with the gradient of rehearsal added.

        Args:
            loss: The batch's loss.
            model: The compiled model.
            pull: The pull on its weights.
            x: The batch's inputs.
            batch: Its labels, outputs and sample weights, by which the loss's scale is measured.
            values: Under JAX, the values of the optimizer's variables, by their ids.
        """
        rehearsal = self.of(model, pull)
        loss_scale = self.loss_scale(model.trainable_variables[0])
        predictions = batch[1]
        descriptions = outputs.describe(model, predictions, None)
        holding = None
        if rehearsal:
            holding = rehearsal.holding
            descriptions = rehearsal.described(descriptions)
        batch_size = ops.shape(next(filter(outputs.is_scored, tree.flatten(predictions))))[0]

        term = None
        with _read_from(values):
            step = self._read_step()
            # This comes first, as it reads the step's own forward pass.
            at_head = holding.in_fit(x, batch, step) if holding else None
            with backend.in_step():
                scales = loss_scale.measure(model, descriptions, batch)
            measured = backend.snapshot(loss_scale.state)
            if rehearsal:
                term = rehearsal.term(descriptions, x, batch_size, step, scales)
        addition = None
        if at_head:
            term = _add_terms(term, at_head.rehearsal)
            addition = at_head.addition

        rehearsed = None if term is None else rehearsal
        if values:  # Under JAX, the loss cannot assign variables, so the step does.
            self._leave_note(_Note(rehearsed, measured=measured, addition=addition))
        else:
            if holding and addition:
                holding.remember(addition)
            self._leave_note(_Note(rehearsed))

        if term is None:
            return loss
        term = term * (scales.overall / backend.replicas())
        if at_head:
            term = term + ops.cast(at_head.correction, term.dtype)
        return loss + ops.cast(term - ops.stop_gradient(term), loss.dtype)

    def compute_loop_term(
        self, model: keras.Layer, rehearsal: Rehearsal | None, x: Any, scale: float
    ) -> Tensor:
        """Returns the term that a custom loop adds to its loss, which has this `scale`."""
        batch_size = ops.shape(tree.flatten(x)[0])[0]
        term = None
        if rehearsal:
            step = self._read_step()
            term = rehearsal.term(outputs.describe_graph(model), x, batch_size, step, Scales(scale))
            at_head = rehearsal.holding.in_a_loop(x, step) if rehearsal.holding else None
            if at_head:
                term = _add_terms(term, at_head.rehearsal)
        if term is None:
            self._notes = [_Note(None, scale)]
            return ops.zeros((), "float32")
        self._notes = [_Note(rehearsal, scale)]
        return scale * term

    def balance(self) -> tuple[Tensor, Tensor | None, float | None]:
        """Tells a step what its loss has noted. `step.Balance` describes what it returns."""
        note = self._take_note()
        if note.measured is not None and self._scale:
            self._scale.state.assign(note.measured)
        if note.addition and note.rehearsal and note.rehearsal.holding:
            note.rehearsal.holding.remember(note.addition)
        scale: Tensor = 1.0
        if note.scale:
            scale = note.scale
        elif self._scale:
            scale = self._scale.read()
            self._scale.count_step()
        if note.rehearsal is None:
            return scale, None, None
        return scale, note.rehearsal.pull_share, max(1.0, self._live.anchoring.strength)

    def _read_step(self) -> Tensor:
        return backend.read(internals.step_counter(self._inner))

    def _leave_note(self, note: _Note) -> None:
        """Queues a note from Keras' own loss. It ends any note that a custom loop left."""
        waiting = [earlier for earlier in self._notes if earlier.scale is None]
        self._notes = [*waiting, note][-backend.replicas() :]

    def _take_note(self) -> _Note:
        if not self._notes:  # No loss has rehearsed.
            self._warn_of_no_rehearsal()
            return _Note(None)
        if self._notes[0].scale:  # A custom loop's note serves all of its steps.
            return self._notes[0]
        return self._notes.pop(0)  # Keras' own loss leaves a note for each step.

    def _warn_of_no_rehearsal(self) -> None:
        live = self._live
        could_rehearse = live.anchoring.rehearse and any(
            task.can_be_rehearsed for task in live.tasks
        )
        if could_rehearse and "no rehearsal" not in self._told:
            self._told.add("no rehearsal")
            warn(
                "This loop does not rehearse, so only the pull protects the old tasks. Add "
                "`optimizer.rehearsal_loss(model, x)` to its loss, or to go without, use "
                "AnchoredRule(rehearse=False)."
            )


def _read_from(values: dict[int, Any]) -> contextlib.AbstractContextManager[Any]:
    """Returns a scope in which variables have these `values`, by their ids, if there are any."""
    if not values:
        return contextlib.nullcontext()
    return internals.stateless_scope(internals.scope_values() | values)


def _add_terms(term: Tensor | None, other: Tensor) -> Tensor:
    return other if term is None else term + other
