"""An anchored matrix: its distance from the anchor, and one pull on it or on its LoRA factors."""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Mapping

import keras
from keras import ops

from gpm_tf.adapters.sites import Site, split_rows
from gpm_tf.backend import backend
from gpm_tf.backend.base import Tensor
from gpm_tf.subspace import Spring

# Matrices are pulled together up to this many entries, which bounds the RAM that a pull takes.
STACK_ENTRIES = 2**23

# How far the optimizer has moved each variable for a unit of gradient, by `backend.key`.
Gains = Mapping[int, Tensor]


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
            pieces = split_rows(self.widened(self.distance()), site.parts)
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

    def pull(self, gains: Gains) -> None:
        """Pulls the kernel and the bias, if they train."""
        site = self.site
        if parts := [part for part in site.parts if self.moves(part.variable)]:
            gain = ops.cast(gains[backend.key(parts[0].variable)], self.spring.anchor.dtype)
            change = self.widened(self.spring.pull(self.distance(), gain))
            pieces = split_rows(change, site.parts)
            for part, piece in zip(site.parts, pieces, strict=True):
                if part in parts:
                    part.variable.assign_sub(part.from_matrix(piece))

    def widened(self, matrix: Tensor) -> Tensor:
        """Adds zeros for the columns that the spring does not cover."""
        extra = self.site.kernel.out - (self.outputs or self.site.kernel.out)
        return ops.pad(matrix, [(0, 0), (0, 0), (0, extra)]) if extra else matrix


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
        return lora.fold(first.widened(matrix))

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
