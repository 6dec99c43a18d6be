"""Projection: removes the part of a matrix, or of a change of LoRA factors, inside the memory."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from gpm_tf.core.adapters.sites import LowRank
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.subspace.span import HARD_ODDS, Subspace

# Up to this width one product with I - M Mᵀ beats two thin products.
DENSE_MAX_DIM = 128


class Projector:
    """Multiplies by P = I - M diag(importance) Mᵀ.

    Args:
        subspace: Gives M and the importances.
        hold: Puts an array where a step can read it.

    Attributes:
        factor: The array that `route` uses, as `hold` returned it.
        route: `nothing` if P is I, `full` if P is 0, `rows` for a lookup table, `dense` to use
            P itself, `basis` to use M, or `complement` to use a basis of the free directions.
        pinned: Whether a step depends on more of the subspace than `factor`.
    """

    def __init__(self, subspace: Subspace, hold: Callable[[np.ndarray], Any]) -> None:
        self.subspace = subspace
        self.route = _choose_route(subspace)
        self.pinned = False
        self._hold = hold
        self.factor = None
        if self.route not in ("nothing", "full"):
            self.factor = hold(_compute_factor(subspace, self.route))

    def follow(self, subspace: Subspace) -> bool:
        """Switches to another subspace, if a compiled step that reads `factor` can stay as it is.

        Returns whether it could.
        """
        if self.pinned or _choose_route(subspace) != self.route:
            return False
        if self.route in ("basis", "complement"):  # The factor's shape depends on the rank.
            return False
        if self.route in ("dense", "rows"):
            backend.replace(self.factor, _compute_factor(subspace, self.route))
        self.subspace = subspace
        root = vars(self).get("root", self)  # A root that was never made need not follow.
        return root is self or root.follow(subspace.root())

    @functools.cached_property
    def root(self) -> Projector:
        """The projector that gives this one if applied twice. A hard one is its own."""
        if self.subspace.importance is None:
            return self
        return Projector(self.subspace.root(), self._hold)

    def columns(self, matrix: Tensor) -> Tensor:
        """Returns P @ matrix, for a matrix `[groups, d, out]`."""
        if self.route == "rows":
            return self.table(ops.squeeze(matrix, 0))[None]
        return self._apply(matrix, left=True)

    def rows(self, matrix: Tensor) -> Tensor:
        """Returns matrix @ P, for a matrix `[groups, n, d]`."""
        return self._apply(matrix, left=False)

    def table(self, table: Tensor) -> Tensor:
        """Projects a lookup table's `[d, out]` gradient, which may be sparse."""
        return backend.scaled_rows(table, backend.read(self.factor)[0])

    def _apply(self, matrix: Tensor, left: bool) -> Tensor:
        if self.route == "nothing":
            return matrix
        if self.route == "full":
            return ops.zeros_like(matrix)
        factor = backend.read(self.factor)
        if self.route == "dense":
            return multiply(factor, matrix) if left else multiply(matrix, factor)
        if left:
            along_factor = multiply(factor, multiply(factor, matrix, ta=True))
        else:
            along_factor = multiply(multiply(matrix, factor), factor, tb=True)
        if self.route == "complement":
            return along_factor
        return matrix - along_factor


def multiply(left: Tensor, right: Tensor, **options: bool) -> Tensor:
    """Multiplies each group's matrices. A plain product is faster than a batch of one."""
    if left.shape[0] > 1:
        return backend.matmul(left, right, **options)
    product = backend.matmul(ops.squeeze(left, 0), ops.squeeze(right, 0), **options)
    return ops.expand_dims(product, 0)


def _compute_factor(subspace: Subspace, route: str) -> np.ndarray:
    """Returns the array that a `Projector` multiplies by on this route."""
    factor = subspace.basis
    is_soft = subspace.importance is not None
    if route == "rows":
        factor = 1 - subspace.importances()
    elif route == "complement":
        factor = subspace.complement()
    elif route == "basis" and is_soft:
        factor = subspace.basis * np.sqrt(subspace.importances())[:, None, :]
    elif route == "dense":
        basis = subspace.polish()
        free = np.eye(subspace.dim) - (basis * subspace.importances()[:, None, :]) @ basis.mT
        # A group that is protected in full gets exact zeros, in place of rounding.
        has_room = is_soft | (subspace.ranks < subspace.dim)
        factor = free * has_room[:, None, None]
    return factor.astype(subspace.basis.dtype, copy=False)


def _choose_route(subspace: Subspace) -> str:
    """Returns the cheapest of the routes that `Projector` lists."""
    ranks = subspace.ranks
    dim = subspace.dim
    if not ranks.any():
        return "nothing"
    if (ranks == dim).all() and (subspace.importances() == 1).all():
        return "full"
    if subspace.lookup:
        return "rows"
    is_mostly_protected = 2 * ranks.mean() > dim
    is_soft = subspace.importance is not None
    if dim <= DENSE_MAX_DIM or (is_soft and is_mostly_protected):
        return "dense"
    if is_mostly_protected and ranks.min() == ranks.max():
        return "complement"
    return "basis"


class LowRankProjector:
    """Protects one layer's LoRA factors, so that their product does not change within the memory.

    A changes only outside the memory. B may change only where the memory's inputs do not reach it
    through A. While B is still zero, A has no effect on any output, so the first step drops A's
    part inside the memory, and all of B is free from then on.

    Args:
        lora: The factors.
        projector: For the rows of A.
        hold: Puts an array where a step can read it.
    """

    def __init__(
        self, lora: LowRank, projector: Projector, hold: Callable[[np.ndarray], Any]
    ) -> None:
        self.lora = lora
        self._projector = projector
        subspace = projector.subspace
        self._soft = subspace.importance is not None
        weights = np.sqrt(np.minimum(subspace.odds(), HARD_ODDS))
        self._weights = hold(weights[:, :, None].astype(subspace.basis.dtype))
        self._basis = None if subspace.lookup else hold(subspace.basis)

    def clear_if_fresh(self, down: Tensor, up_before: Tensor, up_after: Tensor) -> Tensor:
        """Returns A, without its part inside the memory if B was zero before this step."""
        fresh = ops.all(up_before == 0)
        if self._soft:  # A soft projection must not be repeated while B stays zero.
            fresh = fresh & ops.any(up_after != 0)
        part = self.lora.down
        outside = part.from_matrix(self._projector.columns(part.to_matrix(down)))
        return ops.where(fresh, outside, down)

    def project_up(self, down: Any, change: Tensor) -> Tensor:
        """Returns what may stay of a gradient or change of B. A step applies this twice."""
        inside = matrix = self.lora.down.to_matrix(backend.read(down))
        if self._basis is not None:
            inside = multiply(ops.cast(backend.read(self._basis), matrix.dtype), matrix, ta=True)
        inside = inside * ops.cast(backend.read(self._weights), matrix.dtype)
        size = ops.sqrt(ops.sum(ops.square(matrix)) / self.lora.rank)
        inside = ops.reshape(ops.divide_no_nan(inside, size), [-1, self.lora.rank])
        # The odds tell how strongly the memory's inputs reach each of these axes through A.
        odds, axes = backend.principal_axes(inside)
        kept = ops.rsqrt(1 + odds) if self._soft else ops.cast(odds < 1, odds.dtype)
        return backend.matmul(axes, kept[:, None] * backend.matmul(axes, change, ta=True))
