"""5-Datasets: each task is a whole data set of ten classes."""

from __future__ import annotations

import os
from collections.abc import Sequence

from gpm_tf.benchmarks import splits
from gpm_tf.benchmarks.base import DataError, TaskSpec
from gpm_tf.benchmarks.cifar import CIFAR_PIXELS, SHAPE
from gpm_tf.benchmarks.class_splits import ClassSplits
from gpm_tf.benchmarks.examples import Pixels, RowExamples
from gpm_tf.benchmarks.readers import cache, catalog, public
from gpm_tf.benchmarks.selection import select

_DATASETS = {
    "cifar10": (catalog.CIFAR10, CIFAR_PIXELS),
    "mnist": (catalog.MNIST, Pixels(SHAPE, 0.1, 0.2752)),
    "svhn": (catalog.SVHN, Pixels(SHAPE, (0.4377, 0.4438, 0.4728), (0.198, 0.201, 0.197))),
    "fashion_mnist": (catalog.FASHION_MNIST, Pixels(SHAPE, 0.2190, 0.3318)),
    "notmnist": (public.NOTMNIST, Pixels(SHAPE, 0.4254, 0.4501)),
}
_CLASS_NAMES = {
    "cifar10": catalog.CIFAR10_CLASSES,
    "fashion_mnist": catalog.FASHION_MNIST_CLASSES,
    "notmnist": tuple("ABCDEFGHIJ"),
}
_NOTMNIST_TEST_SHARE = 0.1


class FiveDatasets(ClassSplits):
    """CIFAR-10, MNIST, SVHN, Fashion-MNIST and notMNIST, all as 32x32 colour images.

    Args:
        datasets: Which to run, in order, out of "cifar10", "mnist", "svhn", "fashion_mnist" and
            "notmnist".
    """

    name = "five_datasets"

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        datasets: Sequence[str] = tuple(_DATASETS),
        validation_share: float = 0.05,
    ) -> None:
        super().__init__(data_dir, seed, tasks, validation_share)
        names = list(datasets) if isinstance(datasets, list | tuple) else []
        if not names or any(name not in list(_DATASETS) or names.count(name) > 1 for name in names):
            raise DataError(
                f"`datasets` must be a list of different names out of {list(_DATASETS)}; "
                f"got {datasets!r}."
            )
        self.datasets = tuple(names)
        self._data: dict[str, cache.Dataset] = {}

    def specs(self) -> list[TaskSpec]:
        names = self.datasets[: self._task_count(len(self.datasets))]
        return [TaskSpec(i, name, f"task_{i}", 10, SHAPE) for i, name in enumerate(names)]

    def class_names(self, index: int) -> list[str]:
        return list(_CLASS_NAMES.get(self._spec(index).name) or super().class_names(index))

    def prepare(self) -> None:
        # notMNIST is small and the likeliest to fail: find that out before fetching the others.
        for spec in sorted(self.specs(), key=lambda spec: spec.name != "notmnist"):
            self._examples(spec.index)

    def _examples(self, index: int) -> tuple[RowExamples, RowExamples]:
        name = self.datasets[index]
        source, pixels = _DATASETS[name]
        if name not in self._data:
            self._data[name] = public.read(source, self.data_dir)
        data = self._data[name]
        train = select(name, data, "train", range(10), pixels)
        if "test" in data.splits:
            return train, select(name, data, "test", range(10), pixels)
        # A published test set does not depend on the seed, so this one does not either.
        random = splits.generator(0, "test")
        return splits.hold_out(train, _NOTMNIST_TEST_SHARE, random, per_class=True)
