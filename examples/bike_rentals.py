"""A model of hourly bike rentals is retrained every month, and no old month is kept.

    python examples/bike_rentals.py hour.csv service  # With a gate, and one month of bad readings.
    python examples/bike_rentals.py hour.csv compare  # Half-lives, beside the rivals.

hour.csv is in the Bike Sharing data set (Fanaee-T and Gama, 2013), in the UCI repository. It has
two years, and demand grows in the second. Errors are mean absolute ones, in rentals an hour.
"""

from __future__ import annotations

import argparse
import pathlib
import tempfile
import warnings

import keras
import numpy as np
import pandas as pd
import rivals
from rivals import Pair

import gpm_tf

# The model answers in hundreds of rentals. The temperature is the first column.
UNIT, EPOCHS, BATCH_SIZE, RATE = 100, 30, 32, 3e-3
# Settings are chosen by the errors on the first of these months, and reported on the second.
VALIDATION_MONTHS, TEST_MONTHS = range(6, 15), range(15, 24)


def read(file: pathlib.Path) -> list[Pair]:
    """Returns each month's hours in random order. The model is not told the date."""
    table = pd.read_csv(file).sample(frac=1, random_state=0)
    weather = (table[["temp", "hum", "windspeed"]] - 0.5) * 4
    columns = [weather, table[["weathersit", "workingday"]], np.eye(24)[table["hr"]]]
    x, y = np.hstack(columns, dtype="f4"), table[["cnt"]].to_numpy("f4") / UNIT
    month = (12 * table["yr"] + table["mnth"]).to_numpy()
    return [(x[month == number], y[month == number]) for number in np.unique(month)]


def network(rule: gpm_tf.AnchoredRule | None) -> keras.Model:
    hidden = [keras.layers.Dense(64, "relu"), keras.layers.Dense(32, "relu")]
    model = keras.Sequential([keras.Input((29,)), *hidden, keras.layers.Dense(1)])
    optimizer = keras.optimizers.Adam(RATE)
    optimizer = gpm_tf.GPMOptimizer(optimizer, rule=rule) if rule else optimizer
    model.compile(optimizer, "mse", steps_per_execution=32)
    return model


def fit(model: keras.Model, pair: Pair, epochs: int = EPOCHS) -> None:
    model.fit(*pair, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)


def error(model: keras.Model, pair: Pair) -> float:
    return UNIT * float(np.abs(keras.ops.convert_to_numpy(model(pair[0])) - pair[1]).mean())


def service(months: list[Pair], folder: pathlib.Path, limit: float, bad: int | None) -> list[float]:
    """Retrains each month, behind a gate. Returns each release's error on the month after it.

    In month number `bad` the temperature comes in degrees, 41 times as large. That is noticed, and
    the month is forgotten, only after it has been released.
    """
    model, errors, release = network(gpm_tf.AnchoredRule()), [], folder / "release.keras"
    for number, (x, y) in enumerate(months[:-1]):
        if number - 1 == bad:
            model.optimizer.memory.forget(f"month {bad}")
        x = x * np.where(np.arange(x.shape[1]) == 0, 41, 1).astype("f4") if number == bad else x
        for strength in 1, 3, 10:
            model.optimizer.memory.rule = gpm_tf.AnchoredRule(strength)
            fit(model, (x, y))
            check = model.optimizer.memory.check(model) if number else {}
            if all(UNIT * change < limit for change in check.values()):
                break
            model = keras.saving.load_model(release)  # Roll back, and hold the old months harder.
        else:
            print(f"Month {number} fails the gate, and the last release stays:\n{check}")
            errors.append(error(model, months[number + 1]))
            bad = None if number == bad else bad
            continue
        model.optimizer.update_memory(model, x, name=f"month {number}")
        model.save(release)
        errors.append(error(model, months[number + 1]))
        print(f"Month {number}: strength {strength}, error on the next month {errors[-1]:.1f}")
    return errors


def next_month_errors(months: list[Pair], way: str) -> list[float]:
    """Returns the error on each month but the first. `way` is a rival, or a half-life."""
    anchored = way not in ("fine-tuning", "replay 5%", "joint")
    rule = (
        gpm_tf.AnchoredRule(half_life=None if way == "none" else float(way)) if anchored else None
    )
    model, errors = network(rule), []
    for number, pair in enumerate(months[:-1]):
        if way == "joint":  # It goes on from its last weights, for a fifth of the epochs.
            fit(model, rivals.joined(months[: number + 1]), EPOCHS // 5 if number else EPOCHS)
        elif way == "replay 5%" and number:
            x, y, weights = rivals.with_replay(pair, months[:number], 0.05, 1.0)
            model.fit(x, y, BATCH_SIZE, EPOCHS, sample_weight=weights, verbose=0)
        else:
            fit(model, pair)
        if anchored:
            model.optimizer.update_memory(model, pair[0])
        errors.append(error(model, months[number + 1]))
    return errors


def main(arguments: list[str] | None = None) -> dict[str, list[float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("job", choices=("service", "compare"))
    parser.add_argument(
        "--ways", nargs="+", default=["fine-tuning", "replay 5%", "joint", "none", "3", "1", "0.5"]
    )
    parser.add_argument("--limit", type=float, default=60, help="the gate, in rentals an hour")
    parser.add_argument("--bad", type=int, default=5, help="the bad month, or -1 for none")
    parser.add_argument("--months", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args(arguments)
    if not options.file.is_file():
        parser.error(f"'{options.file}' is not a file. Pass the path of hour.csv.")
    months, results = read(options.file)[: options.months], {}
    keras.utils.set_random_seed(options.seed)
    if options.job == "service":
        with tempfile.TemporaryDirectory() as folder:
            bad = options.bad if options.bad > 0 else None
            return {"service": service(months, pathlib.Path(folder), options.limit, bad)}
    for way in options.ways:
        keras.utils.set_random_seed(options.seed)
        with warnings.catch_warnings(action="ignore", category=gpm_tf.ProtectionWarning):
            errors = results[way] = next_month_errors(months, way)  # Growth contradicts the past.
        parts = (errors[one.start - 1 : one.stop - 1] for one in (VALIDATION_MONTHS, TEST_MONTHS))
        figures = (f"{np.mean(part):.1f}" if part else "none" for part in parts)
        print("{}: validation months {}, test months {}".format(way, *figures), flush=True)
    return results


if __name__ == "__main__":
    main()
