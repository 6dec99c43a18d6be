"""Tells an export's user what its inputs and outputs stand for."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence

from gpm_tf.benchmarks import TaskSpec
from gpm_tf.runner.folder import write_json

# SavedModel reserves `assets.extra` for files that the graph does not read.
FILE = pathlib.Path("assets.extra", "tasks.json")


def write(export: pathlib.Path, specs: Sequence[TaskSpec], class_names: list[list[str]]) -> None:
    """Adds each task's head and classes, and a table's columns and encoding, to a SavedModel."""
    scaling, table = specs[0].scaling, specs[0].encoding
    columns = table.columns if table else ()
    description = {
        "task_names": [spec.name for spec in specs],
        "heads": [spec.head for spec in specs],
        "class_names": class_names,
        "columns": specs[0].columns,
        "text_values": {c.name: c.public_values for c in columns if c.values is not None},
        "scaling": None if scaling is None else dataclasses.asdict(scaling),
    }
    (export / FILE).parent.mkdir(exist_ok=True)
    write_json(export / FILE, description)
