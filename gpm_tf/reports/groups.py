"""Finds saved results, and groups the runs that differ in their seed alone."""

from __future__ import annotations

import dataclasses
import json
import pathlib
import statistics
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpm_tf.results import Results

_SEED = "benchmark.seed"


@dataclasses.dataclass
class Group:
    """Runs of one method with the same settings.

    Attributes:
        label: The method, and the settings in which its groups on this benchmark differ.
    """

    runs: list[Results]
    label: str = ""

    @property
    def first(self) -> Results:
        return self.runs[0]

    @property
    def settings(self) -> dict[str, Any]:
        """All but the seed, with the number of tasks."""
        settings = {key: value for key, value in self.first.settings.items() if key != _SEED}
        return {**settings, "tasks": len(self.first.accuracy_matrix)}

    def mean(self, value_of: Callable[[Results], float | None]) -> float | None:
        values = self._values(value_of)
        return statistics.fmean(values) if values else None

    def deviation(self, value_of: Callable[[Results], float | None]) -> float | None:
        """Returns the sample standard deviation, which one seed leaves undefined."""
        values = self._values(value_of)
        return statistics.stdev(values) if len(values) > 1 else None

    def _values(self, value_of: Callable[[Results], float | None]) -> list[float]:
        return [value for value in map(value_of, self.runs) if value is not None]


def find(paths: Iterable[str | pathlib.Path]) -> list[Results]:
    """Reads the finished runs in or below `paths`, and warns of any others."""
    files: dict[pathlib.Path, pathlib.Path] = {}
    for path in (pathlib.Path(one).expanduser() for one in paths):
        if not path.exists():
            raise ValueError(f"'{path}' does not exist. Pass the output folder of a run or sweep.")
        found = [path] if path.is_file() else sorted(path.rglob("results.json"))
        files.update((file.resolve(), file) for file in found)
    runs = []
    for file in files.values():
        try:
            results = Results.load(file)
        except ValueError as error:
            warnings.warn(f"Left out: {error}", stacklevel=2)
            continue
        if results.complete:
            runs.append(results)
        else:
            warnings.warn(f"Left out: the run in '{file.parent}' is not finished.", stacklevel=2)
    if not runs:
        raise ValueError("There is no finished run to report. Pass folders with a results.json.")
    return runs


def by_benchmark(runs: Sequence[Results]) -> dict[str, list[Group]]:
    """Groups the runs. Those scored on validation sets count as another benchmark."""
    groups: dict[str, dict[str, Group]] = {}
    for run in runs:
        name = run.benchmark if run.split == "test" else f"{run.benchmark}_{run.split}"
        key = json.dumps([run.method, Group([run]).settings], sort_keys=True)
        group = groups.setdefault(name, {}).setdefault(key, Group([]))
        if any(other.seed == run.seed for other in group.runs):
            warnings.warn(f"Left out: a repeat of {run.method} with seed {run.seed}.", stacklevel=2)
        else:
            group.runs.append(run)
    return {name: _labelled(list(found.values())) for name, found in sorted(groups.items())}


def _labelled(groups: list[Group]) -> list[Group]:
    for group in groups:
        peers = [other.settings for other in groups if other.first.method == group.first.method]
        varied = [
            f"{key.rpartition('.')[2]}={value}"
            for key, value in group.settings.items()
            if any(peer.get(key, value) != value for peer in peers)
        ]
        group.label = group.first.method + (f" ({', '.join(varied)})" if varied else "")
    return sorted(groups, key=lambda group: group.label)
