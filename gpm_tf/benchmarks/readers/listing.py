"""Reads folders as people keep them: any case, either Unicode form, with system files about."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterable
from pathlib import Path

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import display_name, loose_key, name_key

_SYSTEM_NAMES = {
    "$recycle.bin",
    "@eadir",
    "__macosx",
    "__pycache__",
    "desktop.ini",
    "icon\r",
    "lost+found",
    "system volume information",
    "thumbs.db",
}


def natural_key(name: str) -> tuple[list[str | int], str]:
    """Sorts `task2` before `Task10`."""
    parts = re.split(r"(\d+)", name_key(name))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def _entries(folder: str | Path) -> list[os.DirEntry[str]]:
    try:
        with os.scandir(folder) as entries:
            return [
                entry
                for entry in entries
                if not entry.name.startswith((".", "~$"))
                and entry.name.lower() not in _SYSTEM_NAMES
            ]
    except OSError as error:
        raise DataError(
            f"Cannot list {folder}: {error.strerror}. Check the path and its permissions."
        ) from error


def children(folder: Path) -> list[Path]:
    """Lists a folder in natural order, without hidden and system files."""
    return [folder / name for name in sorted((e.name for e in _entries(folder)), key=natural_key)]


def by_name(folder: Path) -> dict[str, str]:
    """Returns the path of each visible entry under its `name_key`. Fast on large folders."""
    return {name_key(entry.name): entry.path for entry in _entries(folder)}


def subfolders(folder: Path) -> list[Path]:
    """Lists the visible folders in a folder, in natural order."""
    names = (entry.name for entry in _entries(folder) if entry.is_dir())
    return [folder / name for name in sorted(names, key=natural_key)]


def find(folder: Path, *names: str) -> Path | None:
    """Returns the entry of `folder` for the first of `names` that it has, in any spelling."""
    if not folder.is_dir():
        return None
    present = {loose_key(name): name for name in sorted(e.name for e in _entries(folder))}
    for name in names:
        if loose_key(name) in present:
            return folder / present[loose_key(name)]
    return None


def files_under(folder: str | Path, _above: frozenset[str] = frozenset()) -> list[str]:
    """Lists visible files at any depth in natural order. Links are followed, but not in circles."""
    real = os.path.realpath(folder)
    if real in _above:
        return []
    files = []
    for entry in sorted(_entries(folder), key=lambda entry: natural_key(entry.name)):
        files += files_under(entry.path, _above | {real}) if entry.is_dir() else [entry.path]
    return files


def stamp(root: Path, files: Iterable[str | Path]) -> str:
    """Returns a value that changes when any of these files does, without reading them."""
    digest = hashlib.sha256()
    prefix = os.path.join(root, "")
    for file in files:
        try:
            status = os.stat(file)
            state = (status.st_size, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            state = None
        digest.update(ascii((os.fspath(file).removeprefix(prefix), state)).encode())
    return digest.hexdigest()


def some(names: Iterable[object], most: int = 5) -> str:
    """Joins the first few names for a message."""
    texts = [display_name(str(name)) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most} more" if texts[most:] else "")
