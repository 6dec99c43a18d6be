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

from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.optimizer.anchored_matrix import AnchoredMatrix, pull_factors, stack_alike

# The gain is measured on this many entries of a larger weight.
SAMPLED_ENTRIES = 2048
# Gradients and moves are averaged over about 1 / (1 - this) steps, which outlasts momentum.
DECAY = 0.97
# A pull of up to this many multiply-adds, about a millisecond, runs after every step.
FREE_COST = 2**25
# A larger one runs once in this many steps.
COSTLY_INTERVAL = 16
# If rehearsal leaves less than this share to the pull, rehearsal holds the outputs between pulls.
SLIGHT_SHARE = 0.1
# Then even a cheap pull waits for this many steps, since its many operations take as long as a
# small model's whole step.
INTERVAL_BESIDE_REHEARSAL = 8
# A custom loop may stop at any step, so at most 1 in this many of its steps wait for a pull.
RAMP = 8


class Pull:
    """The pull on all anchored matrices that one optimizer trains.

    Args:
        matrices: What to pull.
        weights: The weight of each layer's penalty, by the layer's name.
        interval: The steps from one pull to the next. By default the fewest that keep it cheap.

    Attributes:
        variables: The weights that it changes, by key.
        state: Its own variables.
        example_cost: The multiply-adds that one example takes in these matrices.
    """

    def __init__(
        self, matrices: list[AnchoredMatrix], weights: Mapping[str, float], interval: int | None
    ) -> None:
        self._matrices = matrices
        self._stacks = stack_alike(matrices)
        self.variables = {}
        self._layer_names = {}
        self.example_cost = 0.0
        for matrix in matrices:
            for variable in matrix.moving:
                self.variables[backend.key(variable)] = variable
                self._layer_names[backend.key(variable)] = matrix.layer
            if not matrix.site.lookup:
                self.example_cost += matrix.uses * math.prod(matrix.spring.anchor.shape)

        is_cheap = sum(matrix.spring.cost for matrix in matrices) <= FREE_COST
        default_interval = 1 if is_cheap else COSTLY_INTERVAL
        self.interval = interval or default_interval
        self._longer_interval = interval or max(default_interval, INTERVAL_BESIDE_REHEARSAL)

        rng = np.random.default_rng(0)
        sizes = {key: math.prod(variable.shape) for key, variable in self.variables.items()}
        self._entries = {
            key: backend.to_tensor(np.sort(rng.integers(size, size=SAMPLED_ENTRIES)))
            for key, size in sizes.items()
            if size > SAMPLED_ENTRIES
        }
        # The samples of all variables lie end to end in one vector. This gives each entry's owner.
        owners = np.repeat(np.arange(len(sizes)), np.minimum(list(sizes.values()), SAMPLED_ENTRIES))
        self._owners = backend.to_tensor(owners.astype(np.int32))

        beside = matrices[0].moving[0]
        # For each sampled entry, a decaying sum of its moves and one of its gradients.
        self._averages = backend.variable(np.zeros((len(owners), 2), np.float32), beside)
        # The number of steps that wait for a pull, and the number of all steps.
        self._counts = backend.schedule(np.zeros(2, np.float32), beside)
        self._weights = backend.variable(self._list_by_variable(weights), beside)
        self.state = [self._averages, self._counts, self._weights]

    def weigh(self, weights: Mapping[str, float]) -> None:
        """Sets new weights for the layers' penalties, for which no step is waiting yet."""
        self._weights.assign(self._list_by_variable(weights))
        self._counts.assign(np.zeros(2, np.float32))

    def _list_by_variable(self, weights: Mapping[str, float]) -> np.ndarray:
        return np.array([weights[name] for name in self._layer_names.values()], np.float32)

    def read_anchors(self) -> dict[int, Tensor]:
        """Returns values, by the variables' ids, under which the model is as it was recorded."""
        values: dict[int, Tensor] = {}
        with backend.in_step():
            for matrix in self._matrices:
                matrix.site.put(backend.read(matrix.spring.anchor), values)
        return {key: ops.stop_gradient(value) for key, value in values.items()}

    def run_step(
        self, step: Callable[[], None], gradients: Mapping[int, Any], scale: Any, share: Any
    ) -> None:
        """Runs the optimizer's `step` along `gradients`, and pulls `scale` times as hard.

        If the step has rehearsed, `share` is what that leaves to the pull, and otherwise `None`.
        """
        if share is not None:
            scale = scale * share
        pushes = backend.over_replicas(self._sample(gradients) / scale)
        before = self._sample(self.variables)
        with backend.after(before):  # Or the step would have to copy the weights.
            step()
        moves = self._sample(self.variables) - before
        self._averages.assign(DECAY * backend.read(self._averages) + ops.stack([moves, pushes], 1))
        counts = backend.read(self._counts) + 1
        self._counts.assign(counts)
        longest_interval = self.interval if share is None else self._longer_interval
        if longest_interval == 1:
            self._pull()
            return
        waiting = counts[0]
        is_due = (waiting >= longest_interval) | (waiting * RAMP >= counts[1])
        if share is not None:
            is_due = is_due | ((waiting >= self.interval) & (share >= SLIGHT_SHARE))
        self._pull_if(is_due)

    def settle(self) -> None:
        """Pulls for the steps that are still waiting.

        A caller who settles never leaves a pull waiting, so later steps skip the `RAMP`.
        """
        self._pull_if(backend.read(self._counts)[0] > 0)
        self._averages.assign(np.zeros(self._averages.shape, np.float32))
        self._counts.assign([0.0, float(RAMP * self._longer_interval)])

    def _pull_if(self, due: Tensor) -> None:
        backend.when(due, self._pull, [self._counts, *self.variables.values()])

    def _sample(self, tensors: Mapping[int, Any]) -> Tensor:
        """Returns the sampled entries of one tensor for each variable, end to end."""
        samples = []
        for key in self.variables:
            flat = ops.reshape(backend.read(tensors[key]), [-1])
            if key in self._entries:
                flat = backend.gather(flat, self._entries[key])
            samples.append(ops.cast(flat, "float32"))
        return ops.concatenate(samples)

    def _pull(self) -> None:
        """Takes one proximal step for all the steps that wait."""
        squares = ops.square(backend.read(self._averages))
        norms = ops.sqrt(ops.segment_sum(squares, self._owners, len(self.variables)))
        moves, pushes = ops.unstack(norms, axis=1)
        rates = ops.divide_no_nan(moves, pushes)
        # A sample may miss the few entries that had a gradient, as in an embedding.
        rates = ops.where(pushes > 0, rates, ops.max(rates)) * backend.read(self._weights)
        counts = backend.read(self._counts)
        gains = dict(zip(self.variables, ops.unstack(rates * counts[0]), strict=True))
        for stack in self._stacks:
            pull_factors(stack, gains)
        for matrix in self._matrices:
            matrix.pull(gains)
        self._counts.assign(counts * np.array([0, 1], np.float32))
