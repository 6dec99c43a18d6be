"""The fixed, random map from a backbone's features to the wider ones that the head is linear in.

Nothing here is fitted to data, so the sums of any two calls, or of two sites, can be added. Files
hold only the seed, as `RandomState` never changes its stream.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from keras import ops

from gpm_tf.core.backend.base import Tensor

# Inputs with at most `NARROW` features may be a raw table, whose columns have any scale. Those
# with at most `TABLE` are few enough to be covered by waves.
NARROW, TABLE = 256, 64
WIDTH_PER_FEATURE, MIN_WIDTH, MAX_WIDTH = 16, 1024, 6144


def default_width(features: int) -> int:
    """Returns the number of random features for an input of this size."""
    return int(np.clip(WIDTH_PER_FEATURE * features, MIN_WIDTH, MAX_WIDTH))


class Lift(NamedTuple):
    """The map's settings. Its columns are `direct` inputs, `width` random features and `waves`."""

    features: int
    width: int
    seed: int

    @property
    def direct(self) -> int:
        """How many columns are the inputs themselves: all of them, or none."""
        return self.features if self.features <= NARROW else 0

    @property
    def random(self) -> slice:
        """The columns of the random features."""
        return slice(self.direct, self.direct + self.width)

    @property
    def waves(self) -> int:
        """How many columns are cosines of the inputs."""
        return min(self.width, MIN_WIDTH) if self.features <= TABLE else 0

    @property
    def columns(self) -> int:
        return self.direct + self.width + self.waves

    def matrices(self) -> np.ndarray:
        """Draws a projection for each of the two views, `[2, rows, width / 2]`."""
        shape = -(-self.width // 2), 2, self.features + bool(self.direct)
        drawn = np.random.RandomState(self.seed).standard_normal(shape)
        return drawn.transpose(1, 2, 0).astype(np.float32)

    def frequencies(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draws each wave's inputs and their frequencies, both `[3, waves]`, and its phase.

        Random features bend near the origin, so they are all but linear in inputs that stay far
        from it, such as the latitudes of one town. A wave bends everywhere. Each reads up to three
        neighbouring inputs at a scale of its own, and the solver keeps those that suit the data.
        """
        random, slots = np.random.RandomState([self.seed, 1]), np.arange(3)[:, None]
        places = (np.arange(self.waves) + slots) % self.features
        used = slots < random.choice([1, 2, 3], self.waves, p=[0.1, 0.7, 0.2])
        scales = np.logspace(-4, 3.5, self.waves)
        rates = random.standard_normal(places.shape) * scales * used * (slots < self.features)
        phases = random.uniform(0, 2 * np.pi, self.waves)
        return places.astype(np.int32), rates.astype(np.float32), phases.astype(np.float32)

    def apply(self, features: Tensor, matrices: Tensor) -> Tensor:
        """Returns the columns. The random ones are relu(u R), for two views u of unit length.

        One view is of the features, and the other of their asinh, which leaves small values alone
        and keeps a column of large ones from drowning the rest. A narrow input has a constant in
        u, so that its length is not lost.
        """
        views = ops.stack([features, _asinh(features)])
        if self.direct:
            views = ops.pad(views, [[0, 0], [0, 0], [0, 1]], constant_values=1.0)
        views = views * ops.rsqrt(ops.maximum(ops.sum(views * views, -1, True), 1e-30))
        lifted = ops.transpose(ops.relu(views @ matrices), [1, 2, 0])
        parts = [ops.reshape(lifted, [-1, 2 * matrices.shape[-1]])[:, : self.width]]
        if self.waves:
            # No matrix product: its rounding would depend on the batch's size and on the device.
            places, rates, phases = map(ops.convert_to_tensor, self.frequencies())
            rows = ops.transpose(features)  # From PyTorch, ONNX can take along the first axis only.
            a, b, c = (ops.transpose(ops.take(rows, places[i], 0)) * rates[i] for i in range(3))
            parts.append(ops.cos(a + b + c + phases))
        return ops.concatenate([features, *parts], -1) if self.direct else parts[0]


def _asinh(x: Tensor) -> Tensor:
    """TensorFlow Lite has no asinh, and no log1p. Near 0 a series keeps the precision."""
    size = ops.maximum(ops.abs(x), 0.1)
    far = ops.log(size) + ops.log(1 + ops.sqrt(1 + (1 / size) * (1 / size)))
    near = ops.clip(x, -0.1, 0.1)
    near = near * (1 - near * near * (1 / 6 - near * near * 3 / 40))
    return ops.where(ops.abs(x) < 0.1, near, far * (x / size))
