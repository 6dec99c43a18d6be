"""Trains every combination of methods, seeds and settings, each in a process of its own.

  python -m launch.sweep --gin_file=gin_configs/quickstart.gin --methods=gpm,ewc --seeds=0,1

Running the same command again skips finished runs, and resumes the others.
"""

from __future__ import annotations

import os
import subprocess
import sys
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

from absl import app, flags

from launch import console, options

if TYPE_CHECKING:
    from launch.grid import Job

_METHODS = flags.DEFINE_list("methods", [], "Names in gin_configs/methods, or your own gin files.")
_SEEDS = flags.DEFINE_list("seeds", ["0"], "The seeds of each method and setting.")
_VARY = flags.DEFINE_multi_string("vary", [], 'Values to try, as in "GPM.threshold=[0.9, 0.97]".')
_JOBS = flags.DEFINE_integer("jobs", 1, "How many runs to train at a time.", 1)
flags.adopt_module_key_flags(options)
LOG = "train.log"


def main(argv: Sequence[str]) -> None:
    with console.plain_errors(options.DEBUG.value):
        options.check(argv)
        if not _SEEDS.value or not all(seed.isdecimal() for seed in _SEEDS.value):
            raise ValueError(f"--seeds takes whole numbers, as in 0,1,2. Received: {_SEEDS.value}")
        environment = dict(os.environ)
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"  # The GPUs are for the runs.
        console.import_tensorflow(options.DEBUG.value)
        from gpm_tf.benchmarks import local_path
        from launch import grid

        root = local_path("--output_dir", options.OUTPUT.value or "runs/sweep")
        given = options.FILES.value, options.PARAMS.value, options.overrides(None)
        jobs = grid.jobs(root, *given, _METHODS.value, list(map(int, _SEEDS.value)), _VARY.value)
        waiting = [job for job in jobs if not job.finished]
        print(f"{len(jobs)} runs, of which {len(jobs) - len(waiting)} are finished.", flush=True)
        if failed := _run_all(waiting, environment):
            raise ValueError(f"{failed} of {len(jobs)} runs failed. Each one's {LOG} says why.")
        print(f"For tables and figures, run: python -m launch.report {root}")


def _run_all(waiting: list[Job], environment: dict[str, str]) -> int:
    """Returns how many failed. A failure does not stop the others."""
    running: dict[subprocess.Popen[bytes], Job] = {}
    failed = 0
    try:
        while waiting or running:
            while waiting and len(running) < _JOBS.value:
                job = waiting.pop(0)
                print(f"Training {job.path}", flush=True)
                running[_start(job, environment)] = job
            time.sleep(0.2)
            for process in [process for process in running if process.poll() is not None]:
                failed += process.returncode != 0
                print(_outcome(running.pop(process), process.returncode), flush=True)
    finally:
        for process in running:
            process.terminate()
            process.wait()
    return failed


def _start(job: Job, environment: dict[str, str]) -> subprocess.Popen[bytes]:
    job.path.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-m", "launch.train", *options.repeated(), *job.flags]
    with (job.path / LOG).open("ab") as log:
        return subprocess.Popen(command, stdout=log, stderr=log, env=environment)


def _outcome(job: Job, code: int) -> str:
    from gpm_tf.results import Results

    if code == 0:
        return f"Finished {job.path}: ACC {Results.load(job.path).acc:.2f}"
    lines = (job.path / LOG).read_text(encoding="utf-8", errors="replace").strip().splitlines()
    return f"Failed {job.path}, with exit code {code}: {lines[-1] if lines else ''}"


if __name__ == "__main__":
    app.run(main)
