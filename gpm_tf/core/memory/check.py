"""The result of a check."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator, Mapping

from gpm_tf.core.anchored.changes import Change
from gpm_tf.core.anchored.tasks import Answer
from gpm_tf.core.memory.reports import format_table
from gpm_tf.core.outputs import CONTINUOUS


@dataclasses.dataclass(frozen=True)
class Row:
    """How far one output has changed on one task.

    For a continuous output, `spread` is the standard deviation of its recorded answers.
    """

    task: str
    answer: Answer | None
    change: Change
    spread: float = 0.0

    @property
    def is_share(self) -> bool:
        """Whether the figure is the share of decisions that have changed, and not a distance."""
        return self.answer is not None and self.answer.kind not in CONTINUOUS

    def __str__(self) -> str:
        figure = self.change.figure
        by_class = self.change.by_class
        if math.isnan(figure):
            return "not known"
        if not self.is_share:
            return f"its answers have moved by {figure:.3g}, and vary by {self.spread:.3g}"
        text = f"{figure:.1%} of its answers have changed"
        if figure and by_class:
            worst = max(by_class, key=by_class.__getitem__)
            text += f", and {by_class[worst]:.1%} of those of class {worst}"
        return text


class Check(Mapping[str, float]):
    """What `ProjectionMemory.check` returns: a figure for each task's name. It prints as a table.

    Attributes:
        by_class: By the task's name, the figure of each class or label. It is empty for a
            regression, and for a task whose figure is NaN.
        doubts: By the name of each task whose figure is NaN, why it is, and what to do.
    """

    def __init__(self, rows: list[Row]) -> None:
        self._rows = rows
        names = dict.fromkeys(row.task for row in rows)
        changes = {
            name: _decisive_change([row for row in rows if row.task == name]) for name in names
        }
        self._figures = {name: change.figure for name, change in changes.items()}
        self.by_class = {name: change.by_class for name, change in changes.items()}
        self.doubts = {name: change.doubt for name, change in changes.items() if change.doubt}

    def __getitem__(self, name: str) -> float:
        return self._figures[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._figures)

    def __len__(self) -> int:
        return len(self._figures)

    def __repr__(self) -> str:
        cells = []
        for row in self._rows:
            head = row.answer.head if row.answer else ""
            cells.append((row.task, head, str(row), row.change.doubt))
        last_title = "Why" if any(row.change.doubt for row in self._rows) else ""
        return format_table(("Task", "Output", "Since it was recorded", last_title), cells)


def _decisive_change(rows: list[Row]) -> Change:
    """Returns the change that stands for a task with one or several outputs.

    Only the outputs that the task trained count. A change that is unknown or infinite decides.
    Otherwise the output with the heaviest loss does, or if that is a classifier, the worst one.
    """
    trained = [row for row in rows if row.answer and row.answer.trained] or rows
    for row in trained:
        if not math.isfinite(row.change.figure):
            return row.change
    heaviest = max(trained, key=_loss_weight)
    if not heaviest.is_share:
        return heaviest.change
    return max((row.change for row in trained if row.is_share), key=lambda change: change.figure)


def _loss_weight(row: Row) -> float:
    return row.answer.weight if row.answer else 0.0
