"""The user's tasks on disk: one folder of images, CSV file or `.npz` file each."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpm_tf.benchmarks import scaling
from gpm_tf.benchmarks.base import DataError, whole_number
from gpm_tf.benchmarks.examples import Pixels
from gpm_tf.benchmarks.names import display_name
from gpm_tf.benchmarks.readers import (
    arrays,
    cache,
    cells,
    folders,
    images,
    listing,
    standard,
    tables,
)
from gpm_tf.benchmarks.readers.npz import NpzFile
from gpm_tf.benchmarks.user_tasks import UserTasks

_LAYOUTS = """With --data_dir=DIR, DIR holds one folder or one file per task:
  - DIR/TASK/train/CLASS/*, with DIR/TASK/test/CLASS/* or without
  - DIR/TASK/CLASS/*
  - DIR/TASK.npz with x_train and y_train, with x_test and y_test or without
  - DIR/TASK.csv with a header and a column named label
  - DIR/TASK/train.csv, with DIR/TASK/test.csv or without"""
_NOTES = ("", ".gin", ".ini", ".json", ".log", ".md", ".pdf", ".py", ".txt", ".yaml", ".yml")
# Images that are nowhere brighter than this use at most 14 of 16 bits.
_DARK = 64
# Of an `.npz` file's conversion. Version 1 rounded rows to float32.
_NPZ_VERSION = 2


class OwnData(UserTasks):
    """Each folder, CSV file or `.npz` file in `data_dir` is a task, in natural order of name.

    Image files and uint8 arrays of images are resized, and become `(pixel / 255 - mean) / std`.
    Tables are scaled as `standardise` says, and other arrays are used as they are.

    Args:
        image_size: The side of the square that images are stretched to; at most 1024.
        channels: 3 for colour, 1 for grey.
        mean: One number, or one per channel.
        std: One number, or one per channel.
        shared_head: Whether all tasks use one head, with the first task's classes.
        test_share: The share of each class that tests, in a task without a test set.
        validation_share: The share of the rest that validates, in a task without such a set.
        label_column: The column of a CSV file that holds the classes.
        ignore_columns: The columns of a CSV file that are not inputs, such as an id.
        csv_options: For unusual CSV files: `encoding`, `sep`, `skiprows`, `skipfooter`, `comment`,
            `decimal`, `thousands`, `na_values` and `keep_default_na`, as in `pandas.read_csv`.
        standardise: Whether each column of a table gets mean 0 and deviation 1 on the first task.
            By default for a CSV file, and for an array whose values are far from 1 in size.
        bit_depth: How many bits of 16-bit grey image files are in use, such as 12.
        class_incremental: Whether each task adds its classes to one head, so that a test example
            does not come with its task. Classes of one name are one class.
        text_columns: The columns of a CSV file that hold categories although they look like
            numbers, such as a postcode.
        min_category_rows: A category sets an input, and is named in the export, from the first task
            in which this many distinct rows have it. 1 keeps all categories.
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
        label_column: str = "label",
        ignore_columns: Sequence[str] = (),
        csv_options: Mapping[str, Any] | None = None,
        standardise: bool | None = None,
        bit_depth: int = 16,
        class_incremental: bool = False,
        text_columns: Sequence[str] = (),
        min_category_rows: int = scaling.FEWEST_ROWS,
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
        self.label_column, self.ignore_columns = label_column, ignore_columns
        self.text_columns, self.csv_options = text_columns, csv_options
        self.min_category_rows = whole_number("min_category_rows", min_category_rows, 1)
        self._table_format = cells.TableFormat(
            label_column, ignore_columns, text_columns, csv_options or {}, self.min_category_rows
        )
        self.bit_depth = whole_number("bit_depth", bit_depth, 1, 16)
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

    def prepare(self) -> None:
        super().prepare()
        for name, data in self._tasks:
            counts = np.bincount(data.splits["train"].y)
            few = [data.classes[at] for at in np.flatnonzero(counts < self.min_category_rows)]
            if data.columns and few:
                warnings.warn(
                    f"In task {name}, these classes have fewer than {self.min_category_rows} rows: "
                    f"{listing.some(few)}. The export names them, and may give their rows away. "
                    "Merge or remove them. If the labels are a quantity, cut it into a few bands.",
                    stacklevel=2,
                )

    def _pixels(self, data: cache.Dataset) -> Pixels | None:
        x = data.splits["train"].x
        return Pixels(x.shape[1:], self.mean, self.std) if x.dtype == np.uint8 else None

    def _read(self) -> list[tuple[str, cache.Dataset]]:
        paths = self._task_paths()
        paths = paths[: self._task_count(len(paths))]
        # List every folder before converting any, so that a mistake in the last one shows at once.
        listed = {path: folders.ImageFiles.from_folder(path) for path in paths if _has_images(path)}
        tasks: list[tuple[str, cache.Dataset]] = []
        for path in paths:
            if path in listed:
                data = self._read_images(listed[path])
            elif files := _table_files(path):
                columns = next((last.columns for _, last in reversed(tasks) if last.columns), ())
                data = tables.read(files, self._table_format, columns)
            else:
                data = self._read_npz(path)
            tasks.append((display_name(_task_name(path)), data))
        return tasks

    def _read_images(self, files: folders.ImageFiles) -> cache.Dataset:
        data = files.load(self.name, self.image_size, self.channels, self.bit_depth)
        if (brightest := scaling.sample(data.splits["train"].x).max()) <= _DARK:
            warnings.warn(
                f"{files.root}: the images are very dark, with at most {brightest} of 255. If they "
                "are 16-bit grey files that use fewer bits, say how many, as in "
                "--gin_param=OwnData.bit_depth=12. Convert 16-bit colour files to 8 bits yourself.",
                stacklevel=2,
            )
        return data

    def _task_paths(self) -> list[Path]:
        if self.data_dir is None:
            raise DataError(f"own_data needs a data folder. {_LAYOUTS}")
        (root,) = standard.homes(self.data_dir)
        if "train" in folders.split_folders(root) or _table_files(root):
            raise DataError(
                f"{root} has a train/ folder or a train.csv, so it is one task and not a folder of "
                f"tasks. Give the folder above it. {_LAYOUTS}"
            )
        children = listing.children(root)
        # Beside folders of images a table can only be a list of them: one network learns all tasks.
        pictures = any(_has_images(path) and listing.subfolders(path) for path in children)
        suffixes = (".npz",) if pictures else (".npz", *tables.SUFFIXES)
        paths = [p for p in children if p.is_dir() or p.suffix.lower() in suffixes]
        if unread := [
            p.name for p in children if p not in paths and p.suffix.lower() not in _NOTES
        ]:
            warnings.warn(
                f"{root}: these files are not read as tasks: {listing.some(unread)}. Save tables "
                "as CSV and arrays as .npz, unpack archives, and keep tables apart from images.",
                stacklevel=2,
            )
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
        stamp = f"{listing.stamp(path.parent, [path])} v{_NPZ_VERSION}"
        return cache.cached(self.name, source, stamp, convert)

    def _add(
        self, writer: cache.Writer, where: str, split: str, x: np.ndarray, start: int, y: np.ndarray
    ) -> None:
        batch = images.channels_last(x) if x.dtype == np.uint8 else None
        if batch is None:
            rounded = arrays.finite(where, x, start)
            # Rows may be standardised, which needs the last digits of a large number.
            exact = x.ndim == 2 and not np.can_cast(x.dtype, np.float32)
            writer.add(split, x.astype(np.float64) if exact else rounded, y)
            return
        # Small images may grow a thousandfold, so a chunk is resized in parts.
        step = arrays.chunk_rows((1, self.image_size, self.image_size, self.channels))
        for at in range(0, len(batch), step):
            resized = images.resize_batch(batch[at : at + step], self.image_size, self.channels)
            writer.add(split, resized, y[at : at + step])


def _table_files(path: Path) -> dict[str, Path]:
    """Returns a task's CSV file for each split; none if the task is of another kind."""
    if not path.is_dir():
        return {"train": path} if path.suffix.lower() in tables.SUFFIXES else {}
    if listing.subfolders(path):
        return {}
    found = {
        split: listing.find(path, *(name + suffix for name in names for suffix in tables.SUFFIXES))
        for split, names in folders.SPLIT_NAMES.items()
    }
    return {split: file for split, file in found.items() if file} if found["train"] else {}


def _has_images(path: Path) -> bool:
    return path.is_dir() and not _table_files(path)


def _task_name(path: Path) -> str:
    return path.name if path.is_dir() else path.stem
