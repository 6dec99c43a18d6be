"""One softmax learns MNIST in four quarter turns, or in five pairs of classes, under stock `fit`.

    python examples/digits.py turns [--mnist mnist.npz]
    python examples/digits.py pairs

The network is 784-256-256-10, and has 20,000 training images. No way is told a test image's task.
"""

from __future__ import annotations

import argparse
import pathlib

import keras
import numpy as np
import rivals
from rivals import Pair

IMAGES, VALIDATION_IMAGES = 20_000, 5000
LOSS, SETTINGS = "sparse_categorical_crossentropy", rivals.Settings(epochs=5, share=0.25)


def network() -> keras.Model:
    hidden = [keras.layers.Dense(256, "relu") for _ in range(2)]
    return keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10, "softmax")])


def tasks_of(x: np.ndarray, y: np.ndarray, job: str) -> list[Pair]:
    """Each turn has a quarter of the images."""
    x = x.astype("float32") / 255
    if job == "pairs":
        return [(x[y // 2 == pair].reshape(-1, 784), y[y // 2 == pair]) for pair in range(5)]
    return [(np.rot90(x[k::4], k, (1, 2)).reshape(-1, 784), y[k::4]) for k in range(4)]


def read(file: str | pathlib.Path | None, job: str, validation: bool) -> tuple[list[Pair], Pair]:
    """Returns the tasks, and the examples to score on."""
    if file:
        with np.load(file) as data:
            train, test = (data["x_train"], data["y_train"]), (data["x_test"], data["y_test"])
    else:
        train, test = keras.datasets.mnist.load_data()
    held_out = [one[-VALIDATION_IMAGES:] for one in train] if validation else test
    tasks = tasks_of(train[0][:IMAGES], train[1][:IMAGES], job)
    return tasks, rivals.joined(tasks_of(*held_out, job))


def main(arguments: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("job", choices=("turns", "pairs"))
    parser.add_argument("--mnist", help="Keras' mnist.npz; by default it is downloaded")
    rivals.add_arguments(parser, SETTINGS)
    options = parser.parse_args(arguments)
    tasks, (x, y) = read(options.mnist, options.job, options.validation)

    def score(model: keras.Model) -> dict[str, float]:
        return {"accuracy": 100 * np.mean(np.argmax(np.array(model(x)), axis=1) == y)}

    return rivals.compare(network, LOSS, tasks, score, options)


if __name__ == "__main__":
    main()
