"""The fixed, random map from a backbone's features to the wider ones that the head is linear in.

Nothing here is fitted to data, so the sums of any two calls can be added.
"""

from __future__ import annotations

import numpy as np
from keras import ops

from gpm_tf.backend.base import Tensor

# Inputs with at most this many features may be a raw table, whose columns have any scale.
NARROW = 256
WIDTH_PER_FEATURE, MIN_WIDTH, MAX_WIDTH = 16, 1024, 6144


def default_width(features: int) -> int:
    """Returns the number of random features for an input of this size."""
    return int(np.clip(WIDTH_PER_FEATURE * features, MIN_WIDTH, MAX_WIDTH))


def direct_columns(features: int) -> int:
    """Returns how many of the lifted columns are the inputs themselves: all of them, or none."""
    return features if features <= NARROW else 0


def random_matrices(features: int, width: int, seed: int) -> np.ndarray:
    """Draws a projection for each of `lift`'s two views, `[2, rows, width / 2]`.

    Files hold only the seed, as `RandomState` never changes its stream.
    """
    shape = -(-width // 2), 2, features + (features <= NARROW)
    return np.random.RandomState(seed).standard_normal(shape).transpose(1, 2, 0).astype(np.float32)


def lift(features: Tensor, matrices: Tensor, width: int) -> Tensor:
    """Returns `width` random features relu(u R), for two views u of unit length in turn.

    One view is of the features, and the other of their asinh, which leaves small values alone and
    keeps a column of large ones from drowning the rest. A narrow input gets two more things: a
    constant in u, so that its length is not lost, and its own columns ahead of the random ones,
    which the solver standardises.
    """
    views, narrow = ops.stack([features, ops.arcsinh(features)]), features.shape[-1] <= NARROW
    if narrow:
        views = ops.pad(views, [[0, 0], [0, 0], [0, 1]], constant_values=1.0)
    lifted = ops.relu(views * ops.rsqrt(ops.maximum(ops.sum(views**2, -1, True), 1e-30)) @ matrices)
    lifted = ops.reshape(ops.transpose(lifted, [1, 2, 0]), [-1, 2 * matrices.shape[-1]])[:, :width]
    return ops.concatenate([features, lifted], -1) if narrow else lifted
