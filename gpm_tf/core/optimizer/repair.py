"""Distils a model back to the answers of its tasks, after a later task has been forgotten."""

from __future__ import annotations

import dataclasses
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.sites import is_pruned
from gpm_tf.core.anchored.rehearsal import Rehearsal
from gpm_tf.core.anchored.scale import Scales
from gpm_tf.core.anchored.tasks import Tasks, stand_ins_of
from gpm_tf.core.backend import backend
from gpm_tf.core.memory.checking import Checker
from gpm_tf.core.optimizer import checks
from gpm_tf.core.optimizer.guard import Guard

# A repair takes this many Adam steps on rehearsal alone. It was set on made-up tables and digits.
STEPS = 1024
# Each step rehearses this many rows. A costly model rehearses only a share of them.
BATCH_SIZE = 128
# The learning rate starts at this share of the weights' root mean square, and decays to 0.
RATE = 0.3
# The result is kept if the held-out stand-ins' change falls below this share of what it was.
CLEARLY_BETTER = 0.8


class _Student(keras.Model):
    """Lets `fit` run a repair. Its inputs are step numbers, and its only loss is rehearsal."""

    def __init__(self, rehearsal: Rehearsal) -> None:
        super().__init__(name="repair", autocast=False)
        self.model = rehearsal.model
        self.buffers_of_rehearsal = list(rehearsal.variables)
        self.term = rehearsal.term

    def call(self, steps: Any) -> Any:
        self.add_loss(self.term([], None, BATCH_SIZE, steps[0], Scales()))
        return steps


def repair(guard: Guard, model: keras.Model) -> None:
    """Trains the model on rehearsal alone, if a task awaits repair.

    The held-out stand-ins judge the result, so it is tried only if the check can be trusted. A
    head with rows of features needs no repair, as each `fit` fits it to them anew.
    """
    live = guard.live
    if not any(task.awaits_repair for task in live.tasks):
        return
    guard.catch_up()
    rehearsal = guard.rehearsal(model)
    checker = Checker(live, model)
    if rehearsal and _is_repairable(rehearsal, live.tasks) and not checker.check().doubts:
        _try_training(guard, model, rehearsal, checker)
    tasks = tuple(dataclasses.replace(task, awaits_repair=False) for task in live.tasks)
    live.commit(live.layers, tasks, live.roots)


def _is_repairable(rehearsal: Rehearsal, tasks: Tasks) -> bool:
    """Whether all tasks are rehearsed, on stand-ins that have scores, and not at the head."""
    has_scores = all(stand_ins.scores for stand_ins in stand_ins_of(tasks))
    return has_scores and not rehearsal.obstacles and not rehearsal.holding


def _try_training(guard: Guard, model: keras.Model, rehearsal: Rehearsal, checker: Checker) -> None:
    """Trains on rehearsal, and takes that back unless the forgetting is clearly less."""
    forgetting_before = checker.forgetting() or 0.0
    weights = model.trainable_weights
    before = [backend.to_numpy(weight).copy() for weight in weights]
    guard.plan(weights).guard(lambda: _train(rehearsal, before), weights)
    for weight, value in zip(weights, before, strict=True):
        if is_pruned(value):
            weight.assign(backend.to_numpy(weight) * (value != 0))
    if (checker.forgetting() or 0) < CLEARLY_BETTER * forgetting_before:
        return
    for weight, value in zip(weights, before, strict=True):
        weight.assign(value)


def _train(rehearsal: Rehearsal, weights: list[np.ndarray]) -> None:
    size = float(np.sqrt(np.mean([np.mean(np.square(weight)) for weight in weights])))
    rate = keras.optimizers.schedules.CosineDecay(RATE * size, STEPS)
    with backend.scope_of(rehearsal.model.weights[0]):
        student = _Student(rehearsal)
        student.compile(keras.optimizers.Adam(rate), jit_compile=rehearsal.model.jit_compile)
        replicas = backend.replicas()
    steps = np.repeat(np.arange(STEPS, dtype="int32"), replicas)
    token = checks.GUARDED.set(True)
    try:
        student.fit(steps, batch_size=replicas, shuffle=False, verbose=0)
    finally:
        checks.GUARDED.reset(token)
