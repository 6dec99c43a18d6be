"""What a model answers to stand-ins, and how far two sets of such answers differ."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Collection, Mapping, Sequence

import numpy as np
from keras import ops

from gpm_tf import outputs
from gpm_tf.anchored.running import Inference
from gpm_tf.anchored.stages import Chain
from gpm_tf.anchored.stand_ins import Place, StandIns
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor

# An output's scores are stored if a row has at most this many, or as many as it has inputs.
MAX_SCORES = 2**12
# Two results count as equal within this share of their largest entry.
TOLERANCE = 1e-3
# Likewise, for a model that computes in 16 bits.
COARSE_TOLERANCE = 0.03

# By an output's number.
ByOutput = dict[int, np.ndarray]


class Answerer:
    """Runs a model on stand-ins that enter at stage `start`, for each output in `kinds`.

    It gives the scores of the outputs in `scored`, and only the decisions of the others.
    """

    def __init__(
        self,
        chain: Chain,
        start: int,
        place: Place,
        kinds: Mapping[int, str],
        scored: Collection[int] = (),
    ) -> None:
        def run(values: list[Tensor]) -> dict[int, Tensor]:
            results = chain.outputs(place.nest(values), start, {})
            answers = {}
            for index, kind in kinds.items():
                scores = ops.cast(outputs.scores(results[index], kind), "float32")
                answers[index] = scores if index in scored else _decide(scores, kind)
            return answers

        self._run = Inference([chain.model], run)

    def __call__(self, rows: StandIns, weights: Mapping[int, Tensor] | None = None) -> ByOutput:
        """Returns the answers, with other `weights` by the variables' ids."""
        parts = collections.defaultdict(list)
        for batch in rows.place.batches(len(rows)):
            values = list(map(backend.to_tensor, rows.values(batch)))
            for index, answer in self._run(values, weights).items():
                parts[index].append(backend.to_numpy(answer))
        return {index: np.concatenate(arrays) for index, arrays in parts.items()}


def _decide(scores: Tensor, kind: str) -> Tensor:
    """Returns the top class, or whether each label is on, or else the output itself."""
    if kind in outputs.SOFTMAX:
        return ops.argmax(scores, axis=-1)
    if len(scores.shape) == 1:
        scores = scores[:, None]
    return scores if kind in outputs.CONTINUOUS else scores > 0


def decisions(scores: np.ndarray, kind: str) -> np.ndarray:
    return backend.to_numpy(_decide(backend.to_tensor(scores), kind))


def are_storable(size: int, place: Place) -> bool:
    """Whether an output with so many scores for each example is small enough."""
    return size <= max(MAX_SCORES, place.width)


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


def agree(expected: Sequence[Tensor], actual: Sequence[Tensor], *chains: Chain) -> bool:
    """Whether two lists of results differ only by the rounding of these models."""
    layers = internals.all_layers(*(chain.model for chain in chains))
    is_coarse = any("16" in str(layer.compute_dtype) for layer in layers)
    tolerance = COARSE_TOLERANCE if is_coarse else TOLERANCE
    if [tuple(value.shape) for value in expected] != [tuple(value.shape) for value in actual]:
        return False
    pairs = zip(map(backend.to_numpy, expected), map(backend.to_numpy, actual), strict=True)
    return all(
        np.allclose(a, b, rtol=0, atol=tolerance * np.abs(np.nan_to_num(a)).max(), equal_nan=True)
        for a, b in pairs
    )


def checksum(chain: Chain, start: int) -> int:
    """Identifies the weights before stage `start`, which stand-ins that enter there never meet."""
    total = 0
    for layer in chain.layers(0, start):
        for weight in internals.own_weights(layer).values():
            total = zlib.crc32(np.ascontiguousarray(backend.to_numpy(weight)).tobytes(), total)
    return total
