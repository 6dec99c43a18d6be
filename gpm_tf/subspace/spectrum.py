"""The principal directions of a second moment."""

from __future__ import annotations

import numpy as np

from gpm_tf.subspace.moments import Moment

# Above this many entries per matrix, a symmetric eigensolver is many times faster than the SVD.
SVD_MAX_ENTRIES = 2**12


def spectrum(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    """Returns energies `[groups, r]`, falling, and their directions `[groups, d, r]`."""
    _, rows, dim = moment.values.shape
    return by_svd(moment) if rows * dim <= SVD_MAX_ENTRIES else by_eigensolver(moment)


def by_svd(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    _, values, directions = np.linalg.svd(moment.values, full_matrices=False)
    return values ** (2 if moment.form == "rows" else 1), directions.mT


def eigen(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues of second moments, falling and not below 0, and their vectors."""
    values, vectors = np.linalg.eigh(matrices)
    return np.maximum(values[:, ::-1], 0.0), vectors[:, :, ::-1]


def by_eigensolver(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    values = moment.values
    energies, directions = eigen(values @ values.mT if moment.form == "rows" else values)
    if moment.form == "rows":
        lengths = np.sqrt(np.where(energies > 0, energies, 1.0))
        directions = values.mT @ (directions / lengths[:, None, :])
    return energies, directions
