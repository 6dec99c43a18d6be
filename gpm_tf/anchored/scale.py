"""Measures the scale of the user's loss, which rehearsal and the pull then take too."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf import outputs
from gpm_tf.anchored import objective
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.outputs import Output

# The scale is measured in each of a fit's first steps, and then once in so many.
FIRST_STEPS, PERIOD = 8, 32
# A loss whose curvature is below this share of its value is taken to have none.
ROUNDING = 1e-4


def divergence(now: Tensor, then: Tensor, kind: str) -> Tensor:
    return ops.mean(objective.divergences(now, then, kind))


class LossScale:
    """The compiled loss's curvature, against that of `divergence`. It is 1 for the usual losses.

    The loss is given the batch's labels and weights with three made-up outputs, and their second
    difference tells its scale. So a factor, a sum, class weights or another shape of loss leave the
    balance of old and new tasks as it is.

    Attributes:
        state: The mean scale, and the number of its measurements.
    """

    def __init__(self, beside: keras.Variable) -> None:
        self.state = backend.variable(np.array([1, 0], np.float32), beside)

    def read(self) -> Tensor:
        return backend.read(self.state)[0]

    def restart(self) -> None:
        self.state.assign(np.array([1, 0], np.float32))

    def measure(
        self, model: keras.Model, found: Sequence[Output], batch: tuple[Any, ...], step: Tensor
    ) -> None:
        """Takes in a batch of labels, outputs and sample weights, if that is due."""

        def probe() -> None:
            mean, count = ops.unstack(before := backend.read(self.state))
            scale, valid = _probed(model, found, *batch)
            own = ops.stack([ops.where(valid, scale, 0.0), ops.cast(valid, "float32")])
            total, voters = ops.unstack(backend.over_processes(own, model))
            scale, valid = total / ops.maximum(voters, 1.0), voters > 0
            mean = mean + (scale * backend.replicas() - mean) * ops.maximum(1 / (count + 1), 0.1)
            self.state.assign(ops.where(valid, ops.stack([mean, count + 1]), before))

        due = (backend.read(self.state)[1] < FIRST_STEPS) | (step % PERIOD == 0)
        backend.when(due, probe, [self.state])


def _probed(
    model: keras.Model, found: Sequence[Output], y: Any, predictions: Any, weights: Any
) -> tuple[Tensor, Tensor]:
    flat = tree.flatten(predictions)
    labels = outputs.labels_of(y, found, len(flat))
    made, reference = [], 0.0
    for output, value, label in zip(found, flat, labels, strict=True):
        if not output.trained or not outputs.is_scored(value):
            made.append([value if value is None else ops.zeros_like(value)] * 3)
            continue
        zeros, kind = ops.zeros(ops.shape(value)), output.kind or "regression"
        if kind == "embedding":  # Its loss compares examples, so each moves towards another.
            centre = ops.stop_gradient(ops.cast(value, "float32"))
            change = (ops.roll(centre, 1, axis=0) - centre) / 4
            reference += 2 * output.weight * divergence(centre + change, centre, kind)
            made.append([centre + sign * change for sign in (1, 0, -1)])
            continue
        width = ops.shape(value)[-1] if len(value.shape) > 1 else 1
        change = ops.cast(ops.arange(width) % 2, "float32")[None] - 0.5
        centre = 0.0
        if kind == "regression" and _alike(label, value):
            centre = ops.reshape(ops.cast(label, "float32"), ops.shape(value))
            change = change * ops.where(ops.std(centre) > 0, ops.std(centre), 1.0)
        for side in change, -change:
            reference += output.weight * divergence(side, 0 * change, kind)
        sides = (outputs.from_scores(sign * change, kind)[0] for sign in (1, 0, -1))
        made.append([zeros + centre + side for side in sides])
    # The scope keeps these calls out of the losses that `fit` logs.
    with internals.stateless_scope(internals.scope_values()):
        up, level, down = (
            internals.loss_function(model)(
                y, tree.pack_sequence_as(predictions, list(one)), weights
            )
            for one in zip(*made, strict=True)
        )
    curvature = ops.cast(up + down - 2 * level, "float32")
    valid = curvature > ROUNDING * ops.cast(ops.abs(up) + ops.abs(down), "float32")
    return curvature / reference, valid & ops.isfinite(curvature / reference)


def _alike(label: Any, value: Tensor) -> bool:
    """Whether a label has a number for each of an output's."""
    if not ops.is_tensor(label):
        return False
    sizes = ([size for size in one.shape[1:] if size != 1] for one in (label, value))
    return bool(next(sizes) == next(sizes))
