"""A protected subspace, and the paper's rule for growing it."""

from __future__ import annotations

import dataclasses

import numpy as np

from gpm_tf.core.subspace.moments import (
    Moment,
    as_divisor,
    inner,
    insert_zeros,
    sum_products,
    sum_products_into,
)
from gpm_tf.core.subspace.spectra import spectrum

# A direction with less than this share of the energy is float32 rounding, not input.
NOISE = 1e-12
# An importance of 1 has infinite odds. This stands in for them, so that odds can be summed.
MAX_ODDS = 1e9
# The odds of a fully protected direction, for LoRA. If less than 1 / this of a factor's energy lies
# in the memory, that is taken for rounding.
HARD_ODDS = 1e7
# Inputs whose energies differ by more than this can hide one another below `NOISE`.
MAX_SPREAD = 1e6


@dataclasses.dataclass(frozen=True)
class Subspace:
    """One orthonormal basis per group.

    Attributes:
        basis: `[groups, d, k]`; a group of lower rank ends in zero columns. For one-hot inputs
            it is `[1, d]` instead, with 1 for each protected row and 0 elsewhere.
        importance: `[groups, k]`, or `[1, d]` for one-hot inputs: the share of an update along each
            direction that is taken away. `None` stands for 1 in all.
    """

    basis: np.ndarray
    importance: np.ndarray | None = None

    @classmethod
    def empty(cls, groups: int, dim: int, lookup: bool, dtype: str = "float32") -> Subspace:
        shape = (1, dim) if lookup else (groups, dim, 0)
        return cls(np.zeros(shape, dtype))

    @property
    def lookup(self) -> bool:
        return self.basis.ndim == 2

    @property
    def dim(self) -> int:
        return self.basis.shape[1]

    @property
    def identity(self) -> tuple[int, int]:
        """A key that is equal for two subspaces only if they hold the very same arrays."""
        return id(self.basis), id(self.importance)

    @property
    def _used(self) -> np.ndarray:
        """Whether each column, or for one-hot inputs each row, is a protected direction."""
        if self.lookup:
            return self.basis != 0
        return np.asarray(self.basis.any(axis=1))

    @property
    def ranks(self) -> np.ndarray:
        """The rank of each group."""
        return self._used.sum(axis=1)

    @property
    def nbytes(self) -> int:
        if self.importance is None:
            return self.basis.nbytes
        return self.basis.nbytes + self.importance.nbytes

    def importances(self, length: int = 0) -> np.ndarray:
        """Returns `importance` also where it is `None`, with zeros up to `length`."""
        importances = self.importance
        if importances is None:
            importances = self._used.astype(np.float64)
        return np.pad(importances, [(0, 0), (0, max(0, length - importances.shape[1]))])

    def odds(self, length: int = 0) -> np.ndarray:
        """Returns i / (1 - i) for each importance i. Projecting is dividing by 1 + odds."""
        importances = self.importances(length)
        return importances / np.maximum(1 - importances, 1 / MAX_ODDS)

    def along(self, odds: np.ndarray) -> Subspace:
        """Rotates the basis onto the eigenvectors of `odds`, whose eigenvalues give importances.

        `odds` is a symmetric matrix `[groups, k, k]` in the coordinates of the basis.
        """
        basis = self.polish()
        importance = np.zeros(odds.shape[:2])
        for group, rank in enumerate(self.ranks):
            values, axes = np.linalg.eigh(odds[group, :rank, :rank])
            values = np.maximum(values[::-1], 0)
            basis[group, :, :rank] = basis[group, :, :rank] @ axes[:, ::-1]
            importance[group, :rank] = values / (1 + values)
        return Subspace(basis.astype(self.basis.dtype), importance)

    def root(self) -> Subspace:
        """Returns the subspace that, projected with twice, does what this one does once."""
        if self.importance is None:
            return self
        return Subspace(self.basis, 1 - np.sqrt(1 - self.importance))

    def columns(self) -> np.ndarray:
        """Returns the basis as `[groups, d, k]`, also for one-hot inputs."""
        if not self.lookup:
            return self.basis
        (rows,) = np.nonzero(self.basis[0])
        columns = np.zeros((1, self.dim, len(rows)), self.basis.dtype)
        columns[0, rows, np.arange(len(rows))] = 1
        return columns

    def is_orthonormal(self) -> bool:
        if self.lookup:
            return bool(np.isin(self.basis, (0, 1)).all())
        used = np.arange(self.basis.shape[2]) < self.ranks[:, None]
        identity = np.eye(self.basis.shape[2]) * used[:, None, :]
        return bool(np.allclose(self.basis.mT @ self.basis, identity, atol=1e-4))

    def share(self, moment: Moment) -> float:
        """Returns the share of `moment`'s energy that lies inside, weighted by importance."""
        total = float(moment.energy().sum())
        if total <= 0:
            return 1.0
        energies = moment.values if self.lookup else moment.along(self.basis)
        return min(1.0, float((energies * self.importances()).sum()) / total)

    def grown(self, moment: Moment, threshold: float, max_rank: int | None = None) -> Subspace:
        """Appends the fewest directions that bring `threshold` of `moment`'s energy inside.

        With inputs R and basis M, these are the leading left singular vectors of R - M Mᵀ R
        (Saha, Garg and Roy, 2021, equations 8 and 9). Old columns stay as they are.
        """
        ranks = self.ranks
        room = np.maximum(min(self.dim, max_rank or self.dim) - ranks, 0)
        total = moment.energy()
        if not room.any() or not total.any():
            return self
        if self.lookup:
            return self._add_frequent_rows(moment, (1 - threshold) * total, room)
        span = self._add_leading(moment, threshold, room)
        if threshold == 1:
            return span._add_faint(moment, room - (span.ranks - ranks))
        return span

    def _add_frequent_rows(self, moment: Moment, allowed: np.ndarray, room: np.ndarray) -> Subspace:
        """Protects the rows of a lookup table that were used most, until `allowed` is left."""
        outside = moment.values * (1 - self.basis)
        order = np.argsort(-outside[0], kind="stable")
        (count,) = _count_needed(outside[:, order], allowed, np.zeros(1), room)
        rows = self.basis.copy()
        rows[0, order[:count]] = 1
        return Subspace(rows)

    def _add_leading(self, moment: Moment, threshold: float, room: np.ndarray) -> Subspace:
        """Adds the leading eigenvectors of the part of `moment` that lies outside the basis."""
        total = moment.energy()
        # No direction can cover what the moment has lost, so less of the rest may stay outside.
        allowed = np.maximum((1 - threshold) * total - moment.lost, 0)
        if moment.form == "gram":
            outside = _project_out(self.polish(), moment)
            energies, directions = spectrum(outside)
            counts = _count_needed(energies, allowed, NOISE * total, room)
            return self._append(directions[:, :, : counts.max()].astype(self.basis.dtype), counts)
        # With fewer rows than inputs, the directions are combinations of the rows.
        columns = moment.values.mT
        inside = inner(self.basis, columns)
        # This is (MᵀM)⁻¹ Mᵀ Xᵀ, since 2I - MᵀM is the inverse of a matrix MᵀM that is nearly I.
        coordinates = 2 * inside - inner(self.basis, self.basis) @ inside
        outside = Moment("gram", inner(columns, columns) - inside.mT @ coordinates)
        energies, weights = spectrum(outside)
        counts = _count_needed(energies, allowed, NOISE * total, room)
        lengths = np.sqrt(as_divisor(energies))[:, None, : counts.max()]
        weights = weights[:, :, : counts.max()] / lengths
        directions = sum_products(
            (columns, weights), (self.basis, -coordinates @ weights), dtype=self.basis.dtype
        )
        return self._append(directions, counts)

    def _add_faint(self, moment: Moment, room: np.ndarray) -> Subspace:
        """Adds the directions that only looked like rounding beside a far larger input.

        It shrinks the large inputs to within `MAX_SPREAD` of the smallest, and searches again.
        """
        energies = moment.diagonal()
        least = np.where(energies > 0, energies, np.inf).min(axis=1, keepdims=True)
        scale = np.sqrt(np.maximum(energies / (MAX_SPREAD * least), 1))[:, :, None]
        if (scale == 1).all() or not room.any():
            return self
        if (self.protected(moment) >= (1 - 1e-4) * energies).all():
            return self
        values = moment.values / scale.mT
        if moment.form == "gram":
            values = values / scale
        shrunk = Moment(moment.form, values)
        shrunk_basis = np.linalg.qr(self.basis / scale).Q * self._used[:, None, :]
        faint_energies, directions = spectrum(_project_out(shrunk_basis, shrunk))
        noise = 100 * NOISE * shrunk.energy()
        counts = _count_needed(faint_energies, np.zeros(len(noise)), noise, room)
        directions = directions[:, :, : counts.max()] * scale
        basis = self.polish()
        for _ in range(2):  # A second pass of Gram-Schmidt removes what rounding left of the first.
            directions = np.linalg.qr(directions - basis @ (basis.mT @ directions)).Q
        return self._append(directions.astype(self.basis.dtype), counts)

    def _append(self, new: np.ndarray, counts: np.ndarray) -> Subspace:
        """Appends each group's leading columns of `new`, which must be nearly orthonormal.

        Cholesky QR makes them orthonormal, and orthogonal to the basis. That overwrites `new`.
        """
        ranks = self.ranks
        unused = np.arange(new.shape[2]) >= counts[:, None]
        new *= ~unused[:, None, :]
        overlap = inner(self.basis, new)
        gram = inner(new, new) - overlap.mT @ overlap + unused[:, None, :] * np.eye(new.shape[2])
        whitening = np.linalg.inv(np.linalg.cholesky(gram)).mT
        sum_products_into(new, (new, whitening), (self.basis, -overlap @ whitening))
        if not self.basis.shape[2]:
            return Subspace(new)
        basis = np.zeros((len(ranks), self.dim, (ranks + counts).max()), self.basis.dtype)
        basis[:, :, : self.basis.shape[2]] = self.basis
        for group, (rank, count) in enumerate(zip(ranks, counts, strict=True)):
            basis[group, :, rank : rank + count] = new[group, :, :count]
        return Subspace(basis)

    def protected(self, moment: Moment) -> np.ndarray:
        """Returns the part of each input's energy `[groups, d]` that the basis accounts for."""
        if moment.form == "gram":
            return moment.diagonal() - _project_out(self.polish(), moment).diagonal()
        columns = moment.values.mT
        identity = np.eye(columns.shape[2])[None]
        residual = sum_products(
            (columns, identity), (self.basis, -inner(self.basis, columns)), dtype=np.float32
        )
        return moment.diagonal() - Moment("rows", residual.mT).diagonal()

    def restrict(self, rows: slice) -> Subspace:
        """Returns what to protect when only these rows of the matrix can change."""
        part = self.basis[:, rows]
        if self.lookup or part.shape[1] == self.dim:
            return self
        empty = Subspace.empty(len(part), part.shape[1], False, self.basis.dtype.name)
        moment = Moment("rows", part.mT)
        if part.shape[2] >= part.shape[1]:
            moment = moment.expanded()
        span = empty.grown(moment, 1.0)
        if self.importance is None:
            return span
        within = inner(span.basis, part)
        return span.along((within * self.odds()[:, None, :]) @ within.mT)

    def add_inputs(self, old: np.ndarray) -> Subspace:
        """Adds free inputs, where `old` is False."""
        importance = self.importance
        if self.lookup and importance is not None:  # A table has an importance for each input.
            importance = insert_zeros(importance, old, 1)
        return Subspace(insert_zeros(self.basis, old, 1), importance)

    def complement(self) -> np.ndarray:
        """Returns a basis of the directions left free. All groups must have the same rank."""
        complete = np.linalg.qr(self.basis.astype(np.float64), mode="complete").Q
        return complete[:, :, self.basis.shape[2] :].astype(self.basis.dtype)

    def polish(self) -> np.ndarray:
        """Returns the basis in float64, with its float32 rounding taken out by a Newton step."""
        basis = self.basis.astype(np.float64)
        return 1.5 * basis - 0.5 * basis @ (basis.mT @ basis)


def _project_out(basis: np.ndarray, moment: Moment) -> Moment:
    """Returns the moment of the inputs' part outside `basis`."""
    if not basis.shape[2]:
        return Moment(moment.form, moment.values)
    values = moment.values - (moment.values @ basis) @ basis.mT
    if moment.form == "gram":
        values -= basis @ (basis.mT @ values)
    return Moment(moment.form, values)


def _count_needed(
    energies: np.ndarray, allowed: np.ndarray, noise: np.ndarray, room: np.ndarray
) -> np.ndarray:
    """Counts, per group, the leading energies to take so that at most `allowed` is left.

    It takes none that is not above `noise`, and no more than there is `room` for.
    """
    remaining = np.cumsum(energies[:, ::-1], axis=1)[:, ::-1]
    is_needed = (remaining > allowed[:, None] * (1 + 1e-9)) & (energies > noise[:, None])
    return np.minimum(is_needed.sum(axis=1), room)
