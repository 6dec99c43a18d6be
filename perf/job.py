"""Times a whole job (record, trace, fit and save) beside plain fine-tuning, with its peak RAM.

    python -m perf.job forecaster recommender monthly recurrent  # On the backend in KERAS_BACKEND.
    python -m perf.job smollm2 [--steps 200]  # Needs the `hub` extra.

Each way runs in a process of its own, one after the other. Imports and building the model are not
timed. The small jobs have made-up data, of the sizes that the examples' real data have.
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

import numpy as np

Job = Callable[[pathlib.Path], None]


def wrapped(rate: float, way: str) -> Any:
    import keras

    import gpm_tf

    inner = keras.optimizers.Adam(rate)
    return inner if way == "plain" else gpm_tf.GPMOptimizer(inner, rule=way)


def in_turn(model: Any, way: str, loss: str, tasks: list[Any], size: int, epochs: int) -> Job:
    """Each task is learned, recorded and saved."""

    def job(folder: pathlib.Path) -> None:
        model.compile(wrapped(1e-3, way), loss)
        for x, y in tasks:
            model.fit(x, y, batch_size=size, epochs=epochs, verbose=0)
            if way != "plain":
                model.optimizer.update_memory(model, x, verbose=False)
            model.save(folder / "model.keras")

    return job


def dense(shape: tuple[int, ...], outputs: int) -> Any:
    import keras

    layers = [keras.layers.Dense(units, "relu") for units in (64, 32)]
    layers = [keras.layers.Flatten(), *layers, keras.layers.Dense(outputs)]
    return keras.Sequential([keras.Input(shape), *layers])


def forecaster(way: str, steps: int) -> Job:
    """Five periods of 1,571 windows of seven readings, with 30 epochs each."""
    series = np.random.default_rng(0).normal(size=(5, 1600, 7)).cumsum(axis=1).astype("f4") / 20
    windows = np.lib.stride_tricks.sliding_window_view(series, 30, axis=1).swapaxes(2, 3)
    tasks = [(period[:, :24], period[:, 24:, -1]) for period in windows]
    return in_turn(dense((24, 7), 6), way, "mse", tasks, 64, 30)


def monthly(way: str, steps: int) -> Job:
    """18 months of about 730 rows, with five numbers and the hour, and 30 epochs each."""
    rng, tasks = np.random.default_rng(0), []
    for month, days in enumerate(np.resize([31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31], 18)):
        weather = rng.normal(np.sin(month / 2), size=(24 * days, 5))
        x = np.hstack([weather, np.tile(np.eye(24), (days, 1))], dtype="f4")
        tasks.append((x, np.tanh(x @ np.linspace(-1, 1, 29, dtype="f4"))[:, None]))
    return in_turn(dense((29,), 1), way, "mse", tasks, 32, 30)


def recommender(way: str, steps: int) -> Job:
    """Five periods of 14,000 ratings, by 610 users of 9,724 films, with 10 epochs each."""
    import keras

    ids, rng, tasks = keras.Input((2,), dtype="int32"), np.random.default_rng(0), []
    vectors = [keras.layers.Embedding(n, 16)(ids[:, k]) for k, n in enumerate((610, 9724))]
    hidden = keras.layers.Dense(32, "relu")(keras.layers.Concatenate()(vectors))
    for period in range(5):
        users = rng.integers(110 * period, 110 * period + 170, 14_000)
        films = (rng.random(14_000) ** 3 * 1900 * (period + 1)).astype(int)
        stars = (np.sin(users) + np.cos(films) + rng.normal(size=14_000)) / 2
        tasks.append((np.stack([users, films], 1).astype("i4"), stars.astype("f4")[:, None]))
    return in_turn(keras.Model(ids, keras.layers.Dense(1)(hidden)), way, "mse", tasks, 128, 10)


def recurrent(way: str, steps: int) -> Job:
    """Six tasks of 400 series, for a convolution, batch norm and a GRU, with 15 epochs each."""
    import keras

    layers = keras.layers
    body = [layers.Conv1D(32, 5, 2), layers.BatchNormalization(), layers.ReLU(), layers.GRU(64)]
    model = keras.Sequential([keras.Input((64, 6)), *body, layers.Dense(4, "softmax")])
    rng, tasks = np.random.default_rng(0), []
    for _ in range(6):
        y, phases = rng.integers(4, size=400), rng.random((400, 1, 6)) * 7
        waves = np.sin((y[:, None, None] + 1) * np.linspace(0, 9, 64)[:, None] + phases)
        x = waves @ rng.normal(size=(6, 6)) / 2 + rng.normal(size=waves.shape) / 5
        tasks.append((x.astype("f4"), y))
    return in_turn(model, way, "sparse_categorical_crossentropy", tasks, 32, 15)


def smollm2(way: str, steps: int) -> Job:
    """The first task of `examples/two_styles.py`, on Python's help pages."""
    from pydoc_data.topics import topics

    from examples import two_styles

    model, text, size = two_styles.preset(), " ".join(topics.values()), two_styles.CHARACTERS
    starts = range(0, steps * two_styles.BATCH_SIZE * size, size)
    texts = [text[start % (len(text) - size) :][:size] for start in starts]
    return lambda folder: two_styles.learn(model, way, texts, folder)


JOBS = {job.__name__: job for job in (forecaster, recommender, monthly, recurrent, smollm2)}


def measure(name: str, way: str, steps: int) -> tuple[float, float]:
    """Returns the CPU seconds, and the process's peak RAM in GB."""
    from examples.two_styles import peak_gigabytes  # This imports gpm_tf before the timing.

    warnings.simplefilter("ignore")
    job = JOBS[name](way, steps)
    with tempfile.TemporaryDirectory() as folder:
        start = time.process_time()
        job(pathlib.Path(folder))
        seconds = time.process_time() - start
    return seconds, peak_gigabytes()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("jobs", choices=JOBS, nargs="+")
    parser.add_argument("--steps", type=int, default=200, help="for smollm2")
    options = parser.parse_args()
    print("| Job | Way | CPU seconds | Over plain | Peak RAM | Over plain |\n" + "|---" * 6 + "|")
    for name in options.jobs:
        plain = None
        for way in ("plain", "anchored") if name == "smollm2" else ("plain", "gpm", "anchored"):
            context = multiprocessing.get_context("spawn")
            with concurrent.futures.ProcessPoolExecutor(1, context) as process:
                seconds, ram = process.submit(measure, name, way, options.steps).result()
            plain = plain or (seconds, ram)
            cells = (
                f"{seconds:.1f} | {seconds / plain[0]:.2f} | {ram:.2f} GB | {ram / plain[1]:.2f}"
            )
            print(f"| {name} | {way} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
