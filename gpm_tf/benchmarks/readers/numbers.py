"""Reads a table's cells as numbers, and refuses those whose value is in doubt."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.encoding import TRUTH
from gpm_tf.benchmarks.readers.cells import Cells, TableFormat

if TYPE_CHECKING:
    import pandas as pd

# Neither 1,234 nor 123,456: in those the comma may separate thousands. Likewise for a point.
_DECIMAL_COMMA = r"[-+]?(?![1-9]\d{0,2},\d{3}$)\d*,\d+(?:[eE][-+]?\d+)?"
_DECIMAL_POINT = r"[-+]?(?![1-9]\d{0,2}\.\d{3}$)\d*\.\d+(?:[eE][-+]?\d+)?"
_POINT_IN_DOUBT = r"[-+]?[1-9]\d{0,2}\.\d{3}"
# What people mean as a number, readable or not: 1.5e3, 1 234,5, $12, (3), 40%.
_MEANT_AS_NUMBER = r"[-+\u2212('$€£¥\s]*[.,]?\d[\d.,'\u2019\s]*(?:[eE][-+]?\d+)?[-)%$€£¥\s]*"
# A few values such as "36 months" are categories. More are measurements.
_UNIT, _FEW_WITH_UNITS = r"[^\d]{0,8}[23]?", 10
_SHOWN_CELLS = 3


def are_numbers(column: pd.Series) -> bool:
    """Whether a column is meant as numbers. Then a stray text in it is an error, not a category."""
    values = column[column != ""].drop_duplicates()
    pattern = _MEANT_AS_NUMBER + (_UNIT if len(values) > _FEW_WITH_UNITS else "")
    meant, truth = values.str.fullmatch(pattern), values.str.lower().isin(list(TRUTH))
    return bool((meant | truth).all() or meant.mean() >= 0.5)


def read(
    files: Mapping[str, Cells], names: Sequence[str], form: TableFormat
) -> dict[str, dict[str, np.ndarray]]:
    """Returns the named columns of a task's files as float64, with NaN for a gap."""
    options = form.csv_options
    declared = bool(options.get("decimal") or options.get("thousands"))
    if not declared and not any(_has(file, names, _DECIMAL_POINT) for file in files.values()):
        for file in files.values():
            if not _has(file, names, _DECIMAL_COMMA):
                _refuse_doubtful_points(file, names)
    found = {}
    strays: dict[str, list[tuple[str, str]]] = {}
    for split, file in files.items():
        decimal, thousands = options.get("decimal"), options.get("thousands")
        if decimal is None:
            commas = thousands == "." or (thousands != "," and _has(file, names, _DECIMAL_COMMA))
            decimal = "," if commas else "."
        # Beside decimal commas, a point that is not declared a separator makes a cell unreadable.
        marks = {".": "?", decimal: ".", "\N{MINUS SIGN}": "-"}
        if thousands:
            marks[thousands] = ""
        found[split] = {name: _column(file, name, marks) for name in names}
        for name, values in found[split].items():
            column = file.inputs[name]
            unread = column[~(np.abs(values) <= np.finfo(np.float32).max) & (column != "")]
            for row, cell in unread.drop_duplicates().head(_SHOWN_CELLS).items():
                strays.setdefault(name, []).append((f"{file.path}, row {row}", cell))
    if strays:
        raise DataError(_about_strays(strays, form))
    return found


def _about_strays(strays: Mapping[str, list[tuple[str, str]]], form: TableFormat) -> str:
    """Takes each column's unreadable cells with their places. The advice keeps what is set."""
    lines = [
        f"{found[0][0]}: the column '{name}' has numbers, but holds "
        f"{', '.join(dict.fromkeys(repr(cell) for _, cell in found))}."
        for name, found in strays.items()
    ]
    lines.append("Write plain numbers there, or set what fits each column:")
    cells = (cell for found in strays.values() for _, cell in found)
    if words := [cell for cell in dict.fromkeys(cells) if not any(map(str.isdigit, cell))]:
        gaps = {**form.csv_options, "na_values": [*form.csv_options.get("na_values", ()), *words]}
        lines.append(f"  OwnData.csv_options={gaps} for missing values")
    lines += [
        "  OwnData.csv_options={'decimal': ',', 'thousands': '.'} for numbers such as 1.234,5, "
        "or {'thousands': ','} for 1,234.5",
        f"  OwnData.text_columns={[*form.text_columns, *strays]} for categories",
        f"  OwnData.ignore_columns={[*form.ignore_columns, *strays]} for what is not an input",
    ]
    return "\n".join(lines)


def _has(file: Cells, names: Sequence[str], pattern: str) -> bool:
    return any(file.inputs[name].str.fullmatch(pattern).any() for name in names)


def _refuse_doubtful_points(file: Cells, names: Sequence[str]) -> None:
    """Where a point separates thousands, spreadsheets separate cells by semicolons or tabs."""
    for name in names if file.separator != "," else ():
        column = file.inputs[name]
        doubtful = column.str.fullmatch(_POINT_IN_DOUBT)
        if doubtful.any() and (file.separator == ";" or column.str.fullmatch(r"-?\d{1,3}").any()):
            cell = column[row := doubtful.idxmax()]
            raise DataError(
                f"{file.path}, row {row}: the column '{name}' holds {cell!r}, which may be "
                f"{cell.replace('.', '')} or {float(cell):g}. For the first, set "
                "OwnData.csv_options={'thousands': '.'}; for the second, {'decimal': '.'}."
            )


def _column(file: Cells, name: str, marks: dict[str, str]) -> np.ndarray:
    import pandas as pd

    text = file.inputs[name].str.translate(str.maketrans(marks)).str.lower().replace(TRUTH)
    values = pd.to_numeric(text, errors="coerce").astype(np.float64)
    if len(values) >= 10 and (np.diff(values) == 1).all():
        warnings.warn(
            f"{file.path}: the column '{name}' counts the rows, and is used as an input. If it is "
            f"not a measurement, set OwnData.ignore_columns={[name]}.",
            stacklevel=2,
        )
    return values.to_numpy()
