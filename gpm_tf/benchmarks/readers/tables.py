"""Reads a task from CSV files: a header, a column of labels, and columns of numbers or text."""

from __future__ import annotations

import dataclasses
import hashlib
import math
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.encoding import Column
from gpm_tf.benchmarks.names import loose_key
from gpm_tf.benchmarks.readers import arrays, cache, cells, listing, numbers, spelling
from gpm_tf.benchmarks.readers.cells import Cells, TableFormat

if TYPE_CHECKING:
    import pandas as pd

SUFFIXES = (".csv", ".tsv")

# A network's width is fixed, so a text column keeps inputs for the values of later tasks: as many
# again as the first task has, and these.
_SPARE_INPUTS = 8
_MOST_INPUTS = 500
_DATE_OR_TIME = r"(?:\d{4}[-/.]\d\d?[-/.]|\d\d?[-/.]\d\d?[-/.]|\d\d?:)\d\d"


def read(files: Mapping[str, Path], form: TableFormat, columns: Sequence[Column]) -> cache.Dataset:
    """Returns a task from its file for each split, in the form that `Encoding.from_stored` takes.

    Args:
        files: By split, with `train` first.
        form: How to read them.
        columns: The input columns as the table before left them; empty for the first table.
    """
    import pandas as pd

    tables = {split: cells.read(path, form) for split, path in files.items()}
    names = [column.name for column in columns] or list(tables["train"].inputs)
    tables = {split: _in_order(table, names) for split, table in tables.items()}
    where, whole = str(files["train"]), pd.concat([table.inputs for table in tables.values()])
    columns = columns or _first_columns(where, whole, form)
    columns = tuple(_with_values(where, column, whole[column.name]) for column in columns)
    columns = _with_rare_counted(tables["train"], columns, form.min_category_rows)
    measured = [column.name for column in columns if column.values is None]
    values = numbers.read(tables, measured, form)
    classes, codes = _labels(where, tables)
    splits, digest = {}, hashlib.sha256()
    for split, table in tables.items():
        for column in columns:
            if column.values is not None:
                known = pd.Index(column.values, dtype=object)
                values[split][column.name] = known.get_indexer(table.inputs[column.name])
        x = np.stack([values[split][name] for name in names], axis=1, dtype=np.float64)
        splits[split] = cache.Split(x, codes[split])
        digest.update(split.encode() + x.astype(np.float32).tobytes() + codes[split].tobytes())
    for at, column in enumerate(columns):
        digest.update(ascii(column.values).encode() if column.values else b"")
        # Stored runs hold digests of rows in which the rare values still have their places.
        rare = [place for place, value in enumerate(column.public_values) if value is None]
        for part in splits.values():
            part.x[np.isin(part.x[:, at], rare), at] = -1
    return cache.Dataset(splits, classes, digest.hexdigest(), columns)


def _in_order(table: Cells, names: Sequence[str]) -> Cells:
    own = {loose_key(name): name for name in table.inputs}
    wanted = {loose_key(name): name for name in names}
    if odd := [name for key, name in (own | wanted).items() if (key in own) != (key in wanted)]:
        raise DataError(
            f"{table.path} and the first table differ in the columns {listing.some(odd)}. One "
            "network learns all tasks: give them the same columns, or list these in "
            "`ignore_columns`."
        )
    inputs = table.inputs[[own[key] for key in wanted]].set_axis(names, axis=1)
    return dataclasses.replace(table, inputs=inputs)


def _first_columns(where: str, table: pd.DataFrame, form: TableFormat) -> list[Column]:
    """Decides for all tasks which columns are text, and how many inputs each of those takes."""
    declared = {loose_key(str(name)): name for name in form.text_columns}
    if absent := [declared[key] for key in declared.keys() - set(map(loose_key, table))]:
        raise DataError(
            f"`text_columns` names {listing.some(absent)}, but the inputs of {where} are: "
            f"{listing.some(table, 30)}."
        )
    columns = []
    for name, column in table.items():
        count, filled = column.nunique(), column[column != ""]
        text = Column(name, (), min(2 * count + _SPARE_INPUTS, _MOST_INPUTS), form.gaps)
        if loose_key(name) in declared:
            columns.append(text)
        elif len(filled) and filled.str.match(_DATE_OR_TIME).all():
            columns.append(_left_out(where, filled, "dates or times"))
        elif numbers.are_numbers(column):
            columns.append(Column(name, gaps=form.gaps))
        elif arrays.mostly_unique(count, len(filled)):
            columns.append(_left_out(where, filled, "another text in most rows"))
        else:
            columns.append(text)
    if all(column.values is not None and not column.width for column in columns):
        raise DataError(f"{where} has no column of numbers or of categories to learn from.")
    return columns


def _left_out(where: str, texts: pd.Series, reason: str) -> Column:
    warnings.warn(
        f"{where}: the column '{texts.name}' has {reason}, such as {texts.iloc[0]!r}, and is left "
        "out. If it holds measurements, write plain numbers. If it holds categories, set "
        f"OwnData.text_columns={[texts.name]}.",
        stacklevel=2,
    )
    return Column(texts.name, ())


def _with_values(where: str, column: Column, texts: pd.Series) -> Column:
    """Gives the column's free inputs to new values, the commonest first. They begin as rare."""
    if column.values is None or not column.width:
        return column
    counts = texts[~texts.isin(column.values)].value_counts().to_dict()
    values = (*column.values, *sorted(counts, key=lambda value: (-counts[value], value)))
    if counts:
        spelling.warn_of_slips(f"{where}: in the column '{column.name}', the values", values)
    if beyond := values[column.width :]:
        warnings.warn(
            f"{where}: the column '{column.name}' has room for {column.width} values, which the "
            f"first table decides. These are not told apart: {listing.some(map(repr, beyond))}.",
            stacklevel=2,
        )
    rare = column.rare.union(values[len(column.values) : column.width])
    return dataclasses.replace(column, values=values[: column.width], rare=rare)


def _with_rare_counted(train: Cells, columns: Sequence[Column], fewest: int) -> tuple[Column, ...]:
    """Returns the columns, in which a value that `fewest` of these rows have is no longer rare."""
    if not any(column.rare for column in columns):
        return tuple(columns)
    rows = train.inputs.join(train.labels)
    distinct, sizes = rows.drop_duplicates(), rows.nunique()
    found, dropped = [], []
    for column in columns:
        if column.rare:
            # Equal rows are copies of one record, unless the other columns leave little choice.
            copies = math.prod(sizes.drop(column.name).tolist()) > arrays.FEW_VALUES
            counts = (distinct if copies else rows)[column.name].value_counts()
            rare = column.rare.difference(counts.index[counts >= fewest])
            dropped += [f"{value!r} in '{column.name}'" for value in counts.index if value in rare]
            column = dataclasses.replace(column, rare=rare)
        found.append(column)
    if dropped:
        warnings.warn(
            f"{train.path}: fewer than {fewest} distinct rows have {listing.some(dropped)}. These "
            "set no input, so that the export does not give those rows away. To learn from them "
            "all the same, set OwnData.min_category_rows=1.",
            stacklevel=2,
        )
    return tuple(found)


def _labels(where: str, tables: Mapping[str, Cells]) -> tuple[list[str], dict[str, np.ndarray]]:
    """Labels are names, so 1.1 is not 1.10. But spreadsheets write 7 as 7.0, 7,0 or 07."""
    import pandas as pd

    labels = {split: table.labels for split, table in tables.items()}
    texts = pd.concat(labels.values()).drop_duplicates()
    bare = texts.str.replace(r"(?<=\d)(\.0+|,0)$", "", regex=True)
    if not np.isfinite(pd.to_numeric(bare, errors="coerce").astype(float)).all():
        return arrays.encode_labels(where, {s: y.to_numpy(str) for s, y in labels.items()})
    plain = bare.str.replace(r"^\+?0*(?=\d+$)", "", regex=True)
    names = dict(zip(texts, plain if plain.nunique() == bare.nunique() else bare, strict=True))
    named = {split: y.map(names).to_numpy(str) for split, y in labels.items()}
    return arrays.encode_labels(where, named, order=lambda name: (float(name), len(name), name))
