"""Pulls anchored weights back, once in a few steps, by as much as those steps call for.

A proximal step needs the optimizer's gain: how far it moves a weight for a unit of gradient. That
is measured on a sample of each weight's entries, so it holds for any optimizer, schedule,
momentum, clipping or accumulation.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from keras import ops

from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
from gpm_tf.optimizer.anchored import Anchored, pull_factors, stacks

SAMPLED_ENTRIES = 2048
# Gradients and moves are averaged over about 1 / (1 - this) steps, which outlasts momentum.
DECAY = 0.97
# A pull of up to this many multiply-adds, about a millisecond, runs after every step.
FREE_COST = 2**25
# A larger one waits until it costs this share of the steps, at a batch size that it must guess.
COST_SHARE, ASSUMED_BATCH_SIZE, MAX_INTERVAL = 0.05, 16, 24
# A custom loop may stop at any step, so at most 1 in this many of its steps wait for a pull.
RAMP = 8


class Pull:
    """The pull on all anchored matrices that one optimizer trains.

    Args:
        matrices: What to pull.
        interval: The steps from one pull to the next. By default the fewest that keep it cheap.

    Attributes:
        variables: The weights that it changes, by key.
        state: Its own variables.
        example_cost: The multiply-adds that one example takes in these matrices.
    """

    def __init__(self, matrices: list[Anchored], interval: int | None) -> None:
        self.variables = {backend.key(v): v for matrix in matrices for v in matrix.moving}
        dense = (matrix for matrix in matrices if not matrix.site.lookup)
        self.example_cost = sum(m.uses * math.prod(m.spring.anchor.shape) for m in dense)
        self.interval = interval or _affordable_interval(matrices, self.example_cost)
        self._matrices, rng = matrices, np.random.default_rng(0)
        self._stacks = stacks(matrices)
        self._entries = {
            key: backend.to_tensor(
                np.sort(rng.integers(math.prod(variable.shape), size=SAMPLED_ENTRIES))
            )
            for key, variable in self.variables.items()
        }
        beside = matrices[0].moving[0]
        shape = 2, len(self.variables), SAMPLED_ENTRIES
        self._averages = backend.variable(np.zeros(shape, np.float32), beside)  # Moves, gradients.
        self._counts = backend.variable(np.zeros(2, np.float32), beside)  # Waiting, and all steps.
        self.state = [self._averages, self._counts]

    def anchors(self) -> dict[int, Tensor]:
        """Returns values, by the variables' ids, under which the model is as it was recorded."""
        values: dict[int, Tensor] = {}
        with backend.in_step():
            for matrix in self._matrices:
                matrix.anchored(values)
        return {key: ops.stop_gradient(value) for key, value in values.items()}

    def around(self, step: Callable[[], None], gradients: Mapping[int, Any], scale: Any) -> None:
        """Runs the optimizer's `step` along `gradients`, and pulls `scale` times as hard."""
        pushes = backend.over_replicas(self._sample(gradients) / scale)
        before = self._sample(self.variables)
        with backend.after(before):  # Or the step would have to copy the weights.
            step()
        moves = self._sample(self.variables) - before
        self._averages.assign(DECAY * backend.read(self._averages) + ops.stack([moves, pushes]))
        counts = backend.read(self._counts) + 1
        self._counts.assign(counts)
        if self.interval == 1:
            self._pull()
        else:
            self._pull_if(counts[0] >= ops.minimum(float(self.interval), counts[1] / RAMP))

    def settle(self) -> None:
        """Pulls for the steps that are still waiting. Whoever calls this needs no ramp."""
        self._pull_if(backend.read(self._counts)[0] > 0)
        self._averages.assign(np.zeros(self._averages.shape, np.float32))
        self._counts.assign([0.0, float(RAMP * self.interval)])

    def _pull_if(self, due: Tensor) -> None:
        backend.when(due, self._pull, [self._counts, *self.variables.values()])

    def _sample(self, tensors: Mapping[int, Any]) -> Tensor:
        samples = []
        for key, entries in self._entries.items():
            flat = ops.reshape(backend.read(tensors[key]), [-1])
            samples.append(ops.cast(backend.gather(flat, entries), "float32"))
        return ops.stack(samples)

    def _pull(self) -> None:
        moves, pushes = ops.unstack(
            ops.sqrt(ops.sum(ops.square(backend.read(self._averages)), axis=2))
        )
        rates = ops.divide_no_nan(moves, pushes)
        # A sample may miss the few entries that had a gradient, as in an embedding.
        rates = ops.where(pushes > 0, rates, ops.max(rates))
        counts = backend.read(self._counts)
        gains = dict(zip(self.variables, ops.unstack(counts[0] * rates), strict=True))
        for stack in self._stacks:
            pull_factors(stack, gains)
        for matrix in self._matrices:
            matrix.pull(gains)
        self._counts.assign(ops.stack([0 * counts[0], counts[1]]))


def _affordable_interval(matrices: list[Anchored], example_cost: float) -> int:
    pull = sum(matrix.spring.cost for matrix in matrices)
    step = max(1.0, ASSUMED_BATCH_SIZE * 3 * example_cost)
    return 1 if pull <= FREE_COST else min(MAX_INTERVAL, math.ceil(pull / (COST_SHARE * step)))
