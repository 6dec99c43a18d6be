"""The file of runs, with a line of JSON for each, and the search for a rival's best settings."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import math
import pathlib
from collections.abc import Callable
from typing import Any

import keras

import gpm_tf
from perf import ways
from perf.jobs import Job, Settings

# A rival tries rates that are this many times apart, and at most this many in each direction.
RATE_STEP = 3
MOST_STEPS = 2

Run = dict[str, Any]


class NotRun(Exception):
    """The file lacks a run, and none was to be made."""


def library_digest() -> str:
    """Identifies the library's code, so that the rule runs again once that has changed."""
    digest = hashlib.sha256()
    for path in sorted(pathlib.Path(gpm_tf.__file__).parent.rglob("*.py")):
        digest.update(path.read_text("utf-8").encode())
    return digest.hexdigest()[:12]


@dataclasses.dataclass(frozen=True)
class Scores:
    """The runs of one seed, on the present backend. Each is added as soon as it ends."""

    path: pathlib.Path
    seed: int

    def _key(self, job: Job, way: str, settings: Settings) -> Run:
        name = job.joint_like if way == "joint" and job.joint_like else job.name
        key = {"job": name, "way": way, "rate": settings.rate, "epochs": settings.epochs}
        return key | {"seed": self.seed, "backend": keras.config.backend()}

    def find(self, job: Job, way: str, settings: Settings, **more: Any) -> Run | None:
        """Returns the latest such run, if there is one."""
        wanted = self._key(job, way, settings) | more
        lines = self.path.read_text("utf-8").splitlines() if self.path.exists() else []
        runs = filter(None, map(_parsed, reversed(lines)))
        return next((run for run in runs if wanted.items() <= run.items()), None)

    def timed(self, job: Job) -> Run | None:
        """Returns the fine-tuning that the rule's time is set against: one of as many epochs."""
        runs = (
            self.find(job, "fine-tuning", Settings(rate, job.settings.epochs))
            for rate in _rates(job)
        )
        return next(filter(None, runs), None)

    def add(self, job: Job, way: str, settings: Settings, result: Run) -> Run:
        run = self._key(job, way, settings) | result
        with self.path.open("a", encoding="utf-8") as file:
            file.write("\n" + json.dumps(run))  # After a line that a kill has cut short, too.
        return run

    def has(self, job: Job, way: str) -> bool:
        """Whether the file has every run that `chosen` needs."""
        try:
            self.chosen(job, way)
        except NotRun:
            return False
        return True

    def chosen(self, job: Job, way: str, make: Callable[[Settings], Run] | None = None) -> Run:
        """Returns the run that stands for a way. `make` makes those that the file lacks."""

        def run(settings: Settings) -> Run:
            if (stored := self.find(job, way, settings)) is not None:
                return stored
            if make is None:
                raise NotRun
            return self.add(job, way, settings, make(settings))

        if way not in ways.RIVALS:
            return run(job.settings)
        if way == "frozen" and job.pretrained:
            return run(Settings(0.0, 0))
        if self.seed:  # Only the first seed searches.
            best = Scores(self.path, 0).chosen(job, way)
            return run(Settings(best["rate"], best["epochs"]))
        runs = _search(job, run)
        if way == "frozen":  # Random features may be better than those of the first task.
            runs.append(run(Settings(0.0, 0)))
        return min(runs, key=lambda run: _loss(job, run))


def _parsed(line: str) -> Run | None:
    try:
        return json.loads(line)
    except json.JSONDecodeError:
        return None


def _loss(job: Job, run: Run) -> float:
    """Is lower for a run that is better on the validation data."""
    score = next(iter(run["validation"].values()))
    if math.isnan(score):
        return math.inf
    return -score if job.is_classifier else score


def _rate(job: Job, step: int) -> float:
    return float(f"{job.settings.rate * RATE_STEP**step:.2g}")


def _rates(job: Job) -> list[float]:
    """Returns all that a search may try, the job's own first."""
    return [_rate(job, step) for step in sorted(range(-MOST_STEPS, MOST_STEPS + 1), key=abs)]


def _search(job: Job, run: Callable[[Settings], Run]) -> list[Run]:
    """Follows the rate down or up while that helps, at the fewest epochs. Then it tries more."""
    runs = {0: run(Settings(_rate(job, 0), job.epochs[0]))}
    best = 0
    for direction in -1, 1:
        for step in range(direction, direction * (MOST_STEPS + 1), direction):
            runs[step] = run(Settings(_rate(job, step), job.epochs[0]))
            if _loss(job, runs[step]) >= _loss(job, runs[best]):
                break
            best = step
        if best:
            break
    return [*runs.values(), *(run(Settings(_rate(job, best), epochs)) for epochs in job.epochs[1:])]
