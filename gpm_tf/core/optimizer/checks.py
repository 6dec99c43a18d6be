"""Finds the uses of an optimizer that would lose protection or learning without a word."""

from __future__ import annotations

import contextlib
import contextvars
import weakref
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters import vocabularies
from gpm_tf.core.adapters.layers import SKIPPED, weighted_layers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.reports import UpdateReport
from gpm_tf.core.memory.slots import Slot
from gpm_tf.core.memory.state import Layers, keys_of
from gpm_tf.core.messages import listed, named, warn
from gpm_tf.core.optimizer.step import members
from gpm_tf.core.projection_memory import ProjectionMemory
from gpm_tf.core.recording.batches import Batches, Data, can_be_looked_at, is_stream, size_of
from gpm_tf.core.recording.capture import Capture
from gpm_tf.core.recording.sums import rows_of
from gpm_tf.core.subspace import Subspace

# Whether the optimizer that is stepping is within a GPMOptimizer.
GUARDED = contextvars.ContextVar("guarded", default=False)
# For each plain optimizer, the state of the slots when it was checked, or `None` after a warning.
_CHECKED: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def checked_inner(inner: Any) -> keras.optimizers.Optimizer:
    if isinstance(inner, str):
        inner = keras.optimizers.get(inner)
    if not isinstance(inner, keras.optimizers.Optimizer):
        raise TypeError(
            "`inner_optimizer` must be a Keras optimizer, such as keras.optimizers.SGD(0.01). "
            f"Received: {inner!r}"
        )
    if isinstance(inner, keras.optimizers.LossScaleOptimizer):
        raise ValueError(
            "A LossScaleOptimizer inside GPMOptimizer would stop learning after an overflow. Put "
            "it outside: LossScaleOptimizer(GPMOptimizer(...)). `compile` does that by itself."
        )
    if isinstance(getattr(inner, "memory", None), ProjectionMemory):
        raise ValueError(
            "The inner optimizer is a GPMOptimizer already. Wrap a plain Keras optimizer."
        )
    return inner


def check_model(
    live: LiveMemory, variables: Sequence[Any], model: keras.Layer, compiled_with: LiveMemory | None
) -> None:
    """Checks that an optimizer with this memory and these variables is the one for `model`."""
    weights, trained = set(map(backend.key, model.weights)), set(map(backend.key, variables))
    if live.waiting or compiled_with is live or not weights or weights & trained:
        return
    ours = trained | keys_of(live.layers)
    if not weights & ours and (ours or compiled_with is not None):
        raise ValueError(
            f"This optimizer was not made for model '{model.name}': it trains none of its "
            "weights. Use the optimizer that the model was compiled with."
        )


@backend.untraced
def check_plain(optimizer: Any, variables: Sequence[Any]) -> None:
    """Warns, once, of an optimizer that trains protected weights outside a `GPMOptimizer`."""
    if GUARDED.get() or _CHECKED.get(optimizer, 0) in (None, Slot.changes):
        return
    names = [slot.layer.name for slot in Slot.owning(variables) if slot.protects]
    _CHECKED[optimizer] = None if names else Slot.changes
    if names:
        warn(
            f"A plain {type(optimizer).__name__} is training {listed(names, 3)}, which a memory "
            "protects, so the recorded tasks will be forgotten. To keep them, compile with "
            "gpm_tf.GPMOptimizer(optimizer). To let them go, call "
            "`gpm_tf.ProjectionMemory().attach(model)`."
        )


def check_copies(slots: Sequence[Slot]) -> None:
    """Warns, once, of layers that were given protected weights without their memory."""
    if copies := [slot for slot in slots if slot.copied]:
        for slot in copies:
            slot.clear_copied()
        warn(
            f"{listed([slot.layer.name for slot in copies], 3)} hold copies of protected weights, "
            "but `set_weights` does not bring their memory. Call `memory.attach(model)` with the "
            "original's memory, or copy the model with `copy.deepcopy` or a .keras file. Ignore "
            "this if the copies are meant to learn freely."
        )


def check_coverage(live: LiveMemory, variables: Sequence[Any], model: keras.Layer | None) -> None:
    """Notices training that the memory was meant to protect, and would not."""
    layers, keys = live.layers, set(map(backend.key, variables))
    others = set() if model is None else set(map(backend.key, model.weights))
    if layers and keys_of(layers).isdisjoint(keys | others):
        if model is not None:
            raise ValueError(
                f"The memory belongs to another model: it covers no weight of '{model.name}'. To "
                "move it to a copy of its model, call `memory.attach(model)`."
            )
        warn("The memory covers none of the variables being trained. Is it another model's?")
    if model is not None and live.tasks:
        vocabularies.check_order(model, live.tasks[-1].vocabularies)
    skipped = [
        weights[key]
        for bound in layers.values()
        for weights in [internals.own_weights(bound.layer)]
        for key, treatment in bound.treatment().items()
        if treatment == ("free", SKIPPED) and backend.key(weights[key]) in keys
    ]
    if skipped:
        warn(
            f'{named(skipped)} are being trained, but `include="trainable"` did not record them: '
            "they were frozen then. Freeze them again, or record the old data once more."
        )
    matrices = [m for b in layers.values() for site, m in b.sites() if not site.quantized]
    if live.rule.needs_errors and matrices and not any(m.curvature for m in matrices):
        warn(
            "The memory was recorded under another rule, which goes on protecting those tasks: the "
            "anchored rule starts with the next update. To anchor them, record their data into "
            'ProjectionMemory(rule="anchored").'
        )
    if live.unrecorded:
        live.clear_unrecorded()
        warn(
            "These weights were saved during a `fit`, before its task was recorded, so that task "
            "is not protected. Call `update_memory` on its data before training on another. Ignore "
            "this if you are going on with the same task."
        )


def check_known(inner: keras.optimizers.Optimizer, variables: Sequence[Any]) -> None:
    """Refuses variables that the optimizer was not built for, with a fix that keeps the memory."""
    known = {backend.key(v) for one in members(inner) for v in internals.built_variables(one)}
    unknown = [v for v in variables if backend.key(v) not in known and v.trainable]
    if known and unknown:
        raise ValueError(
            f"Unknown variable {named(unknown)}: this optimizer was built before the model had it. "
            "Compile with a new GPMOptimizer, which finds the memory in the model."
        )


# Learning counts as blocked if every matrix has the first share of its inputs' variance in the
# memory, and the loss has fallen by less than the second. The first alone does not tell: turned
# digits are learned well at 0.92, and more of the same digits not at all at 0.95.
INSIDE, LEAST_FALL = 0.75, 0.25
# So many examples are looked at, and so many rows of each matrix's inputs.
EXAMPLES, ROWS = 128, 512


def labelled_batch(
    model: keras.Model, x: Data, y: Any, size: int = EXAMPLES
) -> tuple[Any, Any] | None:
    """Returns the first inputs and labels of what `fit` was given, if they can be had.

    A stream that may be read only once is not looked at, since `fit` would then miss a batch.
    """
    if not can_be_looked_at(x) or internals.loss_function(model) is None:
        return None
    with contextlib.suppress(TypeError, ValueError, StopIteration):  # `fit` knows more kinds.
        inputs, labels = next(Batches(model, x, steps=1, largest=size).labelled())
        if not is_stream(x) and y is not None:
            labels = _first_labels(y, size_of(inputs))
        return None if labels is None else (inputs, labels)
    return None


class Room:
    """What the memory leaves to one `fit`, judged on its first batch.

    Args:
        model: The model, before the `fit`.
        layers: Its memory.
        x: As `fit` takes it.
        y: Likewise.

    Attributes:
        has_batch: Whether the data had a batch to judge by.
    """

    def __init__(self, model: keras.Model, layers: Layers, x: Data, y: Any) -> None:
        self._model, self._inside, self._before = model, 0.0, 0.0
        bases = _hard_bases(model, layers)
        batch = labelled_batch(model, x, y) if bases else None
        self.has_batch = batch is not None
        if batch is not None:
            self._x, self._y = batch
            with contextlib.suppress(TypeError, ValueError):  # `fit` has its own errors.
                if (inside := _least_inside(model, bases, self._x)) >= INSIDE:
                    self._inside, self._before = inside, self._loss()

    def warn_if_blocked(self) -> bool:
        """Call it after the `fit`. Returns whether it warned."""
        if self._before <= 0 or (after := self._loss()) < (1 - LEAST_FALL) * self._before:
            return False
        warn(
            f"GPM blocks most of this task's learning: its loss went from {self._before:.3g} to "
            f"{after:.3g}, and in every layer {self._inside:.0%} or more of what varies in its "
            "inputs lies in the memory. For tasks with inputs so alike, record the old ones with "
            'GPMOptimizer(optimizer, rule="anchored"), which lets such weights move.'
        )
        return True

    def _loss(self) -> float:
        with backend.in_step(), keras.StatelessScope():
            outputs = self._model(self._x, training=False)
            return float(
                keras.ops.mean(internals.copy_of_loss(self._model)(self._y, outputs, None))
            )


# A default threshold leaves 3% of an old task's variance free. With under twice that, more of the
# same digits are not learned at all.
LEAST_ROOM = 0.06
# Inputs with less room were recorded before, or meet a full memory, which has its own warning.
ROUNDING = 1e-4


def is_all_projected(model: keras.Layer, layers: Layers) -> bool:
    """Whether every weight that trains can change only outside a basis."""
    return bool(_hard_bases(model, layers))


def warn_if_there_was_no_room(report: UpdateReport) -> bool:
    """Judges, by its update, a task whose loss no `Room` has seen. Returns whether it warned."""
    room = max((matrix.room for matrix in report.matrices), default=1.0)
    is_blocked = ROUNDING < room < LEAST_ROOM
    if is_blocked:
        warn(
            f"GPM has left this task next to no room to be learned: in every layer {1 - room:.0%} "
            "or more of what varies in its inputs lay in the memory already. For tasks with inputs "
            'so alike, record the old ones with GPMOptimizer(optimizer, rule="anchored"), which '
            "lets such weights move."
        )
    return is_blocked


def _hard_bases(model: keras.Model, layers: Layers) -> dict[tuple[int, str], Subspace]:
    """Returns the basis of each matrix that trains, or none unless all are projected in full."""
    training, bases = set(map(id, model.trainable_weights)), {}
    for layer in weighted_layers(model):
        own = {k for k, weight in internals.own_weights(layer).items() if id(weight) in training}
        bound = layers.get(id(layer))
        if own and (bound is None or any(bound.treatment()[key][0] == "free" for key in own)):
            return {}  # A free weight, such as a new head, learns whatever the others do.
        for site, matrix in bound.sites() if bound and own else ():
            if matrix.curvature or matrix.outputs or matrix.subspace.importance is not None:
                return {}
            bases[id(layer), site.name] = matrix.subspace
    return bases


def _first_labels(y: Any, count: int) -> Any:
    if isinstance(y, list) and not hasattr(y[0], "shape"):
        y = np.asarray(y)
    return keras.tree.map_structure(lambda one: np.asarray(one[:count]), y)


def _least_inside(model: keras.Model, bases: dict[tuple[int, str], Subspace], batch: Any) -> float:
    capture = Capture(model, {key for key, _ in bases})
    with capture.hooks():
        calls = capture.calls(batch, capture.run(batch))
    found = (
        (bases.get((id(layer), n)), r) for layer, call in calls for n, r in rows_of(layer, call)
    )
    return min((_inside(basis, rows) for basis, rows in found if basis), default=0.0)


def _inside(subspace: Subspace, rows: Any) -> float:
    if subspace.lookup:
        return float(subspace.basis[0][np.ravel(rows).astype(int)].mean()) if rows.size else 0.0
    rows = rows.reshape(-1, *rows.shape[-2:])[:, :: 1 + rows.shape[-2] // ROWS]
    rows = rows - rows.mean(axis=1, keepdims=True)
    whole = np.square(rows).sum()
    return (
        float(np.square(rows @ subspace.basis[:, : rows.shape[2]]).sum() / whole) if whole else 0.0
    )
