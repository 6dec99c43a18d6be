"""The features of each class that the latest steps have seen. They are never saved."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from keras import ops

from gpm_tf.core.anchored.at_head.classifier import Classifier
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor

# All classes together have room for about this many numbers.
NUMBERS = 2**22
# A class has room for at least this many rows.
FEWEST_ROWS = 8
# It has room for at most this many.
MOST_ROWS = 256


@dataclasses.dataclass(frozen=True)
class Addition:
    """What one step adds: rows with their places, and the new value of `Recent.tallies`."""

    places: Tensor
    rows: Tensor
    tallies: Tensor


class Recent:
    """A ring buffer for each class, so that a rare one is not crowded out.

    A row has an example's features under the anchor, and then its features in the step.

    Attributes:
        tallies: For each class, the number of its examples so far, and their sample weights' sum.
    """

    def __init__(self, classifier: Classifier) -> None:
        self._classes = classifier.classes
        room = NUMBERS // (classifier.classes * classifier.width)
        self._room = int(np.clip(room, FEWEST_ROWS, MOST_ROWS))
        # The last row takes the examples that do not count.
        shape = self._classes * self._room + 1, 2 * classifier.width
        beside = classifier.layer.kernel
        self._rows = backend.variable(np.zeros(shape, np.float32), beside)
        self.tallies = backend.variable(np.zeros((2, self._classes), np.float32), beside)
        self._counts_before_epoch = np.zeros(self._classes, int)

    @property
    def variables(self) -> list[Any]:
        return [self._rows, self.tallies]

    def addition(self, before: Tensor, after: Tensor, labels: Tensor, weights: Tensor) -> Addition:
        """Describes a batch. An example without a weight, or with no class, does not count."""
        tallies = backend.read(self.tallies)
        is_of_class = labels[:, None] == ops.arange(self._classes, dtype="int32")
        is_member = is_of_class & (weights[:, None] > 0)
        members = ops.cast(is_member, "float32")
        # An example's turn is the number of earlier examples of its class.
        turns = ops.sum(members * (ops.cumsum(members, axis=0) - 1 + tallies[0]), axis=1)
        places = labels * self._room + ops.cast(turns, "int32") % self._room
        places = ops.where(ops.any(is_member, axis=1), places, self._classes * self._room)
        added = ops.stack([ops.sum(members, axis=0), ops.sum(members * weights[:, None], axis=0)])
        rows = ops.concatenate([before, after], axis=1)
        return Addition(*map(ops.stop_gradient, (places, rows, tallies + added)))

    def add(self, addition: Addition) -> None:
        backend.scatter(self._rows, addition.places, addition.rows)
        self.tallies.assign(addition.tallies)

    def restart(self) -> None:
        self.tallies.assign(np.zeros(self.tallies.shape, np.float32))

    def begin_epoch(self) -> None:
        self._counts_before_epoch = self._tallies()[0].astype(int)

    def _tallies(self) -> np.ndarray:
        return backend.to_numpy(backend.read(self.tallies))

    @property
    def shares(self) -> np.ndarray:
        """How much each class has counted in the loss."""
        return self._tallies()[1]

    def by_class(self) -> dict[int, np.ndarray]:
        """Returns each class's rows from the present epoch, since older ones are out of date."""
        stored = backend.to_numpy(backend.read(self._rows))
        counts = self._tallies()[0].astype(int)
        fresh = np.clip(counts - self._counts_before_epoch, FEWEST_ROWS, self._room)
        groups = {}
        for label in np.flatnonzero(counts).tolist():
            turns = np.arange(max(0, counts[label] - fresh[label]), counts[label])
            rows = stored[label * self._room + turns % self._room]
            rows = rows[np.isfinite(rows).all(axis=1)]  # Mixed precision may overflow in a step.
            if len(rows):
                groups[label] = rows
        return groups
