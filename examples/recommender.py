"""A recommender learns MovieLens period by period, while its users and films keep arriving.

    python examples/recommender.py ratings.csv

ratings.csv is in GroupLens' `ml-latest-small` (Harper and Konstan, 2015). The ratings are cut by
time into six periods. The model learns five in turn, and never sees the sixth. Before each, `widen`
adds the new ids to its vocabularies. Errors are root mean squares, in stars. It needs TensorFlow.
"""

from __future__ import annotations

import argparse
import pathlib

import keras
import numpy as np
import pandas as pd
import rivals
from keras import layers
from rivals import Pair

import gpm_tf

PERIODS, WIDTH, MEAN, EPOCHS, BATCH_SIZE, RATE = 6, 16, 3.5, 2, 128, 3e-3
WAYS = ("fine-tuning", "replay 5%", "anchored", "joint")


def network(x: np.ndarray) -> keras.Model:
    """Takes a user's id and a film's. It knows those in `x`."""
    ids, vectors = keras.Input((2,), dtype="int64"), []
    for column, name in enumerate(("users", "films")):
        lookup = layers.IntegerLookup(vocabulary=np.unique(x[:, column]), name=name)
        vectors.append(layers.Embedding(lookup.vocabulary_size(), WIDTH)(lookup(ids[:, column])))
    hidden = layers.Dense(32, "relu")(layers.Concatenate()(vectors))
    return keras.Model(ids, layers.Dense(1)(hidden))


def learn(tasks: list[Pair], way: str) -> keras.Model:
    tasks = [rivals.joined(tasks)] if way == "joint" else tasks
    model, optimizer = network(tasks[0][0]), keras.optimizers.Adam(RATE)
    if way == "anchored":
        optimizer = gpm_tf.GPMOptimizer(optimizer, rule="anchored")
    model.compile(optimizer, "mse", steps_per_execution=16, jit_compile=False)
    for number, (x, y) in enumerate(tasks):
        weights = None
        if number:
            model = gpm_tf.widen(gpm_tf.widen(model, "users", x[:, 0]), "films", x[:, 1])
        if number and way == "replay 5%":
            x, y, weights = rivals.with_replay((x, y), tasks[:number], 0.05, 0.25)
        model.fit(x, y, BATCH_SIZE, EPOCHS, sample_weight=weights, verbose=0)
        if way == "anchored" and number < len(tasks) - 1:
            model.optimizer.update_memory(model, x, verbose=False)
    return model


def main(arguments: list[str] | None = None) -> dict[str, np.ndarray]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=pathlib.Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    parser.add_argument("--validation", action="store_true", help="score the validation ratings")
    options = parser.parse_args(arguments)
    if not options.file.is_file():
        parser.error(f"'{options.file}' is not a file. Pass the path of ratings.csv.")
    table, tasks, held_out = (
        pd.read_csv(options.file).sort_values("timestamp", kind="stable"),
        [],
        [],
    )
    x, y = table[["userId", "movieId"]].to_numpy(), table[["rating"]].to_numpy("f4") - MEAN
    for period in np.array_split(np.arange(len(x)), PERIODS):
        rows = np.random.default_rng(0).permutation(period)
        test, validation, train = np.split(rows, [len(rows) // 10, len(rows) // 5])
        scored = validation if options.validation else test
        tasks, held_out = [*tasks, (x[train], y[train])], [*held_out, (x[scored], y[scored])]
    results = {}
    for way in options.ways:
        runs = []
        for seed in options.seeds:
            keras.utils.set_random_seed(seed)
            model = learn(tasks[:-1], way)
            errors = [
                np.sqrt(np.mean((model(ids).numpy() - stars) ** 2)) for ids, stars in held_out
            ]
            runs.append([np.mean(errors[:-2]), *errors[-2:]])
        old, last, following = results[way] = np.mean(runs, axis=0)
        print(f"{way}: old periods {old:.3f}, last {last:.3f}, next {following:.3f}", flush=True)
    return results


if __name__ == "__main__":
    main()
