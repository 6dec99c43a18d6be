"""The user's tasks from Python: arrays or `tf.data` datasets."""

from __future__ import annotations

import hashlib
import os
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import arrays, cache, tf_data
from gpm_tf.benchmarks.user_tasks import UserTasks

_SPLITS = ("train", "validation", "test")


class TaskSequence(UserTasks):
    """Tasks given in Python. Inputs become float32; labels take any values.

    ```python
    TaskSequence([(x_a, y_a), {"name": "night", "train": dataset_b, "test": (x_b, y_b)}])
    ```

    Args:
        data: One entry per task: its examples, or a dict with `train` and perhaps `validation`,
            `test` and `name`. Examples are a pair of arrays `(x, y)`, which are not copied and
            may be memory-mapped, or a finite `tf.data.Dataset` of such pairs, batched or not.
        data_dir: Not used.
        shared_head: Whether all tasks use one head, with the first task's classes.
        test_share: The share of each class that tests, in a task without a test set.
        validation_share: The share of the rest that validates, in a task without such a set.
        standardise: Whether each column of a table gets mean 0 and deviation 1 on the first task.
            By default only if the values are far from 1 in size.
        class_incremental: Whether each task adds its classes to one head, so that a test example
            does not come with its task. Classes of one name are one class.
    """

    name = "task_sequence"

    def __init__(
        self,
        data: Sequence[Any],
        *,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        shared_head: bool = False,
        test_share: float = 0.2,
        validation_share: float = 0.1,
        standardise: bool | None = None,
        class_incremental: bool = False,
    ) -> None:
        super().__init__(
            data_dir,
            seed,
            tasks,
            shared_head,
            test_share,
            validation_share,
            standardise,
            class_incremental,
        )
        if not isinstance(data, list | tuple) or not data:
            raise DataError(
                "`data` must be a list with one entry per task, such as [(x_a, y_a), (x_b, y_b)]; "
                f"got {reprlib.repr(data)}."
            )
        self._given = [task if isinstance(task, Mapping) else {"train": task} for task in data]

    def _read(self) -> list[tuple[str, cache.Dataset]]:
        given = self._given[: self._task_count(len(self._given))]
        names = [str(task.get("name", f"task_{index}")) for index, task in enumerate(given)]
        return [(name, _read_task(name, task)) for name, task in zip(names, given, strict=True)]


def _read_task(name: str, task: Mapping[str, Any]) -> cache.Dataset:
    if task.get("train") is None or not set(task) <= {"name", *_SPLITS}:
        raise DataError(
            f"Task {name} has the keys {list(task)}. It needs 'train', and may have 'validation', "
            "'test' and 'name'."
        )
    inputs, labels = {}, {}
    digest = hashlib.sha256()
    for split in _SPLITS:
        if task.get(split) is None:
            continue
        where = f"Task {name} ({split})"
        x, y = _as_arrays(where, task[split])
        inputs[split], labels[split] = x, arrays.flat_labels(where, y)
        arrays.check_inputs(where, x.shape, x.dtype, len(labels[split]))
        step = arrays.chunk_rows(x.shape)
        for start in range(0, len(x), step):
            digest.update(arrays.finite(where, x[start : start + step], start).tobytes())
    classes, codes = arrays.encode_labels(f"Task {name}", labels)
    for split in inputs:
        digest.update(split.encode() + codes[split].tobytes())
    splits = {split: cache.Split(x, codes[split]) for split, x in inputs.items()}
    return cache.Dataset(splits, classes, digest.hexdigest())


def _as_arrays(where: str, examples: Any) -> tuple[np.ndarray, np.ndarray]:
    if tf_data.is_dataset(examples):
        return tf_data.spool(where, examples)
    if not isinstance(examples, list | tuple) or len(examples) != 2:
        raise DataError(
            f"{where}: expected a pair (x, y) or a tf.data.Dataset; got a "
            f"{type(examples).__name__}. Pass a list of tasks, such as [(x_a, y_a), (x_b, y_b)]."
        )
    return arrays.as_array(where, examples[0]), arrays.as_array(where, examples[1])
