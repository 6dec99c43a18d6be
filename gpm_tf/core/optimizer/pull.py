"""Pulls anchored weights back, once in a few steps, by as much as those steps call for.

A proximal step needs the optimizer's gain: how far it moves a weight for a unit of gradient. That
is measured on a sample of each weight's entries, so it holds for any optimizer, schedule,
momentum, clipping or accumulation.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.core.adapters.sites import Site, split_rows
from gpm_tf.core.anchored.running import FEW_LAYERS
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.optimizer.spring import Spring

# Matrices are pulled together up to this many entries, which bounds the RAM that a pull takes.
STACK_ENTRIES = 2**23

# How far the optimizer has moved each variable for a unit of gradient, by `backend.key`.
Gains = Mapping[int, Tensor]


@dataclasses.dataclass(frozen=True)
class Anchored:
    """One matrix to pull.

    Attributes:
        layer: The memory's name for its layer.
        moving: Those of the site's variables that the optimizer trains.
        outputs: The number of leading columns that the spring covers, or `None` for all.
        uses: The rows that one example sends through the matrix.
    """

    site: Site
    layer: str
    moving: list[keras.Variable]
    spring: Spring
    outputs: int | None
    uses: float

    def moves(self, variable: keras.Variable) -> bool:
        return any(variable is other for other in self.moving)

    def distance(self) -> Tensor:
        return self.site.distance(backend.read(self.spring.anchor))

    def pull(self, gains: Gains) -> None:
        """Pulls the kernel and the bias, if they train."""
        site = self.site
        if parts := [part for part in site.parts if self.moves(part.variable)]:
            gain = ops.cast(gains[backend.key(parts[0].variable)], self.spring.anchor.dtype)
            change = site.widened(self.spring.pull(self.distance(), gain))
            pieces = split_rows(change, site.parts)
            for part, piece in zip(site.parts, pieces, strict=True):
                if part in parts:
                    _subtract(part.variable, part.from_matrix(piece))


def _subtract(variable: keras.Variable, change: Tensor) -> None:
    """Keeps a constraint. Without one, an entry that is exactly 0 has been pruned, and stays so."""
    value = backend.read(variable)
    if variable.constraint is None:
        variable.assign(ops.where(value == 0, value, value - change))
    else:
        variable.assign(variable.constraint(value - change))


def stacks(matrices: list[Anchored]) -> list[list[Anchored]]:
    """Groups the matrices whose LoRA factors train, and are alike.

    A pull on factors takes hundreds of operations. One for each block of a transformer would take
    longer to trace than the model does.
    """
    alike: dict[Hashable, list[Anchored]] = collections.defaultdict(list)
    for one in matrices:
        if lora := one.site.lora:
            moving = one.moves(lora.up), one.moves(lora.down.variable)
            layout = lora.up.shape, lora.down.out, lora.scale, one.site.kernel.dim, one.outputs
            alike[moving, layout, one.spring.shapes] += [one] * any(moving)
    found = []
    for group in filter(None, alike.values()):
        size = max(1, STACK_ENTRIES // math.prod(group[0].spring.anchor.shape))
        found += [group[start : start + size] for start in range(0, len(group), size)]
    return found


def pull_factors(stack: list[Anchored], gains: Gains) -> None:
    """Pulls B, and then A, of each matrix in one of `stacks`."""
    first, loras = stack[0], [one.site.lora for one in stack if one.site.lora]
    site, lora = first.site, loras[0]
    spring = first.spring.joined([one.spring for one in stack[1:]])
    distance = ops.concatenate([one.distance() for one in stack])
    ups = ops.stack([backend.read(one.up) for one in loras])

    def gain(variables: list[keras.Variable]) -> Tensor:
        found = ops.stack([gains[backend.key(variable)] for variable in variables])
        return ops.cast(found, distance.dtype)[:, None, None]

    def spread(ups: Tensor) -> Tensor:
        return lora.spread(ups)[:, :, : first.outputs]

    def fold(matrix: Tensor) -> Tensor:
        return lora.fold(site.widened(matrix))

    if first.moves(lora.up):
        downs = [one.down.to_matrix(backend.read(one.down.variable)) for one in loras]
        bias = [(0, 0), (0, site.dim - site.kernel.dim), (0, 0)]
        down = ops.pad(lora.scale * ops.concatenate(downs), bias)
        change = spring.pull_right(distance, down, gain([one.up for one in loras]), spread, fold)
        for one, own in zip(loras, ops.unstack(change), strict=True):
            one.up.assign_sub(own)
        ups, distance = ups - change, distance - backend.matmul(down, spread(change), exact=False)
    if first.moves(lora.down.variable):
        each = gain([one.down.variable for one in loras for _ in range(lora.down.groups)])
        change = spring.pull_left(distance, lora.scale * spread(ups), each)[:, : site.kernel.dim]
        for one, own in zip(loras, ops.split(change, len(loras)), strict=True):
            one.down.variable.assign_sub(one.down.from_matrix(own))


# The gain is measured on this many entries of a larger weight.
SAMPLED_ENTRIES = 2048
# Gradients and moves are averaged over about 1 / (1 - this) steps, which outlasts momentum.
DECAY = 0.97
# A pull of up to this many multiply-adds, about a millisecond, runs after every step.
FREE_COST = 2**25
# A larger one runs once in this many steps.
COSTLY_INTERVAL = 16
# Where rehearsal leaves under this share to the pull, it holds the outputs between pulls. So even a
# small pull, whose many operations take as long as a small model's step, waits for so many steps.
SLIGHT, INTERVAL_BESIDE_REHEARSAL = 0.1, 8
# A custom loop may stop at any step, so at most 1 in this many of its steps wait for a pull.
RAMP = 8


class Pull:
    """The pull on all anchored matrices that one optimizer trains.

    Args:
        matrices: What to pull.
        weights: That of each layer's penalty, by the layer's name.
        interval: The steps from one pull to the next. By default the fewest that keep it cheap.

    Attributes:
        variables: The weights that it changes, by key.
        state: Its own variables.
        example_cost: The multiply-adds that one example takes in these matrices.
    """

    def __init__(
        self, matrices: list[Anchored], weights: Mapping[str, float], interval: int | None
    ) -> None:
        self.variables = {backend.key(v): v for matrix in matrices for v in matrix.moving}
        dense = (matrix for matrix in matrices if not matrix.site.lookup)
        self.example_cost = sum(m.uses * math.prod(m.spring.anchor.shape) for m in dense)
        is_cheap = sum(matrix.spring.cost for matrix in matrices) <= FREE_COST
        self.interval = interval or (1 if is_cheap else COSTLY_INTERVAL)
        self._longer_interval = interval or max(self.interval, INTERVAL_BESIDE_REHEARSAL)
        self._matrices, rng = matrices, np.random.default_rng(0)
        self._stacks = stacks(matrices)
        sizes = {key: math.prod(variable.shape) for key, variable in self.variables.items()}
        self._entries = {
            key: backend.to_tensor(np.sort(rng.integers(size, size=SAMPLED_ENTRIES)))
            for key, size in sizes.items()
            if size > SAMPLED_ENTRIES
        }
        # The samples of all variables lie end to end in one vector. This tells each entry's.
        owners = np.repeat(np.arange(len(sizes)), np.minimum(list(sizes.values()), SAMPLED_ENTRIES))
        self._owners, beside = backend.to_tensor(owners.astype(np.int32)), matrices[0].moving[0]
        shape = len(owners), 2  # Moves, and gradients.
        self._averages = backend.variable(np.zeros(shape, np.float32), beside)
        self._counts = backend.variable(np.zeros(2, np.float32), beside)  # Waiting, and all steps.
        self._weights = backend.variable(self._listed(weights), beside)
        self.state = [self._averages, self._counts, self._weights]
        # Between steps, compiling a pull whole is quicker than compiling each operation alone. But
        # an `effective` kernel may read any variable, which a compiled pull would take as constant.
        compiles = backend.compiles_operations and len(matrices) <= FEW_LAYERS
        compiles = compiles and not any(one.site.effective for one in matrices)
        self._compiled = backend.compiled_pure(self._pulled) if compiles else None

    def weigh(self, weights: Mapping[str, float]) -> None:
        """Sets new weights for the layers' penalties, for which no step is waiting yet."""
        self._weights.assign(self._listed(weights))
        self._counts.assign(np.zeros(2, np.float32))

    def _listed(self, weights: Mapping[str, float]) -> np.ndarray:
        layers = {backend.key(v): matrix.layer for matrix in self._matrices for v in matrix.moving}
        return np.array([weights[layers[key]] for key in self.variables], np.float32)

    def anchors(self) -> dict[int, Tensor]:
        """Returns values, by the variables' ids, under which the model is as it was recorded."""
        values: dict[int, Tensor] = {}
        with backend.in_step():
            for matrix in self._matrices:
                matrix.site.put(backend.read(matrix.spring.anchor), values)
        return {key: ops.stop_gradient(value) for key, value in values.items()}

    def around(
        self, step: Callable[[], None], gradients: Mapping[int, Any], scale: Any, share: Any
    ) -> None:
        """Runs the optimizer's `step` along `gradients`, and pulls `scale` times as hard.

        If the step has rehearsed, `share` is what that leaves to the pull, and otherwise `None`.
        """
        scale = scale if share is None else scale * share
        pushes = backend.over_replicas(self._sample(gradients) / scale)
        before = self._sample(self.variables)
        with backend.after(before):  # Or the step would have to copy the weights.
            step()
        moves = self._sample(self.variables) - before
        self._averages.assign(DECAY * backend.read(self._averages) + ops.stack([moves, pushes], 1))
        counts = backend.read(self._counts) + 1
        self._counts.assign(counts)
        if (self.interval if share is None else self._longer_interval) == 1:
            self._pull()
            return
        interval = float(self.interval)
        if share is not None:
            interval = ops.where(share < SLIGHT, float(self._longer_interval), interval)
        self._pull_if(counts[0] >= ops.minimum(interval, counts[1] / RAMP))

    def settle(self) -> None:
        """Pulls for the steps that are still waiting. Whoever calls this needs no ramp."""
        if not (self._compiled and backend.is_eager()):
            self._pull_if(backend.read(self._counts)[0] > 0)
        elif backend.to_numpy(backend.read(self._counts))[0]:
            read = [
                v for one in self._matrices for v in (*one.site.variables, *one.spring.variables)
            ]
            pulled = self._compiled({id(one): backend.read(one) for one in (*read, *self.state)})
            for variable, value in zip(self.variables.values(), pulled, strict=True):
                variable.assign(value)
        self._averages.assign(np.zeros(self._averages.shape, np.float32))
        self._counts.assign([0.0, float(RAMP * self._longer_interval)])

    def _pulled(self, values: dict[int, Tensor]) -> list[Tensor]:
        """Returns the weights after a pull, from the `values` of all that it reads."""
        with internals.stateless_scope(dict(values)):
            self._pull()
            return list(map(backend.read, self.variables.values()))

    def _pull_if(self, due: Tensor) -> None:
        backend.when(due, self._pull, [self._counts, *self.variables.values()])

    def _sample(self, tensors: Mapping[int, Any]) -> Tensor:
        samples = []
        for key in self.variables:
            flat = ops.reshape(backend.read(tensors[key]), [-1])
            flat = backend.gather(flat, self._entries[key]) if key in self._entries else flat
            samples.append(ops.cast(flat, "float32"))
        return ops.concatenate(samples)

    def _pull(self) -> None:
        squares = ops.square(backend.read(self._averages))
        moves, pushes = ops.unstack(
            ops.sqrt(ops.segment_sum(squares, self._owners, len(self.variables))), axis=1
        )
        rates = ops.divide_no_nan(moves, pushes)
        # A sample may miss the few entries that had a gradient, as in an embedding.
        rates = ops.where(pushes > 0, rates, ops.max(rates)) * backend.read(self._weights)
        counts = backend.read(self._counts)
        gains = dict(zip(self.variables, ops.unstack(counts[0] * rates), strict=True))
        for stack in self._stacks:
            pull_factors(stack, gains)
        for matrix in self._matrices:
            matrix.pull(gains)
        self._counts.assign(ops.stack([0 * counts[0], counts[1]]))
