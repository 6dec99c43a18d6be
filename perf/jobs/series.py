"""Tables and series that arrive period by period."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence

import keras
import numpy as np
import pandas as pd
from keras import layers

import gpm_tf
from examples import bike_rentals
from perf.jobs.base import Data, Job, Pair, Regression, Settings, dense_network

PERIODS = 6
PAST_HOURS = 24
FUTURE_HOURS = 6
# A period is dealt out to the splits in blocks of five days.
BLOCK_HOURS = 120
BLOCKS = np.array(["train", "train", "validation", "train", "test"])


@dataclasses.dataclass(frozen=True, kw_only=True)
class Forecaster(Regression):
    """From a day of a transformer's readings to its next temperatures, over five periods."""

    def read(self, folder: pathlib.Path) -> Data:
        readings = pd.read_csv(folder / "ETTh1.csv", index_col="date").to_numpy("float32")
        periods = np.array_split(readings, PERIODS)[:-1]
        mean = periods[0].mean(axis=0)
        deviation = periods[0].std(axis=0)
        scaled = [(period - mean) / deviation for period in periods]
        splits = "train", "validation", "test"
        return Data(*([_windows(period, split) for period in scaled] for split in splits))

    def network(self, data: Data) -> keras.Model:
        return dense_network(data.train[0][0].shape[1:], (64, 32), FUTURE_HOURS)

    def scores(self, outputs: Sequence[np.ndarray], held_out: Sequence[Pair]) -> dict[str, float]:
        errors = [np.abs(a - y).mean() for a, (_, y) in zip(outputs, held_out, strict=True)]
        return {"mean error, in deviations": float(np.mean(errors))}


def _windows(period: np.ndarray, split: str) -> Pair:
    """The temperature is the last column. No window reaches from one split into another."""
    is_inside = BLOCKS[np.arange(len(period)) // BLOCK_HOURS % len(BLOCKS)] == split
    length = PAST_HOURS + FUTURE_HOURS
    hours = np.arange(len(period) - length + 1)[:, None] + np.arange(length)
    hours = np.random.default_rng(0).permutation(hours[is_inside[hours].all(axis=1)])
    return period[hours[:, :PAST_HOURS]], period[hours[:, PAST_HOURS:], -1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Rentals(Regression):
    """Hourly bike rentals, in hundreds, over 24 months in which demand grows.

    What counts is each release's error on the month after it. So a task's held-out examples are the
    next month's: months 7 to 15 for validation, and 16 to 24 for testing.
    """

    scores_each_release = True

    def read(self, folder: pathlib.Path) -> Data:
        months = bike_rentals.read(folder / "hour.csv")

        nothing = months[0][0][:0], months[0][1][:0]

        def scored(first: int, last: int) -> list[Pair]:
            following = enumerate(months[1:], 2)
            return [pair if first <= month <= last else nothing for month, pair in following]

        return Data(months[:-1], scored(7, 15), scored(16, 24))

    def network(self, data: Data) -> keras.Model:
        return dense_network((29,), (64, 32), 1)

    def rule(self) -> gpm_tf.AnchoredRule:
        return gpm_tf.AnchoredRule(half_life=0.5)  # It was chosen on the validation months.

    def scores(self, outputs: Sequence[np.ndarray], held_out: Sequence[Pair]) -> dict[str, float]:
        pairs = zip(outputs, held_out, strict=True)
        errors = [np.abs(answers - y).mean() for answers, (_, y) in pairs if len(y)]
        return {"next month's mean error": bike_rentals.UNIT * float(np.mean(errors))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recommender(Regression):
    """MovieLens in five periods, while users and films keep arriving.

    Ids are numbered as they first come in the training ratings, and 0 stands for any other.
    """

    def read(self, folder: pathlib.Path) -> Data:
        table = pd.read_csv(folder / "ratings.csv").sort_values("timestamp", kind="stable")
        tests, validations, trains = [], [], []
        for period in np.array_split(np.arange(len(table)), PERIODS)[:-1]:
            rows = np.random.default_rng(0).permutation(period)
            test, validation, train = np.split(rows, [len(rows) // 10, len(rows) // 5])
            tests.append(test)
            validations.append(validation)
            trains.append(train)
        columns = []
        for ids in table["userId"].to_numpy(), table["movieId"].to_numpy():
            known = pd.Index(pd.unique(ids[np.concatenate(trains)]))
            columns.append(1 + known.get_indexer(ids))
        x = np.stack(columns, axis=1).astype("int32")
        y = table[["rating"]].to_numpy("float32") - 3.5
        splits = trains, validations, tests
        return Data(*([(x[rows], y[rows]) for rows in split] for split in splits))

    def network(self, data: Data) -> keras.Model:
        ids = keras.Input((2,), dtype="int32")
        sizes = 1 + data.train[0][0].max(axis=0)
        users = layers.Embedding(int(sizes[0]), 16, name="users")(ids[:, 0])
        films = layers.Embedding(int(sizes[1]), 16, name="films")(ids[:, 1])
        hidden = layers.Dense(32, "relu")(layers.Concatenate()([users, films]))
        return keras.Model(ids, layers.Dense(1)(hidden))

    def grown(self, model: keras.Model, task: Pair) -> keras.Model:
        for name, size in zip(("users", "films"), 1 + task[0].max(axis=0), strict=True):
            if size > model.get_layer(name).input_dim:
                model = gpm_tf.widen(model, name, int(size))
        return model

    def predict(self, model: keras.Model, x: np.ndarray) -> np.ndarray:
        sizes = [model.get_layer(name).input_dim for name in ("users", "films")]
        return super().predict(model, np.where(x < sizes, x, 0))

    def scores(self, outputs: Sequence[np.ndarray], held_out: Sequence[Pair]) -> dict[str, float]:
        pairs = zip(outputs, held_out, strict=True)
        errors = [np.sqrt(np.mean(np.square(answers - y))) for answers, (_, y) in pairs]
        return {"RMS error, in stars": float(np.mean(errors))}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Recurrent(Job):
    """Made-up waves of four frequencies, which each of six tasks mixes in another way."""

    tasks: int = 6

    def read(self, folder: pathlib.Path) -> Data:
        rng = np.random.default_rng(0)
        mixtures = rng.normal(size=(self.tasks, 6, 6)) / 2

        def series(mixture: np.ndarray) -> Pair:
            y = rng.integers(4, size=400)
            phases = 7 * rng.random((len(y), 1, 6))
            waves = np.sin((y[:, None, None] + 1) * np.linspace(0, 9, 64)[:, None] + phases)
            return (waves @ mixture + rng.normal(size=waves.shape) / 5).astype("float32"), y

        return Data(*(list(map(series, mixtures)) for _ in range(3)))

    def network(self, data: Data) -> keras.Model:
        body = [layers.Conv1D(32, 5, 2), layers.BatchNormalization(), layers.ReLU(), layers.GRU(64)]
        return keras.Sequential([keras.Input((64, 6)), *body, layers.Dense(4)])


JOBS = [
    Forecaster(
        name="forecaster",
        title="Forecaster",
        files=("ETTh1.csv",),
        settings=Settings(1e-3, 30),
        epochs=(10, 30, 60),
        replayed=0.25,
    ),
    Rentals(
        name="rentals",
        title="Bike rentals",
        files=("hour.csv",),
        settings=Settings(3e-3, 30),
        epochs=(10, 30),
        batch_size=32,
    ),
    Recommender(
        name="recommender",
        title="Recommender",
        files=("ratings.csv",),
        settings=Settings(3e-3, 2),
        epochs=(1, 2, 4),
        batch_size=128,
        replayed=0.25,
    ),
    Recurrent(
        name="recurrent",
        title="GRU on made-up waves",
        files=(),
        settings=Settings(1e-3, 15),
        epochs=(5, 15),
        batch_size=32,
    ),
]
