"""Finds the uses of an optimizer that would lose protection or learning without a word."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import to_numpy
from gpm_tf.memory import ProjectionMemory, memory_of, variable_key
from gpm_tf.memory.records import keys_of, listed, warn
from gpm_tf.optimizer.step import members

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
            "The inner optimizer is a GPMOptimizer already. To go on with its memory, use "
            "GPMOptimizer(new_inner, memory=old_optimizer.memory)."
        )
    return inner


def check_model(memory: ProjectionMemory, variables: Sequence[Any], model: keras.Layer) -> None:
    """Checks that an optimizer with this memory and these variables is the one for `model`."""
    weights, trained = set(map(variable_key, model.weights)), set(map(variable_key, variables))
    ours, compiled_with = trained | keys_of(memory.binding.layers(model)), memory_of(model)
    if compiled_with is memory or not weights or weights & trained:
        return
    if not weights & ours and (ours or compiled_with is not None):
        raise ValueError(
            f"This optimizer was not made for model '{model.name}': it trains none of its "
            "weights. Use the optimizer that the model was compiled with."
        )
    if getattr(model, "optimizer", None) is not None:
        warn(
            f"Model '{model.name}' is compiled with another optimizer. Compile it with this "
            "one before the next `fit`, or nothing is protected."
        )


def check_known(inner: keras.optimizers.Optimizer, variables: Sequence[Any]) -> None:
    """Refuses variables that the optimizer was not built for, with a fix that keeps the memory."""
    known = {variable_key(v) for one in members(inner) for v in internals.built_variables(one)}
    unknown = [v for v in variables if variable_key(v) not in known]
    if known and (names := [getattr(v, "path", v.name) for v in unknown if v.trainable]):
        raise ValueError(
            f"Unknown variable {listed(names, 3)}: this optimizer was built before the model had "
            "it. Make a new one that keeps the memory, with "
            "GPMOptimizer(new_inner, memory=old_optimizer.memory)."
        )


def rate_of(inner: keras.optimizers.Optimizer) -> float | None:
    """Returns the learning rate, if it is one number."""
    rate = None if len(members(inner)) > 1 else getattr(inner, "learning_rate", None)
    return float(to_numpy(rate)) if isinstance(rate, keras.Variable) else None


def check_rate(inner: keras.optimizers.Optimizer, first: float | None) -> None:
    """Warns if an earlier task has used up the learning rate."""
    for one in members(inner):
        steps, schedule = int(to_numpy(one.iterations)), internals.schedule_of(one)
        if schedule is not None:
            highest = max(float(schedule(int(step))) for step in np.linspace(0, steps, 9))
            rate = max(float(schedule(steps + ahead)) for ahead in (0, 1, 1 + steps // 4))
        else:
            now = rate_of(one)
            highest, rate = first or 0.0, np.inf if now is None else now
        if steps and rate <= SPENT * highest:
            warn(
                f"The learning rate has fallen to {rate:.2g} over the earlier tasks, so this one "
                "will learn next to nothing. Start it anew with "
                "GPMOptimizer(new_inner, memory=old_optimizer.memory)."
            )
