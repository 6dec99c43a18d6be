"""A run's output folder: one run at a time, one configuration, and whole files only."""

from __future__ import annotations

import contextlib
import json
import pathlib
from collections.abc import Iterator
from typing import Any

import filelock

from gpm_tf.core.files import atomic
from gpm_tf.runner.settings import differences

FORMAT_VERSION = 1


class RunError(RuntimeError):
    """The run cannot start or go on. The message names the cause and the fix."""


def write_json(path: pathlib.Path, data: Any) -> None:
    with atomic(path) as file:
        file.write(json.dumps(data, indent=1).encode() + b"\n")


@contextlib.contextmanager
def locked(folder: pathlib.Path) -> Iterator[None]:
    """Holds the folder. The system releases it when the process ends, however it ends."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / ".lock")
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise RunError(
            f"Another run is using '{folder}'. Wait for it, or choose another output folder."
        ) from None
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise RunError(
            f"'{folder}' cannot be the output folder ({error.strerror}). Choose another."
        ) from None
    try:
        yield
    finally:
        lock.release()


def check_settings(folder: pathlib.Path, old: dict[str, Any], new: dict[str, Any]) -> None:
    if changed := differences(old, new):
        raise RunError(
            f"'{folder}' holds a run with other settings:\n  "
            + "\n  ".join(changed)
            + "\nUse the same settings to resume it, or choose another output folder. The launcher "
            "keeps a run's settings in its config.gin, which --gin_file takes."
        )


def check_version(what: pathlib.Path, version: int) -> None:
    if version > FORMAT_VERSION:
        raise RunError(
            f"'{what}' has format version {version}, newer than the version {FORMAT_VERSION} that "
            "this release reads. Upgrade gpm_tf."
        )
