"""Carries old sums over to a backbone that has learned since they were taken.

With the map D that `subspace.drift` fits to lifted features, they become Dᵀ S D and Q D.
"""

from __future__ import annotations

import dataclasses

import numpy as np
from scipy.linalg import blas

from gpm_tf.core.classes.sums import Sums, packed
from gpm_tf.core.subspace import drift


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


def correct(
    sums: Sums,
    before: np.ndarray,
    after: np.ndarray,
    scale: np.ndarray,
    random: slice = slice(None),
) -> Correction:
    """Estimates what `sums` would be, had today's backbone made them.

    Args:
        sums: As the old backbone made them.
        before: Lifted features of some examples under that backbone, `[examples, columns]`.
        after: Those of the same examples under today's.
        scale: A factor for each column that gives them comparable variances, of about 1.
        random: The columns of the random features. They are bounded, so means are compared on them.
    """
    moved = drift.fit(before, after, scale)
    reach = moved.reach
    change = moved.change
    left_out = moved.left_out
    old = sums.examples
    used = scale > 0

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
    totals = moved(sums.totals)
    overall = None if sums.overall is None else moved(sums.overall)
    carried = dataclasses.replace(sums, totals=totals, overall=overall, products=packed(products))

    means = [half.mean(axis=0) for half in moved.errors_across(after[:, random])]
    misplaced = (np.array(means) * scale)[:, random]
    sizes = (change * scale)[:, used], (errors * scale)[:, used], misplaced
    return Correction(carried, *(float(np.sqrt(np.mean(part**2))) for part in sizes))
