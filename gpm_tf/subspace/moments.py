"""The second moment XᵀX of a stream of input rows: how it is summed, and its eigenvectors."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import numpy.typing as npt
import scipy.linalg

# A tall array is copied to float64 this many entries at a time.
CHUNK_ENTRIES = 2**21


def _chunks(*arrays: np.ndarray) -> Iterator[slice]:
    groups, dim, _ = arrays[0].shape
    step = max(256, CHUNK_ENTRIES // max(1, groups * max(array.shape[2] for array in arrays)))
    return (slice(start, start + step) for start in range(0, dim, step))


def inner(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Returns leftᵀ right."""
    total = np.zeros((len(left), left.shape[2], right.shape[2]))
    for rows in _chunks(left, right):
        part = left[:, rows].astype(np.float64, copy=False)
        total += part.mT @ (
            part if right is left else right[:, rows].astype(np.float64, copy=False)
        )
    return total


def mixed(*terms: tuple[np.ndarray, np.ndarray], dtype: npt.DTypeLike = np.float64) -> np.ndarray:
    """Returns the sum of `tall @ small` over the terms."""
    first, small = terms[0]
    out = np.empty((*first.shape[:2], small.shape[2]), dtype)
    mix_into(out, *terms)
    return out


def mix_into(out: np.ndarray, *terms: tuple[np.ndarray, np.ndarray]) -> None:
    """As `mixed`, written to `out`, which may be one of the tall arrays."""
    for rows in _chunks(out, *(tall for tall, _ in terms)):
        out[:, rows] = sum(
            tall[:, rows].astype(np.float64, copy=False) @ small for tall, small in terms
        )


def spread(array: np.ndarray, old: np.ndarray, axis: int) -> np.ndarray:
    """Lengthens an axis: its entries go where `old` is True, and zeros go between them."""
    shape = list(array.shape)
    shape[axis] = len(old)
    longer = np.zeros(shape, array.dtype)
    np.moveaxis(longer, axis, 0)[old] = np.moveaxis(array, axis, 0)
    return longer


# The most that one matrix's sums may take.
MAX_BYTES = 2**31
# From this width on, a moment that is kept for good is kept as a float32 square root.
ROOT_MIN_DIM = 512

Form = Literal["rows", "gram", "counts"]


class TooLargeError(ValueError):
    """One matrix's statistics would pass `MAX_BYTES`."""


def check_size(groups: int, rows: int, dim: int) -> None:
    """Refuses the statistics of a matrix with `dim` inputs that would pass `MAX_BYTES`."""
    if groups * min(rows, dim) * dim * 8 > MAX_BYTES:
        raise TooLargeError(
            f"{rows:,} rows of {dim:,} inputs need more than the limit of "
            f"{MAX_BYTES / 2**30:g} GiB of statistics"
        )


@dataclasses.dataclass(frozen=True)
class Moment:
    """XᵀX for each group, in whichever form is smallest.

    Attributes:
        form: `rows` holds X itself, `[groups, n, d]`, while n is at most d. `gram` holds XᵀX,
            `[groups, d, d]`. `counts` holds its diagonal, `[1, d]`, for one-hot rows.
        values: The array in that form.
        lost: The energy that a low-rank approximation left out of `values`, per group.
    """

    form: Form
    values: np.ndarray
    lost: np.ndarray | float = 0.0

    @property
    def dim(self) -> int:
        return self.values.shape[-1]

    def diagonal(self) -> np.ndarray:
        """Returns each input's energy, `[groups, d]`."""
        if self.form == "rows":
            return np.einsum("gnd,gnd->gd", self.values, self.values, dtype=np.float64)
        return np.einsum("gdd->gd", self.values) if self.form == "gram" else self.values

    def energy(self) -> np.ndarray:
        """Returns the trace, one per group."""
        return self.diagonal().sum(axis=1, dtype=np.float64) + self.lost

    def times(self, matrix: np.ndarray) -> np.ndarray:
        """Returns XᵀX @ matrix, for a matrix `[groups, d, out]`."""
        if self.form == "rows":
            return mixed((self.values.mT, inner(self.values.mT, matrix)))
        if self.form == "gram":
            return self.values @ matrix
        return self.values[:, :, None] * matrix

    def along(self, matrix: np.ndarray) -> np.ndarray:
        """Returns ‖X m‖² for each column m of a matrix `[groups, d, out]`."""
        if self.form == "rows":
            return np.square(inner(self.values.mT, matrix)).sum(axis=1)
        return (matrix * self.times(matrix)).sum(axis=1)

    def scaled(self, factor: float) -> Moment:
        values = self.values * float(factor**0.5 if self.form == "rows" else factor)
        return Moment(self.form, values, self.lost * factor)

    def longer(self, old: np.ndarray) -> Moment:
        """Adds inputs that were always 0, where `old` is False."""
        values = spread(self.values, old, -1)
        return Moment(
            self.form, spread(values, old, 1) if self.form == "gram" else values, self.lost
        )

    def expanded(self) -> Moment:
        """Returns the form whose shape does not depend on the number of rows."""
        if self.form != "rows":
            return self
        check_size(len(self.values), self.dim, self.dim)
        return Moment("gram", inner(self.values, self.values), self.lost)

    def compact(self, factor: float = 1.0) -> Moment:
        """Returns XᵀX times `factor` in a small form to keep, whose rows are not X's."""
        if self.form == "rows":
            columns = self.values.mT
            _, rotation = np.linalg.eigh(inner(columns, columns))
            rows = mixed((columns, rotation * factor**0.5), dtype=columns.dtype).mT
            return Moment("rows", rows, self.lost * factor)
        if self.form == "counts" or self.dim < ROOT_MIN_DIM or len(self.values) > 1:
            return self.scaled(factor)
        lengths = np.sqrt(self.diagonal()[0])
        unit = np.where(lengths > 0, lengths, 1)
        root, order, rank, _ = scipy.linalg.lapack.dpstrf(self.values[0] / unit / unit[:, None])
        rows = np.zeros((1, rank, self.dim), np.float32)
        rows[0][:, order - 1] = np.triu(root[:rank]) * (lengths[order - 1] * factor**0.5)
        return Moment("rows", rows, self.lost * factor)

    def __add__(self, other: Moment) -> Moment:
        lost = self.lost + other.lost
        if self.form == other.form == "rows":
            groups, count, dim = self.values.shape
            count += other.values.shape[1]
            check_size(groups, count, dim)
            if count <= dim:
                return Moment("rows", np.concatenate([self.values, other.values], axis=1), lost)
        left, right = self.expanded(), other.expanded()
        return Moment(left.form, left.values + right.values, lost)


class Accumulator:
    """Sums a `Moment` over batches of rows, in RAM that is bounded by the rows' width.

    Args:
        groups: Independent matrices.
        dim: Inputs of each, without the bias.
        bias: Whether to append an input that is always 1.
        lookup: Whether rows arrive as the indices of one-hot vectors.
        exact: False multiplies each block of rows in float32, about its mean, which takes half the
            time. That blurs the directions with under a millionth of the variance.

    Attributes:
        count: The number of rows.
        total: Their sum, `[groups, dim]` and then that of any bias. It stays 0 for indices.
    """

    def __init__(
        self, groups: int, dim: int, bias: bool = False, lookup: bool = False, exact: bool = True
    ) -> None:
        self.count, self.total = 0.0, np.zeros((groups, dim + bias))
        self._groups, self._dim, self._bias, self._exact = groups, dim, bias, exact
        self._counts = np.zeros(dim) if lookup else None
        self._gram: np.ndarray | None = None
        self._waiting: list[np.ndarray] = []
        self._waiting_rows = 0

    def add(self, rows: np.ndarray, weight: float = 1.0) -> None:
        """Adds rows `[groups, n, dim]` or `[n, dim]`, or indices of any shape.

        Each row counts `weight` times.

        Raises:
            FloatingPointError: A value is NaN or infinite.
        """
        if self._counts is not None:
            self._count(self._counts, np.ravel(rows))
            return
        rows = np.asarray(rows)
        rows = rows.astype(np.promote_types(rows.dtype, np.float32), copy=False)
        rows = rows[None] if rows.ndim == 2 else rows
        if rows.ndim != 3 or (rows.shape[0], rows.shape[2]) != (self._groups, self._dim):
            raise ValueError(
                f"Expected rows of shape [{self._groups}, n, {self._dim}]. Received: {rows.shape}"
            )
        self.count += weight * rows.shape[1]
        self._add_rows(rows, weight)
        self.total[:, : self._dim] += weight * (np.ones(rows.shape[1], rows.dtype) @ rows)
        self.total[:, self._dim :] = self.count

    def _add_rows(self, rows: np.ndarray, weight: float) -> None:
        check_size(self._groups, int(self.count), self._dim)
        if rows.shape[1] > self._dim or weight != 1:
            self._fold(rows, weight)
            return
        if not np.isfinite(rows).all():
            raise FloatingPointError
        self._waiting.append(rows)
        self._waiting_rows += rows.shape[1]
        if self._waiting_rows > self._dim:
            self._fold(self._take_waiting())

    def moment(self) -> Moment:
        """Returns the sum so far."""
        if self._counts is not None:
            return Moment("counts", self._counts[None])
        if self._gram is not None:
            self._fold(self._take_waiting())
            return Moment("gram", self._gram)
        rows = self._take_waiting(self._bias)
        self._waiting, self._waiting_rows = [rows[:, :, : self._dim]], rows.shape[1]
        return Moment("rows", rows)

    def _count(self, counts: np.ndarray, indices: np.ndarray) -> None:
        if not np.isfinite(indices).all():
            raise FloatingPointError
        indices = indices.astype(np.int64)
        if indices.size and not -self._dim <= indices.min() <= indices.max() < self._dim:
            raise ValueError(f"An index is outside the table's {self._dim} rows.")
        np.add.at(counts, indices, 1.0)
        self.count += indices.size

    def _take_waiting(self, bias: bool = False) -> np.ndarray:
        """Joins the waiting rows, letting go of each batch as soon as it is copied."""
        dtype = np.result_type(np.float32, *{rows.dtype for rows in self._waiting})
        joined = np.empty((self._groups, self._waiting_rows, self._dim + bias), dtype)
        while self._waiting:
            rows, end = self._waiting.pop(), self._waiting_rows
            self._waiting_rows -= rows.shape[1]
            joined[:, self._waiting_rows : end, : self._dim] = rows
            joined[:, self._waiting_rows : end, self._dim :] = 1
        return joined

    def _fold(self, rows: np.ndarray, weight: float = 1.0) -> None:
        dim = self._dim
        if self._gram is None:
            self._gram = np.zeros((self._groups, dim + self._bias, dim + self._bias))
        with np.errstate(invalid="ignore", over="ignore"):
            product = None if self._exact else _about_the_mean(rows)
            if product is None or not np.isfinite(np.einsum("gdd->", product)):
                rows = rows.astype(np.float64, copy=False)
                product = rows.mT @ rows
        if not np.isfinite(np.einsum("gdd->", product)):
            raise FloatingPointError
        product *= weight
        self._gram[:, :dim, :dim] += product
        if self._bias:
            total = weight * rows.sum(axis=1, dtype=np.float64)
            self._gram[:, dim, :dim] += total
            self._gram[:, :dim, dim] += total
            self._gram[:, dim, dim] += weight * rows.shape[1]


def _about_the_mean(rows: np.ndarray) -> np.ndarray:
    """Returns XᵀX in float64, from a product in the rows' own type that no offset spoils."""
    count = rows.shape[1]
    centre = rows.sum(axis=1, keepdims=True) / max(1, count)
    rows, wide = rows - centre, centre.astype(np.float64)
    half = rows.sum(axis=1, keepdims=True, dtype=np.float64) + count / 2 * wide
    product = np.hstack([wide, half]).mT @ np.hstack([half, wide])
    product += rows.mT @ rows
    return product


# Up to this width, summing the whole of XᵀX is faster than keeping only its leading part.
GRAM_MAX_DIM = 4096
# Rows wait until there are this many, since one large product is faster than many small ones.
BLOCK_ROWS = 1024


def sums_in_full(dim: int, rank: int) -> bool:
    """Whether a `RoughAccumulator` holds the whole `[d, d]` matrix."""
    return dim <= max(GRAM_MAX_DIM, 8 * rank)


class RoughAccumulator(Accumulator):
    """An `Accumulator` for rules that keep only `rank` directions, and need no exact zeros.

    A wide matrix keeps twice `rank` of its strongest directions as it goes, and only the sum of
    the energy in all others.
    """

    def __init__(self, groups: int, dim: int, bias: bool, rank: int) -> None:
        super().__init__(groups, dim, bias)
        self._kept = None if sums_in_full(dim, rank) else 2 * rank
        self._sum = np.zeros((groups, 0, dim + bias), np.float32)
        self._weights: list[np.ndarray] = []
        self._lost, self._matched = np.zeros((2, groups))

    def _add_rows(self, rows: np.ndarray, weight: float) -> None:
        block = max(BLOCK_ROWS, self._kept or 0)
        step = block if self._kept else max(1, rows.shape[1])
        for start in range(0, rows.shape[1], step):
            part = rows[:, start : start + step].astype(np.float32, copy=False)
            self._waiting.append(part)
            self._weights.append(np.full(part.shape[1], weight**0.5, np.float32))
            self._waiting_rows += part.shape[1]
            if self._waiting_rows >= block:
                self._fold_waiting()

    def match(self, rows: np.ndarray) -> None:
        """Adds rows, scaled to the energy of all that `add` has had since the last call.

        They have their own entry for the bias, and do not raise `count`.
        """
        self._fold_waiting()
        energy, own = self.moment().energy(), Moment("rows", rows).energy()
        wanted = np.maximum(energy - self._matched, 0) * (own > 0)
        scale = np.sqrt(wanted / np.where(own > 0, own, 1))
        self._fold_in((rows * scale[:, None, None]).astype(np.float32))
        self._matched = energy + wanted

    def moment(self) -> Moment:
        if not self._sum.size and self._waiting_rows < self._dim:  # Then the rows are smaller.
            rows = self._take_waiting(self._bias)
            self._waiting, self._waiting_rows = [rows[:, :, : self._dim]], rows.shape[1]
            return Moment("rows", rows * self._row_weights())
        self._fold_waiting()
        return Moment("rows" if self._kept else "gram", self._sum, self._lost)

    def _fold_waiting(self) -> None:
        rows = self._take_waiting(self._bias)
        rows *= self._row_weights()
        self._weights = []
        self._fold_in(rows)

    def _row_weights(self) -> np.ndarray:
        return np.concatenate([np.zeros(0, np.float32), *self._weights])[:, None]

    def _fold_in(self, rows: np.ndarray) -> None:
        if self._kept:
            rows = np.concatenate([self._sum, rows], axis=1)
        with np.errstate(invalid="ignore", over="ignore"):
            product = rows @ rows.mT if self._kept else rows.mT @ rows
        if not np.isfinite(np.einsum("gdd->", product)):
            raise FloatingPointError
        if self._kept:
            energies, weights = eigen(product)
            self._sum = np.ascontiguousarray(weights[:, :, : self._kept].mT) @ rows
            self._lost = self._lost + energies[:, self._kept :].sum(axis=1)
        else:
            self._sum = np.add(product, self._sum, out=product) if self._sum.size else product


# Above this many entries per matrix, a symmetric eigensolver is many times faster than the SVD.
SVD_MAX_ENTRIES = 2**12
# From this width on, it pays to look for the leading directions alone.
LEADING_MIN_DIM = 1024


def spectrum(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    """Returns energies `[groups, r]`, falling, and their directions `[groups, d, r]`."""
    _, rows, dim = moment.values.shape
    return by_svd(moment) if rows * dim <= SVD_MAX_ENTRIES else by_eigensolver(moment)


def by_svd(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    _, values, directions = np.linalg.svd(moment.values, full_matrices=False)
    return values ** (2 if moment.form == "rows" else 1), directions.mT


def eigen(matrices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the eigenvalues of second moments, falling and not below 0, and their vectors."""
    values, vectors = np.linalg.eigh(matrices)
    return np.maximum(values[:, ::-1], 0.0), vectors[:, :, ::-1]


def by_eigensolver(moment: Moment) -> tuple[np.ndarray, np.ndarray]:
    values = moment.values
    energies, directions = eigen(values @ values.mT if moment.form == "rows" else values)
    if moment.form == "rows":
        lengths = np.sqrt(np.where(energies > 0, energies, 1.0))
        directions = values.mT @ (directions / lengths[:, None, :])
    return energies, directions


def iterated(
    times: Callable[[np.ndarray], np.ndarray], groups: int, dim: int, rank: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `eigen`, for `rank` leading vectors of the matrices that `times` multiplies by.

    This is subspace iteration (Halko, Martinsson and Tropp, 2011), in float32. The vectors are
    close to the true ones, and each value is the energy along its vector.
    """
    span = np.random.default_rng(0).standard_normal((groups, dim, rank), np.float32)
    for _ in range(3):
        span = np.stack([scipy.linalg.qr(one, mode="economic")[0] for one in times(span)])
    values, turn = eigen(span.mT @ times(span))
    return values, span @ np.ascontiguousarray(turn)


def spectrum_until(moment: Moment, allowed: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `spectrum` for a `gram`, but it may stop where the energy left is `allowed`.

    That energy is then given last. Float32 finds the directions, where what may be left is far
    above its rounding.
    """
    (groups, _, dim), total, rank = moment.values.shape, moment.energy(), 128
    if groups > 1 or dim < LEADING_MIN_DIM or not 1e-3 * total[0] < allowed[0] < total[0]:
        return spectrum(moment)
    unit = (moment.values / total[0]).astype(np.float32)
    while rank <= dim // 4:
        values, vectors = iterated(unit.__matmul__, 1, dim, rank)
        sure = values[:, : rank * 3 // 4] * total  # The last vectors are the least accurate.
        left = total - sure.sum(axis=1)
        if left <= allowed:
            return np.hstack([sure, left[:, None]]), vectors
        fewest = sure.shape[1] + (left - allowed)[0] / max(sure[0, -1], 1e-30)
        rank = max(2 * rank, int(min(2 * fewest, dim)))
    values, vectors = scipy.linalg.eigh(unit[0], driver="evd")  # NumPy would take float64.
    return np.maximum(values[None, ::-1], 0) * total, vectors[None, :, ::-1]
