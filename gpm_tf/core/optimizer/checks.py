"""Finds the uses of an optimizer that would lose protection without a word."""

from __future__ import annotations

import contextvars
import weakref
from collections.abc import Sequence
from typing import Any

import keras

from gpm_tf.core.adapters import vocabularies
from gpm_tf.core.adapters.layers import SKIPPED
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.slots import Slot
from gpm_tf.core.memory.state import Layers, weight_keys
from gpm_tf.core.messages import join_names, name_variables, warn
from gpm_tf.core.optimizer.step import list_optimizers
from gpm_tf.core.projection_memory import ProjectionMemory

# Whether the optimizer that is stepping is within a GPMOptimizer.
GUARDED = contextvars.ContextVar("guarded", default=False)
# For each plain optimizer, the state of the slots when it was checked, or `None` after a warning.
_CHECKED: weakref.WeakKeyDictionary[Any, int | None] = weakref.WeakKeyDictionary()


def resolve_inner(inner: Any) -> keras.optimizers.Optimizer:
    """Returns the optimizer that the user has given or named, if it can be wrapped."""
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
    weights = set(map(backend.key, model.weights))
    trained = set(map(backend.key, variables))
    if live.waiting or compiled_with is live or not weights or weights & trained:
        return
    known = trained | weight_keys(live.layers)
    if weights.isdisjoint(known) and (known or compiled_with is not None):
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
    _CHECKED[optimizer] = Slot.changes
    if names:
        _CHECKED[optimizer] = None
        warn(
            f"A plain {type(optimizer).__name__} is training "
            f"{join_names(names, 3)}, which a memory "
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
            f"{join_names([slot.layer.name for slot in copies], 3)} "
            f"hold copies of protected weights, "
            "but `set_weights` does not bring their memory. Call `memory.attach(model)` with the "
            "original's memory, or copy the model with `copy.deepcopy` or a .keras file. Ignore "
            "this if the copies are meant to learn freely."
        )


def check_coverage(live: LiveMemory, variables: Sequence[Any], model: keras.Layer | None) -> None:
    """Notices training that the memory was meant to protect, and would not."""
    trained = set(map(backend.key, variables))
    _check_same_model(live.layers, trained, model)
    if model is not None and live.tasks:
        vocabularies.check_order(model, live.tasks[-1].vocabularies)
    _warn_of_skipped_weights(live.layers, trained)
    _warn_of_changed_rule(live)
    if live.unrecorded:
        live.clear_unrecorded()
        warn(
            "These weights were saved during a `fit`, before its task was recorded, so that task "
            "is not protected. Call `update_memory` on its data before training on another. Ignore "
            "this if you are going on with the same task."
        )


def _check_same_model(layers: Layers, trained: set[int], model: keras.Layer | None) -> None:
    """Notices a memory that has no weight in common with the model, or with what is `trained`."""
    recorded = weight_keys(layers)
    if not layers or recorded & trained:
        return
    if model is None:
        warn("The memory covers none of the variables being trained. Is it another model's?")
    elif recorded.isdisjoint(map(backend.key, model.weights)):
        raise ValueError(
            f"The memory belongs to another model: it covers no weight of '{model.name}'. To "
            "move it to a copy of its model, call `memory.attach(model)`."
        )


def _warn_of_skipped_weights(layers: Layers, trained: set[int]) -> None:
    skipped = []
    for bound in layers.values():
        weights = internals.own_weights(bound.layer)
        for key, treatment in bound.treatment().items():
            if treatment == ("free", SKIPPED) and backend.key(weights[key]) in trained:
                skipped.append(weights[key])
    if skipped:
        warn(
            f'{name_variables(skipped)} are being trained, but `include="trainable"` did not '
            "record them: they were frozen then. Freeze them again, or record the old data once "
            "more."
        )


def _warn_of_changed_rule(live: LiveMemory) -> None:
    curvatures = [
        matrix.curvature
        for bound in live.layers.values()
        for site, matrix in bound.sites()
        if not site.quantized
    ]
    if live.rule.needs_errors and curvatures and not any(curvatures):
        warn(
            "The memory was recorded under another rule, which goes on protecting those tasks: the "
            "anchored rule starts with the next update. To anchor them, record their data into "
            'ProjectionMemory(rule="anchored").'
        )


def check_known(inner: keras.optimizers.Optimizer, variables: Sequence[Any]) -> None:
    """Refuses variables that the optimizer was not built for, with a fix that keeps the memory."""
    known = {
        backend.key(variable)
        for member in list_optimizers(inner)
        for variable in internals.built_variables(member)
    }
    unknown = [
        variable
        for variable in variables
        if backend.key(variable) not in known and variable.trainable
    ]
    if known and unknown:
        raise ValueError(
            f"Unknown variable {name_variables(unknown)}: this optimizer "
            f"was built before the model had it. "
            "Compile with a new GPMOptimizer, which finds the memory in the model."
        )
