"""The epoch loop that every method shares."""

from __future__ import annotations

import copy
import dataclasses
import math
import numbers
from collections.abc import Callable
from typing import Any

import keras
import numpy as np

from gpm_tf.benchmarks import Task
from gpm_tf.training.cluster import Cluster
from gpm_tf.training.loop import Loop
from gpm_tf.training.schedules import Constant, Schedule
from gpm_tf.training.scoring import Score
from gpm_tf.training.step import Step

# TensorFlow keeps each program that XLA compiled, about 4 MB a task, until the process ends.
MAX_XLA_TASKS = 25


class DivergedError(RuntimeError):
    """The loss is no longer a number."""


class Journal:
    """Where a trainer reports and saves its progress. This one keeps nothing.

    A method may call `fit` several times in a task; `fit` counts those calls from 0.
    """

    def restore(self, fit: int) -> dict[str, Any] | None:
        """Returns the last state that was saved for this fit."""
        return None

    def save(self, fit: int, state: dict[str, Any]) -> None:
        """Takes the state after an epoch: arrays and JSON values, in lists and dicts."""

    def progress(self, share: float) -> None:
        """Takes the share of the fit's epochs that is done."""

    def epoch(self, loss: float, validation: Score, rate: float) -> None:
        """Takes an epoch's outcome, before it is saved."""


@dataclasses.dataclass
class Trainer:
    """How to train on one task.

    Args:
        epochs: The most passes over a task's training set.
        batch_size: Examples per step, over all replicas together.
        learning_rate: The rate that each task starts with.
        optimizer: Makes a Keras optimizer from `learning_rate=`. Each task gets a new one.
        schedule: How the rate changes within a task.
        evaluation_batch_size: Examples per batch when scoring.
        mixed_precision: Whether to compute in float16, with float32 weights and projection.
        xla: Whether to compile steps with XLA; by default where the architecture gains from it on
            this device, in a run of up to `MAX_XLA_TASKS` tasks. Several replicas never do.
        table_steps: The fewest steps in an epoch on a table. A smaller one is passed over again.
    """

    epochs: int = 5
    batch_size: int = 64
    learning_rate: float = 0.01
    optimizer: Callable[..., keras.optimizers.Optimizer] = keras.optimizers.SGD
    schedule: Schedule = dataclasses.field(default_factory=Constant)
    evaluation_batch_size: int = 64
    mixed_precision: bool = False
    xla: bool | None = None
    table_steps: int = 1

    def __post_init__(self) -> None:
        for name in ("epochs", "batch_size", "evaluation_batch_size", "table_steps"):
            value = getattr(self, name)
            if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < 1:
                raise ValueError(f"`{name}` must be a whole number above 0. Received: {value!r}")
        if not isinstance(self.learning_rate, int | float) or not self.learning_rate > 0:
            raise ValueError(f"`learning_rate` must be above 0. Received: {self.learning_rate!r}")
        self.learning_rate = float(self.learning_rate)
        if isinstance(self.schedule, type):
            self.schedule = self.schedule()
        if not isinstance(self.schedule, Schedule):
            raise ValueError(
                f"`schedule` must be one such as Plateau(). Received: {self.schedule!r}"
            )
        if not callable(self.optimizer):
            raise ValueError(
                "`optimizer` must be a class such as keras.optimizers.Adam, without parentheses, "
                f"as each task needs a new one. Received: {self.optimizer!r}"
            )
        self.cluster, self.seed = Cluster(), 0
        self._journal, self._fits, self._small = Journal(), 0, False

    def for_task(
        self, cluster: Cluster, seed: int, journal: Journal, prefers_xla: bool, tasks: int = 1
    ) -> Trainer:
        """Returns a copy that is tied to one task of a run of `tasks`."""
        bound = copy.copy(self)
        bound.cluster, bound.seed, bound._journal, bound._fits = cluster, seed, journal, 0
        bound.xla = prefers_xla and tasks <= MAX_XLA_TASKS if self.xla is None else self.xla
        bound._small = prefers_xla
        return bound

    def new_optimizer(self) -> keras.optimizers.Optimizer:
        return self.optimizer(learning_rate=self.learning_rate)

    def random(self, task: Task, *stream: int) -> np.random.RandomState:
        """Returns a generator that depends on the run's seed, the task and `stream` alone."""
        return np.random.RandomState([self.seed, task.spec.index, *stream])

    def fit(
        self,
        step: Step,
        task: Task,
        *,
        epochs: int | None = None,
        batch_size: int | None = None,
        order: Callable[[int], np.ndarray] | None = None,
    ) -> int:
        """Trains `step` on `task`, going on from the last epoch that the journal has.

        Args:
            step: What to compute.
            task: The examples.
            epochs: In place of the trainer's own.
            batch_size: Likewise.
            order: Gives the indices of an epoch's examples, by its number from 0. By default
                they are shuffled.

        Returns:
            The number of epochs that the fit took.
        """
        fit, self._fits = self._fits, self._fits + 1
        epochs, batch_size = epochs or self.epochs, batch_size or self.batch_size
        order = order or (lambda n: self._shuffled(task, batch_size, self.random(task, 0, fit, n)))
        state = self._journal.restore(fit) or {"losses": [], "best": None}
        losses, best = list(state["losses"]), state["best"]
        if state.get("finished"):
            _assign(step.variables, state["variables"])
            return len(losses)
        optimizer = self._build_optimizer(step)
        variables = [*step.variables, *optimizer.variables]
        if losses:
            _assign(variables, state["variables"])

        xla = bool(self.xla) and step.allows_xla and not self.cluster.distributed
        loop = Loop(step, optimizer, self.cluster, task.spec.input_shape, xla, self._small)
        rate = math.nan

        def before(share: float) -> None:
            nonlocal rate
            progress = (len(losses) + share) / epochs
            wanted = self.schedule.rate(self.learning_rate, progress, losses)
            if wanted != rate:
                optimizer.learning_rate = rate = wanted
            self._journal.progress(progress)

        def unfinished() -> bool:
            return len(losses) < epochs and not self.schedule.finished(self.learning_rate, losses)

        _finalize_epoch(step, optimizer)
        while unfinished():
            epoch = len(losses)
            loss = loop.epoch(task.train, order(epoch), batch_size, before, epoch, epochs)
            _finalize_epoch(step, optimizer)
            validation = self._validate(step, task, loss, epoch)
            losses.append(validation.loss)
            values = _read(variables)
            if self.schedule.is_best(losses, epochs):
                best = values[: len(step.variables)]  # The same arrays, so they are stored once.
            self._journal.epoch(loss, validation, rate)
            if unfinished():
                self._journal.save(fit, {"losses": losses, "best": best, "variables": values})
        optimizer.finalize_variable_values(step.trainable_variables)
        if best is not None:
            _assign(step.variables, best)
        outcome = {"losses": losses, "best": None, "variables": _read(step.variables)}
        self._journal.save(fit, {**outcome, "finished": True})
        return len(losses)

    def _build_optimizer(self, step: Step) -> keras.optimizers.Optimizer:
        optimizer = step.wrap(self.new_optimizer())
        if self.mixed_precision:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer)
        optimizer.build(step.trainable_variables)
        return optimizer

    def _shuffled(self, task: Task, batch_size: int, random: np.random.RandomState) -> np.ndarray:
        count, is_table = len(task.train), len(task.spec.input_shape) == 1
        needed = (self.table_steps - 1) * batch_size + 1 if is_table else 1
        return np.concatenate([random.permutation(count) for _ in range(-(-needed // count))])

    def _validate(self, step: Step, task: Task, loss: float, epoch: int) -> Score:
        own = Score(loss, math.nan)  # Without a validation set, schedules follow this loss.
        if len(task.validation):
            own = step.validate(task.validation, self.evaluation_batch_size)
        validation = Score(*self.cluster.agreed(own))  # All follow one schedule.
        if not math.isfinite(loss + validation.loss):
            raise DivergedError(
                f"Training diverged in task {task.spec.index + 1}, epoch {epoch + 1}: "
                "the loss is not finite. The last good checkpoint is kept. Check that this task's "
                "inputs are near 1 in size, or try a lower `Trainer.learning_rate`, in a new "
                "output folder."
            )
        return validation


def _finalize_epoch(step: Step, optimizer: keras.optimizers.Optimizer) -> None:
    if step.finalizes_epochs:
        optimizer.finalize_variable_values(step.trainable_variables)


def _read(variables: list[Any]) -> list[np.ndarray]:
    return [variable.numpy() for variable in variables]


def _assign(variables: list[Any], values: list[np.ndarray]) -> None:
    for variable, value in zip(variables, values, strict=True):
        variable.assign(value)
