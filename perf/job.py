"""Times a whole job (record, trace, fit and save) beside plain fine-tuning, with its peak RAM.

    python -m perf.job forecaster
    python -m perf.job smollm2 [--steps 200]  # Needs the `hub` extra.

Each way runs in a process of its own, one after the other. Imports and building the model are not
timed. The forecaster is that of `examples/forecast.py`, on made-up readings of ETTh1's size.
"""

from __future__ import annotations

import argparse
import concurrent.futures
import multiprocessing
import pathlib
import tempfile
import time
import warnings
from collections.abc import Callable
from typing import Any

Job = Callable[[pathlib.Path], None]


def wrapped(rate: float, way: str) -> Any:
    import keras

    import gpm_tf

    inner = keras.optimizers.Adam(rate)
    return inner if way == "plain" else gpm_tf.GPMOptimizer(inner, rule=way)


def forecaster(way: str, steps: int) -> Job:
    """Five periods of 30 epochs, each recorded and saved."""
    import keras
    import numpy as np

    series = np.random.default_rng(0).normal(size=(5, 1600, 7)).cumsum(axis=1).astype("f4") / 20
    windows = np.lib.stride_tricks.sliding_window_view(series, 30, axis=1).swapaxes(2, 3)
    layers = [keras.layers.Dense(64, "relu"), keras.layers.Dense(32, "relu"), keras.layers.Dense(6)]
    model = keras.Sequential([keras.Input((24, 7)), keras.layers.Flatten(), *layers])

    def job(folder: pathlib.Path) -> None:
        model.compile(wrapped(1e-3, way), "mse")
        for period in windows:
            model.fit(period[:, :24], period[:, 24:, -1], batch_size=64, epochs=30, verbose=0)
            if way != "plain":
                model.optimizer.update_memory(model, period[:, :24], verbose=False)
            model.save(folder / "model.keras")

    return job


def smollm2(way: str, steps: int) -> Job:
    """The first task of `examples/two_styles.py`, on Python's help pages."""
    from pydoc_data.topics import topics

    from examples import two_styles

    model, text, size = two_styles.preset(), " ".join(topics.values()), two_styles.CHARACTERS
    starts = range(0, steps * two_styles.BATCH_SIZE * size, size)
    texts = [text[start % (len(text) - size) :][:size] for start in starts]
    return lambda folder: two_styles.learn(model, way, texts, folder)


JOBS = {"forecaster": (forecaster, ("gpm", "anchored")), "smollm2": (smollm2, ("anchored",))}


def measure(name: str, way: str, steps: int) -> tuple[float, float]:
    """Returns the CPU seconds, and the process's peak RAM in GB."""
    from examples.two_styles import peak_gigabytes  # This imports gpm_tf before the timing.

    warnings.simplefilter("ignore")
    job = JOBS[name][0](way, steps)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        job(pathlib.Path(folder))
        seconds = time.process_time() - start
    return seconds, peak_gigabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=JOBS)
    parser.add_argument("--steps", type=int, default=200, help="for smollm2")
    options, plain = parser.parse_args(), None
    print("| Way | CPU seconds | Over plain | Peak RAM | Over plain |\n" + "|---" * 5 + "|")
    for way in "plain", *JOBS[options.job][1]:
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as process:
            seconds, ram = process.submit(measure, options.job, way, options.steps).result()
        plain = plain or (seconds, ram)
        ratios = seconds / plain[0], ram / plain[1]
        print(f"| {way} | {seconds:.0f} | {ratios[0]:.2f} | {ram:.2f} GB | {ratios[1]:.2f} |")


if __name__ == "__main__":
    main()
