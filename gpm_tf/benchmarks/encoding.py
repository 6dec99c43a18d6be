"""How a table's rows become a network's inputs. An export does the same in its graph."""

from __future__ import annotations

import dataclasses
import io
import unicodedata
import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from gpm_tf.benchmarks.names import loose_key

# How these words count in a column of numbers, whatever their case.
TRUTH = {"true": "1", "false": "0"}


@dataclasses.dataclass(frozen=True)
class Scaling:
    """Standardises numbers: `(row - mean) / std`, column by column, in float64.

    Attributes:
        limit: Beyond this many deviations a value grows with the logarithm of its excess, so that
            one column which has moved cannot drown the others. `None` leaves all values linear.
    """

    mean: tuple[float, ...]
    std: tuple[float, ...]
    limit: float | None = None

    def __call__(self, rows: ArrayLike) -> np.ndarray:
        x = (np.asarray(rows, np.float64) - self.mean) / self.std
        if self.limit is not None:
            near = x.clip(-self.limit, self.limit)
            x = near + np.sign(x) * np.log1p(np.abs(x - near))
        return x.astype(np.float32)


@dataclasses.dataclass(frozen=True)
class Column:
    """An input column of a table.

    Attributes:
        values: `None` for numbers. For text, the values that have a place among the inputs, in the
            order in which the tasks brought them. A gap is the value `""`.
        width: How many inputs the text takes. Those beyond `values` wait for later tasks.
        gaps: The cells that stand for a missing value.
        rare: The values that too few rows have had so far. They keep their places, but set no
            input, and no export may name them.
    """

    name: str
    values: tuple[str, ...] | None = None
    width: int = 0
    gaps: tuple[str, ...] = ()
    rare: frozenset[str] = frozenset()

    @property
    def public_values(self) -> list[str | None]:
        """The `values`, with `None` in place of each rare one."""
        return [None if value in self.rare else value for value in self.values or ()]

    def spellings(self) -> dict[str, int]:
        """Returns the input that each known text sets, however its accents are stored."""
        return {
            spelling: place
            for place, value in enumerate(self.public_values)
            if value is not None
            for spelling in (
                (value, unicodedata.normalize("NFD", value)) if value else ("", *self.gaps)
            )
        }

    def stored(self, cells: ArrayLike) -> np.ndarray:
        """Returns a user's cells in the form that `Encoding.from_stored` takes."""
        import pandas as pd

        codes, distinct = pd.factorize(np.asarray(cells, object))
        found = [cell.strip() if isinstance(cell, str) else cell for cell in distinct]
        if (codes < 0).any():
            found.append(None)  # A missing cell has the code -1, so it finds this.
        if self.values is None:
            return np.array([self._number(cell) for cell in found], float)[codes]
        known: dict[Any, int] = {**self.spellings()}
        if not all(isinstance(cell, str) for cell in found):
            known |= self._places_of_converted(set(found))
        return np.array([known.get(cell, -1) for cell in found], int)[codes]

    def _number(self, cell: Any) -> float:
        if cell is None or cell in ("", *self.gaps):
            return np.nan
        try:
            return float(TRUTH.get(cell.lower(), cell) if isinstance(cell, str) else cell)
        except (TypeError, ValueError):
            raise ValueError(
                f"The column '{self.name}' takes numbers, but holds {cell!r}. Give "
                "`pandas.read_csv` the file's `decimal`, `thousands` and `na_values`."
            ) from None

    def _places_of_converted(self, cells: set[Any]) -> dict[Any, int]:
        """Finds the texts behind what pandas made of them: 1234 of `01234`, or a gap of `None`."""
        import pandas as pd

        known = self.spellings()
        # A text that is among the cells has been left as it was.
        texts = [text for text in self.public_values if text is not None and text not in cells]
        # In a table of one row each text has its own column, and so gets its own type.
        row = pd.read_csv(io.StringIO(pd.DataFrame([texts]).to_csv()), index_col=0)
        origins: dict[Any, list[str]] = {}
        for text, cell in zip(texts, row.astype(object).iloc[0], strict=True):
            origins.setdefault(None if pd.isna(cell) else cell, []).append(text)
        places = {}
        for cell in cells & origins.keys():
            text = min(origins[cell], key=len)
            places[cell] = known[text]
            if len(origins[cell]) > 1:
                warnings.warn(
                    f"In the column '{self.name}', pandas reads {origins[cell]} alike, so all such "
                    f"cells count as {text!r}. To tell them apart, read the file with "
                    f"`read_csv(path, dtype={{{self.name!r}: str}}, keep_default_na=False)`.",
                    stacklevel=2,
                )
        return places


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Turns a table into inputs: the scaled numbers, a flag for their gaps, and one-hot text.

    A gap among numbers becomes 0, the mean. Text that is rare, or that no task had, sets no input.

    Attributes:
        flagged: The columns of numbers, counted among those, whose gaps also set an input.
    """

    columns: tuple[Column, ...]
    scaling: Scaling | None = None
    flagged: tuple[int, ...] = ()

    @property
    def numbers(self) -> list[int]:
        """The places of the columns that hold numbers."""
        return [place for place, column in enumerate(self.columns) if column.values is None]

    @property
    def width(self) -> int:
        return len(self.numbers) + len(self.flagged) + sum(c.width for c in self.columns)

    def __call__(self, table: Mapping[str, ArrayLike]) -> np.ndarray:
        """Returns the inputs for a DataFrame, or for a dict from column names to cells."""
        names = {loose_key(str(name)): name for name in table}
        stored = [c.stored(table[names.get(loose_key(c.name), c.name)]) for c in self.columns]
        return self.from_stored(np.stack(stored, axis=1))

    def from_stored(self, rows: np.ndarray) -> np.ndarray:
        """Takes rows in which a gap is NaN, and text is its place in `values` or else -1."""
        numbers = rows[:, self.numbers]
        gaps = np.isnan(numbers)
        parts = [
            np.where(gaps, 0, self.scaling(numbers) if self.scaling else numbers),
            gaps[:, list(self.flagged)],
            *(rows[:, [at]] == np.arange(c.width) for at, c in enumerate(self.columns) if c.width),
        ]
        return np.concatenate(parts, axis=1, dtype=np.float32)
