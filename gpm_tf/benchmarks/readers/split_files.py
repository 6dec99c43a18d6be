"""miniImageNet's split files (`filename,label`), and the images that they name."""

from __future__ import annotations

import codecs
import csv
import io
import os
import re
from pathlib import Path

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import loose_key, name_key
from gpm_tf.benchmarks.readers import images, listing
from gpm_tf.benchmarks.readers.folders import ClassFiles

_DELIMITERS = ",;\t|"
# A class's WordNet id, then the image's position in the class's ImageNet folder, from 1.
_POSITION = re.compile(r"n\d{8}(\d{8})\.jpe?g")


def read_rows(path: Path) -> list[tuple[str, str]]:
    """Returns (filename, label) pairs from a CSV file, as an editor or a spreadsheet saves it."""
    try:
        data = path.read_bytes()
        for delimiter in _DELIMITERS:
            text = io.StringIO(_decode(data), newline=None)
            reader = csv.reader(text, delimiter=delimiter, skipinitialspace=True)
            rows = [(reader.line_num, [cell.strip() for cell in row]) for row in reader]
            for at, (_, row) in enumerate(rows):
                header = [loose_key(cell) for cell in row[:50]]
                if "filename" in header and "label" in header:
                    columns = header.index("filename"), header.index("label")
                    return _pairs(path, rows[at + 1 :], *columns)
                if at > 20:
                    break
    except (OSError, UnicodeError, csv.Error) as error:
        raise DataError(f"Cannot read {path}: {error}. Save it as CSV in UTF-8.") from error
    raise DataError(f"{path} has no header. Its first line must be: filename,label")


def _decode(data: bytes) -> str:
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return data.decode("utf-16")
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252")


def _pairs(
    path: Path, rows: list[tuple[int, list[str]]], name_column: int, label_column: int
) -> list[tuple[str, str]]:
    pairs = []
    for line, row in rows:
        if not any(row):
            continue
        name, label = (row[at] if at < len(row) else "" for at in (name_column, label_column))
        if not (name and label):
            raise DataError(
                f"{path}, line {line}: {','.join(row)[:80]!r} lacks a filename or a label. "
                "Complete the line or remove it."
            )
        if (loose_key(name), loose_key(label)) != ("filename", "label"):
            pairs.append((name, label))
    if not pairs:
        raise DataError(f"{path} lists no images. Download the split files again.")
    return list(dict.fromkeys(pairs))


def locate(path: Path, root: Path) -> ClassFiles:
    """Finds the images that a split file lists, in a flat folder or in ImageNet's class folders."""
    entries = listing.by_name(root)
    in_class: dict[str, tuple[list[str], dict[str, str]]] = {}
    classes: ClassFiles = {}
    missing = []
    for written, written_label in read_rows(path):
        name = name_key(written.replace("\\", "/").rsplit("/", 1)[-1])
        label = name_key(written_label)
        if label not in in_class:
            in_class[label] = _class_folder(entries.get(label))
        ordered, by_name = in_class[label]
        file = entries.get(name) or by_name.get(name)
        if file is None and (match := _POSITION.fullmatch(name)):
            # Positions mean something only among ImageNet's own files, such as n01532829_721.JPEG.
            position = int(match[1]) - 1
            if 0 <= position < len(ordered) and "_" in os.path.basename(ordered[position]):
                file = ordered[position]
        if file is None:
            missing.append(written)
        else:
            classes.setdefault(label, []).append(file)
    if missing:
        raise DataError(
            f"{root} lacks {len(missing)} of the images that {path} lists: "
            f"{listing.some(missing, 3)}. Unpack the images again. An ImageNet folder must hold "
            "the complete training set's class folders, such as n01532829/."
        )
    return classes


def _class_folder(folder: str | None) -> tuple[list[str], dict[str, str]]:
    """Returns a class's files in natural order, and by name."""
    if folder is None or not os.path.isdir(folder):
        return [], {}
    files = list(filter(images.may_be_image, listing.files_under(folder)))
    return files, {name_key(os.path.basename(file)): file for file in files}
