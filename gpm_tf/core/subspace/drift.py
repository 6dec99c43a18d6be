"""Predicts how old examples' features have moved under a backbone that has learned.

The old examples are gone, so new ones stand in: they go through the backbone as it was and as it
is, and a linear map D is fitted from their old features to their new ones. Fitting such a map is
the idea of DPCR (He et al., 2025). Here D is pulled towards "no change", since a few new classes do
not show how all directions have moved.
"""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.core.subspace.moments import Moment
from gpm_tf.core.subspace.spectra import find_directions, spectrum

# The map is fitted on a random sample of at most this many examples, which bounds time and RAM.
MAX_EXAMPLES = 2048
# A map that is fitted on fewer than this cannot be trusted.
FEWEST_EXAMPLES = 20
# Candidates for the ridge penalty on D - I, as multiples of an example's squared distance from the
# mean. An orderly drift is best followed with a low one, and an erratic drift with a high one.
PENALTIES = np.logspace(-2, 2, 9)


class Sample:
    """A uniform sample of a stream of features, as the old backbone and the new one give them."""

    def __init__(self, features: int) -> None:
        self.before = self.after = np.zeros((0, features), np.float32)
        # Each example draws a random lot, and those with the lowest lots are kept.
        self._lots = np.zeros(0)
        self._random = np.random.default_rng(0)

    def add(self, before: np.ndarray, after: np.ndarray) -> None:
        """Offers a chunk of examples."""
        lots = np.concatenate([self._lots, self._random.random(len(before))])
        kept = np.argsort(lots)[:MAX_EXAMPLES]
        self._lots = lots[kept]
        self.before = np.concatenate([self.before, before])[kept]
        self.after = np.concatenate([self.after, after])[kept]


@dataclasses.dataclass(frozen=True, eq=False)
class Map:
    """The map D = I + reach @ change. It is kept as these two thin factors, and never formed.

    Attributes:
        inverse: The regularised inverse of the examples' Gram matrix.
        reach: How much of each example's change a feature takes on, `[columns, examples]`.
        change: How far each example has moved, `[examples, columns]`.
    """

    inverse: np.ndarray
    reach: np.ndarray
    change: np.ndarray

    @property
    def left_out(self) -> np.ndarray:
        """The matrix that turns `change` into each example's leave-one-out error."""
        return self.inverse / self.inverse.diagonal()[:, None]

    def errors_across(self, rows: np.ndarray) -> list[np.ndarray]:
        """Returns the errors on each half of the examples, of a map fitted to the other half.

        The halves are parted along the main axis of `rows`, so they differ as classes do, and no
        labels are needed. These are the errors to expect on a kind of example that it has not seen.
        """
        centred = rows - rows.mean(axis=0)
        (main_axis,) = find_directions(centred, 1, np.random.default_rng(0))
        side = centred @ main_axis > 0
        weighted = self.inverse @ self.change
        halves = [half for half in (side, ~side) if half.any()]
        return [
            np.linalg.solve(self.inverse[np.ix_(half, half)], weighted[half]) for half in halves
        ]

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        return rows + np.linalg.multi_dot([rows, self.reach, self.change])


def fit(before: np.ndarray, after: np.ndarray, scale: np.ndarray) -> Map:
    """Fits the map by ridge regression.

    Args:
        before: Some examples' features under the old backbone, `[examples, columns]`.
        after: Those of the same examples under today's.
        scale: A factor for each column that gives them comparable variances, of about 1.
    """
    change = after - before
    scaled = before * scale
    is_used = scale > 0
    inverse = _invert_with_ridge(scaled[:, is_used], (change * scale)[:, is_used])
    return Map(inverse, (scaled * scale).T @ inverse, change)


def _invert_with_ridge(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns (rows rowsᵀ + rI)⁻¹, for the r that generalised cross-validation prefers."""
    (values,), (vectors,) = spectrum(Moment.of(rows.T))
    penalties = rows.shape[1] * PENALTIES[:, None]
    # The hat matrix has these eigenvalues, with one row for each penalty.
    fitted = values / (values + penalties)
    energies = np.square(vectors.T @ targets).sum(axis=1)
    residuals = np.square(targets).sum() - (2 * fitted - fitted**2) @ energies
    best = np.argmin(residuals / np.square(len(rows) - fitted.sum(axis=1)))
    return (np.eye(len(rows)) - vectors * fitted[best] @ vectors.T) / penalties[best]
