"""Checkpoints: one after each task, and one after each epoch within a task.

Each is a zip of NumPy arrays with a JSON manifest, and no pickle. Zip's checksums expose damage.
"""

from __future__ import annotations

import json
import math
import pathlib
import re
import warnings
import zipfile
from typing import Any

import numpy as np

from gpm_tf.core.files import atomic
from gpm_tf.runner.folder import FORMAT_VERSION, check_version

_NAME = re.compile(r"task-(\d+)(?:-fit-(\d+)-epoch-(\d+))?\.npz")
_ARRAY = "__array__"


def write(path: pathlib.Path, state: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    names: dict[int, str] = {}

    def store(array: Any) -> Any:
        if not isinstance(array, np.ndarray | np.generic):
            raise TypeError(f"State must be arrays and JSON values. Received: {array!r}")
        name = names.setdefault(id(array), f"a{len(names)}")  # An array used twice is stored once.
        arrays[name] = array
        return {_ARRAY: name}

    manifest = json.dumps({"format_version": FORMAT_VERSION, "state": state}, default=store)
    with atomic(path) as file:
        np.savez(file, manifest=np.frombuffer(manifest.encode(), np.uint8), **arrays)


def read(path: pathlib.Path) -> dict[str, Any] | None:
    """Returns the state, or warns and returns `None` if the file is damaged."""
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            text = arrays["manifest"].tobytes()
            check_version(path, json.loads(text)["format_version"])
            manifest = json.loads(
                text, object_hook=lambda x: arrays[x[_ARRAY]] if _ARRAY in x else x
            )
            return manifest["state"]
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError, NotImplementedError) as error:
        warnings.warn(f"'{path}' is damaged ({error}); using the checkpoint before.", stacklevel=2)
        return None


class Checkpoints:
    """The checkpoints in a folder. Tasks and epochs are numbered from 1, fits from 0."""

    def __init__(self, folder: pathlib.Path) -> None:
        self._folder = folder

    def _files(self) -> list[tuple[int, int | None, int, pathlib.Path]]:
        """Lists `(task, fit, epoch, path)`, newest first. A finished task has no fit."""
        matches = [(_NAME.fullmatch(path.name), path) for path in self._folder.glob("task-*")]
        files = [
            (int(m[1]), None if m[2] is None else int(m[2]), int(m[3] or 0), path)
            for m, path in matches
            if m
        ]
        return sorted(files, key=lambda f: (f[0], f[1] is None, f[1], f[2]), reverse=True)

    def last_task(self) -> dict[str, Any] | None:
        return self._first_whole([path for _, fit, _, path in self._files() if fit is None])

    def last_epochs(self, task: int) -> dict[int, dict[str, Any]]:
        """Returns the newest state of each fit of an unfinished task."""
        files = [(fit, path) for number, fit, _, path in self._files() if number == task]
        fits = sorted({fit for fit, _ in files if fit is not None})
        states = {fit: self._first_whole([p for f, p in files if f == fit]) for fit in fits}
        return {fit: state for fit, state in states.items() if state is not None}

    def _first_whole(self, paths: list[pathlib.Path]) -> dict[str, Any] | None:
        return next((state for state in map(read, paths) if state is not None), None)

    def save_epoch(self, task: int, fit: int, epoch: int, state: dict[str, Any]) -> None:
        """Keeps, to fall back on, the epoch before and the last epochs of the task's other fits."""
        self._folder.mkdir(exist_ok=True)
        write(self._folder / f"task-{task:04}-fit-{fit:03}-epoch-{epoch:04}.npz", state)
        for number, other, older, path in self._files():
            if (number, other) == (task, fit) and older < epoch - 1:
                path.unlink()
        self._keep_last_epochs(task, fits=fit)

    def save_task(self, task: int, state: dict[str, Any]) -> None:
        """Keeps, to fall back on, the task before and this task's last epochs."""
        self._folder.mkdir(exist_ok=True)
        write(self._folder / f"task-{task:04}.npz", state)
        for number, fit, _, path in self._files():
            if number < (task - 1 if fit is None else task):
                path.unlink()
        self._keep_last_epochs(task)

    def _keep_last_epochs(self, task: int, fits: float = math.inf) -> None:
        """Leaves each of the task's first `fits` with its newest file alone."""
        seen: set[int] = set()
        for number, fit, _, path in self._files():
            if number == task and fit is not None and fit < fits:
                if fit in seen:
                    path.unlink()
                seen.add(fit)
