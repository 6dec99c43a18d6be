"""Carries old sums over to a backbone that has learned since they were taken.

The old examples are gone, so the new ones stand in: they go through the backbone as it was and as
it is, and a linear map D is fitted from their old lifted features to their new ones. The old sums
then become Dᵀ S D and Q D. Fitting such a map is the idea of DPCR (He et al., 2025). Here D is
pulled towards "no change", since a few new classes do not show how all directions have moved.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import scipy.linalg
from scipy.linalg import blas

from gpm_tf.classes.sums import Sums, packed

# The map is fitted on a random sample of at most this many examples, which bounds time and RAM.
MAX_EXAMPLES = 2048
# Candidates for the ridge penalty on D - I, as multiples of an example's squared distance from the
# mean. An orderly drift is best followed with a low one, and an erratic drift with a high one.
PENALTIES = np.logspace(-2, 2, 9)


@dataclasses.dataclass(frozen=True, eq=False)
class Correction:
    """The corrected sums, and three sizes as shares of the lifted features' spread.

    Attributes:
        moved: How far the features have moved.
        unexplained: The part of that move which the map misses, on examples that it has not seen.
        misplaced: How far the map puts the mean of a whole kind of example that it has not seen
            from its true place. The old classes are such kinds.
    """

    sums: Sums
    moved: float
    unexplained: float
    misplaced: float


class Sample:
    """A uniform sample of a stream of features, as the old backbone and the new one give them."""

    def __init__(self, features: int) -> None:
        self.before = self.after = np.zeros((0, features), np.float32)
        self._lots, self._random = np.zeros(0), np.random.default_rng(0)

    def add(self, before: np.ndarray, after: np.ndarray) -> None:
        """Offers a chunk of examples."""
        lots = np.concatenate([self._lots, self._random.random(len(before))])
        kept = np.argsort(lots)[:MAX_EXAMPLES]
        self._lots = lots[kept]
        self.before = np.concatenate([self.before, before])[kept]
        self.after = np.concatenate([self.after, after])[kept]


def correct(
    sums: Sums,
    before: np.ndarray,
    after: np.ndarray,
    scale: np.ndarray,
    random: slice = slice(None),
) -> Correction:
    """Estimates what `sums` would be, had today's backbone made them.

    D - I is the product of two matrices with a row for each example, and is never formed.

    Args:
        sums: As the old backbone made them.
        before: Lifted features of some examples under that backbone, `[examples, columns]`.
        after: Those of the same examples under today's.
        scale: A factor for each column that gives them comparable variances, of about 1.
        random: The columns of the random features. They are bounded, so means are compared on them.
    """
    change, scaled, old, used = after - before, before * scale, sums.examples, scale > 0
    inverse = _regularised_inverse(scaled[:, used], (change * scale)[:, used])
    reach = (scaled * scale).T @ inverse  # D = I + reach change.
    left_out = inverse / inverse.diagonal()[:, None]  # Turns the change into held-out errors.

    products = sums.upper()
    seen = blas.dsymm(1.0, products, reach)
    # What the map misses is taken for noise, which the old examples have too. Theirs need not lie
    # in the same directions, so half of it is taken as independent from column to column. Without
    # that, the head tells old classes from new ones by the very errors of this estimate.
    errors = left_out @ change
    inner = reach.T @ seen + left_out.T @ left_out * (old / len(before) / 2)
    seen += change.T @ inner / 2
    products = blas.dsyr2k(1.0, seen, change.T, beta=1.0, c=products, overwrite_c=True)
    products[np.diag_indices_from(products)] += np.mean(errors**2, axis=0) * old / 2
    totals = sums.totals + sums.totals @ reach @ change
    overall = None if sums.overall is None else sums.overall + sums.overall @ reach @ change
    carried = dataclasses.replace(sums, totals=totals, overall=overall, products=packed(products))

    misplaced = _misplaced(inverse, after[:, random], (change * scale)[:, random])
    sizes = (change * scale)[:, used], (errors * scale)[:, used], misplaced
    return Correction(carried, *(float(np.sqrt(np.mean(part**2))) for part in sizes))


def _misplaced(inverse: np.ndarray, rows: np.ndarray, change: np.ndarray) -> np.ndarray:
    """Returns the mean error on each half of the examples, of a map fitted on the other half.

    The halves are parted along the main axis of `rows`, so they differ as classes do, and no labels
    are needed.
    """
    rows, last = rows - rows.mean(axis=0), len(rows) - 1
    side = scipy.linalg.eigh(rows @ rows.T, subset_by_index=[last, last])[1][:, 0] > 0
    halves = [half for half in (side, ~side) if half.any()]
    means = [np.linalg.solve(inverse[np.ix_(h, h)], h[h] / h.sum()) @ inverse[h] for h in halves]
    return np.array(means) @ change


def _regularised_inverse(rows: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Returns (rows rowsᵀ + rI)⁻¹, for the r that generalised cross-validation prefers."""
    values, vectors = scipy.linalg.eigh(rows @ rows.T, driver="evd", check_finite=False)
    inverses = 1 / (np.maximum(values, 0) + rows.shape[1] * PENALTIES[:, None])
    errors = inverses**2 @ ((vectors.T @ targets) ** 2).sum(axis=1) / inverses.sum(axis=1) ** 2
    return vectors * inverses[np.argmin(errors)] @ vectors.T
