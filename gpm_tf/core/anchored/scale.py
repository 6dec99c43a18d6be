"""Measures the curvature of the user's loss, which rehearsal and the pull then take too.

The loss is given the batch's labels and weights with two nearby outputs, and the change of its
gradient is set against that of `objective.divergences`. So a factor, a sum, class weights or
another shape of loss leave the balance of old and new tasks as it is.

The columns of a regression may be a mean and a deviation, quantiles, or a detector's boxes and
scores. Each has a curvature of its own, which is measured at the model's present outputs.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.anchored import objective
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.outputs import Output

# The curvature is measured in each of a fit's first so many steps, and then once in as many.
PERIOD = 8
# Earlier measurements keep this share of their weight.
DECAY = 0.85
# All outputs together have room for this many curvatures. The columns of a wider one share one.
SLOTS = 2**10
# A column's measurements are mixed with this share of its output's mean one.
PRIOR = 0.01
# A loss is flat if its gradient changes by less than this share.
ROUNDING = 1e-4


@dataclasses.dataclass(frozen=True)
class Scales:
    """How curved the user's loss is. For the usual losses every value is 1.

    Attributes:
        overall: That of the whole loss.
        columns: What that is multiplied by for each output, by its number. A regression has a
            value for each column.
    """

    overall: Tensor = 1.0
    columns: Mapping[int, Tensor] = dataclasses.field(default_factory=dict)


class LossScale:
    """Keeps running sums of the measurements.

    Attributes:
        state: `[3, SLOTS + 1]`, with a column for each slot. Its rows have the loss's sum, the
            divergence's sum, and the value for `Scales.columns`. The last column has the overall
            scale, and below it the number of measurements.
        steps: The number of steps since the last `restart`.
    """

    def __init__(self, beside: keras.Variable) -> None:
        self._start = np.zeros((3, SLOTS + 1), np.float32)
        self._start[2, :SLOTS] = 1  # Each column's scale.
        self._start[0, SLOTS] = 1  # The overall scale.
        self.state = backend.variable(self._start, beside)
        self.steps = backend.schedule(np.zeros(1, np.float32), beside)

    def read(self) -> Tensor:
        """Returns the overall scale."""
        return backend.read(self.state)[0, SLOTS]

    def restart(self) -> None:
        self.state.assign(self._start)
        self.steps.assign(np.zeros(1, np.float32))

    def count_step(self) -> None:
        """After the first `PERIOD` steps the count goes in a circle, so float32 holds it."""
        steps = backend.read(self.steps)
        self.steps.assign(steps + 1 - PERIOD * (steps // (2 * PERIOD - 1)))

    def measure(
        self, model: keras.Model, described: Sequence[Output], batch: tuple[Any, ...]
    ) -> Scales:
        """Takes in a batch of labels, outputs and sample weights, if that is due."""
        slots = _assign_slots(described, tree.flatten(batch[1]))

        def probe() -> None:
            state = backend.read(self.state)
            count = state[1, SLOTS]
            sums = _probe(model, described, slots, batch, ops.cast(count, "int32"))
            sums = DECAY * state[:2, : sums.shape[1]] + backend.over_processes(sums, model)
            updated = _build_state(sums, slots, count + 1)
            self.state.assign(ops.where(ops.all(ops.isfinite(updated)), updated, state))

        if slots and internals.loss_function(model) is not None:
            backend.when(backend.read(self.steps)[0] <= PERIOD, probe, [self.state])
        state = backend.snapshot(self.state)
        return Scales(state[0, SLOTS], {index: state[2, part] for index, part in slots.items()})


def _assign_slots(described: Sequence[Output], values: Sequence[Any]) -> dict[int, slice]:
    """Returns the slots of each output that has a loss, by its number."""
    slots = {}
    start = 0
    for index, (output, value) in enumerate(zip(described, values, strict=True)):
        if output.trained and outputs.is_scored(value):
            count = 1
            if output.kind == "regression" and len(value.shape) > 1:
                count = value.shape[-1] or 1
            if count > SLOTS // len(values):
                count = 1
            slots[index] = slice(start, start + count)
            start += count
    return slots


def _build_state(sums: Tensor, slots: Mapping[int, slice], count: Tensor) -> Tensor:
    """Returns `LossScale.state`, from the slots' running sums and the number of measurements."""

    def ratio(pair: Tensor, otherwise: Tensor) -> Tensor:
        return ops.where(pair[1] > 0, ops.divide_no_nan(pair[0], pair[1]), otherwise)

    overall = ratio(ops.sum(sums, axis=1), 1.0)
    parts = (sums[:, part] for part in slots.values())
    smoothed = [part + PRIOR * ops.mean(part, axis=1, keepdims=True) for part in parts]
    columns = ratio(ops.concatenate(smoothed, axis=1), overall) / overall
    used = ops.concatenate([sums, columns[None]])
    last = ops.stack([overall, count, 0 * count])
    all_slots = ops.pad(used, [(0, 0), (0, SLOTS - used.shape[1])])
    return ops.concatenate([all_slots, last[:, None]], axis=1)


def _choose_segment(
    value: Tensor, kind: str | None, count: int, turn: Tensor
) -> tuple[Tensor, Tensor]:
    """Returns the two scores between which an output's curvature is measured.

    A classifier that is sure has none, so it is measured where it is unsure. Any other output moves
    towards another example's, so it stays valid. Of its `count` columns only one moves in each row.
    """
    value = ops.stop_gradient(ops.cast(value, "float32"))
    if kind not in outputs.CONTINUOUS:
        width = 1
        if len(value.shape) > 1:
            width = ops.shape(value)[-1]
        zeros = ops.zeros_like(value)
        return zeros, zeros + ops.cast(ops.arange(width) % 2, "float32") - 0.5
    change = (ops.roll(value, 1, axis=0) - value) / 8
    change = ops.where(change == 0, -value / 64, change)
    if count > 1:
        rows = math.prod(ops.shape(value)[:-1])
        moving = (ops.arange(rows, dtype="int32") + turn * (rows | 1)) % count
        is_moving = moving[:, None] == ops.arange(count, dtype="int32")
        change = ops.where(ops.reshape(is_moving, ops.shape(value)), change, 0)
    return value, value + change


def _gradients(loss: Callable[[list[Tensor]], Tensor], scores: Sequence[Tensor]) -> list[Tensor]:
    """Returns the gradient of a loss for each of the `scores`, with zeros where it has none."""
    pullback = backend.differentiate(lambda values: [ops.cast(loss(values), "float32")], scores)
    gradients = []
    for gradient, value in zip(pullback([ops.ones((), "float32")]), scores, strict=True):
        if gradient is None:
            gradients.append(0 * value)
        else:
            gradients.append(backend.read(gradient))
    return gradients


def _zeros_like(output: Tensor | None) -> Tensor | None:
    return None if output is None else ops.zeros_like(output)


def _probe(
    model: keras.Model,
    described: Sequence[Output],
    slots: Mapping[int, slice],
    batch: tuple[Any, ...],
    turn: Tensor,
) -> Tensor:
    """Returns each slot's second difference of the loss, and below it that of the divergence."""
    y, predictions, sample_weights = batch
    values = tree.flatten(predictions)
    counts = [part.stop - part.start for part in slots.values()]
    kinds = [described[index].kind or "regression" for index in slots]
    segments = [
        _choose_segment(values[index], kind, count, turn)
        for index, kind, count in zip(slots, kinds, counts, strict=True)
    ]
    starts, ends = zip(*segments, strict=True)

    def loss(scores: list[Tensor]) -> Tensor:
        flat = list(map(_zeros_like, values))
        for index, score, kind in zip(slots, scores, kinds, strict=True):
            flat[index] = outputs.from_scores(score, kind)
        made_up = tree.pack_sequence_as(predictions, flat)
        # The scope keeps these calls out of the losses that `fit` logs.
        with internals.stateless_scope(internals.scope_values()):
            return internals.loss_function(model)(y, made_up, sample_weights) * backend.replicas()

    def divergence(scores: list[Tensor]) -> Tensor:
        terms = zip(slots, map(objective.divergences, scores, starts, kinds), strict=True)
        return sum(described[index].weight * ops.mean(errors) for index, errors in terms)

    differences = map(
        _second_differences,
        _gradients(loss, starts),
        _gradients(loss, ends),
        _gradients(divergence, ends),
        map(ops.subtract, ends, starts),
        kinds,
        counts,
    )
    return ops.concatenate(list(differences), axis=1)


def _second_differences(
    at_start: Tensor, at_end: Tensor, reference: Tensor, change: Tensor, kind: str, count: int
) -> Tensor:
    """Returns the curvatures `[2, count]` of the loss and the divergence along one `change`.

    It is given the loss's gradients at both ends of the change. The divergence's gradient is 0 at
    the start, and the `reference` at the end.
    """

    def along(gradient: Tensor) -> Tensor:
        return ops.sum(ops.reshape(gradient * change, [-1, count]), axis=0)

    sums = ops.abs(ops.stack([along(at_end - at_start), along(reference)]))
    slopes = along(ops.abs(at_start) * ops.sign(change))
    if_flat = 0 * sums
    if kind == "regression":
        # An absolute error bends only at a label. If no row has met one, one row is taken to have.
        if_flat = ops.stack([slopes / ops.cast(ops.size(change) // count, "float32"), sums[1]])
    return ops.where(ops.sum(sums[0]) > ROUNDING * ops.sum(slopes), sums, if_flat)
