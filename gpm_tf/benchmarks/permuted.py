"""One data set under a new pixel permutation per task, with one head for all tasks."""

from __future__ import annotations

import functools
import os
import pathlib

import numpy as np

from gpm_tf.benchmarks import splits
from gpm_tf.benchmarks.base import Benchmark, DataError, Examples, Task, TaskSpec
from gpm_tf.benchmarks.examples import Pixels, RowExamples
from gpm_tf.benchmarks.readers import cache, catalog, public
from gpm_tf.benchmarks.selection import select

_PIXELS = 28 * 28
_SAMPLE = pathlib.Path(__file__).parent / "sample" / "fashion_mnist_sample.npz"
# Each data set, with the mean and deviation of its training pixels.
_DATASETS = {
    "mnist": (catalog.MNIST, 0.1307, 0.3081),
    "fashion_mnist": (catalog.FASHION_MNIST, 0.2860, 0.3530),
}


class PermutedMNIST(Benchmark):
    """Permuted MNIST: any number of tasks, 10 by default. The first task is permuted too.

    Args:
        dataset: "mnist" or "fashion_mnist".
        validation_share: The share at the start of the training set that validates.
        shared_head: False gives each task a head of its own, and so its identity at test time.
        standardise: False leaves pixels in [0, 1], as the code of GEM and A-GEM does. A learning
            rate then acts about ten times less on the first layer.
    """

    name = "pmnist"
    _default_tasks = 10

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        dataset: str = "mnist",
        validation_share: float = 0.1,
        shared_head: bool = True,
        standardise: bool = True,
    ) -> None:
        super().__init__(data_dir, seed, tasks)
        if dataset not in _DATASETS:
            raise DataError(f"`dataset` must be one of {list(_DATASETS)}; got {dataset!r}.")
        self.dataset, self.shared_head, self.standardise = dataset, shared_head, standardise
        self.validation_share = splits.checked_share("validation_share", validation_share)

    def specs(self) -> list[TaskSpec]:
        indices = range(self.tasks or self._default_tasks)
        heads = ["shared" if self.shared_head else f"task_{index}" for index in indices]
        return [TaskSpec(i, f"permutation_{i}", heads[i], 10, (_PIXELS,)) for i in indices]

    def class_names(self, index: int) -> list[str]:
        numbers = super().class_names(index)
        return list(catalog.FASHION_MNIST_CLASSES) if self.dataset == "fashion_mnist" else numbers

    def prepare(self) -> None:
        self._unpermuted  # noqa: B018

    def load(self, index: int) -> Task:
        examples = self._permuted("train", index)
        held = splits.held_count(len(examples), self.validation_share)
        train, validation = examples.subset(slice(held, None)), examples.subset(slice(held))
        return Task(self._spec(index), train, validation)

    def test_set(self, index: int) -> Examples:
        return self._permuted("test", index)

    def fingerprint(self, index: int) -> str:
        return self._digest(index, self.dataset, self.validation_share)

    def _read(self) -> cache.Dataset:
        return public.read(_DATASETS[self.dataset][0], self.data_dir)

    @functools.cached_property
    def _unpermuted(self) -> dict[str, RowExamples]:
        data, pixels = self._read(), Pixels((_PIXELS,))
        return {s: select(self.dataset, data, s, range(10), pixels) for s in ("train", "test")}

    def _permuted(self, split: str, index: int) -> RowExamples:
        """All tasks share the images, rows and labels: each adds only its permutation."""
        mean, std = _DATASETS[self.dataset][1:] if self.standardise else (0.0, 1.0)
        permutation = splits.generator(self.seed, "pixels", index).permutation(_PIXELS)
        pixels = Pixels(self._spec(index).input_shape, mean, std, permutation)
        shared = self._unpermuted[split]
        return RowExamples(shared.x, shared.rows, shared.labels, pixels)


class Quickstart(PermutedMNIST):
    """Permuted tasks, 5 by default, on the Fashion-MNIST sample that ships with the package.

    It reads neither `data_dir` nor the network, and writes no cache.
    """

    name = "quickstart"
    _default_tasks = 5

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        validation_share: float = 0.1,
        shared_head: bool = True,
    ) -> None:
        super().__init__(data_dir, seed, tasks, "fashion_mnist", validation_share, shared_head)

    def _read(self) -> cache.Dataset:
        with np.load(_SAMPLE) as file:
            parts = {s: cache.Split(file[f"x_{s}"], file[f"y_{s}"]) for s in ("train", "test")}
        return cache.Dataset(parts, [str(label) for label in range(10)], digest="")
