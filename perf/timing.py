"""How the benchmarks time their contestants, and the ranks that they protect."""

from __future__ import annotations

import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import psutil

# Each layer's rank halfway through a run of the paper's benchmark for that network. ResNet18's are
# 60% of each layer's inputs, as the paper's runs end at 76 to 78%.
RANKS = {
    "mlp": [340, 98, 77],
    "alexnet": [12, 253, 330, 348, 443],
    "lenet": [15, 114, 413, 304],
    "resnet18": [
        16, 108, 108, 108, 108, 108, 216, 12, 216, 216, 216, 432, 24, 432, 432, 432, 864, 48,
        864, 864,
    ],
}  # fmt: skip
ROUNDS = 3

# Runs once, and returns the seconds that one step or update took.
Timer = Callable[[], float]


def timer(work: Callable[[], Any], steps: int = 1) -> Timer:
    def run() -> float:
        start = time.perf_counter()
        work()
        return (time.perf_counter() - start) / steps

    return run


def fit_timer(model: Any, x: Any, y: Any, batch_size: int) -> Timer:
    """Times the steps of a `fit`. Its end is left out: tf.data can wait there for many seconds."""
    import keras

    ticks: list[float] = []

    def tick(batch: int, logs: Any = None) -> None:
        if logs:  # JAX returns before a step has run.
            float(logs["loss"])
        ticks.append(time.perf_counter())

    def run() -> float:
        ticks.clear()
        clock = keras.callbacks.LambdaCallback(on_train_batch_begin=tick, on_train_batch_end=tick)
        model.fit(x, y, batch_size=batch_size, callbacks=[clock], verbose=0)
        return (max(ticks) - ticks[0]) / (len(y) / batch_size)

    return run


def race(timers: dict[str, Timer], rounds: int, warm_up: bool = True) -> dict[str, float]:
    times = [{name: run() for name, run in timers.items()} for _ in range(rounds + warm_up)]
    return {name: statistics.median(row[name] for row in times[warm_up:]) for name in timers}


def enough(network: str) -> list[int]:
    """Examples that give each layer at least its rank in rows."""
    return [1024 if network != "resnet18" else 128] * len(RANKS[network])


def peak_gigabytes() -> float:
    """Returns the most RAM that this process has held. psutil knows that on Windows only."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak / (1e9 if sys.platform == "darwin" else 1e6)  # macOS counts bytes, and Linux kB.
