"""Makes stand-ins for inputs that Gaussians describe badly, such as photographs.

Their features at each depth are close to Gaussian even so. A draw from those features' moments says
what a stand-in should look like to the network, and a few steps of gradient descent make it so.
Nothing but the moments of groups of examples goes into a stand-in.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from keras import ops

from gpm_tf.core.anchored import gaussians, objective
from gpm_tf.core.anchored.features import Features
from gpm_tf.core.anchored.running import compiled_if_possible
from gpm_tf.core.anchored.stand_ins import Arrays, Place
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.privacy.limits import MIN_EXAMPLES
from gpm_tf.core.privacy.screening import find_unexposed

# Adam's running mean of the gradient keeps this share at each step.
BETA_1 = 0.5
# Its running mean of the squared gradient keeps this share.
BETA_2 = 0.9
# The features' moments are those of at most this many examples.
EXAMPLES = 1024

# Takes a batch of inputs and their targets, and returns the gradient of a loss for the inputs.
Gradient = Callable[[tuple[Tensor, Tensor]], Tensor]


def can_improve(mixture: gaussians.Mixture) -> bool:
    """Whether a mixture's draws are largely independent noise, which refining can remove."""
    return mixture.missed > objective.TUNING.least_missed


def refine(features: Features, place: Place, rows: np.ndarray, rng: np.random.Generator) -> Arrays:
    """Returns stand-ins, in random order, for flat `rows`."""
    real = features.of(tuple(place.split(rows)))
    spreads = list(map(_total_deviation, real))
    scaled = [depth / spread for depth, spread in zip(real, spreads, strict=True)]
    groups = gaussians.cluster(scaled[-1], 2 * MIN_EXAMPLES, rng)
    targets, starts, low, high = _draw_targets(np.hstack(scaled), rows, groups, rng)
    deviation = np.sqrt(rows.var(axis=0))
    step = objective.TUNING.refining_rate * np.maximum(deviation, np.median(deviation))
    gradient_of = _compile_gradient(features, place, spreads)
    refined = [
        descend(gradient_of, starts[batch], targets[batch], step, low, high)
        for batch in place.batches(features.chain.model, len(starts))
    ]
    return tuple(place.split(np.concatenate(refined)))


def _total_deviation(rows: np.ndarray) -> float:
    """Returns the root of the sum of the columns' variances. It is never 0."""
    return max(float(np.sqrt(rows.var(axis=0).sum())), 1e-20)


def _draw_targets(
    features: np.ndarray, rows: np.ndarray, groups: list[np.ndarray], rng: np.random.Generator
) -> tuple[np.ndarray, ...]:
    """Returns features to aim for, a smooth input that goes with each, and the inputs' range.

    Features and inputs are drawn together, from one Gaussian for each group.
    """
    joint = np.hstack([features, rows])
    width = features.shape[1]
    unit = np.ones(joint.shape[1], np.float32)
    unit[width:] = _total_deviation(rows) / objective.TUNING.input_weight
    draws = []
    ranges = []
    for members in groups:
        count = math.ceil(objective.TUNING.refined_rows * len(members) / len(rows))
        members = members[find_unexposed(rows[members])]
        rank = objective.TUNING.group_rank
        mean, directions, margins = gaussians.estimate_moments(joint[members], unit, rng, rank)
        draws.append(mean + gaussians.draw_along(directions, count, rng))
        ranges.append(margins[1:, width:])
    chosen = rng.permutation(np.concatenate(draws))[: objective.TUNING.refined_rows]
    low = np.min(ranges, axis=(0, 1))
    high = np.max(ranges, axis=(0, 1))
    return chosen[:, :width], np.clip(chosen[:, width:], low, high), low, high


def _compile_gradient(features: Features, place: Place, spreads: list[float]) -> Gradient:
    """Returns the gradient of the squared error between some rows' features and their targets.

    Compiling halves TensorFlow's work, as it leaves out the gradients of the weights.
    """

    def gradient_of(pair: tuple[Tensor, Tensor]) -> Tensor:
        rows, targets = pair

        def squared_error(values: list[Tensor]) -> list[Tensor]:
            depths = zip(features.tensors(place.split(values[0])), spreads, strict=True)
            scaled = ops.concatenate([depth / spread for depth, spread in depths], axis=1)
            return [ops.sum(ops.square(scaled - targets))]

        (gradient,) = backend.differentiate(squared_error, [rows])([ops.ones(())])
        return ops.zeros_like(rows) if gradient is None else gradient

    return compiled_if_possible(gradient_of, backend.compiled)


def descend(
    gradient_of: Gradient,
    rows: np.ndarray,
    targets: np.ndarray,
    step: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """Moves a batch of rows towards their `targets` by Adam, and keeps them within their range.

    The `step` falls linearly in the second half of the steps.
    """
    targets = backend.to_tensor(targets)
    momentum = np.zeros_like(rows)
    mean_square = np.zeros_like(rows)
    for count in range(1, objective.TUNING.refining_steps + 1):
        gradient = np.nan_to_num(backend.to_numpy(gradient_of((backend.to_tensor(rows), targets))))
        momentum += (1 - BETA_1) * (gradient - momentum)
        mean_square += (1 - BETA_2) * (np.square(gradient) - mean_square)
        # The divisor has Adam's corrections for the bias of both running means.
        divisor = np.sqrt(mean_square / (1 - BETA_2**count)) * (1 - BETA_1**count)
        decay = min(1.0, 2 * (1 - (count - 1) / objective.TUNING.refining_steps))
        rows = np.clip(rows - decay * step * momentum / (divisor + 1e-30), low, high)
    return rows
