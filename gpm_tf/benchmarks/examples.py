"""Examples backed by arrays, in RAM or memory-mapped. Only what is taken becomes float32."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from gpm_tf.benchmarks.base import DataError, Examples

# Values scaled at a time: few enough that a block stays in the CPU's cache between passes.
_BLOCK_VALUES = 100_000


class ArrayExamples(Examples):
    """Inputs `x` and integer labels `y`, used as they are. `x` is not copied."""

    def __init__(self, x: ArrayLike, y: ArrayLike) -> None:
        self._x = np.asarray(x)
        labels = np.asarray(y)
        if self._x.ndim == 0 or labels.shape != self._x.shape[:1]:
            raise DataError(
                f"Inputs of shape {self._x.shape} need one label each; got labels of shape "
                f"{labels.shape}."
            )
        if labels.size and (labels.dtype.kind not in "iub" or labels.min() < 0):
            raise DataError(
                "Labels must be integers counted from 0. `TaskSequence` takes any label values."
            )
        self._y = labels.astype(np.int32)

    def __len__(self) -> int:
        return len(self._y)

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.asarray(indices, np.intp)
        return self._x[indices].astype(np.float32, copy=False), self._y[indices]


@dataclasses.dataclass(frozen=True)
class Pixels:
    """Turns uint8 images `[n, h, w, c]` into `(pixel / 255 - mean) / std` of a given shape.

    Smaller images are centred on black, and grey is repeated over the channels. With a
    `permutation`, images are flattened and reordered by it instead.
    """

    shape: tuple[int, ...]
    mean: float | Sequence[float] = 0.0
    std: float | Sequence[float] = 1.0
    permutation: np.ndarray | None = None

    def __call__(self, images: np.ndarray) -> np.ndarray:
        mean, std = np.asarray(self.mean), np.asarray(self.std)
        # Spelled out per value, since broadcasting over a last axis of 3 is several times slower.
        scale = np.broadcast_to(1 / (255 * std), self.shape).astype(np.float32, order="C")
        offset = np.broadcast_to(-mean / std, self.shape).astype(np.float32, order="C")
        out = np.empty((len(images), *self.shape), np.float32)
        step = max(1, _BLOCK_VALUES // scale.size)
        for start in range(0, len(images), step):
            block = out[start : start + step]
            block[...] = self._arrange(images[start : start + step])
            block *= scale
            block += offset
        return out

    def _arrange(self, images: np.ndarray) -> np.ndarray:
        if self.permutation is not None:
            return images.reshape(len(images), -1).take(self.permutation, axis=1, mode="clip")
        if margin := (self.shape[0] - images.shape[1]) // 2:
            images = np.pad(images, [(0, 0), (margin, margin), (margin, margin), (0, 0)])
        if images.shape[-1] != self.shape[-1]:
            images = np.concatenate([images] * self.shape[-1], axis=-1)
        return images


@dataclasses.dataclass(frozen=True, eq=False)
class RowExamples(Examples):
    """Some rows of an array that many tasks may share, and a label for each of those rows."""

    x: np.ndarray
    rows: np.ndarray
    labels: np.ndarray
    pixels: Callable[[np.ndarray], np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        indices = np.asarray(indices, np.intp)
        x = self.x[self.rows[indices]]
        x = x.astype(np.float32, copy=False) if self.pixels is None else self.pixels(x)
        return x, self.labels[indices].astype(np.int32, copy=False)

    def subset(self, indices: np.ndarray | slice) -> RowExamples:
        """Returns the examples at `indices`, without reading them."""
        return dataclasses.replace(self, rows=self.rows[indices], labels=self.labels[indices])
