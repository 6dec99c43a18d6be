"""What one optimizer step must do to a given list of variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from keras import ops

from gpm_tf.core.adapters.sites import Part, Site, split_rows
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Factors
from gpm_tf.core.memory.live import LiveMemory
from gpm_tf.core.memory.state import BoundLayer
from gpm_tf.core.optimizer.anchored_matrix import AnchoredMatrix
from gpm_tf.core.optimizer.projection import LowRankProjector, Projector
from gpm_tf.core.optimizer.pull import Pull
from gpm_tf.core.optimizer.spring import Spring
from gpm_tf.core.subspace import MatrixMemory

# Tensors by `backend.key`.
Values = dict[int, Any]
# A matrix of the model, with its layer and its memory.
_RememberedSite = tuple[BoundLayer, Site, MatrixMemory]


@dataclasses.dataclass(frozen=True)
class _Block:
    """The parts of a site that can move, and their projector.

    Attributes:
        outputs: How many outputs it applies to, if not all.
        factors: Splits the kernel's gradient into the layer's inputs and its output gradients. It
            is set where projecting the batch's inputs may be cheaper than projecting the gradient.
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
        layers = live.layers.values()
        self.variables: Values = {}
        self.frozen: set[int] = set()
        for bound in layers:
            self._add_variables(bound, moving)
        protected = set(self.variables) - self.frozen
        self.holds_statistics = any(
            bound.layer.trainable and bound.stays_in_inference for bound in layers
        )
        sites = [
            (bound, site, matrix)
            for bound in layers
            for site, matrix in bound.sites()
            if protected.intersection(map(backend.key, site.variables))
        ]
        self._lora_projectors: list[LowRankProjector] = []
        blocks = []
        for bound, site, matrix in sites:
            blocks += _make_blocks(bound, site, matrix, protected, live)
            blocks += self._plan_lora(site, matrix, protected, live)

        # A variable is frozen if none of its blocks leaves it any room.
        roomy = [block for block in blocks if block.projector.route != "full" or block.outputs]
        self.frozen |= _collect_keys(blocks) - _collect_keys(roomy)
        limiting = [block for block in blocks if block.projector.route != "nothing"]
        self._blocked = _collect_keys(limiting) - self.frozen
        # A variable's projection is a sum over all of its blocks, even those that limit nothing.
        needed = _collect_keys(block for block in blocks if self._blocked.intersection(block.keys))
        self._blocks = [block for block in blocks if needed.intersection(block.keys)]
        ups = {backend.key(projector.lora.up) for projector in self._lora_projectors}
        self.projected = self._blocked | ups
        self.pull = _make_pull(sites, protected - self.frozen, live)
        self.fixed = self._find_fixed(sites, moving)

    def _add_variables(self, bound: BoundLayer, moving: set[int]) -> None:
        """Notes those of a layer's moving weights that the memory does not leave free."""
        weights = internals.own_weights(bound.layer)
        for name, (treatment, _) in bound.treatment().items():
            key = backend.key(weights[name])
            if key in moving and treatment != "free":
                self.variables[key] = weights[name]
                if treatment == "frozen":
                    self.frozen.add(key)

    def _plan_lora(
        self, site: Site, matrix: MatrixMemory, protected: set[int], live: LiveMemory
    ) -> list[_Block]:
        """Adds the projector of LoRA's factor B, and returns the block of A, if they need them."""
        if not site.lora:
            return []
        projector = _get_projector(site, [site.kernel], matrix, live)
        projector.pinned = True  # Even an empty basis decides which factors the step projects.
        if not matrix.subspace.ranks.any():
            return []
        if backend.key(site.lora.up) in protected:
            hold = live.hold(site.lora.up)
            self._lora_projectors.append(LowRankProjector(site.lora, projector, hold))
        if backend.key(site.lora.down.variable) in protected:
            return [_Block([site.lora.down], projector)]
        return []

    def _find_fixed(self, sites: list[_RememberedSite], moving: set[int]) -> list[Any]:
        read = [projector.lora.down.variable for projector in self._lora_projectors]
        for _, site, matrix in sites:
            if matrix.curvature:
                read += site.variables
        fixed = {id(variable): variable for variable in read if backend.key(variable) not in moving}
        return list(fixed.values())

    def prepare_roots(self) -> None:
        """Makes the projectors of a step that projects twice, before that step is traced."""
        for block in self._blocks:
            _ = block.projector.root

    @property
    def gradients_suffice(self) -> bool:
        """Whether weights that move along projected gradients need nothing more."""
        if self._lora_projectors:
            return False
        return not self.pull or self.projected.isdisjoint(self.pull.variables)

    def project(self, gradients: Values, twice: bool = False) -> Values:
        """Returns, for each key in `projected`, the part of its gradient outside the memory.

        A step that also uses `guard` projects `twice`, and so takes the square root of a soft
        projector each time.
        """
        projected = self._project_blocks(gradients, twice, are_gradients=True)
        for projector in self._lora_projectors:
            key = backend.key(projector.lora.up)
            projected[key] = projector.project_up(projector.lora.down.variable, gradients[key])
        return projected

    def guard(self, action: Callable[[], None], variables: Sequence[Any]) -> None:
        """Runs `action`, then undoes the part of its change to `variables` that is forbidden."""
        targets = {backend.key(variable): variable for variable in variables}
        origins = {key: backend.snapshot(targets[key]) for key in self._select_restricted(targets)}
        action()
        self.enforce(targets, origins)

    def enforce(self, targets: Values, origins: Values) -> None:
        """Makes each target variable agree with its origin within the memory."""
        keys = self._select_restricted(targets)
        changes = {key: backend.read(targets[key]) - origins[key] for key in keys}
        values = {key: origins[key] for key in changes}
        for key, change in self._project_blocks(changes, twice=True).items():
            values[key] = values[key] + change
        variables = dict(targets)
        for projector in self._lora_projectors:
            down_variable = projector.lora.down.variable
            down_key = backend.key(down_variable)
            up_key = backend.key(projector.lora.up)
            down = backend.read(values.get(down_key, down_variable))
            # A stateless step can change A only if it trains A.
            if down_key in self.variables or not backend.stateless:
                variables.setdefault(down_key, down_variable)
                up_before = origins[up_key]
                down = projector.clear_if_fresh(down, up_before, up_before + changes[up_key])
                values[down_key] = down
            values[up_key] = values[up_key] + projector.project_up(down, changes[up_key])
        for key, value in values.items():
            variables[key].assign(value)

    def _select_restricted(self, variables: Values) -> list[int]:
        return [key for key in variables if key in self.frozen or key in self.projected]

    def _project_blocks(self, values: Values, twice: bool, are_gradients: bool = False) -> Values:
        """Returns the part outside the memory of each value whose variable a block limits."""
        sums: Values = {}
        for block in self._blocks:
            projector = block.projector.root if twice else block.projector
            tensors = [values[key] for key in block.keys]
            pieces = _project_block(block, projector, tensors, are_gradients)
            for key, piece in zip(block.keys, pieces, strict=True):
                if key in sums:
                    piece = sums[key] + piece
                sums[key] = piece
        return {key: total for key, total in sums.items() if key in self._blocked}


def _collect_keys(blocks: Iterable[_Block]) -> set[int]:
    return {key for block in blocks for key in block.keys}


def _get_projector(
    site: Site, parts: list[Part], matrix: MatrixMemory, live: LiveMemory
) -> Projector:
    """Returns the projector for the rows of `parts`. Matrices with the same inputs share it.

    A kernel whose bias is fixed has less room than the two have together, and the reverse.
    """
    start = 0 if parts[0] is site.kernel else site.kernel.dim
    rows = slice(start, start + sum(part.dim for part in parts))
    subspace = matrix.subspace
    hold = live.hold(site.kernel.variable)
    key = subspace.identity, rows.indices(subspace.dim)
    if key not in live.projectors:
        live.projectors[key] = Projector(subspace.restrict(rows), hold)
    return live.projectors[key]


def _make_blocks(
    bound: BoundLayer, site: Site, matrix: MatrixMemory, protected: set[int], live: LiveMemory
) -> list[_Block]:
    """Returns the one block of a site's kernel and bias, or none if neither is protected."""
    parts = [part for part in site.parts if backend.key(part.variable) in protected]
    if not parts:
        return []
    block = _Block(parts, _get_projector(site, parts, matrix, live), matrix.outputs)
    if _inputs_may_be_cheaper(block):
        block = dataclasses.replace(block, factors=backend.factors(bound.layer, parts[0].variable))
    return [block]


def _inputs_may_be_cheaper(block: _Block) -> bool:
    """Whether it may pay to project a layer's inputs, in place of its gradient."""
    kernel = block.parts[0]
    is_plain = kernel.is_plain_matrix and kernel.out >= 32 and not block.outputs
    multiplies = block.projector.route in ("dense", "basis", "complement")
    # A float32 product that rounds would undo the precision of inputs that were projected.
    return is_plain and multiplies and not backend.rounds()


def _make_pull(sites: list[_RememberedSite], moving: set[int], live: LiveMemory) -> Pull | None:
    matrices = []
    for bound, site, matrix in sites:
        variables = [variable for variable in site.variables if backend.key(variable) in moving]
        curvature = matrix.curvature
        if curvature and variables:
            spring = Spring(curvature, live.hold(site.kernel.variable))
            name = bound.memory.name
            matrices.append(
                AnchoredMatrix(site, name, variables, spring, matrix.outputs, curvature.uses)
            )
    if not matrices:
        return None
    return Pull(matrices, live.pull_weights(), live.anchoring.interval)


def _project_block(
    block: _Block, projector: Projector, tensors: list[Any], are_gradients: bool
) -> list[Any]:
    """Projects `tensors`, which hold a gradient or a change for each of the block's parts."""
    kernel = block.parts[0]
    if projector.route == "rows" and kernel.is_plain_matrix:
        return [projector.table(tensors[0])]
    tensors = list(map(backend.read, tensors))
    if are_gradients and block.factors:
        factors = block.factors(tensors[0])
        if factors is not None and (factors[0].shape[0] or 0) < kernel.out:
            return _project_inputs(block.parts, projector, factors, tensors)
    return _project_matrix(block, projector, tensors)


def _project_inputs(
    parts: list[Part], projector: Projector, factors: tuple[Any, Any], gradients: list[Any]
) -> list[Any]:
    """Projects the gradient Xᵀ Δ as (X P)ᵀ Δ, which is cheaper if the batch X has few rows."""
    inputs, output_gradients = factors
    dim = parts[0].dim
    has_bias = len(parts) > 1
    if has_bias:  # [Xᵀ Δ; b] is [[X, 0], [0, 1]]ᵀ [Δ; b], whatever the bias's gradient b is.
        unit = ops.pad(ops.ones((1, 1), inputs.dtype), [(0, 0), (dim, 0)])
        inputs = ops.concatenate([ops.pad(inputs, [(0, 0), (0, 1)]), unit])
        output_gradients = ops.concatenate([output_gradients, ops.reshape(gradients[1], (1, -1))])
    inputs = ops.squeeze(projector.rows(ops.expand_dims(inputs, 0)), 0)
    pieces = [inputs[:, :dim], inputs[:, dim:]] if has_bias else [inputs]
    return [
        part.from_matrix(backend.matmul(piece, output_gradients, ta=True))
        for part, piece in zip(parts, pieces, strict=True)
    ]


def _project_matrix(block: _Block, projector: Projector, tensors: list[Any]) -> list[Any]:
    """Joins the parts' tensors into one matrix, projects its columns, and splits it again."""
    matrices = [part.to_matrix(tensor) for part, tensor in zip(block.parts, tensors, strict=True)]
    matrix = matrices[0]
    if len(matrices) > 1:
        matrix = ops.concatenate(matrices, axis=1)
    if block.outputs:  # The columns that were added since the recording are free.
        recorded = projector.columns(matrix[:, :, : block.outputs])
        matrix = ops.concatenate([recorded, matrix[:, :, block.outputs :]], axis=2)
    else:
        matrix = projector.columns(matrix)
    pieces = split_rows(matrix, block.parts)
    return [part.from_matrix(piece) for part, piece in zip(block.parts, pieces, strict=True)]
