"""Runs 100 permuted tasks, and shows how time, RAM and the bases fare.

python -m perf.long_sequence [TASKS]
"""

from __future__ import annotations

import statistics
import sys
import tempfile
from typing import Any

import psutil

from launch import console, tuning


def main(tasks: int) -> None:
    tuning.tune_process()
    console.import_tensorflow(verbose=False)
    import numpy as np

    from gpm_tf import architectures, benchmarks, methods, runner, training

    ram, errors = [], []

    class Watched(methods.GPM):
        def consolidate(self, *arguments: Any) -> None:
            super().consolidate(*arguments)
            ram.append(psutil.Process().memory_info().rss / 1e6)
            bases = [np.asarray(variable, np.float64)[0] for variable in self.memory.variables]
            errors.append(max(np.abs(m.T @ m - np.eye(m.shape[1])).max() for m in bases))

    # A low threshold leaves every layer room to the end, so that none is skipped as full.
    parts = benchmarks.Quickstart(tasks=tasks), architectures.MLP(), Watched(threshold=0.7)
    trainer = training.Trainer(epochs=1, batch_size=10, evaluation_batch_size=2000)
    with tempfile.TemporaryDirectory() as folder:
        results = runner.run(*parts, trainer, folder, progress=False)
    print(
        "| Task | Ranks | Training | Update | RAM | Largest entry of M'M - I |\n" + "|---" * 6 + "|"
    )
    for task in sorted({min(10, tasks), tasks // 2, tasks}):
        recent = slice(max(0, task - 5), task)
        train, update = (
            statistics.median(t[recent]) for t in (results.train_seconds, results.memory_seconds)
        )
        ranks = ", ".join(map(str, results.ranks[task - 1].values()))
        print(
            f"| {task} | {ranks} | {train:.2f} s | {update:.2f} s | {ram[task - 1]:.0f} MB "
            f"| {errors[task - 1]:.0e} |"
        )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 100)
