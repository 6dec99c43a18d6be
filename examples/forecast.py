"""A forecaster of a transformer's oil temperature is updated every four months, with no old data.

    python examples/forecast.py ETTh1.csv

ETTh1.csv is in the folder `ETT-small` of github.com/zhouhaoyi/ETDataset. Its two years are cut into
six periods. The network learns five in turn, from 24 hours of readings to the next 6 hours'
temperature, and never sees the sixth. Errors are mean absolute ones, in degrees.
"""

from __future__ import annotations

import argparse
import pathlib

import keras
import numpy as np
import pandas as pd
import rivals
from rivals import Pair

PAST, FUTURE, PERIODS = 24, 6, 6
SETTINGS = rivals.Settings(epochs=30, replayed=0.25)
# A period is dealt out in blocks of five days. No window reaches from one split into another.
BLOCK, SPLITS = 120, np.array(["train", "train", "validation", "train", "test"])


def network() -> keras.Model:
    hidden = [keras.layers.Dense(64, "relu"), keras.layers.Dense(32, "relu")]
    layers = [keras.Input((PAST, 7)), keras.layers.Flatten(), *hidden, keras.layers.Dense(FUTURE)]
    return keras.Sequential(layers)


def windows(period: np.ndarray, split: str) -> Pair:
    """The temperature is the last column."""
    inside = SPLITS[np.arange(len(period)) // BLOCK % len(SPLITS)] == split
    hours = np.arange(len(period) - PAST - FUTURE + 1)[:, None] + np.arange(PAST + FUTURE)
    hours = np.random.default_rng(0).permutation(hours[inside[hours].all(axis=1)])
    return period[hours[:, :PAST]], period[hours[:, PAST:], -1]


def read(file: pathlib.Path) -> tuple[list[np.ndarray], np.ndarray]:
    """Returns the periods, all scaled as the first is, and each column's deviation."""
    periods = np.array_split(pd.read_csv(file, index_col="date").to_numpy("f4"), PERIODS)
    mean, deviation = periods[0].mean(axis=0), periods[0].std(axis=0)
    return [(period - mean) / deviation for period in periods], deviation


def main(arguments: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=pathlib.Path)
    rivals.add_arguments(parser, SETTINGS)
    options = parser.parse_args(arguments)
    if not options.file.is_file():
        parser.error(f"'{options.file}' is not a file. Pass the path of ETTh1.csv.")
    periods, deviation = read(options.file)
    held_out = [windows(one, "validation" if options.validation else "test") for one in periods]

    def score(model: keras.Model) -> dict[str, float]:
        errors = [deviation[-1] * np.abs(np.array(model(x)) - y).mean() for x, y in held_out]
        return {"old": np.mean(errors[:-2]), "last": errors[-2], "next": errors[-1]}

    tasks = [windows(period, "train") for period in periods[:-1]]
    return rivals.compare(network, "mse", tasks, score, options)


if __name__ == "__main__":
    main()
