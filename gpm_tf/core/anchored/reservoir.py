"""Samples a stream of examples, so that a rare class keeps all of its own."""

from __future__ import annotations

import numpy as np

from gpm_tf.core.anchored.stand_ins import Arrays, Place
from gpm_tf.core.anchored.tasks import fair_limit

# Moments are taken from at most this many examples.
MAX_EXAMPLES = 2**14
# Those have at most this many numbers.
MAX_NUMBERS = 2**25


class Reservoir:
    """A uniform sample of each class. The classes share the room evenly, as far as they need it.

    Args:
        least_room: The examples to have room for, however large they are.
        rng: Chooses the examples.
    """

    def __init__(self, least_room: int, rng: np.random.Generator) -> None:
        self._least_room = least_room
        self._rng = rng
        # Each batch's classes, random priorities and arrays.
        self._batches: list[Arrays] = []
        self._count = 0

    def add(self, arrays: Arrays, classes: np.ndarray, place: Place) -> None:
        """Takes a batch. `place` must hold all examples so far, which may be given twice over."""
        copies = (array.copy() for array in arrays)
        self._batches.append((classes, self._rng.random(len(classes)), *copies))
        self._count += len(classes)
        if self._count > 1.5 * self.room(place):
            self.sample(place)

    def room(self, place: Place) -> int:
        return max(self._least_room, min(MAX_EXAMPLES, MAX_NUMBERS // place.width))

    def sample(self, place: Place) -> tuple[np.ndarray, Arrays]:
        """Returns classes and examples in random order. Short ones are padded with zeros."""
        classes, priorities, *parts = zip(*self._batches, strict=True)
        labels = np.concatenate(classes)
        keys = np.concatenate(priorities)
        # Each class keeps the examples whose random priorities rank first within it.
        order = np.lexsort((keys, labels))
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        limit = fair_limit(np.unique_counts(labels).counts, self.room(place))
        chosen = order[ranks < max(1, limit)]
        chosen = chosen[np.argsort(keys[chosen])]
        pairs = zip(parts, place.shapes * 2, strict=False)  # The arrays may be given twice over.
        arrays = tuple(_pad(part, shape)[chosen] for part, shape in pairs)
        self._batches = [(labels[chosen], keys[chosen], *arrays)]
        self._count = len(chosen)
        return labels[chosen], arrays


def _pad(batches: Arrays, shape: tuple[int, ...]) -> np.ndarray:
    padded = np.zeros((sum(map(len, batches)), *shape), batches[0].dtype)
    start = 0
    for batch in batches:
        padded[start : start + len(batch), *map(slice, batch.shape[1:])] = batch
        start += len(batch)
    return padded
