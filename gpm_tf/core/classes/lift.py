"""The fixed, random map from a backbone's features to the wider ones that the head is linear in.

Nothing here is fitted to data, so the sums of any two calls, or of two sites, can be added. Files
hold only the seed, as `RandomState` never changes its stream.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from keras import ops

from gpm_tf.core.backend.base import Tensor

# An input with at most this many features may be a raw table, whose columns have any scale. The
# regression then sees the features themselves too.
MAX_DIRECT_FEATURES = 256
# An input with at most this many features is small enough to be covered by waves, which are random
# Fourier features.
MAX_WAVE_FEATURES = 64
# By default there are this many random features for each input feature.
WIDTH_PER_FEATURE = 16
# The default width is at least this. It is also the most waves that a head has.
MIN_WIDTH = 1024
# The default width is at most this, since the sums' size grows with its square.
MAX_WIDTH = 6144


def choose_width(features: int) -> int:
    """Returns the default number of random features for an input of this size."""
    return int(np.clip(WIDTH_PER_FEATURE * features, MIN_WIDTH, MAX_WIDTH))


class Lift(NamedTuple):
    """The map's settings. Its columns are `direct` inputs, `width` random features and `waves`."""

    features: int
    width: int
    seed: int

    @property
    def direct(self) -> int:
        """How many columns are the inputs themselves: all of them, or none."""
        return self.features if self.features <= MAX_DIRECT_FEATURES else 0

    @property
    def random(self) -> slice:
        """The columns of the random features."""
        return slice(self.direct, self.direct + self.width)

    @property
    def waves(self) -> int:
        """How many columns are cosines of the inputs."""
        if self.features > MAX_WAVE_FEATURES:
            return 0
        return min(self.width, MIN_WIDTH)

    @property
    def columns(self) -> int:
        return self.direct + self.width + self.waves

    def draw_matrices(self) -> np.ndarray:
        """Draws a projection for each of the two views, `[2, rows, width / 2]`."""
        rows = self.features + bool(self.direct)  # A narrow input's views end in a constant.
        shape = math.ceil(self.width / 2), 2, rows
        matrices = np.random.RandomState(self.seed).standard_normal(shape)
        return matrices.transpose(1, 2, 0).astype(np.float32)

    def draw_waves(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Draws each wave's inputs and their frequencies, both `[3, waves]`, and its phase.

        Random features bend near the origin, so they are all but linear in inputs that stay far
        from it, such as the latitudes of one town. A wave bends everywhere. Each reads up to three
        neighbouring inputs at a scale of its own, and the solver keeps those that suit the data.
        """
        rng = np.random.RandomState([self.seed, 1])
        slots = np.arange(3)[:, None]
        inputs = (np.arange(self.waves) + slots) % self.features
        is_used = slots < rng.choice([1, 2, 3], self.waves, p=[0.1, 0.7, 0.2])
        scales = np.logspace(-4, 3.5, self.waves)
        frequencies = rng.standard_normal(inputs.shape) * scales * is_used * (slots < self.features)
        phases = rng.uniform(0, 2 * np.pi, self.waves)
        return inputs.astype(np.int32), frequencies.astype(np.float32), phases.astype(np.float32)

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
        interleaved = ops.transpose(ops.relu(views @ matrices), [1, 2, 0])
        random_features = ops.reshape(interleaved, [-1, 2 * matrices.shape[-1]])[:, : self.width]
        if not self.direct:
            return random_features
        parts = [features, random_features]
        if self.waves:
            parts.append(self._apply_waves(features))
        return ops.concatenate(parts, -1)

    def _apply_waves(self, features: Tensor) -> Tensor:
        # No matrix product: its rounding would depend on the batch's size and on the device.
        inputs, frequencies, phases = map(ops.convert_to_tensor, self.draw_waves())
        rows = ops.transpose(features)  # From PyTorch, ONNX can take along the first axis only.
        first, second, third = (
            ops.transpose(ops.take(rows, inputs[slot], 0)) * frequencies[slot] for slot in range(3)
        )
        return ops.cos(first + second + third + phases)


def _asinh(x: Tensor) -> Tensor:
    """TensorFlow Lite has no asinh, and no log1p. Near 0 a Taylor series keeps the precision."""
    size = ops.maximum(ops.abs(x), 0.1)
    far = ops.log(size) + ops.log(1 + ops.sqrt(1 + (1 / size) * (1 / size)))
    near = ops.clip(x, -0.1, 0.1)
    near = near * (1 - near * near * (1 / 6 - near * near * 3 / 40))
    return ops.where(ops.abs(x) < 0.1, near, far * (x / size))
