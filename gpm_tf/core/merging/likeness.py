"""Tells whether two models with the same layers compute alike, by running them.

Unlike a comparison of their configs, running notices each setting that matters, such as a
Rescaling's scale, and ignores those that do not, such as a dropout rate.
"""

from __future__ import annotations

from typing import Any

import keras

from gpm_tf.core.adapters import hub, lora
from gpm_tf.core.adapters.layers import made_up_batch
from gpm_tf.core.anchored import answers
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.backend import backend, internals


def preprocess_alike(first: Chain, other: Chain, stop: int) -> bool:
    """Whether the stages before `stop`, which no stand-in meets, make the same of an input."""
    if hub.get_preprocessor_config(first.model) != hub.get_preprocessor_config(other.model):
        return False
    if not stop:
        return True
    return _agree(first, other, {}, made_up_batch(other.model), 0, stop)


def compute_alike(first: Chain, other: Chain, batch: Any, start: int, stop: int | None) -> bool:
    """Whether `first`, given the weights of `other`, answers a batch as `other` does."""
    weights = {}
    for layer, twin in zip(first.layers(0, stop), other.layers(0, stop), strict=True):
        weights.update(lora.values_for(layer, twin))
    return batch is None or _agree(first, other, weights, batch, start, stop)


def _agree(
    first: Chain, other: Chain, weights: dict[int, Any], batch: Any, start: int, stop: int | None
) -> bool:
    """Runs some stages of both. A model that answers at random cannot be judged, and passes."""
    with backend.in_step(), internals.stateless_scope({}):
        expected = _run(other, batch, start, stop)
        again = _run(other, batch, start, stop)
    if not answers.agree(expected, again, first, other):
        return True
    first_start = _same_stage(first, other, start)
    first_stop = _same_stage(first, other, stop)
    with backend.in_step(), internals.stateless_scope(weights):
        actual = _run(first, batch, first_start, first_stop)
    return answers.agree(expected, actual, first, other)


def _same_stage(first: Chain, other: Chain, stage: int | None) -> int | None:
    """Returns the stage of `first` that comes before the same weights as `stage` of `other`.

    The numbers may differ, since a layer without weights, such as a dropout, may lie in only one.
    """
    if not stage:
        return stage
    later = first.layers()[len(other.layers(0, stage)) :]
    return first.start(later[0])


def _run(chain: Chain, batch: Any, start: int | None, stop: int | None) -> list[Any]:
    if stop is None:
        return chain.outputs(batch, start or 0, {})
    return chain.through(keras.tree.flatten(batch), start or 0, stop)
