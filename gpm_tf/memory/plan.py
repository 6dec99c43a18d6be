"""What one optimizer step must do to a given list of variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.internals import variable_key
from gpm_tf.adapters.sites import Part, Site
from gpm_tf.graphs import outer_factors
from gpm_tf.memory.devices import Devices
from gpm_tf.memory.low_rank import LowRankProjector
from gpm_tf.memory.pull import Anchored, Pull
from gpm_tf.memory.records import Layers
from gpm_tf.subspace import MatrixMemory, Projector, Rule, Spring

# Tensors by `variable_key`.
Values = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class _Block:
    """The parts of a site that can move, their projector, and how many outputs it applies to."""

    parts: list[Part]
    projector: Projector
    outputs: int | None = None

    @property
    def keys(self) -> list[int]:
        return [variable_key(part.variable) for part in self.parts]


class Plan:
    """What protection asks of a step that trains the variables whose keys are in `moving`.

    Attributes:
        variables: The moving variables that the memory knows, by key.
        frozen: Keys of the variables that may not change at all.
        projected: Keys of those that may change outside the memory.
        pull: Pulls anchored weights back, if there are any.
    """

    def __init__(self, layers: Layers, moving: set[int], devices: Devices, rule: Rule) -> None:
        self.variables: Values = {}
        self.frozen: set[int] = set()
        protected: set[int] = set()
        for bound in layers.values():
            weights = internals.own_weights(bound.layer)
            for name, (treatment, _) in bound.treatment().items():
                key = variable_key(weights[name])
                if key in moving and treatment != "free":
                    self.variables[key] = weights[name]
                    (self.frozen if treatment == "frozen" else protected).add(key)
        protected -= self.frozen
        sites = [
            (site, rule.adopted(matrix))
            for bound in layers.values()
            for site, matrix in bound.sites()
            if protected.intersection(map(variable_key, site.variables))
        ]
        self._factors: list[LowRankProjector] = []
        blocks = [b for pair in sites for b in self._blocks_of(*pair, protected, devices)]

        def keys(*routes: str) -> set[int]:
            return {key for b in blocks if b.projector.route not in routes for key in b.keys}

        widened = {key for block in blocks if block.outputs for key in block.keys}
        self.frozen |= keys() - keys("full") - widened
        self._blocked = keys("nothing") - self.frozen
        self.projected = self._blocked | {variable_key(one.lora.up) for one in self._factors}
        needed = {key for b in blocks if self._blocked.intersection(b.keys) for key in b.keys}
        self._blocks = [block for block in blocks if needed.intersection(block.keys)]
        self.pull = _pull(sites, protected - self.frozen, devices)

    def _blocks_of(
        self, site: Site, matrix: MatrixMemory, protected: set[int], devices: Devices
    ) -> list[_Block]:
        def projector(parts: list[Part]) -> Projector:
            """A kernel whose bias is fixed has less room, and the reverse."""
            start = 0 if parts[0] is site.kernel else site.kernel.dim
            rows = slice(start, start + sum(part.dim for part in parts))
            return devices.projector(matrix.subspace, site.kernel.variable, rows)

        parts = [part for part in site.parts if variable_key(part.variable) in protected]
        blocks = [_Block(parts, projector(parts), matrix.outputs)] if parts else []
        if site.lora and matrix.subspace.ranks.any():
            if variable_key(site.lora.down.variable) in protected:
                blocks.append(_Block([site.lora.down], projector([site.kernel])))
            if variable_key(site.lora.up) in protected:
                hold = devices.hold(site.lora.up)
                self._factors.append(LowRankProjector(site.lora, projector([site.kernel]), hold))
        return blocks

    @property
    def gradients_suffice(self) -> bool:
        """Whether weights that move along projected gradients need nothing more."""
        pulled = set(self.pull.variables) if self.pull else set()
        return not self._factors and not pulled & self.projected

    def project(self, gradients: Values, twice: bool = False) -> Values:
        """Returns, for each key in `projected`, the part of its gradient outside the memory.

        A step that also uses `guard` projects `twice`, and so takes the square root of a soft
        projector each time.
        """
        result = self._outside(gradients, twice)
        for factors in self._factors:
            key = variable_key(factors.lora.up)
            result[key] = factors.allowed(factors.lora.down.variable, gradients[key])
        return result

    def guard(self, action: Callable[[], None], variables: Sequence[Any]) -> None:
        """Runs `action`, then undoes the part of its change to `variables` that is forbidden."""
        targets = {variable_key(variable): variable for variable in variables}
        origins = {key: tf.convert_to_tensor(targets[key]) for key in self._restricted(targets)}
        action()
        self.enforce(targets, origins)

    def enforce(self, targets: Values, origins: Values) -> None:
        """Makes each target variable agree with its origin within the memory."""
        keys = self._restricted(targets)
        changes = {key: tf.convert_to_tensor(targets[key]) - origins[key] for key in keys}
        values = {key: origins[key] for key in changes}
        for key, change in self._outside(changes, twice=True).items():
            values[key] += change
        variables = dict(targets)
        for factors in self._factors:
            down, up = variable_key(factors.lora.down.variable), variable_key(factors.lora.up)
            now = values.get(down, variables.setdefault(down, factors.lora.down.variable))
            after = origins[up] + changes[up]
            values[down] = factors.started(tf.convert_to_tensor(now), origins[up], after)
            values[up] += factors.allowed(values[down], changes[up])
        for key, value in values.items():
            variables[key].assign(value)

    def _restricted(self, variables: Values) -> list[int]:
        return [key for key in variables if key in self.frozen or key in self.projected]

    def _outside(self, values: Values, twice: bool) -> Values:
        result: Values = {}
        for block in self._blocks:
            if twice:
                block = dataclasses.replace(block, projector=block.projector.root)
            for key, piece in zip(block.keys, _project(block, values), strict=True):
                result[key] = result[key] + piece if key in result else piece
        return {key: piece for key, piece in result.items() if key in self._blocked}


def _pull(
    sites: list[tuple[Site, MatrixMemory]], moving: set[int], devices: Devices
) -> Pull | None:
    matrices, interval = [], None
    for site, matrix in sites:
        variables = [variable for variable in site.variables if variable_key(variable) in moving]
        if matrix.curvature and variables:
            spring = Spring(matrix.curvature, devices.hold(site.kernel.variable))
            matrices.append(
                Anchored(site, variables, spring, matrix.outputs, matrix.curvature.uses)
            )
            interval = interval or matrix.curvature.interval
    return Pull(matrices, interval) if matrices else None


def _project(block: _Block, values: Values) -> list[Any]:
    tensors = [values[key] for key in block.keys]
    if isinstance(tensors[0], tf.IndexedSlices) and block.projector.route == "rows":
        return [block.projector.slices(tensors[0])]
    tensors = [tf.convert_to_tensor(tensor) for tensor in tensors]
    matrices = [part.to_matrix(t) for part, t in zip(block.parts, tensors, strict=True)]
    factors = outer_factors(tensors[0]) if _inputs_are_cheaper(block) else None
    if factors is not None and (factors[0].shape[0] or 0) < block.parts[0].out:
        inputs, errors = factors
        if len(matrices) > 1:  # [Xᵀ Δ; b] is [[X, 0], [0, 1]]ᵀ [Δ; b], whatever b is.
            unit = tf.one_hot([inputs.shape[1]], inputs.shape[1] + 1, dtype=inputs.dtype)
            inputs = tf.concat([tf.pad(inputs, [(0, 0), (0, 1)]), unit], axis=0)
            errors = tf.concat([errors, matrices[1][0]], axis=0)
        inputs = tf.squeeze(block.projector.rows(inputs[None]), 0)
        if len(matrices) == 1:
            return [tf.matmul(inputs, errors, transpose_a=True)]
        matrix = tf.matmul(inputs, errors, transpose_a=True)[None]
    else:
        whole = tf.concat(matrices, axis=1)
        matrix = block.projector.columns(whole[:, :, : block.outputs] if block.outputs else whole)
        if block.outputs:
            matrix = tf.concat([matrix, whole[:, :, block.outputs :]], axis=2)
    pieces = tf.split(matrix, [part.dim for part in block.parts], axis=1)
    return [part.from_matrix(piece) for part, piece in zip(block.parts, pieces, strict=True)]


def _inputs_are_cheaper(block: _Block) -> bool:
    """Projecting costs in step with the batch size on one side, and the outputs on the other."""
    kernel, projector = block.parts[0], block.projector
    plain = kernel.is_plain_matrix and kernel.out >= 32 and not block.outputs
    return plain and projector.route != "rows" and not projector.rounds
