"""Finds the uses of an optimizer that would lose protection or learning without a word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.adapters.layers import SKIPPED
from gpm_tf.backend import backend, internals
from gpm_tf.memory.binding import Binding
from gpm_tf.memory.records import keys_of
from gpm_tf.memory.slots import Slot
from gpm_tf.messages import listed, named, warn
from gpm_tf.optimizer.step import members
from gpm_tf.projection_memory import ProjectionMemory

# A learning rate that has fallen below this share of its highest is too low for a new task.
SPENT = 2e-3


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
    binding: Binding, variables: Sequence[Any], model: keras.Layer, compiled_with: Binding | None
) -> None:
    """Checks that an optimizer with this memory and these variables is the one for `model`."""
    weights, trained = set(map(backend.key, model.weights)), set(map(backend.key, variables))
    if binding.waiting or compiled_with is binding or not weights or weights & trained:
        return
    ours = trained | keys_of(binding.layers)
    if not weights & ours and (ours or compiled_with is not None):
        raise ValueError(
            f"This optimizer was not made for model '{model.name}': it trains none of its "
            "weights. Use the optimizer that the model was compiled with."
        )


def check_copies(slots: Sequence[Slot]) -> None:
    """Warns, once, of layers that were given protected weights without their memory."""
    if copies := [slot for slot in slots if slot.copied]:
        for slot in copies:
            slot.copied = False
        warn(
            f"{listed([slot.layer.name for slot in copies], 3)} hold copies of protected weights, "
            "but `set_weights` does not bring their memory. Call `memory.attach(model)` with the "
            "original's memory, or copy the model with `copy.deepcopy` or a .keras file. Ignore "
            "this if the copies are meant to learn freely."
        )


def check_coverage(binding: Binding, variables: Sequence[Any], model: keras.Layer | None) -> None:
    """Notices training that the memory was meant to protect, and would not."""
    layers, keys = binding.layers, set(map(backend.key, variables))
    others = set() if model is None else set(map(backend.key, model.weights))
    if layers and keys_of(layers).isdisjoint(keys | others):
        if model is not None:
            raise ValueError(
                f"The memory belongs to another model: it covers no weight of '{model.name}'. To "
                "move it to a copy of its model, call `memory.attach(model)`."
            )
        warn("The memory covers none of the variables being trained. Is it another model's?")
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
    if binding.rule.needs_errors and matrices and not any(m.curvature for m in matrices):
        warn(
            "The memory was recorded under another rule, which goes on protecting those tasks: the "
            "anchored rule starts with the next update. To anchor them, record their data into "
            'ProjectionMemory(rule="anchored").'
        )
    if binding.unrecorded:
        binding.unrecorded = False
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


def rate_of(inner: keras.optimizers.Optimizer) -> float | None:
    """Returns the learning rate, if it is one number."""
    rate = None if len(members(inner)) > 1 else getattr(inner, "learning_rate", None)
    return float(backend.to_numpy(rate)) if isinstance(rate, keras.Variable) else None


def check_rate(inner: keras.optimizers.Optimizer, first: float | None) -> None:
    """Warns if an earlier task has used up the learning rate."""
    for one in members(inner):
        steps, schedule = int(backend.to_numpy(one.iterations)), internals.schedule_of(one)
        if schedule is not None:
            highest = max(float(schedule(int(step))) for step in np.linspace(0, steps, 9))
            rate = max(float(schedule(steps + ahead)) for ahead in (0, 1, 1 + steps // 4))
        else:
            now = rate_of(one)
            highest, rate = first or 0.0, np.inf if now is None else now
        if steps and rate <= SPENT * highest:
            warn(
                f"The learning rate has fallen to {rate:.2g} over the earlier tasks, so this one "
                "will learn next to nothing. Compile with a new GPMOptimizer and a new inner one."
            )
