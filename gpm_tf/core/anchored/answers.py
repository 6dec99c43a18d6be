"""What a model answers to stand-ins."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Collection, Mapping, Sequence

import keras
import numpy as np
from keras import ops

from gpm_tf.core import outputs
from gpm_tf.core.anchored.running import Inference
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Place, StandIns
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

# An output's scores are stored if a row has at most this many, or as many as it has inputs.
MAX_SCORES = 2**12
# Two results count as equal within this share of their largest entry.
TOLERANCE = 1e-3
# Likewise, for a model that computes in 16 bits.
COARSE_TOLERANCE = 0.03

# The decision for scores that hold NaN or infinity.
NOT_FINITE = -1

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
                if index in scored:
                    answers[index] = scores
                else:
                    answers[index] = _decide(scores, kind)
            return answers

        self._model = chain.model
        self._run = Inference(chain.model, run)

    def __call__(self, rows: StandIns, weights: Mapping[int, Tensor] | None = None) -> ByOutput:
        """Returns the answers, with other `weights` by the variables' ids."""
        parts = collections.defaultdict(list)
        for batch in rows.place.batches(self._model, len(rows)):
            values = list(map(backend.to_tensor, rows.values(batch)))
            for index, answer in self._run(values, weights).items():
                parts[index].append(backend.to_numpy(answer))
        return {index: np.concatenate(arrays) for index, arrays in parts.items()}


def _decide(scores: Tensor, kind: str) -> Tensor:
    """Returns the top class, or 1 for each label that is on, or else the output itself.

    A score of minus infinity is fine, as it only rules a class out.
    """
    if len(scores.shape) == 1:
        scores = scores[:, None]
    if kind in outputs.CONTINUOUS:
        return scores
    if kind in outputs.SOFTMAX:
        is_sound = ops.isfinite(ops.max(scores, axis=-1)) & ~ops.any(ops.isnan(scores), axis=-1)
        return ops.where(is_sound, ops.cast(ops.argmax(scores, axis=-1), "int32"), NOT_FINITE)
    is_on = ops.cast(scores > 0, "int32")
    return ops.cast(ops.where(ops.isfinite(scores), is_on, NOT_FINITE), "int8")


def decisions(scores: np.ndarray, kind: str) -> np.ndarray:
    return backend.to_numpy(_decide(backend.to_tensor(scores), kind))


def are_storable(size: int, place: Place) -> bool:
    """Whether an output with so many scores for each example is small enough."""
    return size <= max(MAX_SCORES, place.width)


def tolerance(*chains: Chain) -> float:
    """Returns the share by which these models may round a result."""
    layers = internals.all_layers(*(chain.model for chain in chains))
    is_coarse = any("16" in str(layer.compute_dtype) for layer in layers)
    return COARSE_TOLERANCE if is_coarse else TOLERANCE


def agree(expected: Sequence[Tensor], actual: Sequence[Tensor], *chains: Chain) -> bool:
    """Whether two lists of results differ only by the rounding of these models."""
    share = tolerance(*chains)
    if [tuple(value.shape) for value in expected] != [tuple(value.shape) for value in actual]:
        return False
    for wanted, given in zip(expected, actual, strict=True):
        wanted = backend.to_numpy(wanted)
        margin = share * np.abs(np.nan_to_num(wanted)).max()
        if not np.allclose(wanted, backend.to_numpy(given), rtol=0, atol=margin, equal_nan=True):
            return False
    return True


def checksum(layers: Sequence[keras.Layer]) -> int:
    """Identifies the weights of some layers, such as those that stand-ins never meet."""
    total = 0
    for layer in layers:
        for weight in internals.own_weights(layer).values():
            total = zlib.crc32(np.ascontiguousarray(backend.to_numpy(weight)).tobytes(), total)
    return total
