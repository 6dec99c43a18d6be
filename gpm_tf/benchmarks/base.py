"""What a benchmark is: a sequence of tasks whose examples can be read in any order."""

from __future__ import annotations

import abc
import dataclasses
import os
import pathlib

import numpy as np


class DataError(ValueError):
    """Data is missing or unusable. The message names the cause and the fix."""


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What is known of a task before its examples are loaded.

    Tasks that name the same `head` share one output layer.
    """

    index: int
    name: str
    head: str
    classes: int
    input_shape: tuple[int, ...]


class Examples(abc.ABC):
    """Labelled examples with random access, so that they need not fit in RAM."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns model-ready float32 inputs `[n, *input_shape]` and int32 labels `[n]`.

        Labels count from 0 within the task. Indices come in any order, and may repeat.
        """


@dataclasses.dataclass(frozen=True)
class Task:
    """What a method may see of a task. The test set is not part of it."""

    spec: TaskSpec
    train: Examples
    validation: Examples


class Benchmark(abc.ABC):
    """A task sequence. Constructing one reads no data.

    Task `i` is the same whatever `tasks` is, so a finished run can go on with more tasks.

    Args:
        data_dir: Where to look for data before TFDS is tried.
        seed: Decides everything random in the tasks, the same on any machine.
        tasks: How many tasks to run; `None` for the protocol's number.
    """

    name: str

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
    ) -> None:
        self.data_dir = None if data_dir is None else pathlib.Path(data_dir).expanduser()
        self.seed = seed
        self.tasks = tasks

    @abc.abstractmethod
    def specs(self) -> list[TaskSpec]:
        """Lists the tasks in order."""

    @abc.abstractmethod
    def prepare(self) -> None:
        """Finds, converts and caches all data, so that a `DataError` comes before training."""

    @abc.abstractmethod
    def load(self, index: int) -> Task:
        """Returns one task's training and validation sets."""

    @abc.abstractmethod
    def test_set(self, index: int) -> Examples:
        """Returns one task's test set. Only the runner calls this."""
