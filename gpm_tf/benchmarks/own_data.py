"""The user's tasks on disk: one folder of images or one `.npz` file each."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gpm_tf.benchmarks.base import DataError, whole_number
from gpm_tf.benchmarks.examples import Pixels
from gpm_tf.benchmarks.readers import arrays, cache, folders, images, listing, standard
from gpm_tf.benchmarks.readers.npz import NpzFile
from gpm_tf.benchmarks.user_tasks import UserTasks

_LAYOUTS = """With --data_dir=DIR, DIR holds one folder or one .npz file per task:
  - DIR/TASK/train/CLASS/*, with DIR/TASK/test/CLASS/* or without
  - DIR/TASK/CLASS/*
  - DIR/TASK.npz with x_train and y_train, with x_test and y_test or without"""


class OwnData(UserTasks):
    """Each folder or `.npz` file in `data_dir` is a task, in natural order of their names.

    Image files and uint8 arrays of images are resized, and become `(pixel / 255 - mean) / std`.
    Other arrays are used as they are.

    Args:
        image_size: The side of the square that images are stretched to; at most 1024.
        channels: 3 for colour, 1 for grey.
        mean: One number, or one per channel.
        std: One number, or one per channel.
        shared_head: Whether all tasks use one head, with the first task's classes.
        test_share: The share of each class that tests, in a task without a test set.
        validation_share: The share of the rest that validates, in a task without such a set.
    """

    name = "own_data"

    def __init__(
        self,
        data_dir: str | os.PathLike[str] | None = None,
        seed: int = 0,
        tasks: int | None = None,
        image_size: int = 32,
        channels: int = 3,
        mean: float | Sequence[float] = 0.0,
        std: float | Sequence[float] = 1.0,
        shared_head: bool = False,
        test_share: float = 0.2,
        validation_share: float = 0.1,
    ) -> None:
        super().__init__(data_dir, seed, tasks, shared_head, test_share, validation_share)
        self.image_size = whole_number("image_size", image_size, 1, images.MAX_IMAGE_SIZE)
        if channels not in (1, 3):
            raise DataError(f"`channels` must be 3 for colour or 1 for grey; got {channels!r}.")
        self.channels = int(channels)
        self.mean = self._per_channel("mean", mean)
        self.std = self._per_channel("std", std)
        if min(self.std) <= 0:
            raise DataError(f"`std` must be above 0; got {std!r}.")

    def _per_channel(self, name: str, value: float | Sequence[float]) -> list[float]:
        try:
            values = np.broadcast_to(np.asarray(value, float), self.channels).tolist()
        except (TypeError, ValueError):
            values = [math.nan]
        if not all(map(math.isfinite, values)):
            raise DataError(
                f"`{name}` must be one number, or one for each of the {self.channels} channels; "
                f"got {value!r}."
            )
        return values

    def _pixels(self, data: cache.Dataset) -> Pixels | None:
        x = data.splits["train"].x
        return Pixels(x.shape[1:], self.mean, self.std) if x.dtype == np.uint8 else None

    def _read(self) -> list[tuple[str, cache.Dataset]]:
        paths = self._task_paths()
        paths = paths[: self._task_count(len(paths))]
        # List every folder before converting any, so that a mistake in the last one shows at once.
        listed = {path: folders.ImageFiles.from_folder(path) for path in paths if path.is_dir()}
        return [
            (
                listing.display_name(_task_name(path)),
                listed[path].load(self.name, self.image_size, self.channels)
                if path in listed
                else self._read_npz(path),
            )
            for path in paths
        ]

    def _task_paths(self) -> list[Path]:
        if self.data_dir is None:
            raise DataError(f"own_data needs a data folder. {_LAYOUTS}")
        (root,) = standard.homes(self.data_dir)
        if "train" in folders.split_folders(root):
            raise DataError(
                f"{root} has a train/ folder, so it is one task and not a folder of tasks. "
                f"Give the folder above it. {_LAYOUTS}"
            )
        paths = [p for p in listing.children(root) if p.is_dir() or p.suffix.lower() == ".npz"]
        if not paths:
            raise DataError(f"{root} holds no tasks. {_LAYOUTS}")
        return sorted(paths, key=lambda path: listing.natural_key(_task_name(path)))

    def _read_npz(self, path: Path) -> cache.Dataset:
        def convert(writer: cache.Writer) -> list[str]:
            file = NpzFile(path)
            names, codes = arrays.encode_labels(str(path), file.labels)
            if len({dtype == np.uint8 for dtype in file.dtypes.values()}) > 1:
                raise DataError(
                    f"{path}: some inputs are uint8 and some are not, so they would be scaled "
                    "differently. Save all of them with one dtype."
                )
            for split, shape in file.shapes.items():
                if math.prod(shape[1:3]) > images.MAX_FILE_PIXELS:
                    raise DataError(
                        f"{file.where(split)}: inputs of shape {shape[1:]} are larger than the "
                        f"limit of {images.MAX_FILE_PIXELS // 10**6} megapixels. Shrink them."
                    )
                for rows, x in file.chunks(split):
                    self._add(writer, file.where(split), split, x, rows.start, codes[split][rows])
            return names

        source = str(path.resolve()), self.image_size, self.channels
        return cache.cached(self.name, source, listing.stamp(path.parent, [path]), convert)

    def _add(
        self, writer: cache.Writer, where: str, split: str, x: np.ndarray, start: int, y: np.ndarray
    ) -> None:
        batch = images.channels_last(x) if x.dtype == np.uint8 else None
        if batch is None:
            writer.add(split, arrays.finite(where, x, start), y)
            return
        # Small images may grow a thousandfold, so a chunk is resized in parts.
        step = arrays.chunk_rows((1, self.image_size, self.image_size, self.channels))
        for at in range(0, len(batch), step):
            resized = images.resize_batch(batch[at : at + step], self.image_size, self.channels)
            writer.add(split, resized, y[at : at + step])


def _task_name(path: Path) -> str:
    return path.name if path.is_dir() else path.stem
