"""Streams labelled arrays out of `.npz` files, which may be larger than RAM. Never unpickles."""

from __future__ import annotations

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import loose_key
from gpm_tf.benchmarks.readers import arrays, listing

_SUFFIXES = {
    "train": ("train", ""),
    "validation": ("val", "valid", "validation"),
    "test": ("test",),
}
_DAMAGE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)


class NpzFile:
    """An `.npz` of `x_train` and `y_train` (or `x` and `y`), perhaps with `_val` and `_test` pairs.

    Attributes:
        labels: One value per example, for each split that the file has.
        shapes: The shape of each split's inputs.
        dtypes: Their dtype.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.labels: dict[str, np.ndarray] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, np.dtype] = {}
        self._inputs: dict[str, str] = {}
        with self._archive() as archive:
            stems = {name.removesuffix(".npy"): name for name in archive.namelist()}
            members = {loose_key(stem): name for stem, name in stems.items()}
            for split, suffixes in _SUFFIXES.items():
                x, y = (
                    next((members[k] for s in suffixes for k in (a + s, s + a) if k in members), "")
                    for a in "xy"
                )
                if x and y:
                    self._index(archive, split, x, y)
                elif x or y or split == "train":
                    raise DataError(
                        f"{path} needs the arrays x_{suffixes[0]} and y_{suffixes[0]}; it holds: "
                        f"{listing.some(stems, 8) or 'nothing'}. Save it with np.savez(path, "
                        "x_train=..., y_train=..., x_test=..., y_test=...)."
                    )

    def where(self, split: str) -> str:
        """Names a split in messages."""
        return f"{self.path} ({split})"

    def chunks(self, split: str) -> Iterator[tuple[slice, np.ndarray]]:
        """Yields a split's inputs a few megabytes at a time, with their positions."""
        with self._archive() as archive, archive.open(self._inputs[split]) as file:
            shape, column_major, dtype = self._header(file)
            # Examples of a column-major array are not contiguous, so it is read whole.
            step = shape[0] if column_major else arrays.chunk_rows(shape)
            for start in range(0, shape[0], step):
                count = min(step, shape[0] - start)
                flat = np.frombuffer(
                    file.read(count * math.prod(shape[1:]) * dtype.itemsize), dtype
                )
                x = flat.reshape((count, *shape[1:]), order="F" if column_major else "C")
                yield slice(start, start + count), x

    def _index(self, archive: zipfile.ZipFile, split: str, x: str, y: str) -> None:
        with archive.open(y) as file:
            shape, column_major, dtype = self._header(file)
            labels = np.frombuffer(file.read(), dtype)
            labels = labels.reshape(shape, order="F" if column_major else "C")
        with archive.open(x) as file:
            shape, _, dtype = self._header(file)
        self.labels[split] = arrays.flat_labels(self.where(split), labels)
        arrays.check_inputs(self.where(split), shape, dtype, len(self.labels[split]))
        self._inputs[split], self.shapes[split], self.dtypes[split] = x, shape, dtype

    def _header(self, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
        npy = np.lib.format
        first_version = npy.read_magic(file) == (1, 0)
        header = (npy.read_array_header_1_0 if first_version else npy.read_array_header_2_0)(file)
        if header[2].hasobject:
            raise DataError(
                f"{self.path}: {file.name} holds Python objects, and unpickling them could run "
                "code. Save it as an array of numbers or strings, for instance y.astype(str)."
            )
        return header

    @contextlib.contextmanager
    def _archive(self) -> Iterator[zipfile.ZipFile]:
        try:
            with zipfile.ZipFile(self.path) as archive:
                yield archive
        except DataError:
            raise
        except (*_DAMAGE, tokenize.TokenError) as error:
            raise DataError(
                f"Cannot read {self.path} as an .npz file: {error}. Copy it again, or save it "
                "with np.savez."
            ) from error
