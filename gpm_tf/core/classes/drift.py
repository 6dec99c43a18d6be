"""Carries old sums over to a backbone that has learned since they were taken.

`subspace.drift` fits a linear map D from the old lifted features to the new. Under it, the Gram
matrix S becomes Dᵀ S D, and the classes' totals Q become Q D.
"""

from __future__ import annotations

import dataclasses

import numpy as np
from scipy.linalg import blas

from gpm_tf.core.classes.sums import Sums, pack_triangle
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
    drift_map = drift.fit(before, after, scale)
    reach = drift_map.reach
    change = drift_map.change
    left_out = drift_map.left_out
    errors = left_out @ change

    # With D = I + reach change, Dᵀ S D is S plus a symmetric update of low rank.
    products = sums.unpack_products()
    update = blas.dsymm(1.0, products, reach)
    # What the map misses is taken for noise, which the old examples have too. Theirs need not lie
    # in the same directions, so half of it is taken as independent from column to column. Without
    # that, the head tells old classes from new ones by the very errors of this estimate.
    inner = reach.T @ update + left_out.T @ left_out * (sums.examples / len(before) / 2)
    update += change.T @ inner / 2
    products = blas.dsyr2k(1.0, update, change.T, beta=1.0, c=products, overwrite_c=True)
    products[np.diag_indices_from(products)] += np.mean(errors**2, axis=0) * sums.examples / 2
    overall = sums.overall
    if overall is not None:
        overall = drift_map(overall)
    corrected = dataclasses.replace(
        sums, totals=drift_map(sums.totals), overall=overall, products=pack_triangle(products)
    )

    mean_errors = [half.mean(axis=0) for half in drift_map.errors_across(after[:, random])]
    is_used = scale > 0

    def measure(shifts: np.ndarray, columns: np.ndarray | slice) -> float:
        return float(np.sqrt(np.mean((shifts * scale)[:, columns] ** 2)))

    return Correction(
        corrected,
        moved=measure(change, is_used),
        unexplained=measure(errors, is_used),
        misplaced=measure(np.array(mean_errors), random),
    )
