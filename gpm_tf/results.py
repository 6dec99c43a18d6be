"""The record of a run, `results.json`, and the metrics that follow from its accuracy matrix."""

from __future__ import annotations

import dataclasses
import json
import os
import pathlib
from collections.abc import Sequence
from typing import Any

FORMAT_VERSION = 1

# Row i holds the scores on tasks 0 to i, measured after task i. Longer rows are cut to that.
# A score is `None` where the method had no model yet, and so is any metric that needs it.
Matrix = Sequence[Sequence[Any]]


def _mean(values: Sequence[Any]) -> float | None:
    return sum(values) / len(values) if values and None not in values else None


def _whole(matrix: Matrix) -> bool:
    return all(None not in row[: i + 1] for i, row in enumerate(matrix))


def average_accuracy(matrix: Matrix) -> float | None:
    """ACC: the mean final score over tasks."""
    return _mean(matrix[-1][: len(matrix)]) if matrix else None


def backward_transfer(matrix: Matrix, higher_is_better: bool = True) -> float | None:
    """BWT: the mean gain on a task since it was learned, over all tasks but the last."""
    sign = 1 if higher_is_better else -1
    tasks = range(len(matrix) - 1) if _whole(matrix) else ()
    return _mean([sign * (matrix[-1][i] - matrix[i][i]) for i in tasks])


def forgetting(matrix: Matrix, higher_is_better: bool = True) -> float | None:
    """The mean loss on a task since its best earlier score, over all tasks but the last."""
    sign = 1 if higher_is_better else -1
    tasks = range(len(matrix) - 1) if _whole(matrix) else ()
    return _mean([max(sign * (row[i] - matrix[-1][i]) for row in matrix[i:-1]) for i in tasks])


def pooled_accuracies(matrix: Matrix, examples: Sequence[int]) -> list[float | None]:
    """The accuracy after each task on the examples of all tasks so far, each counting alike."""
    return [
        None
        if None in row[: i + 1]
        else sum(row[j] * examples[j] for j in range(i + 1)) / sum(examples[: i + 1])
        for i, row in enumerate(matrix)
    ]


@dataclasses.dataclass
class Results:
    """What ran, and what was measured. Every list has an entry per finished task.

    Attributes:
        split: The examples that were scored: `test` or `validation`.
        task_identity_given: Whether a test example came with the task that it belongs to.
        accuracy_matrix: Percent; row i has i + 1 entries.
        train_seconds: The time to learn each task. `memory_seconds` has the time to record it.
        ranks: Each layer's rank after each task.
        footprint: The numbers that the method stores at the end, by kind.
        ceiling: The most numbers that GPM's bases could hold on this network.
        analyses: Further measurements that the method made.
        complete: Whether every task that was asked for is finished.
        class_names: For each task, the class that each output stands for. In a class-incremental
            run these are the outputs that the task adds, so the lists joined name all of them.
        class_incremental: Whether tasks added classes to one head, and all competed at test time.
        scored_examples: The number of examples that each task was scored on.
    """

    method: str
    benchmark: str
    seed: int
    split: str = "test"
    task_identity_given: bool = False
    task_names: list[str] = dataclasses.field(default_factory=list)
    accuracy_matrix: list[list[Any]] = dataclasses.field(default_factory=list)
    train_seconds: list[float] = dataclasses.field(default_factory=list)
    memory_seconds: list[float] = dataclasses.field(default_factory=list)
    epochs: list[int] = dataclasses.field(default_factory=list)
    ranks: list[dict[str, int]] = dataclasses.field(default_factory=list)
    footprint: dict[str, int] = dataclasses.field(default_factory=dict)
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    complete: bool = False
    ceiling: int | None = None
    analyses: dict[str, Any] = dataclasses.field(default_factory=dict)
    class_names: list[list[str]] = dataclasses.field(default_factory=list)
    class_incremental: bool = False
    scored_examples: list[int] = dataclasses.field(default_factory=list)

    @property
    def acc(self) -> float | None:
        return average_accuracy(self.accuracy_matrix)

    @property
    def bwt(self) -> float | None:
        return backward_transfer(self.accuracy_matrix)

    @property
    def final_accuracy(self) -> float | None:
        """Of a class-incremental run: the accuracy over all classes, after the last task."""
        return _mean(self._pooled()[-1:])

    @property
    def average_incremental_accuracy(self) -> float | None:
        """Of a class-incremental run: the mean over tasks of the accuracy on the classes so far."""
        return _mean(self._pooled())

    def _pooled(self) -> list[float | None]:
        matrix = self.accuracy_matrix if self.class_incremental else []
        return pooled_accuracies(matrix, self.scored_examples)

    @property
    def capacity(self) -> float | None:
        """The weights that inference needs, in percent of the base network's."""
        base = self.footprint.get("weights")
        return 100 * (1 + self.footprint.get("added_weights", 0) / base) if base else None

    def to_json(self) -> dict[str, Any]:
        tasks = len(self.accuracy_matrix)
        return {
            "format_version": FORMAT_VERSION,
            "acc": self.acc,
            "bwt": self.bwt,
            "forgetting": forgetting(self.accuracy_matrix),
            "final_accuracy": self.final_accuracy,
            "average_incremental_accuracy": self.average_incremental_accuracy,
            "capacity": self.capacity,
            **dataclasses.asdict(self),
            "accuracy_matrix": [row + [None] * (tasks - len(row)) for row in self.accuracy_matrix],
        }

    @classmethod
    def from_json(cls, data: dict[str, Any]) -> Results:
        if data["format_version"] > FORMAT_VERSION:
            raise ValueError(
                f"These results have format version {data['format_version']}, newer than the "
                f"version {FORMAT_VERSION} that this release reads. Upgrade gpm_tf."
            )
        results = cls(**{f.name: data[f.name] for f in dataclasses.fields(cls) if f.name in data})
        results.accuracy_matrix = [row[: i + 1] for i, row in enumerate(results.accuracy_matrix)]
        return results

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Results:
        """Reads a `results.json`, or the one in a run's folder."""
        path = pathlib.Path(path)
        path = path / "results.json" if path.is_dir() else path
        try:
            return cls.from_json(json.loads(path.read_text(encoding="utf-8-sig")))
        except (KeyError, TypeError, json.JSONDecodeError, UnicodeError) as error:
            raise ValueError(f"'{path}' is not a gpm_tf results file ({error!r}).") from error
