"""What a model answers to held-out stand-ins, and how far two sets of such answers differ."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np
from keras import ops

from gpm_tf.anchored.pools import Layout
from gpm_tf.anchored.running import Inference
from gpm_tf.anchored.stages import Chain
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.outputs import CONTINUOUS, SOFTMAX


class Decider:
    """Tells what each output in `kinds` decides for rows that enter at stage `start`."""

    def __init__(self, chain: Chain, start: int, layout: Layout, kinds: Mapping[int, str]) -> None:
        def run(rows: Tensor) -> dict[int, Tensor]:
            values = chain.outputs(layout.unpacked(rows), start, {})
            return {index: values[index] for index in kinds}

        self._layout, self._kinds, self._run = layout, kinds, Inference([chain.model], run)

    def __call__(self, rows: np.ndarray) -> dict[int, np.ndarray]:
        found: dict[int, list[np.ndarray]] = {index: [] for index in self._kinds}
        for batch in self._layout.batches(rows):
            for index, value in self._run(backend.to_tensor(batch)).items():
                found[index].append(_decision(value, self._kinds[index]))
        return {index: np.concatenate(parts) for index, parts in found.items()}


def _decision(value: Tensor, kind: str) -> np.ndarray:
    """Returns the top class, or whether each label is on, or else the output itself."""
    if kind in SOFTMAX:
        return backend.to_numpy(ops.argmax(value, axis=-1)).astype(np.int32)
    array = backend.to_numpy(value).astype(np.float32)
    array = array if array.ndim > 1 else array[:, None]
    return array if kind in CONTINUOUS else array > (0.5 if kind == "sigmoid" else 0)


def change(then: np.ndarray, now: np.ndarray) -> float:
    """Returns the share of decisions that differ, or for numbers their root mean square change.

    Outputs that were added since `then` do not count. Any other change of shape gives NaN.
    """
    now = now[..., : then.shape[-1]]
    if now.shape != then.shape:
        return float("nan")
    if then.dtype.kind == "f":
        return float(np.sqrt(np.mean(np.square(now - then, dtype=np.float64))))
    return float(np.mean(now != then))


def checksum(chain: Chain, start: int) -> int:
    """Identifies the weights before stage `start`, which stand-ins that enter there never meet."""
    total = 0
    for layer in chain.layers(0, start):
        for weight in internals.own_weights(layer).values():
            total = zlib.crc32(np.ascontiguousarray(backend.to_numpy(weight)).tobytes(), total)
    return total
