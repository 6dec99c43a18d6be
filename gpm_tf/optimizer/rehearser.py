"""Brings rehearsal into a training step, at the scale of the user's loss."""

from __future__ import annotations

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

import keras
from keras import ops, tree

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.messages import warn
from gpm_tf.optimizer.divergence import LossScale
from gpm_tf.optimizer.pull import Pull
from gpm_tf.optimizer.rehearsal import Rehearsal
from gpm_tf.optimizer.step import is_sgd
from gpm_tf.recording import outputs

if TYPE_CHECKING:
    from gpm_tf.optimizer.guard import Guard


class Rehearser:
    """The part of a `Guard` that acts on the loss.

    Attributes:
        lent: Under JAX, the values of the optimizer's variables while `fit` computes its loss.
    """

    def __init__(self, guard: Guard, inner: keras.optimizers.Optimizer) -> None:
        self._guard, self._inner = weakref.proxy(guard), inner
        self.lent: dict[int, Any] | None = None
        self._scale: LossScale | None = None
        self._rehearsal: tuple[Any, Rehearsal] | None = None
        # The scale that a custom loop has given, and under JAX the one that this step has measured.
        self._given: float | None = None
        self._measured: Tensor = None
        # What the last term left to the pull, and for how many replicas' steps Keras' loss has one.
        self._pull_share: float | None = None
        self._pending, self._warned = 0, False

    @property
    def rehearsal(self) -> Rehearsal:
        binding = self._guard.binding
        if self._rehearsal is None or self._rehearsal[0] != (binding, binding.version):
            self._pull_share = None
            with backend.outside_trace():
                self._rehearsal = (
                    (binding, binding.version),
                    Rehearsal(binding, is_sgd(self._inner)),
                )
        return self._rehearsal[1]

    def state(self, beside: keras.Variable) -> list[Any]:
        """Makes the variables that a step will read. Returns those that are not the memory's."""
        self._scale, _ = self._scale or LossScale(beside), self.rehearsal
        return [self._scale.state]

    def restart(self) -> None:
        """Forgets the loss's scale, since the next `fit` may have other weights or labels."""
        if self._scale:
            self._scale.restart()

    def _pull(self, model: keras.Layer) -> Pull | None:
        self._guard.before_loss(model)
        layers = self._guard.binding.layers.values()
        anchored = any(m.curvature for one in layers for m in one.memory.matrices.values())
        return self._guard.plan(model.trainable_variables).pull if anchored else None

    def added(
        self, loss: Tensor, model: keras.Model, x: Any, batch: tuple[Any, ...], compiled: bool
    ) -> Tensor:
        """Returns `loss` with the term's gradient, and its own value.

        `batch` is the labels, outputs and sample weights. Only a `compiled` loss can be measured.
        """
        scored = next(filter(outputs.is_scored, tree.flatten(batch[1])), None)
        if scored is None or (backend.stateless and self.lent is None):
            return loss
        if (pull := self._pull(model)) is None:
            return loss
        self.state(model.trainable_variables[0])
        assert self._scale is not None
        found = self.rehearsal.described(model, outputs.describe(model, batch[1], None))
        size = ops.shape(scored)[0]
        lending = internals.stateless_scope(internals.scope_values() | (self.lent or {}))
        with lending if backend.stateless else contextlib.nullcontext():
            step = backend.read(internals.step_counter(self._inner))
            if compiled and internals.loss_function(model) is not None:
                with backend.in_step():
                    self._scale.measure(model, found, batch, step)
            self._measured = backend.read(self._scale.state) if backend.stateless else None
            term, self._pull_share = self.rehearsal.term(model, found, x, size, pull, step)
            term = term * (backend.snapshot(self._scale.state)[0] / backend.replicas())
        self._given, self._pending = None, min(self._pending + 1, backend.replicas())
        return loss + ops.cast(term - ops.stop_gradient(term), loss.dtype)

    def for_loop(self, model: keras.Layer, x: Any, scale: float) -> Tensor:
        """See `GPMOptimizer.rehearsal_loss`."""
        if not isinstance(scale, int | float) or not 0 < scale < float("inf"):
            raise ValueError(f"`scale` must be a number above 0. Received: {scale!r}")
        self._given = float(scale)
        if (pull := self._pull(model)) is None:
            return ops.zeros((), "float32")
        found = outputs.describe(model, model.outputs, None) if internals.nodes_of(model) else []
        step = backend.read(internals.step_counter(self._inner))
        size = ops.shape(tree.flatten(x)[0])[0]
        term, self._pull_share = self.rehearsal.term(model, found, x, size, pull, step)
        return scale * term

    @property
    def restraint(self) -> float | None:
        """If it rehearses, what SGD's gradients are divided by, to bear a high strength."""
        return None if self._pull_share is None else max(1.0, self.rehearsal.strength)

    def stepping(self) -> Any:
        """Returns what the pull's weight is multiplied by, in the step that is being made."""
        rehearses, self._pending = self._given or self._pending, max(0, self._pending - 1)
        if not rehearses:
            self._pull_share = self._measured = None
        if not rehearses and not self._warned and self.rehearsal.wanted:
            self._warned = True
            warn(
                "This loop does not rehearse, so only the pull protects the old tasks. Add "
                "`optimizer.rehearsal_loss(model, x)` to its loss, or to go without, use "
                "AnchoredRule(rehearse=False)."
            )
        if self._measured is not None and self._scale:
            self._scale.state.assign(self._measured)
            self._measured = None
        scale = self._given or (self._scale.read() if self._scale else 1.0)
        return scale * (self._pull_share or 1.0)
