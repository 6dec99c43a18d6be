"""Sets `memory.check` beside the true change of the answers, on real inputs that were held out.

    python -m perf.check turns mnist.npz
    python -m perf.check forecaster ETTh1.csv
    python -m perf.check bikes hour.csv
    python -m perf.check domains PACS_DIR  # Needs the `hub` extra.

A model of one of the examples learns a task, and then another at each of several strengths.
"""

from __future__ import annotations

import argparse
import copy
import pathlib
import sys
import warnings
from typing import Any

import keras
import numpy as np

import gpm_tf

STRENGTHS = 0.001, 0.01, 0.1, 1.0


def job(name: str, path: pathlib.Path) -> tuple[keras.Model, Any, Any, Any, Any, np.ndarray]:
    """Returns a model, its loss and settings, two tasks, and held-out inputs of the first."""
    import bike_rentals
    import digits
    import forecast
    import photographs
    import rivals

    if name == "turns":
        tasks, (x, _) = digits.read(path, name, validation=False)
        return digits.network(), digits.LOSS, digits.SETTINGS, *tasks[:2], x[: len(x) // 4]
    if name == "forecaster":
        periods, _ = forecast.read(path)
        tasks = [forecast.windows(period, "train") for period in periods[:2]]
        held_out = forecast.windows(periods[0], "test")[0]
        return forecast.network(), "mse", forecast.SETTINGS, tasks[0], tasks[1], held_out
    if name == "bikes":
        (x, y), *months = bike_rentals.read(path)
        settings = rivals.Settings(bike_rentals.EPOCHS, bike_rentals.BATCH_SIZE, bike_rentals.RATE)
        return bike_rentals.network(None), "mse", settings, (x[150:], y[150:]), months[5], x[:150]
    build, tasks, (x, _) = photographs.prepared(name, path, validation=False)
    return build(), photographs.LOSS, photographs.SETTINGS[name], *tasks[:2], x[: len(x) // 4]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=("turns", "forecaster", "bikes", "domains"))
    parser.add_argument("data", type=pathlib.Path)
    options = parser.parse_args(arguments)
    sys.path.append(str(pathlib.Path(__file__).parents[1] / "examples"))
    import rivals

    warnings.simplefilter("ignore", gpm_tf.ProtectionWarning)
    keras.utils.set_random_seed(0)
    model, loss, settings, first, second, held_out = job(options.job, options.data)
    rivals.learn(model, loss, [first], "anchored", settings)
    model.optimizer.update_memory(model, first[0], verbose=False)
    then = model.predict(held_out, verbose=0)
    print("| Strength | Check | Truth |\n|---|---|---|")
    for strength in STRENGTHS:
        later = copy.deepcopy(model)
        later.optimizer.memory.rule = gpm_tf.AnchoredRule(strength)
        rivals.fit(later, *second, settings)
        now, check = later.predict(held_out, verbose=0), later.optimizer.memory.check(later)
        changed = np.mean(now.argmax(axis=1) != then.argmax(axis=1))
        truth = np.sqrt(np.mean((now - then) ** 2)) if loss == "mse" else changed
        print(f"| {strength} | {check['1']:.3f} | {truth:.3f} |", flush=True)
    print(*check.doubts.values())


if __name__ == "__main__":
    main()
