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
from keras import ops

from gpm_tf.adapters.sites import Site, split_rows
from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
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

    def distance(self) -> Tensor:
        anchor = backend.read(self.spring.anchor)
        if self.site.quantized:  # Its kernel counts as zeros, and has not moved.
            bias = ops.arange(self.site.dim) >= self.site.kernel.dim
            anchor = anchor * ops.cast(bias, anchor.dtype)[:, None]
        return self.site.tensor()[:, :, : self.outputs] - anchor

    def anchored(self, values: dict[int, Tensor]) -> None:
        """Puts into `values`, by the variables' ids, those that give the matrix at its anchor."""
        site = self.site
        if not site.quantized and (self.outputs or any(part.window for part in site.parts)):
            pieces = split_rows(self._widened(self.distance()), site.parts)
            for part, piece in zip(site.parts, pieces, strict=True):
                now: Tensor = values.get(id(part.variable), backend.read(part.variable))
                values[id(part.variable)] = now - ops.cast(part.from_matrix(piece), now.dtype)
            return
        if site.lora:  # The anchor has what LoRA had added by then.
            values[id(site.lora.up)] = ops.zeros(site.lora.up.shape, site.lora.up.dtype)
        if not site.quantized:
            pieces = split_rows(backend.read(self.spring.anchor), site.parts)
            for part, piece in zip(site.parts, pieces, strict=True):
                values[id(part.variable)] = ops.cast(part.from_matrix(piece), part.variable.dtype)

    def pull(self, gains: Mapping[int, Tensor]) -> None:
        site, lora = self.site, self.site.lora

        def gain(variable: keras.Variable) -> Tensor:
            return ops.cast(gains[backend.key(variable)], self.spring.anchor.dtype)

        if lora and self.moves(lora.up):
            down = lora.scale * lora.down.to_matrix(backend.read(lora.down.variable))
            down = ops.pad(down, [(0, 0), (0, site.dim - site.kernel.dim), (0, 0)])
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
            pieces = split_rows(change, site.parts)
            for part, piece in zip(site.parts, pieces, strict=True):
                if part in parts:
                    part.variable.assign_sub(part.from_matrix(piece))

    def _widened(self, matrix: Tensor) -> Tensor:
        extra = self.site.kernel.out - (self.outputs or self.site.kernel.out)
        return ops.pad(matrix, [(0, 0), (0, 0), (0, extra)]) if extra else matrix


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
        for matrix in self._matrices:
            matrix.pull(gains)
        self._counts.assign(ops.stack([0 * counts[0], counts[1]]))


def _affordable_interval(matrices: list[Anchored], example_cost: float) -> int:
    pull = sum(matrix.spring.cost for matrix in matrices)
    step = max(1.0, ASSUMED_BATCH_SIZE * 3 * example_cost)
    return 1 if pull <= FREE_COST else min(MAX_INTERVAL, math.ceil(pull / (COST_SHARE * step)))
