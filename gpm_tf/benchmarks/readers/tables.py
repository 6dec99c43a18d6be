"""Reads a task from CSV files: a header, a column of labels, and columns of numbers."""

from __future__ import annotations

import csv
import dataclasses
import hashlib
import re
import unicodedata
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import arrays, cache, listing

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv")
OPTIONS = ("encoding", "sep", "skiprows", "skipfooter", "comment", "decimal", "thousands")

# Neither 1,234 nor 123,456: in those the comma may separate thousands.
_DECIMAL_COMMA = r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d*,\d+(?:[eE][-+]?\d+)?"
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """How to read the user's tables; the fields are settings of `OwnData`."""

    label_column: str
    ignore_columns: Sequence[str]
    csv_options: Mapping[str, Any]

    def __post_init__(self) -> None:
        if not isinstance(self.label_column, str):
            raise DataError(f"`label_column` must be a column's name; got {self.label_column!r}.")
        if not isinstance(self.ignore_columns, list | tuple):
            raise DataError(
                f"`ignore_columns` must be a list such as ['id']; got {self.ignore_columns!r}."
            )
        if not isinstance(self.csv_options, Mapping) or not set(self.csv_options) <= set(OPTIONS):
            raise DataError(
                f"`csv_options` must be a dict with keys out of {', '.join(OPTIONS)}; "
                f"got {self.csv_options!r}."
            )


def read(files: Mapping[str, Path], form: TableFormat, columns: Sequence[str]) -> cache.Dataset:
    """Returns a task from its file for each split.

    Args:
        files: By split, with `train` first.
        form: How to read them.
        columns: The input columns of earlier tasks, in their order; empty for the first table.
    """
    inputs, labels, digest = {}, {}, hashlib.sha256()
    for split, path in files.items():
        cells = _under_header(path, _cells(path, form.csv_options), form)
        labels[split] = _labels(path, cells.pop(form.label_column))
        columns = columns or list(cells.columns)
        inputs[split] = _numbers(path, _in_order(path, cells, columns), form.csv_options)
    classes, codes = arrays.encode_labels(str(files["train"]), labels)
    for split, x in inputs.items():
        digest.update(split.encode() + x.tobytes() + codes[split].tobytes())
    splits = {split: cache.Split(x, codes[split]) for split, x in inputs.items()}
    return cache.Dataset(splits, classes, digest.hexdigest(), tuple(columns))


def _cells(path: Path, options: Mapping[str, Any]) -> pd.DataFrame:
    """Returns every row that is not empty as text, under its number in the file."""
    import pandas as pd

    options = {"sep": None, "encoding": "utf-8-sig", **options, "decimal": ".", "thousands": None}
    try:
        cells = pd.read_csv(
            path, header=None, dtype=str, na_filter=False, engine="python", **options
        )
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path} is not text in {options['encoding']} ({error}). Save it as CSV UTF-8, or name "
            "its encoding, as in OwnData.csv_options={'encoding': 'cp1252'} or 'utf-16'."
        ) from error
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(
            f"Cannot read {path} as a table: {error}. It needs a header in its first line, and as "
            "many cells in each row. Remove any title above the header, or describe the file, as "
            "in OwnData.csv_options={'skiprows': 2, 'sep': ';'}."
        ) from error
    cells = cells.fillna("").apply(lambda column: column.str.strip())
    cells.index += 1
    return cells[(cells != "").any(axis=1)]


def _under_header(path: Path, cells: pd.DataFrame, form: TableFormat) -> pd.DataFrame:
    """Returns the rows below the first that names the label column, in the columns to use."""
    label = listing.loose_key(form.label_column)
    top = [list(map(listing.loose_key, row)) for row in cells.head(20).to_numpy()]
    at = next((at for at, keys in enumerate(top) if label in keys), None)
    if at is None:
        raise DataError(
            f"{path} has no column named '{form.label_column}'; its first row holds: "
            f"{listing.some(cells.head(1).to_numpy().ravel(), 30)}. Name the column of classes, as "
            "in --gin_param=\"OwnData.label_column='species'\". If those are not the columns' "
            "names, add a header, or remove the lines above it, or skip them with "
            "OwnData.csv_options={'skiprows': 2}."
        )
    keys, header = top[at], cells.iloc[at]
    if twice := [header[place] for place, key in enumerate(keys) if key and keys.count(key) > 1]:
        raise DataError(f"{path} has several columns named {twice[0]}. Rename or remove them.")
    cells = cells.iloc[at + 1 :]
    cells = cells[(cells != header).any(axis=1)]  # Joined files repeat the header.
    ignored = set(map(listing.loose_key, form.ignore_columns)) - {label}
    names = {}
    for place, key in enumerate(keys):
        if key and not key.startswith("unnamed:") and key not in ignored:
            names[place] = form.label_column if key == label else header[place]
        elif key not in ignored and (cells[place] != "").any():
            warnings.warn(f"{path}: column {place + 1} has no name, and is left out.", stacklevel=2)
    if len(names) < 2 or cells.empty:
        raise DataError(f"{path} needs rows below its header, and inputs beside its labels.")
    totals = [
        (cells[at] == text).sum() for at, text in cells.iloc[-1].items() if _TOTAL.fullmatch(text)
    ]
    if 1 in totals:
        raise DataError(f"{path}, row {cells.index[-1]} is a total, not an example. Remove it.")
    return cells[list(names)].rename(columns=names)


def _in_order(path: Path, cells: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    own = {listing.loose_key(name): name for name in cells.columns}
    wanted = {listing.loose_key(name): name for name in columns}
    if odd := [name for key, name in (own | wanted).items() if (key in own) != (key in wanted)]:
        raise DataError(
            f"{path} and the first table differ in the columns {listing.some(odd)}. One network "
            "learns all tasks: give them the same columns, or list these in `ignore_columns`."
        )
    return cells[[own[key] for key in wanted]]


def _labels(path: Path, cells: pd.Series) -> np.ndarray:
    import pandas as pd

    if (cells == "").any():
        raise DataError(f"{path}, row {(cells == '').idxmax()} has no label. Add it, or remove it.")
    numbers = pd.to_numeric(cells.str.replace(r",0$", "", regex=True), errors="coerce")
    if np.isfinite(numbers).all():
        return numbers.to_numpy()
    names = sorted(set(map(listing.display_name, cells.unique())), key=listing.natural_key)
    keys = [unicodedata.normalize("NFKC", name).casefold().rstrip(".") for name in names]
    if alike := [name for name, key in zip(names, keys, strict=True) if keys.count(key) > 1]:
        warnings.warn(
            f"{path}: the labels {listing.some(alike)} look alike, but count as different "
            "classes. If they are one class, spell them the same.",
            stacklevel=2,
        )
    if odd := [repr(name) for name in names if not name.replace("\u200d", "").isprintable()]:
        warnings.warn(
            f"{path}: the labels {listing.some(odd)} hold invisible characters, and count as "
            "classes of their own. Retype them if that is not meant.",
            stacklevel=2,
        )
    return cells.to_numpy(str)


def _numbers(path: Path, cells: pd.DataFrame, options: Mapping[str, Any]) -> np.ndarray:
    import pandas as pd

    decimal, thousands = options.get("decimal"), options.get("thousands")
    if decimal is None:
        commas = any(column.str.fullmatch(_DECIMAL_COMMA).any() for _, column in cells.items())
        decimal = "," if thousands == "." or (commas and thousands != ",") else "."
    # Beside decimal commas, a point that is not declared a separator makes a cell unreadable.
    marks = {
        ".": "?",
        decimal: ".",
        "\N{MINUS SIGN}": "-",
        **({thousands: ""} if thousands else {}),
    }
    x = np.empty(cells.shape, np.float32)
    for place, (name, column) in enumerate(cells.items()):
        text = column.str.translate(str.maketrans(marks)).str.lower()
        values = pd.to_numeric(text.replace({"true": "1", "false": "0"}), errors="coerce")
        if (bad := ~(values.abs() <= np.finfo(np.float32).max)).any():
            row = bad.idxmax()
            found = f"holds {column[row]!r}, which is not a number" if column[row] else "is empty"
            raise DataError(
                f"{path}, row {row}: the column '{name}' {found}. Write a plain number there, or "
                f"leave the column out with OwnData.ignore_columns={[name]}. For numbers such as "
                "1.234,5, set OwnData.csv_options={'decimal': ',', 'thousands': '.'}."
            )
        x[:, place] = values
        if len(values) >= 10 and (np.diff(values) == 1).all():
            warnings.warn(
                f"{path}: the column '{name}' counts the rows, and is used as an input. If it is "
                f"not a measurement, set OwnData.ignore_columns={[name]}.",
                stacklevel=2,
            )
    return x
