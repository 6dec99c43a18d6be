"""A model of hourly bike rentals is retrained every month, and no old month is kept.

    python examples/bike_rentals.py hour.csv

Each release must pass a gate. One month has bad readings, and is forgotten after its release.
hour.csv is in the Bike Sharing data set (Fanaee-T and Gama, 2013), in the UCI repository. It has
two years, and demand grows in the second. Errors are mean absolute ones, in rentals an hour.
"""

from __future__ import annotations

import argparse
import pathlib
import tempfile

import keras
import numpy as np
import pandas as pd

import gpm_tf

# The model answers in hundreds of rentals.
UNIT = 100

# Inputs and their labels. The temperature is the first column.
Pair = tuple[np.ndarray, np.ndarray]


def read(file: pathlib.Path) -> list[Pair]:
    """Returns each month's hours in random order. The model is not told the date."""
    table = pd.read_csv(file).sample(frac=1, random_state=0)
    weather = (table[["temp", "hum", "windspeed"]] - 0.5) * 4
    columns = [weather, table[["weathersit", "workingday"]], np.eye(24)[table["hr"]]]
    x, y = np.hstack(columns, dtype="f4"), table[["cnt"]].to_numpy("f4") / UNIT
    month = (12 * table["yr"] + table["mnth"]).to_numpy()
    return [(x[month == number], y[month == number]) for number in np.unique(month)]


def network() -> keras.Model:
    hidden = [keras.layers.Dense(64, "relu"), keras.layers.Dense(32, "relu")]
    model = keras.Sequential([keras.Input((29,)), *hidden, keras.layers.Dense(1)])
    optimizer = gpm_tf.GPMOptimizer(keras.optimizers.Adam(3e-3), rule="anchored")
    model.compile(optimizer, "mse", steps_per_execution=32)
    return model


def error(model: keras.Model, pair: Pair) -> float:
    return UNIT * float(np.abs(keras.ops.convert_to_numpy(model(pair[0])) - pair[1]).mean())


def service(months: list[Pair], folder: pathlib.Path, limit: float, bad: int | None) -> list[float]:
    """Retrains each month, behind a gate. Returns each release's error on the month after it.

    In month number `bad` the temperature comes in degrees, 41 times as large. That is noticed, and
    the month is forgotten, only after it has been released.
    """
    model = network()
    errors, releases = [], []
    for number, (x, y) in enumerate(months[:-1]):
        if number - 1 == bad:
            model.optimizer.memory.forget(f"month {bad}")
        x = x * np.where(np.arange(x.shape[1]) == 0, 41, 1).astype("f4") if number == bad else x
        for strength in 1, 3, 10:
            model.optimizer.memory.rule = gpm_tf.AnchoredRule(strength)
            model.fit(x, y, batch_size=32, epochs=30, verbose=0)
            check = model.optimizer.memory.check(model) if number else {}
            if all(UNIT * change < limit for change in check.values()):
                break
            model = keras.saving.load_model(releases[-1])  # Roll back, and hold the past harder.
        else:
            print(f"Month {number} fails the gate, and the last release stays:\n{check}")
            errors.append(error(model, months[number + 1]))
            bad = None if number == bad else bad
            continue
        model.optimizer.update_memory(model, x, name=f"month {number}")
        releases.append(
            folder / f"month-{number}.keras"
        )  # Keras writes in place, so never reuse one.
        model.save(releases[-1])
        errors.append(error(model, months[number + 1]))
        print(f"Month {number}: strength {strength}, error on the next month {errors[-1]:.1f}")
    return errors


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("--limit", type=float, default=60, help="the gate, in rentals an hour")
    parser.add_argument("--bad", type=int, default=5, help="the bad month, or -1 for none")
    parser.add_argument("--months", type=int, default=24)
    options = parser.parse_args()
    if not options.file.is_file():
        parser.error(f"'{options.file}' is not a file. Pass the path of hour.csv.")
    keras.utils.set_random_seed(0)
    months = read(options.file)[: options.months]
    bad = options.bad if options.bad > 0 else None
    with tempfile.TemporaryDirectory() as folder:
        service(months, pathlib.Path(folder), options.limit, bad)


if __name__ == "__main__":
    main()
