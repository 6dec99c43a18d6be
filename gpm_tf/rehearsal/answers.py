"""What a model answers to held-out stand-ins, and how far two sets of such answers differ."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np
from keras import ops

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.outputs import CONTINUOUS, SOFTMAX
from gpm_tf.rehearsal.pools import Layout
from gpm_tf.rehearsal.stages import Chain


def decisions(
    chain: Chain, start: int, layout: Layout, rows: np.ndarray, kinds: Mapping[int, str]
) -> dict[int, np.ndarray]:
    """Returns what each output in `kinds` decides for `rows`, which enter at stage `start`."""
    found: dict[int, list[np.ndarray]] = {index: [] for index in kinds}
    with backend.in_step(), internals.stateless_scope({}), internals.keeping_losses(chain.model):
        for batch in layout.batches(rows):
            values = chain.outputs(layout.unpacked(backend.to_tensor(batch)), start, {})
            for index, kind in kinds.items():
                found[index].append(_decision(values[index], kind))
    return {index: np.concatenate(parts) for index, parts in found.items()}


def _decision(value: Tensor, kind: str) -> np.ndarray:
    """Returns the top class, or whether each label is on, or else the output itself."""
    if kind in SOFTMAX:
        return backend.to_numpy(ops.argmax(value, axis=-1)).astype(np.int32)
    array = backend.to_numpy(value).astype(np.float32)
    array = array if array.ndim > 1 else array[:, None]
    return array if kind in CONTINUOUS else array > (0.5 if kind == "sigmoid" else 0)


def change(then: np.ndarray, now: np.ndarray) -> float:
    """Returns the share of `decisions` that differ, or for numbers their root mean square change.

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
