"""What one optimizer step must do to a given list of variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from keras import ops

from gpm_tf.core.adapters.sites import Part, Site, split_rows
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Factors
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.state import BoundLayer
from gpm_tf.core.optimizer.projection import LowRankProjector, Projector
from gpm_tf.core.optimizer.pull import Anchored, Pull
from gpm_tf.core.optimizer.spring import Spring
from gpm_tf.core.subspace import MatrixMemory

# Tensors by `backend.key`.
Values = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class _Block:
    """The parts of a site that can move, and their projector.

    Attributes:
        outputs: How many outputs it applies to, if not all.
        factors: Set where projecting the inputs, whose cost goes with the batch size, may pay.
    """

    parts: list[Part]
    projector: Projector
    outputs: int | None = None
    factors: Factors | None = None

    @property
    def keys(self) -> list[int]:
        return [backend.key(part.variable) for part in self.parts]


class Plan:
    """What protection asks of a step that trains the variables whose keys are in `moving`.

    Attributes:
        variables: The moving variables that the memory knows, by key.
        frozen: Keys of the variables that may not change at all.
        projected: Keys of those that may change outside the memory.
        pull: Pulls anchored weights back, if there are any.
        fixed: The weights that a step reads and does not train.
        holds_statistics: Whether the memory keeps a layer that trains from updating its statistics.
    """

    def __init__(self, live: LiveMemory, moving: set[int]) -> None:
        layers = live.layers
        self.variables: Values = {}
        self.frozen: set[int] = set()
        protected: set[int] = set()
        for bound in layers.values():
            weights = internals.own_weights(bound.layer)
            for name, (treatment, _) in bound.treatment().items():
                key = backend.key(weights[name])
                if key in moving and treatment != "free":
                    self.variables[key] = weights[name]
                    (self.frozen if treatment == "frozen" else protected).add(key)
        protected -= self.frozen
        self.holds_statistics = any(
            b.layer.trainable and b.stays_in_inference for b in layers.values()
        )
        sites = [
            (bound, site, matrix)
            for bound in layers.values()
            for site, matrix in bound.sites()
            if protected.intersection(map(backend.key, site.variables))
        ]
        self._factors: list[LowRankProjector] = []
        blocks = [b for one in sites for b in self._blocks_of(*one, protected, live)]

        def keys(*routes: str) -> set[int]:
            return {key for b in blocks if b.projector.route not in routes for key in b.keys}

        widened = {key for block in blocks if block.outputs for key in block.keys}
        self.frozen |= keys() - keys("full") - widened
        self._blocked = keys("nothing") - self.frozen
        self.projected = self._blocked | {backend.key(one.lora.up) for one in self._factors}
        needed = {key for b in blocks if self._blocked.intersection(b.keys) for key in b.keys}
        self._blocks = [block for block in blocks if needed.intersection(block.keys)]
        self.pull = _pull(sites, protected - self.frozen, live)
        read = [one.lora.down.variable for one in self._factors]
        read += [v for _, site, m in sites if m.curvature for v in site.variables]
        self.fixed = list({id(v): v for v in read if backend.key(v) not in moving}.values())

    def _blocks_of(
        self,
        bound: BoundLayer,
        site: Site,
        matrix: MatrixMemory,
        protected: set[int],
        live: LiveMemory,
    ) -> list[_Block]:
        def projector(parts: list[Part]) -> Projector:
            """A kernel whose bias is fixed has less room, and the reverse."""
            start = 0 if parts[0] is site.kernel else site.kernel.dim
            rows = slice(start, start + sum(part.dim for part in parts))
            subspace, hold = matrix.subspace, live.hold(site.kernel.variable)
            key = subspace.identity, rows.indices(subspace.dim)
            if key not in live.projectors:  # Matrices with the same inputs share a projector.
                live.projectors[key] = Projector(subspace.restricted(rows), hold)
            return live.projectors[key]

        parts = [part for part in site.parts if backend.key(part.variable) in protected]
        blocks = [_Block(parts, projector(parts), matrix.outputs)] if parts else []
        if parts and _inputs_may_be_cheaper(blocks[0]):
            factors = backend.factors(bound.layer, parts[0].variable)
            blocks = [dataclasses.replace(blocks[0], factors=factors)]
        if site.lora:
            rows = projector([site.kernel])
            rows.pinned = True  # Even an empty basis decides which factors the step projects.
            if matrix.subspace.ranks.any() and backend.key(site.lora.down.variable) in protected:
                blocks.append(_Block([site.lora.down], rows))
            if matrix.subspace.ranks.any() and backend.key(site.lora.up) in protected:
                self._factors.append(LowRankProjector(site.lora, rows, live.hold(site.lora.up)))
        return blocks

    def prepare_roots(self) -> None:
        """Makes the projectors of a step that projects twice, before that step is traced."""
        for block in self._blocks:
            _ = block.projector.root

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
        result = self._outside(gradients, twice, gradients=True)
        for factors in self._factors:
            key = backend.key(factors.lora.up)
            result[key] = factors.allowed(factors.lora.down.variable, gradients[key])
        return result

    def guard(self, action: Callable[[], None], variables: Sequence[Any]) -> None:
        """Runs `action`, then undoes the part of its change to `variables` that is forbidden."""
        targets = {backend.key(variable): variable for variable in variables}
        origins = {key: backend.snapshot(targets[key]) for key in self._restricted(targets)}
        action()
        self.enforce(targets, origins)

    def enforce(self, targets: Values, origins: Values) -> None:
        """Makes each target variable agree with its origin within the memory."""
        keys = self._restricted(targets)
        changes = {key: backend.read(targets[key]) - origins[key] for key in keys}
        values = {key: origins[key] for key in changes}
        for key, change in self._outside(changes, twice=True).items():
            values[key] = values[key] + change
        variables = dict(targets)
        for factors in self._factors:
            down, up = backend.key(factors.lora.down.variable), backend.key(factors.lora.up)
            now = backend.read(values.get(down, factors.lora.down.variable))
            if down in self.variables or not backend.stateless:  # Else A cannot be changed.
                variables.setdefault(down, factors.lora.down.variable)
                now = values[down] = factors.started(now, origins[up], origins[up] + changes[up])
            values[up] = values[up] + factors.allowed(now, changes[up])
        for key, value in values.items():
            variables[key].assign(value)

    def _restricted(self, variables: Values) -> list[int]:
        return [key for key in variables if key in self.frozen or key in self.projected]

    def _outside(self, values: Values, twice: bool, gradients: bool = False) -> Values:
        result: Values = {}
        for block in self._blocks:
            projector = block.projector.root if twice else block.projector
            pieces = _project(block, projector, [values[key] for key in block.keys], gradients)
            for key, piece in zip(block.keys, pieces, strict=True):
                result[key] = result[key] + piece if key in result else piece
        return {key: piece for key, piece in result.items() if key in self._blocked}


def _pull(
    sites: list[tuple[BoundLayer, Site, MatrixMemory]], moving: set[int], live: LiveMemory
) -> Pull | None:
    matrices = []
    for bound, site, matrix in sites:
        variables = [variable for variable in site.variables if backend.key(variable) in moving]
        if (curvature := matrix.curvature) and variables:
            spring, name = Spring(curvature, live.hold(site.kernel.variable)), bound.memory.name
            matrices.append(Anchored(site, name, variables, spring, matrix.outputs, curvature.uses))
    return Pull(matrices, live.pull_weights(), live.anchoring.interval) if matrices else None


def _project(block: _Block, projector: Projector, tensors: list[Any], gradients: bool) -> list[Any]:
    kernel = block.parts[0]
    if projector.route == "rows" and kernel.is_plain_matrix:
        return [projector.table(tensors[0])]
    tensors = list(map(backend.read, tensors))
    factors = block.factors(tensors[0]) if gradients and block.factors else None
    if factors is not None and (factors[0].shape[0] or 0) < kernel.out:
        inputs, errors = factors
        if tensors[1:]:  # [Xᵀ Δ; b] is [[X, 0], [0, 1]]ᵀ [Δ; b], whatever b is.
            unit = ops.pad(ops.ones((1, 1), inputs.dtype), [(0, 0), (kernel.dim, 0)])
            inputs = ops.concatenate([ops.pad(inputs, [(0, 0), (0, 1)]), unit])
            errors = ops.concatenate([errors, ops.reshape(tensors[1], (1, -1))])
        inputs = ops.squeeze(projector.rows(ops.expand_dims(inputs, 0)), 0)
        sides = [inputs[:, : kernel.dim], inputs[:, kernel.dim :]] if tensors[1:] else [inputs]
        pairs = zip(block.parts, sides, strict=True)
        return [part.from_matrix(backend.matmul(x, errors, ta=True)) for part, x in pairs]
    matrices = [part.to_matrix(t) for part, t in zip(block.parts, tensors, strict=True)]
    whole = ops.concatenate(matrices, axis=1) if matrices[1:] else matrices[0]
    matrix = projector.columns(whole[:, :, : block.outputs] if block.outputs else whole)
    if block.outputs:
        matrix = ops.concatenate([matrix, whole[:, :, block.outputs :]], axis=2)
    pairs = zip(block.parts, split_rows(matrix, block.parts), strict=True)
    return [part.from_matrix(piece) for part, piece in pairs]


def _inputs_may_be_cheaper(block: _Block) -> bool:
    """A float32 product that rounds would undo the precision of inputs that were projected."""
    kernel, route = block.parts[0], block.projector.route
    plain = kernel.is_plain_matrix and kernel.out >= 32 and not block.outputs
    return plain and route in ("dense", "basis", "complement") and not backend.rounds()
