"""Checks in a minute or two that gpm_tf protects, learns and is fast on this machine's device.

  python -m launch.check

It needs no data and no network, and ends with exit code 1 if a check fails.
"""

from __future__ import annotations

import sys
from collections.abc import Sequence

from absl import app, flags

from launch import console, tuning

_STEPS = flags.DEFINE_integer("timed_steps", 30, "How many steps to time; 0 skips the timing.", 0)
_DEBUG = flags.DEFINE_boolean("debug", False, "Shows TensorFlow's logs, and tracebacks.")

# Float32 rounding leaks about 1e-6, and unguarded TF32 products about 1e-4.
MAX_LEAK = 2e-5
# On a CPU the quickstart ends with an ACC near 83 and a BWT near -1; fine-tuning with 76 and -9.
MIN_ACC, MIN_BWT = 80.0, -3.0


def main(argv: Sequence[str]) -> None:
    with console.plain_errors(_DEBUG.value):
        if len(argv) > 1:
            raise ValueError(f"Unexpected argument '{argv[1]}'. See --help for the flags.")
        tuning.tune_process()
        console.import_tensorflow(_DEBUG.value)
        if not run_checks(_STEPS.value):
            sys.exit("A check failed: do not rely on results from this device.")
    print("All checks passed.")


def run_checks(timed_steps: int) -> bool:
    """Prints a line for each check, and returns whether all passed."""
    import keras
    import tensorflow as tf

    from gpm_tf import runner
    from launch import probes

    _, device = runner.choose_strategy("one_device")
    print(f"TensorFlow {tf.__version__} and Keras {keras.__version__}, using {device}", flush=True)
    passed = []

    def report(ok: bool, text: str) -> None:
        passed.append(ok)
        print(f"{'ok' if ok else 'FAILED':<7}{text}", flush=True)

    for convolution, optimizer, xla in probes.LEAK_CASES:
        rank, leak = probes.protection(convolution, optimizer, xla)
        case = f"{'Conv2D' if convolution else 'Dense'}, {optimizer}{', XLA' if xla else ''}"
        report(
            rank == probes.RANK and leak < MAX_LEAK,
            f"{case}: leak {leak:.0e} (at most {MAX_LEAK:.0e}), "
            f"rank {rank} (the data has {probes.RANK})",
        )
    acc, bwt = probes.quickstart()
    report(
        acc > MIN_ACC and bwt > MIN_BWT,
        f"Quickstart: ACC {acc:.1f} (at least {MIN_ACC:g}), BWT {bwt:+.1f} (at least {MIN_BWT:g})",
    )
    if timed_steps:
        first, later = probes.step_seconds(timed_steps)
        print(
            f"Speed: a miniImageNet step takes {1000 * first:.0f} ms in the first task, "
            f"and {1000 * later:.0f} ms with projection"
        )
    return all(passed)


if __name__ == "__main__":
    app.run(main)
