"""A benchmark's runs as a Markdown or CSV table, with the published figures beside ours."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Sequence
from typing import Any

from gpm_tf.reports import published
from gpm_tf.reports.groups import Group
from gpm_tf.results import Results

# Kinds of stored numbers that the base network has too.
_BASE_KINDS = ("weights", "task_statistics")


def stored(results: Results) -> int:
    """Counts the numbers that a method stores beyond the base network."""
    return sum(count for kind, count in results.footprint.items() if kind not in _BASE_KINDS)


def stored_share(results: Results) -> float | None:
    """Returns that count in percent of GPM's ceiling."""
    return 100 * stored(results) / results.ceiling if results.ceiling else None


def _budget(group: Group, column: published.Column | None) -> str:
    """Says how the runs fall short of the paper's. Stand-in data cannot be told from here."""
    if column is None:
        return ""
    settings, method = group.settings, group.first.method
    epochs = column.method_epochs.get(method, column.epochs)
    papers = {
        "tasks": (column.tasks, "{} tasks, not {}"),
        "trainer.epochs": (epochs, "epochs {}, not {}"),
        "method.trials": (50, "trials {}, not {}"),
        "architecture": (column.architecture, "{}, not {}"),
        "benchmark.dataset": ("mnist", "{}, not {}"),
        "benchmark.shared_head": (True, "a head per task"),
        "split": ("test", "{} sets"),
    }
    notes = [
        text.format(settings[key], value)
        for key, (value, text) in papers.items()
        if settings.get(key, value) != value
    ]
    return "; ".join(notes) or "the paper's"


def _row(group: Group) -> dict[str, Any]:
    run = group.first
    column = published.column_for(run.benchmark, group.settings.get("trainer.epochs"))
    return {
        "method": group.label,
        "seeds": len(group.runs),
        "acc": group.mean(lambda run: run.acc),
        "acc_deviation": group.deviation(lambda run: run.acc),
        "published_acc": column.acc.get(run.method) if column else None,
        "bwt": group.mean(lambda run: run.bwt),
        "bwt_deviation": group.deviation(lambda run: run.bwt),
        "capacity": group.mean(lambda run: run.capacity),
        "published_capacity": column.capacity.get(run.method) if column else None,
        "stored": group.mean(stored),
        "stored_percent_of_ceiling": group.mean(stored_share),
        "minutes": group.mean(lambda run: (sum(run.train_seconds) + sum(run.memory_seconds)) / 60),
        "task_identity": "given" if run.task_identity_given else "not given",
        "budget": _budget(group, column),
        "final_accuracy": group.mean(lambda run: run.final_accuracy),
        "average_incremental_accuracy": group.mean(lambda run: run.average_incremental_accuracy),
    }


def as_csv(groups: Sequence[Group]) -> str:
    def cell(value: Any) -> Any:
        if isinstance(value, str):  # A spreadsheet would run these as formulas.
            return f"'{value}" if re.match(r"\s*[=+\-@]|[\t\r]", value) else value
        return None if value is None else round(value, 4)

    rows, text = list(map(_row, groups)), io.StringIO()
    csv.writer(text).writerows([rows[0], *(map(cell, row.values()) for row in rows)])
    return text.getvalue()


def escaped(text: str) -> str:
    """Keeps text from being read as Markdown or HTML."""
    return re.sub(r"[\\`*\[\]<>|&~$#]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(text.split()))


def as_markdown(groups: Sequence[Group]) -> str:
    """Leaves out the columns that no row has a value for."""

    def number(value: float | None, digits: int, deviation: float | None = None) -> str:
        spread = "" if deviation is None else f" ± {deviation:.{digits}f}"
        return "" if value is None else f"{value:.{digits}f}{spread}"

    rows = [
        {
            "Method": escaped(row["method"]),
            "Seeds": str(row["seeds"]),
            "ACC": number(row["acc"], 2, row["acc_deviation"]),
            "Published ACC": number(row["published_acc"], 2),
            "Final accuracy": number(row["final_accuracy"], 2),
            "Average incremental accuracy": number(row["average_incremental_accuracy"], 2),
            "BWT": number(row["bwt"], 2, row["bwt_deviation"]),
            "Capacity, %": number(row["capacity"], 0),
            "Published capacity": number(row["published_capacity"], 0),
            "Stored, % of GPM's ceiling": number(row["stored_percent_of_ceiling"], 0),
            "Minutes": number(row["minutes"], 1),
            "Task identity": row["task_identity"],
            "Budget": escaped(row["budget"]),
        }
        for row in map(_row, groups)
    ]
    header = [name for name in rows[0] if any(row[name] for row in rows)]
    lines = [header, ["---"] * len(header), *([row[name] for name in header] for row in rows)]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)
