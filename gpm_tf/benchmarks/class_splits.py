"""What benchmarks share whose tasks are classes of public image data sets, with a head each."""

from __future__ import annotations

import abc
import os

from gpm_tf.benchmarks import splits
from gpm_tf.benchmarks.base import Benchmark, Examples, Task
from gpm_tf.benchmarks.examples import RowExamples


class ClassSplits(Benchmark):
    """A subclass gives `specs` and `_examples`; a seeded share of each task validates."""

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        validation_share: float = 0.05,
    ) -> None:
        super().__init__(data_dir, seed, tasks)
        self.validation_share = splits.checked_share("validation_share", validation_share)

    @abc.abstractmethod
    def _examples(self, index: int) -> tuple[RowExamples, RowExamples]:
        """Returns a task's training examples, before any validate, and its test examples."""

    def prepare(self) -> None:
        for spec in self.specs():
            self._examples(spec.index)

    def load(self, index: int) -> Task:
        spec = self._spec(index)
        random = splits.generator(self.seed, f"validation of {spec.name}")
        return Task(spec, *splits.hold_out(self._examples(index)[0], self.validation_share, random))

    def test_set(self, index: int) -> Examples:
        return self._examples(self._spec(index).index)[1]

    def fingerprint(self, index: int) -> str:
        return self._digest(index, self.validation_share)
