"""Applies a `Spring`'s proximal step to the variables of a matrix, or to its LoRA factors."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Mapping

import keras
from keras import ops

from gpm_tf.core.adapters.sites import Site, split_rows
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.optimizer.spring import Spring

# Matrices are pulled together up to this many entries, which bounds the RAM that a pull takes.
STACK_ENTRIES = 2**23

# How far the optimizer has moved each variable for a unit of gradient, by `backend.key`.
Gains = Mapping[int, Tensor]


@dataclasses.dataclass(frozen=True)
class AnchoredMatrix:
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

    def trains(self, variable: keras.Variable) -> bool:
        return any(variable is other for other in self.moving)

    def measure_distance(self) -> Tensor:
        """Returns the matrix minus its anchor."""
        return self.site.distance(backend.read(self.spring.anchor))

    def pull(self, gains: Gains) -> None:
        """Pulls the kernel and the bias, if they train."""
        site = self.site
        parts = [part for part in site.parts if self.trains(part.variable)]
        if not parts:
            return
        gain = ops.cast(gains[backend.key(parts[0].variable)], self.spring.anchor.dtype)
        change = site.widened(self.spring.pull(self.measure_distance(), gain))
        for part, piece in zip(site.parts, split_rows(change, site.parts), strict=True):
            if part in parts:
                _subtract(part.variable, part.from_matrix(piece))


def _subtract(variable: keras.Variable, change: Tensor) -> None:
    """Subtracts `change` within any constraint. Without one, pruned entries stay exactly 0."""
    value = backend.read(variable)
    if variable.constraint is None:
        variable.assign(ops.where(value == 0, value, value - change))
    else:
        variable.assign(variable.constraint(value - change))


def stack_alike(matrices: list[AnchoredMatrix]) -> list[list[AnchoredMatrix]]:
    """Groups the matrices whose LoRA factors train, and are alike.

    A pull on factors takes hundreds of operations. One for each block of a transformer would take
    longer to trace than the model does.
    """
    alike: dict[Hashable, list[AnchoredMatrix]] = collections.defaultdict(list)
    for matrix in matrices:
        lora = matrix.site.lora
        if not lora:
            continue
        moving = matrix.trains(lora.up), matrix.trains(lora.down.variable)
        layout = lora.up.shape, lora.down.out, lora.scale, matrix.site.kernel.dim, matrix.outputs
        if any(moving):
            alike[moving, layout, matrix.spring.shapes].append(matrix)
    stacks = []
    for group in alike.values():
        size = max(1, STACK_ENTRIES // math.prod(group[0].spring.anchor.shape))
        stacks += [group[start : start + size] for start in range(0, len(group), size)]
    return stacks


def pull_factors(stack: list[AnchoredMatrix], gains: Gains) -> None:
    """Pulls LoRA's B (`up`), and then its A (`down`), for one stack from `stack_alike`."""
    loras = [matrix.site.lora for matrix in stack if matrix.site.lora]
    # All matrices of a stack are laid out alike, so the first stands for them.
    first = stack[0]
    site = first.site
    layout = loras[0]
    spring = first.spring.join([matrix.spring for matrix in stack[1:]])
    distance = ops.concatenate([matrix.measure_distance() for matrix in stack])
    ups = ops.stack([backend.read(lora.up) for lora in loras])

    def stack_gains(variables: list[keras.Variable]) -> Tensor:
        stacked = ops.stack([gains[backend.key(variable)] for variable in variables])
        return ops.cast(stacked, distance.dtype)[:, None, None]

    def spread(ups: Tensor) -> Tensor:
        return layout.spread(ups)[:, :, : first.outputs]

    def fold(matrix: Tensor) -> Tensor:
        return layout.fold(site.widened(matrix))

    if first.trains(layout.up):
        downs = [lora.down.to_matrix(backend.read(lora.down.variable)) for lora in loras]
        bias_padding = [(0, 0), (0, site.dim - site.kernel.dim), (0, 0)]
        down = ops.pad(layout.scale * ops.concatenate(downs), bias_padding)
        gain = stack_gains([lora.up for lora in loras])
        changes = spring.pull_right(distance, down, gain, spread, fold)
        for lora, change in zip(loras, ops.unstack(changes), strict=True):
            lora.up.assign_sub(change)
        ups = ups - changes
        distance = distance - backend.matmul(down, spread(changes), exact=False)
    if first.trains(layout.down.variable):
        gain = stack_gains(
            [lora.down.variable for lora in loras for _ in range(layout.down.groups)]
        )
        changes = spring.pull_left(distance, layout.scale * spread(ups), gain)[:, : site.kernel.dim]
        for lora, change in zip(loras, ops.split(changes, len(loras)), strict=True):
            lora.down.variable.assign_sub(lora.down.from_matrix(change))
