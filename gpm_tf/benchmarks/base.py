"""What a benchmark is: a sequence of tasks whose examples can be read in any order."""

from __future__ import annotations

import abc
import dataclasses
import hashlib
import numbers
import os
import pathlib
from collections.abc import Sequence

import numpy as np

from gpm_tf.benchmarks.encoding import Encoding, Scaling
from gpm_tf.core import files

# The head of a class-incremental benchmark, which gains outputs from task to task.
GROWING_HEAD = "growing"


class DataError(ValueError):
    """Data is missing or unusable. The message names the cause and the fix."""


def whole_number(name: str, value: object, least: int, most: int | None = None) -> int:
    """Returns the setting `value` as an int, or raises a `DataError` that gives its range."""
    if isinstance(value, numbers.Integral) and not isinstance(value, bool):
        number = int(value)
        if least <= number and (most is None or number <= most):
            return number
    allowed = f"of at least {least}" if most is None else f"from {least} to {most}"
    raise DataError(f"`{name}` must be a whole number {allowed}; got {value!r}.")


def local_path(name: str, value: str | os.PathLike[str]) -> pathlib.Path:
    """Returns the setting `value` as a path, and refuses an address such as `gs://bucket/run`."""
    return files.local_path(name, value, DataError)


@dataclasses.dataclass(frozen=True)
class TaskSpec:
    """What is known of a task before its examples are loaded.

    Tasks that name the same `head` share one output layer. Under `GROWING_HEAD`, `classes` counts
    those of this task and all earlier ones, and labels number them in the order that they came.

    Attributes:
        scaling: What a table's numbers have been through, and so what an export must do first.
        encoding: For a table with a header, all that its rows have been through, `scaling` too.
    """

    index: int
    name: str
    head: str
    classes: int
    input_shape: tuple[int, ...]
    scaling: Scaling | None = None
    encoding: Encoding | None = None

    @property
    def columns(self) -> tuple[str, ...]:
        """The names of a table's input columns, if it has a header."""
        return tuple(column.name for column in self.encoding.columns) if self.encoding else ()


def adds_classes(specs: Sequence[TaskSpec]) -> bool:
    """Whether the tasks are class-incremental: each adds its classes to one head."""
    return specs[0].head == GROWING_HEAD


def shares_head(specs: Sequence[TaskSpec]) -> bool:
    """Whether test examples come without their task: a head is repeated, shared or growing."""
    return specs[0].head in ("shared", GROWING_HEAD) or len({spec.head for spec in specs}) < len(
        specs
    )


class Examples(abc.ABC):
    """Labelled examples with random access, so that they need not fit in RAM."""

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns model-ready float32 inputs `[n, *input_shape]` and int32 labels `[n]`.

        Labels number the outputs of the task's head. Indices come in any order, and may repeat.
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
        data_dir: Where to look for data before it is downloaded.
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
        self.data_dir = None if data_dir is None else local_path("data_dir", data_dir)
        self.seed = whole_number("seed", seed, 0, 2**32 - 1)
        self.tasks = None if tasks is None else whole_number("tasks", tasks, 1)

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

    def class_names(self, index: int) -> list[str]:
        """Returns the class that each output of a task's head stands for; by default its number.

        For a growing head these are the outputs that the task adds.
        """
        spec, specs = self._spec(index), self.specs()
        first = specs[index - 1].classes if index and adds_classes(specs) else 0
        return [str(output) for output in range(first, spec.classes)]

    def follow(self, fingerprint: str) -> None:  # noqa: B027
        """Takes the first task's fingerprint from the run that is being resumed.

        A benchmark that chooses a setting by looking at its data can then choose as that run did.
        """

    def fingerprint(self, index: int) -> str:
        """Identifies one task, so that a run is not resumed on other data. Cheap after `prepare`.

        The default covers the spec and the seed. Benchmarks over data that can change add it.
        """
        return self._digest(index)

    def _digest(self, index: int, *details: object) -> str:
        spec = self._spec(index)
        # Stored runs hold hashes of exactly these fields.
        task = (spec.index, spec.name, spec.head, spec.classes, spec.input_shape)
        facts = (self.name, self.seed, task, details)
        return hashlib.sha256(ascii(facts).encode()).hexdigest()[:16]

    def _spec(self, index: int) -> TaskSpec:
        specs = self.specs()
        if not 0 <= index < len(specs):
            raise IndexError(f"{self.name} has tasks 0 to {len(specs) - 1}; got {index}.")
        return specs[index]

    def _task_count(self, available: int) -> int:
        """Returns how many tasks to run out of those that exist."""
        if self.tasks is not None and self.tasks > available:
            raise DataError(
                f"{self.tasks} tasks were asked for, but {self.name} has {available}. "
                f"Set `tasks` to at most {available}, or leave it out."
            )
        return self.tasks or available
