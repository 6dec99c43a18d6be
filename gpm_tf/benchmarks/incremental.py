"""Class-incremental benchmarks: each task adds classes, and no test example names its task."""

from __future__ import annotations

import abc
import dataclasses
import functools

from gpm_tf.benchmarks.base import GROWING_HEAD, TaskSpec
from gpm_tf.benchmarks.cifar import CIFAR_PIXELS
from gpm_tf.benchmarks.class_splits import ClassSplits
from gpm_tf.benchmarks.examples import Pixels, RowExamples
from gpm_tf.benchmarks.readers import cache, catalog, public
from gpm_tf.benchmarks.selection import select


class GrowingClasses(ClassSplits):
    """Cuts a public data set into equal runs of classes, which keep the data set's labels."""

    _pixels: Pixels
    _classes: int
    _per_task: int

    @abc.abstractmethod
    def _source(self) -> catalog.Source:
        """Returns the data set."""

    def specs(self) -> list[TaskSpec]:
        size, shape = self._per_task, self._pixels.shape
        return [
            TaskSpec(
                i, f"classes_{i * size}-{(i + 1) * size - 1}", GROWING_HEAD, (i + 1) * size, shape
            )
            for i in range(self._task_count(self._classes // size))
        ]

    def class_names(self, index: int) -> list[str]:
        names = self._source().class_names
        return [names[label] if names else str(label) for label in self._labels(index)]

    def _labels(self, index: int) -> range:
        end = self._spec(index).classes
        return range(end - self._per_task, end)

    @functools.cached_property
    def _data(self) -> cache.Dataset:
        return public.read(self._source(), self.data_dir)

    def _examples(self, index: int) -> tuple[RowExamples, RowExamples]:
        name, labels = self._source().name, self._labels(index)
        train, test = (
            dataclasses.replace(part, labels=part.labels + labels.start)
            for split in ("train", "test")
            for part in [select(name, self._data, split, labels, self._pixels)]
        )
        return train, test


class SplitMNIST(GrowingClasses):
    """Five tasks of two digits: 0 and 1, then 2 and 3, and so on. Pixels run from 0 to 1."""

    name = "split_mnist"
    _pixels, _classes, _per_task = Pixels((28, 28, 1)), 10, 2

    def _source(self) -> catalog.Source:
        return catalog.MNIST


class CIFAR100Incremental(GrowingClasses):
    """Ten tasks of ten classes: task t adds the fine labels 10t to 10t + 9."""

    name = "cifar100_incremental"
    _pixels, _classes, _per_task = CIFAR_PIXELS, 100, 10

    def _source(self) -> catalog.Source:
        return catalog.CIFAR100
