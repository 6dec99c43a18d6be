"""Loss and accuracy on a set of examples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from gpm_tf.benchmarks import Examples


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


def score(predict: Callable[[np.ndarray], Any], examples: Examples, batch_size: int) -> Score:
    """Scores `predict`, a function from a batch of inputs to logits."""
    loss = correct = 0.0
    for x, y in mixed_batches(examples, batch_size):
        logits = np.asarray(predict(x), np.float64)
        with np.errstate(invalid="ignore"):
            loss += (np.logaddexp.reduce(logits, axis=1) - logits[np.arange(len(y)), y]).sum()
        correct += (logits.argmax(axis=1) == y).sum()
    return Score(float(loss / len(examples)), float(100 * correct / len(examples)))
