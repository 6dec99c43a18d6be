"""Cuts a CSV file into cells of text, under the names in its header."""

from __future__ import annotations

import csv
import dataclasses
import io
import re
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import loose_key
from gpm_tf.benchmarks.readers import listing

if TYPE_CHECKING:
    import pandas as pd

_LAYOUT_OPTIONS = ("skiprows", "skipfooter", "comment")
OPTIONS = (
    *("encoding", "sep", *_LAYOUT_OPTIONS),
    *("decimal", "thousands", "na_values", "keep_default_na"),
)
# Unlike pandas' list this lacks "None", which is a usual class or category.
GAPS = ("NA", "N/A", "n/a", "#N/A", "#NA", "<NA>", "NaN", "nan", "NULL", "null")

_SEPARATORS = ",;\t|"
_TOP_ROWS = 20
_TOTAL = re.compile(r"(grand )?totals?:?|sum:?", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class TableFormat:
    """How to read the user's tables; the fields are settings of `OwnData`."""

    label_column: str
    ignore_columns: Sequence[str]
    text_columns: Sequence[str]
    csv_options: Mapping[str, Any]
    min_category_rows: int

    def __post_init__(self) -> None:
        if not isinstance(self.label_column, str):
            raise DataError(f"`label_column` must be a column's name; got {self.label_column!r}.")
        if not isinstance(self.csv_options, Mapping) or not set(self.csv_options) <= set(OPTIONS):
            raise DataError(
                f"`csv_options` must be a dict with keys out of {', '.join(OPTIONS)}; "
                f"got {self.csv_options!r}."
            )
        for name, value in {
            "ignore_columns": self.ignore_columns,
            "text_columns": self.text_columns,
            "na_values": self.csv_options.get("na_values", ()),
        }.items():
            if not isinstance(value, list | tuple):
                raise DataError(f"`{name}` must be a list such as ['a', 'b']; got {value!r}.")

    @property
    def gaps(self) -> tuple[str, ...]:
        """The cells that count as empty."""
        usual = GAPS if self.csv_options.get("keep_default_na", True) else ()
        return (*usual, *map(str, self.csv_options.get("na_values", ())))


@dataclasses.dataclass(frozen=True)
class Cells:
    """A file's examples as text, with `""` for a gap, under the numbers of their rows."""

    path: Path
    separator: str
    inputs: pd.DataFrame
    labels: pd.Series


def read(path: Path, form: TableFormat) -> Cells:
    """Returns the rows below the first that names the label column, in the columns to use."""
    encoding = form.csv_options.get("encoding", "utf-8")
    try:
        text = path.read_text(encoding).removeprefix("\ufeff")
        separator, top, at = _header(path, text, form)
        # One more cell than the header's may hold a row's name.
        rows = _rows(text, separator, top.shape[1] + 1, form)
    except DataError:
        raise
    except (UnicodeError, LookupError) as error:
        raise DataError(
            f"{path} is not text in {encoding} ({error}). Save it as CSV UTF-8, or name its "
            "encoding, as in OwnData.csv_options={'encoding': 'cp1252'} or 'utf-16'."
        ) from error
    except (OSError, ValueError, csv.Error) as error:
        raise DataError(
            f"Cannot read {path} as a table: {error}. It needs a header, and as many cells in each "
            "row. Put a cell that holds the separator in quotes, and close every quote."
        ) from error
    cells = _named(path, top.loc[at].dropna().tolist(), rows.loc[at + 1 :], form)
    cells = _examples(path, cells.mask(cells.isin(form.gaps), ""), form)
    labels = cells.pop(form.label_column)
    return Cells(path, separator, cells, labels)


def _rows(
    text: str, separator: str, width: int, form: TableFormat, count: int | None = None
) -> pd.DataFrame:
    """Returns the rows that are not empty. The cells that a short row lacks are NaN."""
    import pandas as pd

    options = {key: form.csv_options[key] for key in _LAYOUT_OPTIONS if key in form.csv_options}
    rows = pd.read_csv(
        io.StringIO(text),
        sep=separator,
        names=range(width),
        dtype=object,
        na_filter=False,
        skipinitialspace=True,
        engine="python",
        nrows=count,
        **(options | {"skipfooter": 0} if count else options),
    )
    rows = rows.dropna(axis=1, how="all").apply(
        lambda column: column.str.strip().str.normalize("NFC")
    )
    rows.index += 1
    return rows[(rows.fillna("") != "").any(axis=1)]


def _header(path: Path, text: str, form: TableFormat) -> tuple[str, pd.DataFrame, int]:
    """Returns the separator that makes the label column's name a cell, the top rows and its row."""
    given, label = form.csv_options.get("sep"), loose_key(form.label_column)
    lines = text.split("\n")
    present = [one for one in _SEPARATORS if one in text]
    found, failure = [], None
    first: list[str] = []
    for separator in [given] if given else present or [" "]:
        pattern = separator if len(separator) > 1 else re.escape(separator)  # As pandas takes it.
        width = 1 + max(len(re.findall(pattern, line)) for line in lines)
        try:
            top = _rows(text, separator, width, form, _TOP_ROWS)
        except (ValueError, csv.Error) as error:  # Quotes make sense with one separator only.
            failure = error
            continue
        for at, row in top.iterrows():
            names = row.dropna().tolist()
            if len(names) > 1 and label in map(loose_key, names):
                found.append((len(names), separator, top, at))
                break
        first = max([first, *(row.dropna().tolist() for _, row in top.head(1).iterrows())], key=len)
    if found:
        return max(found, key=lambda one: one[0])[1:]
    if len(first) < 2 and (failure or not first):
        raise failure or ValueError("it is empty")
    raise DataError(
        f"{path} has no column named '{form.label_column}' beside others; its first row holds: "
        f"{listing.some(first, 30)}. Name the column of classes, as in "
        "--gin_param=\"OwnData.label_column='species'\". If those are not the columns' names, add "
        "a header, or describe the file, as in OwnData.csv_options={'skiprows': 30, 'sep': ':'}."
    )


def _named(path: Path, header: list[str], rows: pd.DataFrame, form: TableFormat) -> pd.DataFrame:
    """Returns the columns to use, under their names."""
    rows = rows[(rows.iloc[:, : len(header)] != header).any(axis=1)]  # Joined files repeat it.
    longer = (rows.iloc[:, len(header) :].fillna("") != "").any(axis=1)
    if longer.any():
        one_more = rows.notna().sum(axis=1) == len(header) + 1
        if not (one_more.all() and rows[0].is_unique):
            raise DataError(
                f"{path}, row {longer.idxmax()} has more cells than the header's {len(header)}. "
                "Name every column, and put a cell that holds the separator in quotes."
            )
        header = ["", *header]  # R writes each row's name first, and nothing above them.
    keys, label = list(map(loose_key, header)), loose_key(form.label_column)
    if twice := [header[place] for place, key in enumerate(keys) if key and keys.count(key) > 1]:
        raise DataError(f"{path} has several columns named {twice[0]}. Rename or remove them.")
    ignored = {loose_key(str(name)) for name in form.ignore_columns} - {label}
    names = {}
    for place, key in enumerate(keys):
        if key and not key.startswith("unnamed:") and key not in ignored:
            names[place] = form.label_column if key == label else header[place]
        elif key not in ignored and (rows[place].fillna("") != "").any():
            warnings.warn(f"{path}: column {place + 1} has no name, and is left out.", stacklevel=2)
    if len(names) < 2 or rows.empty:
        raise DataError(f"{path} needs rows below its header, and inputs beside its labels.")
    last = rows.iloc[-1].dropna()
    if any(_TOTAL.fullmatch(text) and (rows[at] == text).sum() == 1 for at, text in last.items()):
        raise DataError(f"{path}, row {rows.index[-1]} is a total, not an example. Remove it.")
    cells = rows[list(names)].rename(columns=names)
    if (short := cells.isna().any(axis=1)).any():
        raise DataError(
            f"{path}, row {short.idxmax()} has fewer cells than the header, so it is not clear "
            f"which are missing. It begins with {rows[0][short.idxmax()]!r}. Complete or remove "
            "it, or skip notes below the table with OwnData.csv_options={'skipfooter': 1}."
        )
    return cells


def _examples(path: Path, cells: pd.DataFrame, form: TableFormat) -> pd.DataFrame:
    """Leaves out the rows that nothing can be learned from."""
    unlabelled = cells[form.label_column] == ""
    bare = (cells.drop(columns=form.label_column) == "").all(axis=1) & ~unlabelled
    if (unlabelled | bare).all():
        raise DataError(f"{path} has no row with both a '{form.label_column}' and an input.")
    if unlabelled.any():
        warnings.warn(
            f"{path}: these rows have no label, and are left out: "
            f"{listing.some(cells.index[unlabelled])}. If a text such as NA is a class, set "
            "OwnData.csv_options={'keep_default_na': False}.",
            stacklevel=2,
        )
    if bare.any():
        warnings.warn(
            f"{path}: these rows have nothing but a label, and are left out: "
            f"{listing.some(cells.index[bare])}.",
            stacklevel=2,
        )
    return cells[~(unlabelled | bare)]
