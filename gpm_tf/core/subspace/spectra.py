"""The eigenvalues and eigenvectors of second moments."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.linalg

from gpm_tf.core.subspace.moments import Moment

# From this width on, it pays to look for the leading directions alone.
LEADING_MIN_DIM = 1024


def eigen(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues of second moments, falling and not below 0, and their vectors."""
    values, vectors = np.linalg.eigh(matrices)
    return np.maximum(values[:, ::-1], 0.0), vectors[:, :, ::-1]


def spectrum(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    """Returns energies `[groups, r]`, falling, and their directions `[groups, d, r]`."""
    values = moment.values
    energies, directions = eigen(values @ values.mT if moment.form == "rows" else values)
    if moment.form == "rows":
        lengths = np.sqrt(np.where(energies > 0, energies, 1.0))
        directions = values.mT @ (directions / lengths[:, None, :])
    return energies, directions


def iterated(
    times: Callable[[np.ndarray], np.ndarray], groups: int, dim: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `eigen`, for `rank` leading vectors of the matrices that `times` multiplies by.

    This is subspace iteration (Halko, Martinsson and Tropp, 2011), in float32. The vectors are
    close to the true ones, and each value is the energy along its vector.
    """
    span = np.random.default_rng(0).standard_normal((groups, dim, rank), np.float32)
    for _ in range(3):
        span = np.stack([scipy.linalg.qr(one, mode="economic")[0] for one in times(span)])
    values, turn = eigen(span.mT @ times(span))
    return values, span @ np.ascontiguousarray(turn)


def spectrum_until(moment: Moment, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `spectrum` for a `gram`, but it may stop where the energy left is `allowed`.

    That energy is then given last. Float32 finds the directions, where what may be left is far
    above its rounding.
    """
    (groups, _, dim), total, rank = moment.values.shape, moment.energy(), 128
    if groups > 1 or dim < LEADING_MIN_DIM or not 1e-3 * total[0] < allowed[0] < total[0]:
        return spectrum(moment)
    unit = (moment.values / total[0]).astype(np.float32)
    while rank <= dim // 4:
        values, vectors = iterated(unit.__matmul__, 1, dim, rank)
        sure = values[:, : rank * 3 // 4] * total  # The last vectors are the least accurate.
        left = total - sure.sum(axis=1)
        if left <= allowed:
            return np.hstack([sure, left[:, None]]), vectors
        fewest = sure.shape[1] + (left - allowed)[0] / max(sure[0, -1], 1e-30)
        rank = max(2 * rank, int(min(2 * fewest, dim)))
    values, vectors = scipy.linalg.eigh(unit[0], driver="evd")  # NumPy would take float64.
    return np.maximum(values[None, ::-1], 0) * total, vectors[None, :, ::-1]
