"""The eigenvalues and eigenvectors of second moments."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.linalg

from gpm_tf.core.subspace.moments import Moment, as_divisor

# From this width on, it pays to look for the leading directions alone.
LEADING_MIN_DIM = 1024


def eigendecompose(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues of second moments, falling and not below 0, and their vectors."""
    values, vectors = np.linalg.eigh(matrices)
    return np.maximum(values[:, ::-1], 0.0), vectors[:, :, ::-1]


def spectrum(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    """Returns energies `[groups, r]`, falling, and their directions `[groups, d, r]`."""
    if moment.form != "rows":
        return eigendecompose(moment.values)
    # X Xᵀ is smaller than XᵀX and has the same energies. Its eigenvectors combine the rows of X.
    rows = moment.values
    energies, combinations = eigendecompose(rows @ rows.mT)
    lengths = np.sqrt(as_divisor(energies))
    return energies, rows.mT @ (combinations / lengths[:, None, :])


def iterate_subspace(
    multiply: Callable[[np.ndarray], np.ndarray], groups: int, dim: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `eigendecompose`, for `rank` leading vectors of the matrices that `multiply` applies.

    This is subspace iteration (Halko, Martinsson and Tropp, 2011), in float32. The vectors are
    close to the true ones, and each value is the energy along its vector.
    """
    span = np.random.default_rng(0).standard_normal((groups, dim, rank), np.float32)
    for _ in range(3):
        span = np.stack([scipy.linalg.qr(image, mode="economic")[0] for image in multiply(span)])
    values, rotation = eigendecompose(span.mT @ multiply(span))
    return values, span @ np.ascontiguousarray(rotation)


def find_leading_spectrum(moment: Moment, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `spectrum` for a `gram`, but it may stop once the energy left is at most `allowed`.

    The energy that is left then comes last among the energies. The search is in float32, so it is
    only tried where `allowed` is far above float32's rounding.
    """
    groups, _, dim = moment.values.shape
    total = moment.energy()
    if groups > 1 or dim < LEADING_MIN_DIM or not 1e-3 * total[0] < allowed[0] < total[0]:
        return spectrum(moment)
    normalised = (moment.values / total[0]).astype(np.float32)
    rank = 128
    while rank <= dim // 4:
        values, vectors = iterate_subspace(normalised.__matmul__, 1, dim, rank)
        trusted = values[:, : rank * 3 // 4] * total  # The last vectors are the least accurate.
        remaining = total - trusted.sum(axis=1)
        if remaining <= allowed:
            return np.hstack([trusted, remaining[:, None]]), vectors
        # No further direction holds more than the last trusted one, which bounds the rank needed.
        fewest = trusted.shape[1] + (remaining - allowed)[0] / max(trusted[0, -1], 1e-30)
        rank = max(2 * rank, int(min(2 * fewest, dim)))
    values, vectors = scipy.linalg.eigh(normalised[0], driver="evd")  # NumPy would take float64.
    return np.maximum(values[None, ::-1], 0) * total, vectors[None, :, ::-1]
