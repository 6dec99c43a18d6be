"""Pulls anchored weights back, once in a few steps, by as much as those steps call for.

A proximal step needs the optimizer's gain: how far it moves a weight for a unit of gradient. That
is measured on a sample of each weight's entries, so it holds for any optimizer, schedule,
momentum, clipping or accumulation.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.adapters.internals import variable_key
from gpm_tf.adapters.sites import Site
from gpm_tf.memory.workers import variable_beside
from gpm_tf.subspace import Spring

SAMPLED_ENTRIES = 2048
# Gradients and moves are averaged over about 1 / (1 - this) steps, which outlasts momentum.
DECAY = 0.97
# A pull of up to this many multiply-adds, about a millisecond, runs after every step.
FREE_COST = 2**25
# A larger one waits until it costs this share of the steps, at a batch size that it must guess.
COST_SHARE, ASSUMED_BATCH_SIZE, MAX_INTERVAL = 0.05, 16, 24
# A custom loop may stop at any step, so at most 1 in this many of its steps wait for a pull.
RAMP = 8


@dataclasses.dataclass(frozen=True)
class Anchored:
    """One matrix to pull.

    Attributes:
        moving: Those of the site's variables that the optimizer trains.
        outputs: The number of leading columns that the spring covers, or `None` for all.
        uses: The rows that one example sends through the matrix.
    """

    site: Site
    moving: list[keras.Variable]
    spring: Spring
    outputs: int | None
    uses: float

    def moves(self, variable: keras.Variable) -> bool:
        return any(variable is other for other in self.moving)

    def distance(self) -> tf.Tensor:
        anchor = tf.convert_to_tensor(self.spring.anchor)
        if self.site.quantized:  # Its kernel counts as zeros, and has not moved.
            anchor *= tf.cast(tf.range(self.site.dim) >= self.site.kernel.dim, anchor.dtype)[
                :, None
            ]
        return self.site.tensor()[:, :, : self.outputs] - anchor

    def pull(self, gains: Mapping[int, tf.Tensor]) -> None:
        site, lora = self.site, self.site.lora

        def gain(variable: keras.Variable) -> tf.Tensor:
            return tf.cast(gains[variable_key(variable)], self.spring.anchor.dtype)

        if lora and self.moves(lora.up):
            down = lora.scale * lora.down.to_matrix(tf.convert_to_tensor(lora.down.variable))
            down = tf.pad(down, [(0, 0), (0, site.dim - site.kernel.dim), (0, 0)])
            lora.up.assign_sub(
                self.spring.pull_right(
                    self.distance(),
                    down,
                    gain(lora.up),
                    lambda up: lora.spread(up)[:, :, : self.outputs],
                    lambda matrix: lora.fold(self._widened(matrix)),
                )
            )
        if lora and self.moves(lora.down.variable):
            up = lora.scale * lora.spread(lora.up)[:, :, : self.outputs]
            change = self.spring.pull_left(self.distance(), up, gain(lora.down.variable))
            lora.down.variable.assign_sub(lora.down.from_matrix(change[:, : site.kernel.dim]))
        if parts := [part for part in site.parts if self.moves(part.variable)]:
            change = self._widened(self.spring.pull(self.distance(), gain(parts[0].variable)))
            pieces = tf.split(change, [part.dim for part in site.parts], axis=1)
            for part, piece in zip(site.parts, pieces, strict=True):
                if part in parts:
                    part.variable.assign_sub(part.from_matrix(piece))

    def _widened(self, matrix: tf.Tensor) -> tf.Tensor:
        extra = self.site.kernel.out - (self.outputs or self.site.kernel.out)
        return tf.pad(matrix, [(0, 0), (0, 0), (0, extra)]) if extra else matrix


class Pull:
    """The pull on all anchored matrices that one optimizer trains.

    Args:
        matrices: What to pull.
        interval: The steps from one pull to the next. By default the fewest that keep it cheap.

    Attributes:
        variables: The weights that it changes, by key.
    """

    def __init__(self, matrices: list[Anchored], interval: int | None) -> None:
        self.variables = {variable_key(v): v for matrix in matrices for v in matrix.moving}
        self.interval = interval or _affordable_interval(matrices)
        self._matrices, rng = matrices, np.random.default_rng(0)
        self._entries = {
            key: np.sort(rng.integers(math.prod(variable.shape), size=SAMPLED_ENTRIES))
            for key, variable in self.variables.items()
        }
        beside = matrices[0].moving[0]
        shape = 2, len(self.variables), SAMPLED_ENTRIES
        self._averages = variable_beside(beside, np.zeros(shape, np.float32))  # Moves, gradients.
        self._counts = variable_beside(beside, np.zeros(2, np.float32))  # Waiting, and all steps.

    def around(self, step: Callable[[], None], gradients: Mapping[int, Any], scale: float) -> None:
        """Runs the optimizer's `step` along `gradients`, which are `scale` times the loss's."""
        pushes = self._sample(gradients) / scale
        context = tf.distribute.get_replica_context()
        if context is not None and context.num_replicas_in_sync > 1:
            pushes = context.all_reduce("SUM", pushes)
        before = self._sample(self.variables)
        with tf.control_dependencies([before]):  # Or the step would have to copy the weights.
            step()
        moves = self._sample(self.variables) - before
        self._averages.assign(DECAY * self._averages + tf.stack([moves, pushes]))
        counts = self._counts + 1
        self._counts.assign(counts)
        if self.interval == 1:
            self._pull()
        else:
            due = counts[0] >= tf.minimum(float(self.interval), counts[1] / RAMP)
            tf.cond(due, self._pull, lambda: None)

    def settle(self) -> None:
        """Pulls for the steps that are still waiting. Whoever calls this needs no ramp."""
        if tf.executing_eagerly():
            if self._counts[0] > 0:
                self._pull()
        else:
            tf.cond(self._counts[0] > 0, self._pull, lambda: None)
        self._averages.assign(tf.zeros_like(self._averages))
        self._counts.assign([0.0, float(RAMP * self.interval)])

    def _sample(self, tensors: Mapping[int, Any]) -> tf.Tensor:
        samples = []
        for key, entries in self._entries.items():
            flat = tf.reshape(tf.convert_to_tensor(tensors[key]), [-1])
            samples.append(tf.cast(tf.gather(flat, entries), tf.float32))
        return tf.stack(samples)

    def _pull(self) -> None:
        moves, pushes = tf.unstack(tf.norm(self._averages, axis=2))
        rates = tf.math.divide_no_nan(moves, pushes)
        # A sample may miss the few entries that had a gradient, as in an embedding.
        rates = tf.where(pushes > 0, rates, tf.reduce_max(rates))
        counts = tf.convert_to_tensor(self._counts)
        gains = dict(zip(self.variables, tf.unstack(counts[0] * rates), strict=True))
        for matrix in self._matrices:
            matrix.pull(gains)
        self._counts.assign(counts * [0.0, 1.0])


def _affordable_interval(matrices: list[Anchored]) -> int:
    pull = sum(matrix.spring.cost for matrix in matrices)
    example = sum(
        3 * m.uses * math.prod(m.spring.anchor.shape) for m in matrices if not m.site.lookup
    )
    step = max(1.0, ASSUMED_BATCH_SIZE * example)
    return 1 if pull <= FREE_COST else min(MAX_INTERVAL, math.ceil(pull / (COST_SHARE * step)))
