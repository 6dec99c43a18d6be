"""The two ways in which the paper cuts CIFAR-100 into tasks."""

from __future__ import annotations

import functools
import os
from collections.abc import Sequence

from gpm_tf.benchmarks.base import TaskSpec, whole_number
from gpm_tf.benchmarks.class_splits import ClassSplits
from gpm_tf.benchmarks.examples import Pixels, RowExamples
from gpm_tf.benchmarks.readers import cache, catalog, public
from gpm_tf.benchmarks.selection import select

SHAPE = (32, 32, 3)
CIFAR_PIXELS = Pixels(
    SHAPE, mean=(125.3 / 255, 123.0 / 255, 113.9 / 255), std=(63.0 / 255, 62.1 / 255, 66.7 / 255)
)

# The orders of coarse labels that the paper averages over.
_ORDERS = (
    tuple(range(20)),
    (15, 12, 5, 9, 7, 16, 18, 17, 1, 0, 3, 8, 11, 14, 10, 6, 2, 4, 13, 19),
    (17, 1, 19, 18, 12, 7, 6, 0, 11, 15, 10, 5, 13, 3, 9, 16, 4, 14, 2, 8),
    (11, 9, 6, 5, 12, 4, 0, 10, 13, 7, 14, 3, 15, 16, 8, 1, 2, 19, 18, 17),
    (6, 14, 0, 11, 12, 17, 13, 4, 9, 1, 7, 19, 8, 10, 3, 15, 18, 5, 2, 16),
)


class SplitCIFAR100(ClassSplits):
    """Ten tasks of ten classes: task t has the fine labels 10t to 10t + 9."""

    name = "cifar100"
    _pixels = CIFAR_PIXELS

    def specs(self) -> list[TaskSpec]:
        groups = self._groups()
        return [
            TaskSpec(index, name, f"task_{index}", len(labels), SHAPE)
            for index, (name, labels) in enumerate(groups[: self._task_count(len(groups))])
        ]

    def class_names(self, index: int) -> list[str]:
        labels = self._groups()[self._spec(index).index][1]
        return [catalog.CIFAR100.class_names[label] for label in labels]

    def _groups(self) -> list[tuple[str, Sequence[int]]]:
        """Returns each task's name and fine labels."""
        return [(f"classes_{at}-{at + 9}", range(at, at + 10)) for at in range(0, 100, 10)]

    @functools.cached_property
    def _data(self) -> cache.Dataset:
        return public.read(catalog.CIFAR100, self.data_dir)

    def _examples(self, index: int) -> tuple[RowExamples, RowExamples]:
        labels = self._groups()[index][1]
        return (
            select("cifar100", self._data, "train", labels, self._pixels),
            select("cifar100", self._data, "test", labels, self._pixels),
        )


class CIFAR100Superclass(SplitCIFAR100):
    """Twenty tasks, each the five classes of one superclass. Pixels run from 0 to 1.

    Args:
        order: Which of the paper's five task orders, from 0 to 4; 0 is the data set's own.
    """

    name = "cifar100_superclass"
    _pixels = Pixels(SHAPE)

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        order: int = 0,
        validation_share: float = 0.05,
    ) -> None:
        super().__init__(data_dir, seed, tasks, validation_share)
        self.order = whole_number("order", order, 0, len(_ORDERS) - 1)

    def _groups(self) -> list[tuple[str, Sequence[int]]]:
        groups = [
            (name, [catalog.CIFAR100.class_names.index(member) for member in members])
            for name, members in catalog.SUPERCLASSES.items()
        ]
        return [groups[coarse] for coarse in _ORDERS[self.order]]
