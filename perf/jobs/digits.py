"""MNIST in four quarter turns, in five pairs of classes, and with a rare class."""

from __future__ import annotations

import dataclasses
import pathlib
from collections.abc import Sequence

import keras
import numpy as np

from perf.jobs.base import Data, Job, Pair, Settings, by_class, dense_network, joined

# The first of the training images are learned, and the last are for validation.
TRAINING_IMAGES = 20_000
VALIDATION_SHARE = 1 / 12
RARE_DIGIT = 4
RARE_IMAGES = 50
RARE_WEIGHT = 100


def splits(folder: pathlib.Path) -> list[Pair]:
    """Returns the images for training, validation and testing."""
    with np.load(folder / "mnist.npz") as file:
        x, x_test = (file[name].astype("float32") / 255 for name in ("x_train", "x_test"))
        y, y_test = (file[name].astype("int32") for name in ("y_train", "y_test"))
    end = len(x) - round(VALIDATION_SHARE * len(x))
    return [(x[:end], y[:end]), (x[end:], y[end:]), (x_test, y_test)]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Digits(Job):
    """A 784-256-256-10 network learns pairs of classes, or a quarter of the images at each turn."""

    files: tuple[str, ...] = ("mnist.npz",)
    settings: Settings = Settings(1e-3, 5)
    epochs: tuple[int, ...] = (2, 5, 10)
    steps_per_call: int = 16
    turns: bool

    def read(self, folder: pathlib.Path) -> Data:
        (x, y), *held_out = splits(folder)
        train = x[:TRAINING_IMAGES], y[:TRAINING_IMAGES]
        return Data(*map(self._tasks, [train, *held_out]))

    def _tasks(self, pair: Pair) -> list[Pair]:
        x, y = pair
        if not self.turns:
            return by_class((x.reshape(-1, 784), y), 10, 5)
        return [(np.rot90(x[k::4], k, (1, 2)).reshape(-1, 784), y[k::4]) for k in range(4)]

    def network(self, data: Data) -> keras.Model:
        return dense_network((784,), (256, 256), 10)


@dataclasses.dataclass(frozen=True, kw_only=True)
class RareClass(Job):
    """The digits up to 4 come first, at 14x14. The 4 has only 50 images, with a high weight."""

    def read(self, folder: pathlib.Path) -> Data:
        small = [
            (x.reshape(-1, 14, 2, 14, 2).mean(axis=(2, 4)).reshape(-1, 196), y)
            for x, y in splits(folder)
        ]
        train, validation, test = (by_class(pair, 10, 2) for pair in small)
        (x, y), (new_x, new_y) = train
        is_kept = y != RARE_DIGIT
        rare = np.flatnonzero(~is_kept)
        is_kept[np.random.default_rng(0).choice(rare, RARE_IMAGES, replace=False)] = True
        new = slice(TRAINING_IMAGES // 2)
        return Data([(x[is_kept], y[is_kept]), (new_x[new], new_y[new])], validation, test)

    def network(self, data: Data) -> keras.Model:
        return dense_network((196,), (64,), 10)

    def weights(self, y: np.ndarray) -> np.ndarray:
        return np.where(y == RARE_DIGIT, RARE_WEIGHT, 1.0)

    def scores(self, outputs: Sequence[np.ndarray], held_out: Sequence[Pair]) -> dict[str, float]:
        answers = np.concatenate(outputs).argmax(axis=1)
        recall = np.mean(answers[joined(held_out)[1] == RARE_DIGIT] == RARE_DIGIT)
        return super().scores(outputs, held_out) | {"its recall, %": 100 * float(recall)}


JOBS = [
    Digits(name="turns", title="Turned digits", turns=True),
    Digits(name="pairs", title="Digits in pairs", turns=False),
    RareClass(
        name="rare",
        title="Digits with a rare class",
        files=("mnist.npz",),
        settings=Settings(3e-3, 4),
        epochs=(2, 4, 8),
        batch_size=256,
        steps_per_call=16,
    ),
]
