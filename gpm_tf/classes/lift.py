"""The fixed, random map from a backbone's features to the wider ones that the head is linear in.

Nothing here is fitted to data, so the sums of any two calls can be added.
"""

from __future__ import annotations

import numpy as np
import tensorflow as tf

# Inputs with at most this many features may be a raw table, whose columns have any scale.
NARROW = 256
WIDTH_PER_FEATURE, MIN_WIDTH, MAX_WIDTH = 16, 1024, 6144


def default_width(features: int) -> int:
    """Returns the number of random features for an input of this size."""
    return int(np.clip(WIDTH_PER_FEATURE * features, MIN_WIDTH, MAX_WIDTH))


def direct_columns(features: int) -> int:
    """Returns how many of the lifted columns are the inputs themselves: all of them, or none."""
    return features if features <= NARROW else 0


def random_matrix(features: int, width: int, seed: int) -> np.ndarray:
    """Draws the projection. Files hold only its seed, as `RandomState` never changes its stream."""
    rows = features + (features <= NARROW)
    return np.random.RandomState(seed).standard_normal((width, rows)).T.astype(np.float32)


def lift(features: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    """Returns relu(u R), where u is asinh(features) scaled to unit length.

    The asinh leaves small values alone, and keeps a column of large ones from drowning the rest.
    A narrow input gets two more things: a constant in u, so that its length is not lost, and its
    own columns ahead of the random ones, which the solver standardises.
    """
    squashed, narrow = tf.asinh(features), features.shape[-1] <= NARROW
    if narrow:
        squashed = tf.pad(squashed, [[0, 0], [0, 1]], constant_values=1.0)
    lifted = tf.nn.relu(tf.math.l2_normalize(squashed, -1, epsilon=1e-30) @ matrix)
    return tf.concat([features, lifted], -1) if narrow else lifted
