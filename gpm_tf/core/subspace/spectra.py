"""The eigenvalues and eigenvectors of second moments: all of them, or only the leading ones."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
import scipy.linalg

from gpm_tf.core.subspace.moments import Moment, as_divisor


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
    multiply: Callable[[np.ndarray], np.ndarray], shape: tuple[int, ...]
) -> tuple[np.ndarray, np.ndarray]:
    """As `eigendecompose`, for the leading vectors of the matrices that `multiply` applies.

    This is subspace iteration (Halko, Martinsson and Tropp, 2011), in float32. The vectors have the
    `shape` `[groups, d, rank]`. They are close to the true ones, and each value is the energy along
    its vector.
    """
    span = np.random.default_rng(0).standard_normal(shape, np.float32)
    for _ in range(2):
        span = np.stack([scipy.linalg.qr(image, mode="economic")[0] for image in multiply(span)])
    values, rotation = eigendecompose(span.mT @ multiply(span))
    return values, span @ np.ascontiguousarray(rotation)


def find_directions(rows: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Returns up to `rank` principal directions of rows `[n, d]`, each as long as the rows are.

    This is a randomized SVD, with two steps of power iteration.
    """
    # The last vectors are the least accurate, so it looks for some more.
    span = rng.standard_normal((len(rows), min(rank + 8, *rows.shape)), np.float32)
    for _ in range(2):
        span = np.linalg.qr(rows @ (rows.T @ span)).Q
    projected = span.T @ rows
    return np.linalg.eigh(projected @ projected.T).eigenvectors.T[::-1][:rank] @ projected
