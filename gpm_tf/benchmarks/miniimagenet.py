"""Split miniImageNet."""

from __future__ import annotations

import functools
import os
import warnings

import numpy as np

from gpm_tf.benchmarks import splits
from gpm_tf.benchmarks.base import DataError, TaskSpec, local_path, whole_number
from gpm_tf.benchmarks.class_splits import ClassSplits
from gpm_tf.benchmarks.examples import Pixels, RowExamples
from gpm_tf.benchmarks.readers import cache, miniimagenet
from gpm_tf.benchmarks.selection import select

_TASKS = 20
_WAYS = 5
# Runs that release 0.1.0 stored dealt their classes with this seed, whatever their own.
_STORED_CLASS_SEED = 37
_TEST_SHARE = 100 / 600
_PIXELS = Pixels((84, 84, 3), mean=(0.485, 0.456, 0.406), std=(0.229, 0.224, 0.225))


class MiniImageNet(ClassSplits):
    """Twenty tasks of five classes at 84x84. The test images of a class are the same for any seed.

    Args:
        imagenet_dir: ImageNet's training set, to build from with the split files in `data_dir`.
        class_seed: Seeds the permutation that deals the classes to the tasks; by default `seed`.
    """

    name = "miniimagenet"

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        imagenet_dir: str | os.PathLike[str] | None = None,
        class_seed: int | None = None,
        validation_share: float = 0.05,
    ) -> None:
        super().__init__(data_dir, seed, tasks, validation_share)
        self.imagenet_dir = local_path("imagenet_dir", imagenet_dir) if imagenet_dir else None
        self._order_given = class_seed is not None
        class_seed = self.seed if class_seed is None else class_seed
        self.class_seed = whole_number("class_seed", class_seed, 0, 2**32 - 1)

    def specs(self) -> list[TaskSpec]:
        return [
            TaskSpec(index, f"miniimagenet_{index}", f"task_{index}", _WAYS, _PIXELS.shape)
            for index in range(self._task_count(_TASKS))
        ]

    def class_names(self, index: int) -> list[str]:
        return [self._data.classes[label] for label in self._labels(self._spec(index).index)]

    def follow(self, fingerprint: str) -> None:
        if not self._order_given and fingerprint == self._fingerprint(0, _STORED_CLASS_SEED):
            self.class_seed = _STORED_CLASS_SEED

    def fingerprint(self, index: int) -> str:
        return self._fingerprint(index, self.class_seed)

    def _fingerprint(self, index: int, class_seed: int) -> str:
        # Copies of miniImageNet differ in their images and labels, so the content counts.
        return self._digest(index, self.validation_share, class_seed, self._data.digest)

    @functools.cached_property
    def _data(self) -> cache.Dataset:
        data = miniimagenet.read(self.data_dir, self.imagenet_dir)
        found = len(np.unique(data.splits["train"].y))
        if found < _WAYS * len(self.specs()):
            raise DataError(
                f"The miniImageNet in {self.data_dir} has {found} classes instead of 100, enough "
                f"for {found // _WAYS} tasks. Complete it, or run no more tasks than that."
            )
        if found != _WAYS * _TASKS:
            warnings.warn(
                f"The miniImageNet in {self.data_dir} has {found} classes instead of 100, so "
                "results cannot be compared with published ones.",
                stacklevel=2,
            )
        return data

    def _labels(self, index: int) -> list[int]:
        labels = np.unique(self._data.splits["train"].y)
        order = np.random.RandomState(self.class_seed).permutation(labels)
        return order[index * _WAYS : (index + 1) * _WAYS].tolist()

    def _examples(self, index: int) -> tuple[RowExamples, RowExamples]:
        data, classes = self._data, self._labels(index)
        train = select(self.name, data, "train", classes, _PIXELS)
        # By class, so that forms which store the classes in another order give the same task.
        train = train.subset(np.argsort(train.labels, kind="stable"))
        if "test" in data.splits:
            return train, select(self.name, data, "test", classes, _PIXELS)
        train, test = splits.hold_out(
            train, _TEST_SHARE, splits.generator(0, "test", index), per_class=True
        )
        if not len(test):
            raise DataError(
                f"The miniImageNet in {self.data_dir} has one image per class, which leaves none "
                "to test on. Check that it is complete."
            )
        return train, test
