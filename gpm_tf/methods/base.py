"""What a method is: everything that happens within one task."""

from __future__ import annotations

import abc
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import keras

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.training import Trainer


class Method(abc.ABC):
    """A continual-learning algorithm. Its constructor's arguments are its settings.

    Attributes:
        name: As in the results.
        needs_identity: Whether testing needs an example's task even where tasks share a head.
        only_adds_classes: Whether it runs class-incremental benchmarks alone.
    """

    name: str
    needs_identity = False
    only_adds_classes = False

    @abc.abstractmethod
    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        """Starts afresh. Raises `ValueError` for a pairing that the method cannot run."""

    @abc.abstractmethod
    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        """Trains on a task, through `trainer.fit`. `past(i)` loads an earlier task.

        After an interruption this is called again on the state from before the task, and each
        `fit` jumps to where it was. So draw random numbers from `trainer.random` alone.
        """

    def consolidate(self, task: Task, trainer: Trainer) -> None:  # noqa: B027
        """Records what later tasks need of this one. Its time counts as `memory_seconds`."""

    @abc.abstractmethod
    def model_for(self, index: int) -> keras.Model | None:
        """Returns today's model, from inputs to logits, for a task so far, if there is one."""

    @abc.abstractmethod
    def get_state(self) -> dict[str, Any]:
        """Returns all state between tasks: arrays and JSON values, in lists and dicts."""

    @abc.abstractmethod
    def set_state(self, state: dict[str, Any]) -> None:
        """Undoes `get_state`, just after `build`, which may have been given more tasks."""

    @abc.abstractmethod
    def footprint(self) -> dict[str, int]:
        """Counts the numbers that the method stores, by kind.

        `weights` is the base network, and `added_weights` what inference needs beyond it.
        """

    def ceiling(self) -> int | None:
        """Returns the most that GPM's bases could hold on the base network, to compare with."""
        return None

    def analyses(self) -> dict[str, Any]:
        """Returns further measurements for the results, as JSON values."""
        return {}

    def ranks(self) -> dict[str, int]:
        """Returns the rank of each layer's memory, for a method that has one."""
        return {}

    @abc.abstractmethod
    def export(self, path: pathlib.Path) -> None:
        """Writes a SavedModel that serves every learned task."""
