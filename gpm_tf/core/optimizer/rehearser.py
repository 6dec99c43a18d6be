"""Brings rehearsal into an optimizer's steps, at the scale of the user's loss."""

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
from gpm_tf.core.messages import listed, warn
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
    """One optimizer's buffers, for one shape of its memory, and what its losses tell its steps.

    Args:
        live: The memory.
        inner: The wrapped optimizer.
        told: The warnings that the optimizer gives only once, and has given.
    """

    def __init__(self, live: LiveMemory, inner: keras.optimizers.Optimizer, told: set[str]) -> None:
        self._live, self._inner, self._told = live, inner, told
        self._rehearsals: dict[Hashable, Rehearsal] = {}
        self._scale: LossScale | None = None
        # A note for each replica whose loss waits for its step. A custom loop's note stays, since
        # its loss and its step may be traced apart.
        self._notes: list[_Note] = []

    def loss_scale(self, beside: keras.Variable) -> LossScale:
        self._scale = self._scale or LossScale(beside)
        return self._scale

    def of(self, model: keras.Layer, pull: Pull) -> Rehearsal | None:
        """Returns what a model rehearses, if the rule does. `pull` is that on its weights."""
        live = self._live
        key = id(model), pull
        if not live.anchoring.rehearse:
            return None
        if key not in self._rehearsals:
            with backend.outside_trace():
                layers = named_layers(live.layers, model)
                new = Rehearsal(model, live.tasks, layers, pull.anchors, pull.example_cost)
                self.fill(new)
            self._rehearsals[key] = new
        self._tell_obstacles(self._rehearsals[key])
        return self._rehearsals[key]

    def _tell_obstacles(self, rehearsal: Rehearsal) -> None:
        names = collections.defaultdict[str, list[str]](list)
        for task in self._live.tasks:
            if task.name in rehearsal.obstacles and task.fingerprint not in self._live.told:
                self._live.told.add(task.fingerprint)
                names[rehearsal.obstacles[task.name]].append(repr(task.name))
        for obstacle, tasks in names.items():
            warn(
                f"Task {listed(tasks)} is not rehearsed, and only the pull protects it: {obstacle}."
            )

    def fill(self, *rehearsals: Rehearsal) -> None:
        """Gives these, or by default all, the memory's present tasks."""
        sgd = bool(sgd_members(self._inner))
        for rehearsal in rehearsals or self._rehearsals.values():
            rehearsal.fill(self._live.tasks, self._live.anchoring, sgd)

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
            pull: That on its weights.
            x: The batch's inputs.
            batch: Its labels, outputs and sample weights, by which the loss's scale is measured.
            values: Under JAX, those of the optimizer's variables, by their ids.
        """
        rehearsal, scale = self.of(model, pull), self.loss_scale(model.trainable_variables[0])
        holding = rehearsal.holding if rehearsal else None
        found = outputs.describe(model, batch[1], None)
        found = rehearsal.described(found) if rehearsal else found
        size = ops.shape(next(filter(outputs.is_scored, tree.flatten(batch[1]))))[0]
        scope = internals.stateless_scope(internals.scope_values() | values)
        with scope if values else contextlib.nullcontext():
            step = backend.read(internals.step_counter(self._inner))
            # This comes first, as it reads the step's own forward pass.
            at_head = holding.in_fit(x, batch, step) if holding else None
            with backend.in_step():
                scales = scale.measure(model, found, batch, step)
            measured = backend.snapshot(scale.state)
            term = rehearsal.term(found, x, size, step, scales) if rehearsal else None
        if at_head:
            term = at_head.rehearsal if term is None else term + at_head.rehearsal
        note = _Note(None if term is None else rehearsal)
        addition = at_head.addition if at_head else None
        if values:
            note = dataclasses.replace(note, measured=measured, addition=addition)
        elif holding and addition:
            holding.remember(addition)
        waiting = [one for one in self._notes if one.scale is None]
        self._notes = [*waiting, note][-backend.replicas() :]
        if term is None:
            return loss
        term = term * (scales.overall / backend.replicas())
        if at_head:
            term += ops.cast(at_head.correction, term.dtype)
        return loss + ops.cast(term - ops.stop_gradient(term), loss.dtype)

    def for_loop(
        self, model: keras.Layer, rehearsal: Rehearsal | None, x: Any, scale: float
    ) -> Tensor:
        """Returns the term that a custom loop adds to its loss, which has this `scale`."""
        term, size = None, ops.shape(tree.flatten(x)[0])[0]
        if rehearsal:
            step = backend.read(internals.step_counter(self._inner))
            term = rehearsal.term(outputs.of_graph(model), x, size, step, Scales(scale))
            if rehearsal.holding and (at_head := rehearsal.holding.in_a_loop(x, step)):
                term = at_head.rehearsal if term is None else term + at_head.rehearsal
        self._notes = [_Note(None if term is None else rehearsal, scale)]
        return ops.zeros((), "float32") if term is None else scale * term

    def balance(self) -> tuple[Tensor, Tensor | None, float | None]:
        """See `step.Balance`."""
        notes, live = self._notes, self._live
        has_stand_ins = live.anchoring.rehearse and any(t.can_be_rehearsed for t in live.tasks)
        if has_stand_ins and not notes and "no rehearsal" not in self._told:
            self._told.add("no rehearsal")
            warn(
                "This loop does not rehearse, so only the pull protects the old tasks. Add "
                "`optimizer.rehearsal_loss(model, x)` to its loss, or to go without, use "
                "AnchoredRule(rehearse=False)."
            )
        note = _Note(None) if not notes else notes[0] if notes[0].scale else notes.pop(0)
        if note.measured is not None and self._scale:
            self._scale.state.assign(note.measured)
        if note.addition and note.rehearsal and note.rehearsal.holding:
            note.rehearsal.holding.remember(note.addition)
        scale = note.scale or (self._scale.read() if self._scale else 1.0)
        if note.rehearsal is None:
            return scale, None, None
        return scale, note.rehearsal.pull_share, max(1.0, live.anchoring.strength)
