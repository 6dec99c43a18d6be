"""Converted data on disk: written once and atomically, then memory-mapped.

An entry is the folder `CACHE/vFORMAT/NAME-SOURCE/STAMP`, where SOURCE is a hash of the source's
path and the conversion's settings, and STAMP one of the state of its files. It holds raw inputs
and labels per split, and `meta.json`. It is written under a lock and gets its name last.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import json
import math
import os
import shutil
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import filelock
import numpy as np
from numpy.typing import ArrayLike

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.encoding import Column

# Raise this when the layout changes. It converts and downloads everything again, so a reader whose
# own result changes puts a version in its stamp instead.
FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Split:
    """Inputs, and for each its position in the data set's classes."""

    x: np.ndarray
    y: np.ndarray


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Splits by name (`train`, perhaps `validation` and `test`), and a hash of their content.

    A table with a header also has its input `columns`, with the text values so far.
    """

    splits: dict[str, Split]
    classes: list[str]
    digest: str
    columns: tuple[Column, ...] = ()


class Writer:
    """Appends examples to a new entry, so that a conversion never holds all of them."""

    def __init__(self, folder: Path, stack: contextlib.ExitStack) -> None:
        self._folder = folder
        self._stack = stack
        self._files: dict[str, BinaryIO] = {}
        self._splits: dict[str, dict[str, Any]] = {}
        self._warnings: list[str] = []
        self._digest = hashlib.sha256()

    def add(self, split: str, x: np.ndarray, y: ArrayLike) -> None:
        """Appends a batch. All batches of a split have one dtype and one shape per example."""
        meta = self._splits.setdefault(split, {"dtype": x.dtype.str, "shape": [0, *x.shape[1:]]})
        meta["shape"][0] += len(x)
        for name, array in ((f"{split}.x", x), (f"{split}.y", np.asarray(y, "<i4"))):
            # Stored runs hold hashes of inputs as the network gets them.
            self._digest.update((array.astype("f4") if array.dtype == "f8" else array).tobytes())
            self._file(name).write(array.tobytes())

    def warn(self, message: str) -> None:
        """Records a warning, which every later use of the entry repeats."""
        self._warnings.append(message)

    def finish(self, classes: Sequence[str]) -> None:
        """Writes the description, and waits until everything is on the disk."""
        meta = {
            "splits": self._splits,
            "classes": list(classes),
            "digest": self._digest.hexdigest(),
            "warnings": self._warnings,
        }
        self._file("meta.json").write(json.dumps(meta).encode())
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())

    def _file(self, name: str) -> BinaryIO:
        if name not in self._files:
            self._files[name] = self._stack.enter_context((self._folder / name).open("wb"))
        return self._files[name]


def cache_dir() -> Path:
    """Returns `GPM_TF_CACHE`, or else `gpm_tf` in the user's cache folder."""
    if chosen := os.environ.get("GPM_TF_CACHE"):
        return Path(chosen).expanduser()
    if base := os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA"):
        return Path(base) / "gpm_tf"
    return Path.home() / ("Library/Caches" if sys.platform == "darwin" else ".cache") / "gpm_tf"


def cached(
    name: str, source: object, stamp: str, convert: Callable[[Writer], Sequence[str]]
) -> Dataset:
    """Returns a data set from the cache, converting it first if need be.

    Args:
        name: Starts the entry's folder name.
        source: The source's absolute path and the settings; its `repr` picks the entry.
        stamp: The source's state. An entry with another stamp is replaced.
        convert: Adds all examples to the writer, and returns the class names.
    """
    home = cache_dir() / f"v{FORMAT}" / f"{name}-{_short_hash(source)}"
    entry = home / _short_hash(stamp)
    if (dataset := _open(entry)) is not None:
        return dataset
    try:
        home.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(home / "lock"):
            # Another process may have converted it while this one waited.
            if (dataset := _open(entry)) is None:
                _write(entry, convert)
                dataset = _open(entry)
    except OSError as error:
        raise unwritable(error) from error
    if dataset is None:
        raise unwritable(OSError(f"{entry} could not be read back"))
    return dataset


def unwritable(error: OSError) -> DataError:
    """Returns the error for a cache folder that is full or read-only."""
    return DataError(
        f"Cannot write converted data to {cache_dir()}: {error}. Free some space there, or set "
        "the environment variable GPM_TF_CACHE to a writable folder."
    )


def _short_hash(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:16]


def _write(entry: Path, convert: Callable[[Writer], Sequence[str]]) -> None:
    # Whatever is here is stale, damaged or left by a killed process.
    for old in entry.parent.iterdir():
        if old.is_dir():
            shutil.rmtree(old, ignore_errors=True)
    partial = entry.with_name("partial")
    partial.mkdir()
    try:
        with contextlib.ExitStack() as stack:
            writer = Writer(partial, stack)
            writer.finish(convert(writer))
        partial.rename(entry)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _open(entry: Path) -> Dataset | None:
    """Returns `None` for an entry that is absent or damaged."""
    try:
        meta = json.loads((entry / "meta.json").read_bytes())
        splits = {
            name: Split(
                _mapped(entry / f"{name}.x", split["dtype"], split["shape"]),
                _mapped(entry / f"{name}.y", "<i4", split["shape"][:1]),
            )
            for name, split in meta["splits"].items()
        }
        dataset, messages = Dataset(splits, meta["classes"], meta["digest"]), meta["warnings"]
    except (OSError, ValueError, KeyError, TypeError):
        return None
    for message in messages:
        warnings.warn(message, stacklevel=2)
    return dataset


def _mapped(path: Path, dtype: str, shape: list[int]) -> np.ndarray:
    if not math.prod(shape):
        return np.empty(shape, dtype)
    return np.asarray(np.memmap(path, dtype, "r", shape=tuple(shape)))
