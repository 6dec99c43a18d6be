"""Scores the anchored rule beside its rivals, on every job.

    pip install ".[hub]"
    python -m perf.scoreboard DATA
    python -m perf.scoreboard DATA --jobs turns signs --ways anchored

docs/results.md says what DATA holds. Every run is added to `--scores` as it ends, and none that is
there is made again. So a killed scoreboard goes on where it was, and after a change to the library
only the rule runs. Delete a job's lines when you change the job.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import functools
import multiprocessing
import os
import pathlib
import sys
import warnings
from collections.abc import Callable

import numpy as np

from launch import tuning

tuning.tune_process()  # Both must come before TensorFlow starts.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")

import gpm_tf  # noqa: E402
from gpm_tf.core import files  # noqa: E402
from perf import tables, ways  # noqa: E402
from perf.jobs import JOBS, Data, Job, Settings  # noqa: E402
from perf.scores import Run, Scores, library_digest  # noqa: E402
from perf.timing import peak_gigabytes  # noqa: E402

SCORES = pathlib.Path(__file__).with_name("scores.jsonl")
SPLITS = "train", "validation", "test"


def cache_of(job: Job, folder: pathlib.Path) -> pathlib.Path:
    return folder / "scoreboard" / f"{job.name}.npz"


def prepare(job: Job, folder: pathlib.Path) -> None:
    """Reads a job's data once, and keeps it as it leaves any frozen layers."""
    if cache_of(job, folder).exists():
        return
    data = job.read(folder)
    arrays = {
        f"{split} {number} {side}": array
        for split in SPLITS
        for number, pair in enumerate(getattr(data, split))
        for side, array in zip("xy", pair, strict=True)
    }
    cache_of(job, folder).parent.mkdir(exist_ok=True)
    with files.atomic(cache_of(job, folder)) as file:
        np.savez(file, **arrays)


def prepared(job: Job, folder: pathlib.Path) -> Data:
    with np.load(cache_of(job, folder)) as file:
        tasks = range(len(file.files) // (2 * len(SPLITS)))
        return Data(*([(file[f"{s} {n} x"], file[f"{s} {n} y"]) for n in tasks] for s in SPLITS))


def run(job: Job, folder: pathlib.Path, way: str, seed: int, settings: Settings) -> Run:
    print(f"{job.name}: {way}, {settings}", file=sys.stderr, flush=True)
    with warnings.catch_warnings(action="ignore", category=gpm_tf.ProtectionWarning):
        return ways.run(job, prepared(job, folder), way, settings, seed)


def run_rivals(
    job: Job, folder: pathlib.Path, names: list[str], scores: Scores, plain: bool
) -> None:
    """Makes the runs that these rivals lack. With `plain` it times fine-tuning anew."""
    prepare(job, folder)
    for way in names:
        scores.chosen(job, way, functools.partial(run, job, folder, way, scores.seed))
    if plain:
        result = run(job, folder, "fine-tuning", scores.seed, job.settings)
        scores.add(job, "fine-tuning", job.settings, result)


def run_ours(job: Job, folder: pathlib.Path, way: str, scores: Scores) -> None:
    result = run(job, folder, way, scores.seed, job.settings)
    result |= {"peak": round(peak_gigabytes(), 2), "library": library_digest()}
    scores.add(job, way, job.settings, result)


def steps_for(job: Job, scores: Scores, options: argparse.Namespace) -> list[Callable[[], None]]:
    """Returns what is left to run, with a step for each process."""
    if job.most_seeds and scores.seed >= job.most_seeds:
        return []
    rivals = [way for way in options.ways if way in ways.RIVALS and not scores.has(job, way)]
    ours = [
        way
        for way in options.ways
        if way not in ways.RIVALS
        if options.retime or not scores.find(job, way, job.settings, library=library_digest())
    ]
    is_timed = "fine-tuning" in rivals or scores.timed(job) is not None
    plain = ways.RULE in ours and not scores.seed and (options.retime or not is_timed)
    steps = [functools.partial(run_ours, job, options.data, way, scores) for way in ours]
    if rivals or plain or (ours and not cache_of(job, options.data).exists()):
        steps.insert(0, functools.partial(run_rivals, job, options.data, rivals, scores, plain))
    return steps


def in_a_new_process(step: Callable[[], None]) -> None:
    """Keeps the rule's peak RAM, and what it has compiled, apart from the others'."""
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as process:
        process.submit(step).result()


def run_all(jobs: list[Job], seeds: list[Scores], options: argparse.Namespace) -> None:
    needed = [job for job in jobs if any(steps_for(job, scores, options) for scores in seeds)]
    names = {name for job in needed for name in job.files}
    if lacking := sorted(name for name in names if not (options.data / name).exists()):
        sys.exit(
            f"'{options.data}' lacks {', '.join(lacking)}. docs/results.md says where to get them. "
            "Or pick other --jobs."
        )
    options.data.mkdir(exist_ok=True)
    for job in needed:
        for scores in seeds:
            for step in steps_for(job, scores, options):
                in_a_new_process(step)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    usual = [*ways.RIVALS, ways.RULE]
    parser.add_argument("data", type=pathlib.Path, nargs="?", help="without it, nothing is run")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--ways", nargs="+", choices=[*usual, *ways.EXTRAS], default=usual)
    parser.add_argument("--seeds", type=int, default=3, help="how many; cells are their means")
    parser.add_argument("--scores", type=pathlib.Path, default=SCORES, help="the file of runs")
    parser.add_argument("--retime", action="store_true", help="time the rule and fine-tuning anew")
    parser.add_argument("--table", choices=tables.TABLES, default="scores")
    options = parser.parse_args(arguments)
    jobs = [JOBS[name] for name in options.jobs]
    seeds = [Scores(options.scores, seed) for seed in range(options.seeds)]
    if options.data is not None:
        run_all(jobs, seeds, options)
    print(tables.TABLES[options.table](jobs, seeds))


if __name__ == "__main__":
    main()
