"""What benchmarks over the user's data share: heads, held-out sets and fingerprints."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import functools
import os
import warnings

import numpy as np

from gpm_tf.benchmarks import scaling, splits
from gpm_tf.benchmarks.base import (
    GROWING_HEAD,
    Benchmark,
    DataError,
    Examples,
    Task,
    TaskSpec,
)
from gpm_tf.benchmarks.encoding import Column, Encoding, Scaling
from gpm_tf.benchmarks.examples import Pixels, RowExamples
from gpm_tf.benchmarks.readers import arrays, listing, spelling
from gpm_tf.benchmarks.readers.cache import Dataset

# What a fingerprint says of each version of the scaling; 0 is none. Stored runs hold them all.
_SCALING_MARKS = {0: [], 1: ["standardised"], 2: ["standardised", "limited"], 3: ["trimmed"]}


class UserTasks(Benchmark):
    """A subclass reads the tasks. Since the data decides the specs, `specs` reads it too."""

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None,
        seed: int,
        tasks: int | None,
        shared_head: bool,
        test_share: float,
        validation_share: float,
        standardise: bool | None = None,
        class_incremental: bool = False,
    ) -> None:
        super().__init__(data_dir, seed, tasks)
        if shared_head and class_incremental:
            raise DataError(
                "`shared_head` keeps the first task's classes, and `class_incremental` adds those "
                "of each task. Set only one of them."
            )
        self.shared_head, self.class_incremental = shared_head, class_incremental
        self.test_share = splits.checked_share("test_share", test_share)
        self.validation_share = splits.checked_share("validation_share", validation_share)
        if standardise not in (None, True, False):
            raise DataError(f"`standardise` must be True, False or None; got {standardise!r}.")
        self.standardise = standardise

    @abc.abstractmethod
    def _read(self) -> list[tuple[str, Dataset]]:
        """Returns the name and the data of each task to run."""

    def _pixels(self, data: Dataset) -> Pixels | None:
        """Returns how to scale a task's inputs; `None` leaves them as they are."""
        return None

    def specs(self) -> list[TaskSpec]:
        table = self._encoding
        head = GROWING_HEAD if self.class_incremental else "shared" if self.shared_head else None
        return [
            TaskSpec(
                index,
                name,
                head or f"task_{index}",
                len(self._outputs(index)),
                (table.width,) if table else data.splits["train"].x.shape[1:],
                self._scaling,
                table,
            )
            for index, (name, data) in enumerate(self._tasks)
        ]

    def class_names(self, index: int) -> list[str]:
        known = len(self._outputs(index - 1)) if self.class_incremental and index else 0
        return self._outputs(index)[known:]

    def _outputs(self, index: int) -> list[str]:
        """Returns the class that each output of a task's head stands for."""
        if self.class_incremental:
            so_far = self._tasks[: index + 1]
            return list(dict.fromkeys(name for _, data in so_far for name in data.classes))
        return list(self._tasks[0 if self.shared_head else index][1].classes)

    def prepare(self) -> None:
        for spec in self.specs():
            self._split(spec.index)
        self._warn_of_moved_columns()
        name, data = self._tasks[0]
        if self.standardise is not None or data.columns or self._pixels(data):
            return
        if self._scaling:
            warnings.warn(
                f"The columns of task {name} are far from 1 in size, so all tasks are standardised "
                "by that task's mean and deviation. Set `standardise` to True to confirm this, or "
                "to False if the network scales its inputs itself.",
                stacklevel=2,
            )
        elif scaling.is_off_scale(data.splits["train"].x):
            warnings.warn(
                f"The inputs of task {name} are far from 1 in size, and are used as they are, so "
                "training may fail. Scale them. If the network does so itself, set `standardise` "
                "to False.",
                stacklevel=2,
            )

    def _warn_of_moved_columns(self) -> None:
        if self._scaling is None:
            return
        names = [column.name for column in self._columns if column.values is None]
        for name, data in self._tasks[1:]:
            if moved := scaling.flattened(self._scaling, self._numbers(data.splits["train"].x)):
                warnings.warn(
                    f"In task {name}, these columns lie so far from the first task's values that "
                    "the differences within them are nearly lost: "
                    f"{listing.some(names[at] if names else at + 1 for at in moved)}. Check their "
                    "units. If those differences matter, scale the data yourself and set "
                    "`standardise` to False.",
                    stacklevel=2,
                )

    def load(self, index: int) -> Task:
        spec, parts = self._spec(index), self._split(index)
        return Task(spec, parts["train"], parts["validation"])

    def test_set(self, index: int) -> Examples:
        return self._split(self._spec(index).index)["test"]

    def fingerprint(self, index: int) -> str:
        return self._fingerprint(index, self._scaling_version)

    def follow(self, fingerprint: str) -> None:
        # A stored run goes on with the scaling that its network has learned.
        for version in (0, 1, 2) if self.standardise is None else (1, 2):
            if self._scaling_version > version and fingerprint == self._fingerprint(0, version):
                self._scaling_version = version
                vars(self).pop("_scaling", None)

    def _fingerprint(self, index: int, scaling_version: int) -> str:
        data = self._tasks[index][1]
        settings = self.test_share, self.validation_share, self._pixels(data)
        classes = data.classes
        if data.columns:  # Stored runs hold a table's numeric labels in their shortest form.
            with contextlib.suppress(ValueError, OverflowError):
                values = [int(name) if name.isdecimal() else float(name) for name in classes]
                classes = list(map(arrays.label_name, values))
        return self._digest(index, data.digest, classes, settings, *_SCALING_MARKS[scaling_version])

    @functools.cached_property
    def _scaling_version(self) -> int:
        name, data = self._tasks[0]
        x = data.splits["train"].x
        if self.standardise and x.ndim != 2:
            raise DataError(
                f"`standardise` is for tables, but task {name} has inputs of shape {x.shape[1:]}. "
                "Leave it unset."
            )
        wanted = self.standardise
        if wanted is None:
            wanted = x.ndim == 2 and (bool(data.columns) or scaling.is_off_scale(x))
        return max(_SCALING_MARKS) if wanted else 0

    @functools.cached_property
    def _scaling(self) -> Scaling | None:
        """Fitted on the first task's training rows alone, so later tasks cannot change it."""
        if not self._scaling_version:
            return None
        train = self._unscaled_split(0)["train"]
        x = self._numbers(train.x)
        return scaling.fit(x, train.rows, self._scaling_version) if x.size else None

    @property
    def _columns(self) -> tuple[Column, ...]:
        """The last table's, which has the text values of all."""
        return next((data.columns for _, data in reversed(self._tasks) if data.columns), ())

    def _numbers(self, x: np.ndarray) -> np.ndarray:
        places = Encoding(self._columns).numbers
        return x[:, places] if len(places) < len(self._columns) else x

    @functools.cached_property
    def _flagged(self) -> tuple[int, ...]:
        """The columns of numbers that have gaps in the first task."""
        if not self._tasks[0][1].columns:
            return ()
        parts = self._tasks[0][1].splits.values()
        gaps = np.any([np.isnan(self._numbers(part.x)).any(0) for part in parts], axis=0)
        return tuple(np.flatnonzero(gaps).tolist())

    @property
    def _encoding(self) -> Encoding | None:
        return Encoding(self._columns, self._scaling, self._flagged) if self._columns else None

    @functools.cached_property
    def _tasks(self) -> list[tuple[str, Dataset]]:
        tasks = self._read()
        spelling.warn_of_slips("The classes", (name for _, data in tasks for name in data.classes))
        first_name, first = tasks[0]
        shape = first.splits["train"].x.shape[1:]
        text = {c.name for _, data in tasks for c in data.columns if c.values is not None}
        for name, data in tasks:
            if text and not data.columns:
                raise DataError(
                    f"Task {name} is not a CSV file, so it lacks the text that other tasks have in "
                    f"the columns {listing.some(sorted(text))}. Save it as CSV too."
                )
            for split, part in data.splits.items():
                if part.x.shape[1:] != shape:
                    raise DataError(
                        f"The {split} inputs of task {name} have shape {part.x.shape[1:]}, but "
                        f"{first_name} trains on {shape}. One network learns all tasks: give them "
                        "one shape."
                    )
            if self.shared_head and (new := [c for c in data.classes if c not in first.classes]):
                raise DataError(
                    f"A shared head has the classes of the first task, {first_name}, but {name} "
                    f"also has: {listing.some(new)}. To let each task add its classes to one "
                    "head, set `class_incremental` in place of `shared_head`, as "
                    "own_data_incremental.gin does. Or add them to the first task, or set "
                    "`shared_head` to False for a head per task."
                )
            if len((first if self.shared_head or self.class_incremental else data).classes) < 2:
                raise DataError(
                    f"Task {name} has only the class {data.classes[0]}, so there is nothing to "
                    "learn. Give it at least two classes."
                )
        return tasks

    def _split(self, index: int) -> dict[str, RowExamples]:
        table = self._encoding
        convert = table.from_stored if table else self._scaling
        return {
            split: dataclasses.replace(part, pixels=convert or part.pixels)
            for split, part in self._unscaled_split(index).items()
        }

    def _unscaled_split(self, index: int) -> dict[str, RowExamples]:
        name, data = self._tasks[index]
        outputs = {label: output for output, label in enumerate(self._outputs(index))}
        table = np.array([outputs[label] for label in data.classes], np.int32)
        parts = {
            split: RowExamples(part.x, np.arange(len(part.y)), table[part.y], self._pixels(data))
            for split, part in data.splits.items()
        }
        for split, share in (("test", self.test_share), ("validation", self.validation_share)):
            if split not in parts:
                random = splits.generator(self.seed, split, index)
                parts["train"], parts[split] = splits.hold_out(
                    parts["train"], share, random, per_class=True
                )
        if not len(parts["test"]):
            raise DataError(
                f"Task {name} has nothing to test on. Give it a test set, or at least two examples "
                "per class and a `test_share` above 0."
            )
        return parts
