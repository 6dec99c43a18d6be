"""How a table's rows become a network's inputs. An export does the same in its graph."""

from __future__ import annotations

import dataclasses
import unicodedata
from collections.abc import Mapping

import numpy as np
from numpy.typing import ArrayLike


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
        values: `None` for numbers. For text, the values that have an input each, in the order in
            which the tasks brought them. A gap is the value `""`.
        width: How many inputs the text takes. Those beyond `values` wait for later tasks.
        gaps: The cells that stand for a missing value.
    """

    name: str
    values: tuple[str, ...] | None = None
    width: int = 0
    gaps: tuple[str, ...] = ()

    def spellings(self) -> dict[str, int]:
        """Returns the input that each known text sets, however its accents are stored."""
        return {
            spelling: place
            for place, value in enumerate(self.values or ())
            for spelling in (
                (value, unicodedata.normalize("NFD", value)) if value else ("", *self.gaps)
            )
        }


@dataclasses.dataclass(frozen=True)
class Encoding:
    """Turns a table into inputs: the scaled numbers, a flag for their gaps, and one-hot text.

    A gap among numbers becomes 0, the mean. Text that no task had sets no input.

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
        stored = []
        for column in self.columns:
            cells = np.asarray(table[column.name], float if column.values is None else object)
            if column.values is not None:
                known = column.spellings()
                texts = (cell.strip() if isinstance(cell, str) else "" for cell in cells)
                cells = np.array([known.get(text, -1) for text in texts])
            stored.append(cells)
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
