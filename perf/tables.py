"""The scoreboard's tables, in Markdown. A cell is the mean over the seeds, or empty."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from perf import ways
from perf.jobs import Job
from perf.scores import Run, Scores

COLUMNS = {
    ways.RULE: "Anchored",
    "fine-tuning": "Fine-tuning",
    "replay": "Replay of 5%",
    "frozen": "Frozen backbone",
    "joint": "Joint training",
}


def _runs(job: Job, way: str, seeds: Sequence[Scores]) -> list[Run]:
    """Returns a way's run for each seed, or none if any is missing. Extras have only the first."""
    seeds = seeds[: job.most_seeds]
    if way in ways.EXTRAS:
        seeds = seeds[:1]
    if not all(scores.has(job, way) for scores in seeds):
        return []
    return [scores.chosen(job, way) for scores in seeds]


def _figure(values: Sequence[float]) -> str:
    if not values:
        return ""
    mean = float(np.mean(values))
    return f"{mean:.1f}" if abs(mean) >= 10 or mean == 0 else f"{mean:#.3g}"


def _markdown(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(cells) + " |" for cells in (header, *rows)]
    lines.insert(1, "|---" * len(header) + "|")
    return "\n".join(lines)


def _score_rows(job: Job, names: Sequence[str], seeds: Sequence[Scores]) -> list[list[str]]:
    runs = [_runs(job, way, seeds) for way in names]
    measures = next((list(of_way[0]["test"]) for of_way in runs if of_way), [])
    return [
        [f"{job.title}: {measure}", *(_figure([r["test"][measure] for r in way]) for way in runs)]
        for measure in measures
    ]


def _costs(job: Job, seeds: Sequence[Scores]) -> list[str]:
    runs = _runs(job, ways.RULE, seeds)
    plain = seeds[0].timed(job)
    if not runs or not plain:
        return ["", "", ""]
    ratio = runs[0]["seconds"] / plain["seconds"]
    peak = runs[0]["peak"]
    memory = np.mean([run["memory"] for run in runs]) / 1e6
    return [f"{ratio:.1f}", f"{peak:.1f}", f"{memory:.1f}"]


def scores_table(jobs: Sequence[Job], seeds: Sequence[Scores]) -> str:
    """Each way's test score, and what the rule costs."""
    rows = []
    for job in jobs:
        costs = _costs(job, seeds)
        for row in _score_rows(job, list(COLUMNS), seeds):
            rows.append(row + costs)
            costs = ["", "", ""]
    costs = "Time over fine-tuning", "Peak RAM, GB", "Memory, MB"
    return _markdown(["Job", *COLUMNS.values(), *costs], rows)


def brief_table(jobs: Sequence[Job], seeds: Sequence[Scores]) -> str:
    """Each way's first test score, for the jobs that all ways have run."""
    rows = [row for job in jobs for row in _score_rows(job, list(COLUMNS), seeds)[:1]]
    return _markdown(["Job", *COLUMNS.values()], list(filter(all, rows)))


def extras_table(jobs: Sequence[Job], seeds: Sequence[Scores]) -> str:
    """The ways that run only when they are named."""
    names = {
        "gpm": "GPM",
        "merged": "Learned apart and merged",
        "incremental": "Anchored, under an `IncrementalHead`",
    }
    rows = [row for job in jobs for row in _score_rows(job, list(names), seeds)[:1]]
    return _markdown(["Job", *names.values()], rows)


def check_table(jobs: Sequence[Job], seeds: Sequence[Scores]) -> str:
    """`memory.check` after the last task, and the truth on test inputs, where they differ most."""
    rows = []
    for job in jobs:
        cells = [_worst_check(_runs(job, way, seeds[:1])) for way in ways.STRENGTHS]
        if any(cells):
            rows.append([job.title, *cells])
    return _markdown(["Job", "Strength 1", "Strength 0.01", "No protection"], rows)


def _worst_check(runs: list[Run]) -> str:
    """Picks the old task with the largest gap. A figure that is NaN counts as that."""
    if not runs or "check" not in runs[0]:
        return ""
    pairs = np.array(runs[0]["check"])
    figure, truth = pairs[np.argmax(np.abs(pairs[:, 0] - pairs[:, 1]))]
    return f"{figure:.3f} for {truth:.3f}"


def settings_table(jobs: Sequence[Job], seeds: Sequence[Scores]) -> str:
    """The rate and the epochs that each way took, at the first seed."""
    rows = []
    for job in jobs:
        runs = (_runs(job, way, seeds[:1]) for way in COLUMNS)
        cells = ("".join(f"{run['rate']:g}; {run['epochs']}" for run in way) for way in runs)
        rows.append([job.title, *cells])
    return _markdown(["Job", *COLUMNS.values()], rows)


TABLES = {
    "scores": scores_table,
    "brief": brief_table,
    "extras": extras_table,
    "check": check_table,
    "settings": settings_table,
}
