"""Makes stand-ins for inputs that Gaussians describe badly, such as photographs.

Their features at each depth are close to Gaussian even so. A draw from those features' moments says
what a stand-in should look like to the network, and a few steps of gradient descent make it so.
Nothing but the moments of groups of examples goes into a stand-in.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from keras import ops

from gpm_tf.core.anchored import gaussians
from gpm_tf.core.anchored.features import Features
from gpm_tf.core.anchored.running import compiled_if_possible
from gpm_tf.core.anchored.stand_ins import Arrays, Place
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.privacy.limits import MIN_EXAMPLES
from gpm_tf.core.privacy.screening import screened

# A task has this many stand-ins, which take this many steps of Adam, each of this share of the
# inputs' deviation. They were set on validation images of CIFAR-100, with few trials.
COUNT, STEPS, RATE = 256, 10, 0.15
BETAS = 0.5, 0.9
# Gaussians that leave less than this share of the variance to independent noise, as for a table,
# cover the inputs better than a few hundred refined ones would.
LEAST_MISSED = 0.1
# The features' moments are those of at most this many examples.
EXAMPLES = 1024
# Against the features, the inputs have this little say in which directions are kept.
INPUT_WEIGHT = 1e-2

# From rows and their wanted features to the gradient of the squared error between the two.
Slope = Callable[[tuple[Tensor, Tensor]], Tensor]


def can_improve(mixture: gaussians.Mixture) -> bool:
    """Whether its draws are largely noise."""
    return mixture.missed > LEAST_MISSED


def refine(features: Features, place: Place, rows: np.ndarray, rng: np.random.Generator) -> Arrays:
    """Returns stand-ins, in random order, for flat `rows`."""
    real = features.of(tuple(place.split(rows)))
    spreads = [max(float(np.sqrt(depth.var(axis=0).sum())), 1e-20) for depth in real]
    scaled = [depth / spread for depth, spread in zip(real, spreads, strict=True)]
    groups = gaussians.groups(scaled[-1], 2 * MIN_EXAMPLES, rng)
    wanted, starts, low, high = _draws(np.hstack(scaled), rows, groups, rng)
    deviation = np.sqrt(rows.var(axis=0))
    step = RATE * np.maximum(deviation, np.median(deviation))
    slope = _slope(features, place, spreads)
    batches = place.batches(len(starts))
    refined = [descend(slope, starts[b], wanted[b], step, low, high) for b in batches]
    return tuple(place.split(np.concatenate(refined)))


def _draws(
    features: np.ndarray, rows: np.ndarray, groups: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Returns features to aim for, a smooth input that goes with each, and the inputs' range."""
    joined, width = np.hstack([features, rows]), features.shape[1]
    unit = np.ones(joined.shape[1], np.float32)
    unit[width:] = max(float(np.sqrt(rows.var(axis=0).sum())), 1e-20) / INPUT_WEIGHT
    drawn, ranges = [], []
    for members in groups:
        count = -(-COUNT * len(members) // len(rows))
        members = members[screened(rows[members])]
        mean, directions, margins = gaussians.moments(joined[members], unit, rng)
        drawn.append(mean + rng.standard_normal((count, len(directions)), np.float32) @ directions)
        ranges.append(margins[1:, width:])
    found = rng.permutation(np.concatenate(drawn))[:COUNT]
    low, high = np.min(ranges, axis=(0, 1)), np.max(ranges, axis=(0, 1))
    return found[:, :width], np.clip(found[:, width:], low, high), low, high


def _slope(features: Features, place: Place, spreads: list[float]) -> Slope:
    """Compiling halves TensorFlow's work, as it leaves out the gradients of the weights."""

    def slope(pair: tuple[Tensor, Tensor]) -> Tensor:
        def error(values: list[Tensor]) -> list[Tensor]:
            pairs = zip(features.tensors(place.split(values[0])), spreads, strict=True)
            found = ops.concatenate([a / b for a, b in pairs], axis=1)
            return [ops.sum(ops.square(found - pair[1]))]

        (gradient,) = backend.differentiate(error, [pair[0]])([ops.ones(())])
        return ops.zeros_like(pair[0]) if gradient is None else gradient

    return compiled_if_possible(slope, backend.compiled)


def descend(
    slope: Slope,
    rows: np.ndarray,
    wanted: np.ndarray,
    step: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """Moves a batch of rows by Adam, down the `slope` towards what is `wanted`."""
    target, mean, square = backend.to_tensor(wanted), np.zeros_like(rows), np.zeros_like(rows)
    for count in range(1, STEPS + 1):
        gradient = np.nan_to_num(backend.to_numpy(slope((backend.to_tensor(rows), target))))
        mean += (1 - BETAS[0]) * (gradient - mean)
        square += (1 - BETAS[1]) * (np.square(gradient) - square)
        size = np.sqrt(square / (1 - BETAS[1] ** count)) * (1 - BETAS[0] ** count)
        fading = min(1.0, 2 * (1 - (count - 1) / STEPS))
        rows = np.clip(rows - fading * step * mean / (size + 1e-30), low, high)
    return rows
