"""Where a stored memory lies: in a file of its own, in one of Keras' files, or in an export."""

from __future__ import annotations

import contextlib
import itertools
import json
import math
import os
import pathlib
import zipfile
from collections.abc import Callable, Iterator
from typing import Any

import h5py
import numpy as np

from gpm_tf.core import files
from gpm_tf.core.backend import internals, require_tensorflow
from gpm_tf.core.memory.state import Snapshot
from gpm_tf.core.memory.storage import damaged, decode

# In Keras' stores, this names both the memory's group and each array of bytes within it.
KEY = "gpm_memory"
# The mark that is written before the weights.
_BEGUN = f"{KEY}/begun"
# The mark that is written after the memory.
_ENDED = f"{KEY}/ended"
# Lists the saved layers that hold copies of protected weights without their memory.
COPIES = f"{KEY}/copies"
# Lists the `trainable` of each layer, from format version 7 on.
TRAINABLE = f"{KEY}/trainable"
# Where the memory lies within the folder of a SavedModel.
EXPORT_FILE = "assets.extra/gpm_memory.npz"
# Up to format version 4 the optimizer held the memory. Mixed precision puts it within another.
_OPTIMIZERS = "optimizer", "optimizer/inner_optimizer"


@contextlib.contextmanager
def writing(store: Any, tasks: int) -> Iterator[None]:
    """Marks one of Keras' stores of weights before and after all else is written to it.

    Keras writes in place, so an interruption could leave whole weights without their memory. The
    marks hold the number of tasks, so that the last shard of an earlier save cannot end this one.
    """
    put(store, str(tasks).encode(), _BEGUN)
    yield
    put(store, str(tasks).encode(), _ENDED)


def put(store: Any, blob: bytes, path: str = KEY) -> None:
    """Adds bytes, by default the memory's, to such a store, in pieces that fit its shards."""
    shard_size = getattr(store, "max_shard_size", None) or math.inf
    size = int(min(shard_size, 2**30))  # No piece is larger than 1 GiB.
    for number, start in enumerate(range(0, len(blob), size)):
        store.make(f"{path}/{number}")[KEY] = np.frombuffer(blob, np.uint8)[start : start + size]


def _read_piece(store: Any, path: str) -> bytes:
    entry = store.get(path)
    if KEY not in entry.keys():  # noqa: SIM118
        return b""
    return np.asarray(entry[KEY]).tobytes()


def _join_pieces(store: Any, path: str) -> bytes:
    pieces = (_read_piece(store, f"{path}/{number}") for number in itertools.count())
    return b"".join(itertools.takewhile(bool, pieces))


def put_list(store: Any, path: str, values: list[Any]) -> None:
    """Adds a list to such a store as JSON, unless it is empty."""
    if values:
        put(store, json.dumps(values).encode(), path)


def get_list(store: Any, path: str) -> list[Any]:
    return list(json.loads(_join_pieces(store, path) or b"[]"))


def get(store: Any, models: tuple[str, ...] = ("",)) -> tuple[str, bytes] | None:
    """Returns the path of the model that has a memory in such a store, and the memory's bytes.

    `models` has the paths of the models whose optimizers may hold the memory of an older file.
    """
    if _join_pieces(store, _BEGUN) != _join_pieces(store, _ENDED):  # Older files have neither mark.
        raise ValueError(
            "The saving of this file was interrupted, so it lacks all or part of its memory. "
            "Save the model again, or restore the file from a copy."
        )
    if blob := _join_pieces(store, KEY):
        return "", blob
    if _join_pieces(store, _BEGUN) not in (b"", b"0"):
        raise damaged("The saved memory", ValueError("the file counts tasks, and has none"))
    for model, optimizer in itertools.product(models, _OPTIMIZERS):
        if blob := _read_piece(store, f"{model}/{optimizer}".lstrip("/")):
            return model, blob
    return None


def write(path: str | os.PathLike[str], blob: bytes) -> None:
    """Writes a whole file or, on any failure, leaves what was there."""
    path = files.local_path("path", path)
    if path.is_dir():
        raise IsADirectoryError(f"'{path}' is a folder. Give the memory a file name.")
    if path.name.endswith((".keras", ".h5")):
        raise ValueError(
            f"'{path}' names a model file. Use `model.save`, or a name like memory.gpm."
        )
    path.parent.mkdir(parents=True, exist_ok=True)
    with files.atomic(path) as file:
        file.write(blob)


def read(path: str | os.PathLike[str]) -> Snapshot:
    """Reads a memory file, or the memory within a `.keras` file, a weights file or an export."""
    path = files.local_path("path", path)
    source = f"'{path}'"
    if not path.exists():
        raise FileNotFoundError(
            f"{source} does not exist. Pass the path that the memory was saved to."
        )
    if (path / EXPORT_FILE).is_file():
        return decode((path / EXPORT_FILE).read_bytes(), source, _variable_reader(path))
    try:
        blob = _read_blob(path)
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile) as error:
        raise damaged(source, error) from error
    if blob is None:
        raise ValueError(
            f"{source} holds no memory. Its model had none, or it is an export without "
            "`include_memory`, or it is in Keras' old .h5 format."
        )
    return decode(blob, source)


def _read_blob(path: pathlib.Path) -> bytes | None:
    """Returns the memory's bytes, from its own file or from any of Keras' forms of a model."""
    if path.is_dir():
        path = path / "model.weights.h5"
    if not path.exists():
        return None
    with contextlib.ExitStack() as stack:
        archive = None
        if zipfile.is_zipfile(path):
            archive = stack.enter_context(zipfile.ZipFile(path))
        if archive and "model.weights.h5" in archive.namelist():
            store = internals.saving_lib.H5IOStore("model.weights.h5", archive)
        elif not archive and h5py.is_hdf5(path):
            store = internals.saving_lib.H5IOStore(path)
        else:
            return path.read_bytes()
        _, blob = get(stack.enter_context(contextlib.closing(store))) or ("", None)
    return blob


def _variable_reader(export: pathlib.Path) -> Callable[[str], np.ndarray]:
    require_tensorflow("Reading a SavedModel", "A .keras file or a memory file opens on any.")
    import tensorflow as tf

    def read_variable(key: str) -> np.ndarray:
        try:
            return tf.train.load_variable(str(export / "variables" / "variables"), key)
        except tf.errors.OpError as error:
            raise ValueError(error.message) from error

    return read_variable
