"""Loss and accuracy on a set of examples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from gpm_tf.benchmarks import Examples
from gpm_tf.training import cluster

# Tracing a model costs about as much as calling it eagerly on this many batches.
MIN_COMPILED_BATCHES = 16


class Score(NamedTuple):
    loss: float
    accuracy: float  # Percent.


def mixed_batches(examples: Examples, size: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields all examples in one fixed random order.

    Data is often sorted by class, and a batch of one class has misleading batch statistics.
    """
    order = np.random.RandomState(0).permutation(len(examples))
    for start in range(0, len(order), size):
        yield examples.take(order[start : start + size])


def compiled(predict: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Returns `predict` as a graph on a GPU, which would else wait for Python at each layer."""
    if not cluster.on_gpu() or isinstance(predict, tf.types.experimental.PolymorphicFunction):
        return predict
    return tf.function(predict, reduce_retracing=True, autograph=False)


def score(predict: Callable[[np.ndarray], Any], examples: Examples, batch_size: int) -> Score:
    """Scores `predict`, a function from a batch of inputs to logits."""
    loss = correct = 0.0
    if len(examples) >= MIN_COMPILED_BATCHES * batch_size:
        predict = compiled(predict)
    # All batches are sent before any answer is read, since reading waits for the device.
    for outputs, y in [(predict(x), y) for x, y in mixed_batches(examples, batch_size)]:
        logits = np.asarray(outputs, np.float64)
        with np.errstate(invalid="ignore"):
            loss += (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(y)), y]).sum()
        correct += (logits.argmax(axis=1) == y).sum()
    return Score(float(loss / len(examples)), float(100 * correct / len(examples)))
