"""Writes files and folders whole or not at all, on the local file system."""

from __future__ import annotations

import contextlib
import glob
import os
import pathlib
import re
import shutil
import uuid
from collections.abc import Iterator
from typing import IO

PathLike = str | os.PathLike[str]


def local_path(name: str, value: PathLike, error: type[Exception] = ValueError) -> pathlib.Path:
    """Returns the argument `name` as a path, and refuses an address such as `gs://bucket/run`."""
    # One slash is enough, since `pathlib` turns `gs://` into `gs:/`. A scheme has at least two
    # letters, which lets a drive such as `C:/` pass.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(value)):
        raise error(
            f"`{name}` must be a path on this machine, but '{value}' is an address. Mount the "
            "storage (with gcsfuse, say) and give the mounted path, or use a local path and copy "
            "it with `tf.io.gfile`."
        )
    return pathlib.Path(value).expanduser()


@contextlib.contextmanager
def atomic(path: pathlib.Path) -> Iterator[IO[bytes]]:
    """Opens a file that takes `path`'s place only once it is whole and on disk."""
    with _use_temporary_path(path) as temporary:
        with temporary.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary.replace(path)


@contextlib.contextmanager
def atomic_folder(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives the path of a folder to write, which then takes `path`'s place."""
    with _use_temporary_path(path) as new:
        yield new
        old = new.with_suffix(".old")
        if path.exists():
            path.rename(old)
        try:
            new.rename(path)
        except OSError:
            if old.exists():
                old.rename(path)
            raise
        _remove(old)


@contextlib.contextmanager
def _use_temporary_path(path: pathlib.Path) -> Iterator[pathlib.Path]:
    """Gives a temporary path beside `path`, and removes what is there afterwards.

    After a success, it also removes what earlier writers left behind when they were killed.
    """
    temporary = path.with_name(f".{path.name}.{uuid.uuid4().hex}.tmp")
    stale = [
        sibling
        for sibling in path.parent.glob(f".{glob.escape(path.name)}.*")
        if re.fullmatch(r"(\w+\.)?(tmp|old)", sibling.name[len(path.name) + 2 :])
    ]
    try:
        yield temporary
    finally:
        _remove(temporary)
    for sibling in stale:
        _remove(sibling)


def _remove(path: pathlib.Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
