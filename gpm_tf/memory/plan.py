"""What one optimizer step must do to a given list of variables."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import Part
from gpm_tf.adapters.internals import variable_key
from gpm_tf.memory.records import Entries, SiteState
from gpm_tf.subspace import Projector

# Tensors by `variable_key`.
Values = dict[int, Any]


@dataclasses.dataclass(frozen=True)
class _Block:
    """The parts of a site that can move, and their projector."""

    parts: list[Part]
    keys: list[int]
    projector: Projector


class Plan:
    """Projects gradients, or changes of weights, for the variables in `moving`.

    Attributes:
        frozen: Keys of the variables that may not change at all.
        projected: Keys of those that may change outside the memory.
    """

    def __init__(
        self, entries: Entries, moving: set[int], projector_of: Callable[[SiteState], Projector]
    ) -> None:
        self.frozen: set[int] = set()
        bound: set[int] = set()
        for entry in entries.values():
            weights = internals.own_weights(entry.layer)
            for name, (treatment, _) in entry.treatment().items():
                key = variable_key(weights[name])
                if key in moving and treatment != "free":
                    (self.frozen if treatment == "frozen" else bound).add(key)
        bound -= self.frozen

        blocks = []
        for entry in entries.values():
            for site, state in entry.sites():
                parts = [part for part in site.parts if variable_key(part.variable) in bound]
                if len(parts) == len(site.parts):
                    projector = projector_of(state)
                elif parts:  # A kernel whose bias is fixed has less room, and the reverse.
                    rows = slice(0, -1) if parts[0] is site.kernel else slice(-1, None)
                    projector = Projector(state.subspace.restricted(rows), tf.constant)
                else:
                    continue
                blocks.append(_Block(parts, [variable_key(p.variable) for p in parts], projector))

        def keys(*routes: str) -> set[int]:
            return {key for b in blocks if b.projector.route not in routes for key in b.keys}

        self.frozen |= bound - keys("full")
        self.projected = keys("nothing") - self.frozen
        needed = [block for block in blocks if self.projected.intersection(block.keys)]
        shared = {key for block in needed for key in block.keys}
        self._blocks = [block for block in blocks if shared.intersection(block.keys)]

    def project(self, values: Values, twice: bool = False) -> Values:
        """Returns, for each key in `projected`, the part of its value outside the memory.

        A step that projects `twice` takes the square root of a soft projector each time.
        """
        result: Values = {}
        for block in self._blocks:
            if twice:
                block = dataclasses.replace(block, projector=block.projector.root)
            for key, piece in zip(block.keys, _project(block, values), strict=True):
                result[key] = result[key] + piece if key in result else piece
        return {key: result[key] for key in self.projected}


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
        matrix = block.projector.columns(tf.concat(matrices, axis=1))
    pieces = tf.split(matrix, [part.dim for part in block.parts], axis=1)
    return [part.from_matrix(piece) for part, piece in zip(block.parts, pieces, strict=True)]


def _inputs_are_cheaper(block: _Block) -> bool:
    """Projecting costs in step with the batch size on one side, and the outputs on the other."""
    kernel = block.parts[0]
    return block.projector.route != "rows" and kernel.is_plain_matrix and kernel.out >= 32


def outer_factors(gradient: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor] | None:
    """Returns X and Δ if the graph computes `gradient` as exactly Xᵀ Δ.

    That is a dense layer's gradient, and P Xᵀ Δ equals (X P)ᵀ Δ. Anything added to the gradient
    (a regulariser, a second use of the weight, clipping) ends the graph in another operation, so
    the shortcut never applies where it would be wrong. TensorFlow prunes the unused product.
    """
    if not tf.is_symbolic_tensor(gradient):
        return None
    op = gradient.op
    while op.type == "Identity":
        op = op.inputs[0].op
    if op.type != "MatMul" or not op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return None
    inputs, errors = op.inputs
    return tf.ensure_shape(inputs, [None, gradient.shape[0]]), errors
