"""The nearest class mean (Mensink et al., 2013): the simplest way to add classes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import TaskSpec
from gpm_tf.methods.read_out import ReadOut, Stream


class NearestMean(ReadOut):
    """Keeps each class's mean of features of unit length, and answers with the nearest in angle.

    Args:
        options: Those of `ReadOut`. Old means are not corrected if the body goes on learning.
    """

    name = "nearest_mean"

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.totals = np.zeros((0, self.features.output.shape[-1]))

    def add(self, batches: Stream, classes: int) -> None:
        self.totals = np.pad(self.totals, [(0, classes - len(self.totals)), (0, 0)])
        for x, y in batches:
            np.add.at(self.totals, y, _unit(np.asarray(self.features(x, training=False))))
        self._make_model()

    def _make_model(self) -> None:
        means = keras.layers.Dense(len(self.totals), use_bias=False, dtype="float32")
        self.model = keras.Model(self.features.input, means(self.features.output))
        means.set_weights([_unit(self.totals).T])

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "totals": self.totals}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.totals = state["totals"]
        self._make_model()

    def footprint(self) -> dict[str, int]:
        return {**super().footprint(), "sums": self.totals.size}


def _unit(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
