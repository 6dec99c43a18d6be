"""Keeps single examples out of what is recorded.

A second moment XᵀX gives an example back wherever that example is alone. If only one has column j,
then row j of XᵀX is a multiple of it. One that is unlike the others, or is there many times, is an
eigenvector. And the moment of fewer examples than columns spans exactly those examples. So
`Distinct` counts each example once, `Screen` holds back those that stand alone, and `concealed`
takes out of the finished sum what only a few examples have put in.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import scipy.linalg
from keras import tree

from gpm_tf.backend import backend
from gpm_tf.subspace import Moment
from gpm_tf.subspace.moments import inner
from gpm_tf.subspace.spectra import spectrum

# What fewer distinct examples than this have is not kept.
MIN_HOLDERS = 5
# No mean is kept of a group of fewer distinct examples than this.
MIN_EXAMPLES = 40


# The hashes of this many examples are kept, in about 70 MB. Later ones are only compared to them.
MAX_REMEMBERED = 2**20


class Distinct:
    """The batches of `source` without the examples that came before.

    What is left of a batch waits for the next one, so that batches keep their size: JAX compiles
    each operation again for a new shape. Sparse and ragged batches are passed on as they are.

    Args:
        source: The batches.
        share: The chance that a new example is passed on.
        seed: For that chance.

    Attributes:
        dropped: How many examples have not been passed on.
    """

    def __init__(self, source: Iterable[Any], share: float = 1.0, seed: int = 0) -> None:
        self._source, self._seen, self.dropped = source, set[int](), 0
        self._share, self._rng = share, np.random.default_rng(seed)

    def count(self) -> int:
        """Reads all of the source, and returns the number of its distinct examples."""
        return sum(int(self._new(_arrays(batch)).sum()) for batch in self._source)

    def __iter__(self) -> Iterator[Any]:
        waiting: list[np.ndarray] = []
        last = None
        for batch in self._source:
            arrays = _arrays(batch)
            if waiting and _shapes(waiting) != _shapes(arrays):
                yield _packed(last, waiting)
                waiting = []
            new = self._new(arrays)
            new &= self._rng.random(len(new)) < self._share
            self.dropped += int((~new).sum())
            if new.all() and not waiting:
                yield batch
                continue
            last, size, arrays = batch, len(new), [array[new] for array in arrays]
            if waiting:
                arrays = [np.concatenate(pair) for pair in zip(waiting, arrays, strict=True)]
            if len(arrays[0]) >= size:
                yield _packed(batch, [array[:size] for array in arrays])
                arrays = [array[size:] for array in arrays]
            waiting = arrays if len(arrays[0]) else []
        if waiting:
            yield _packed(last, waiting)

    def _new(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Marks the examples that have not been seen yet."""
        new = []
        for example in zip(*arrays, strict=True):
            key = hash(tuple(map(_content, example)))
            new.append(key not in self._seen)
            if len(self._seen) < MAX_REMEMBERED:
                self._seen.add(key)
        return np.array(new, bool)


def _content(value: Any) -> bytes | str:
    array = np.asarray(value)
    return repr(array.tolist()) if array.dtype.kind in "OSUT" else array.tobytes()


def _arrays(batch: Any) -> list[np.ndarray]:
    """Returns a batch's tensors in NumPy, or none unless each has a row for every example."""
    leaves = tree.flatten(batch)
    if not all(map(backend.is_dense, leaves)) or len({leaf.shape[0] for leaf in leaves}) > 1:
        return []
    return [leaf if isinstance(leaf, np.ndarray) else backend.to_numpy(leaf) for leaf in leaves]


def _shapes(arrays: list[np.ndarray]) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in arrays]


def _packed(like: Any, arrays: list[np.ndarray]) -> Any:
    return tree.pack_sequence_as(like, list(map(backend.to_tensor, arrays)))


# Rows are compared within blocks of at least this many. The time per row grows with the block.
BLOCK_ROWS = 512
# A row stands alone at this many times the squared distance within which this share lies.
# An example twice as long as the others has four times theirs.
FAR, USUAL = 3.0, 0.9
# A direction with less energy than this share of one entry of a row counts as unused.
FAINT = 0.05
# Rows are near copies within this share of the usual distance from a row to its nearest one.
NEAR = 0.2
# Rows point the same way from this cosine on.
ALIKE = 0.7


def column_units(variances: np.ndarray) -> np.ndarray:
    """Returns a unit for each column, so that a few large ones do not decide everything."""
    typical = np.median(variances[variances > 0]) if variances.any() else 1.0
    return np.sqrt(np.maximum(variances, typical)).astype(variances.dtype)


def exposed(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Marks the rows `[n, d]` that stand alone, and those that are near copies of an earlier one.

    A row's distance is Mahalanobis', under the moment of all other rows. So it is large for an
    outlier, and also for the only row with some category, however that is encoded. A moment shows
    such a row once its distance passes the root of the usual one, as sampling noise then no
    longer covers it (Baik, Ben Arous and Péché, 2005).
    """
    rows = _standardised(rows)
    products = rows @ rows.T
    first = ~_near_copies(products)
    rows, products = rows[first], products[np.ix_(first, first)]
    if rows.shape[1] < len(rows):
        leverage = np.square(_inverse_root(rows.T @ rows) @ rows.T).sum(axis=0)
    else:
        leverage = 1 - FAINT * np.square(_inverse_root(products)).sum(axis=0)
    distances, alone = leverage / np.maximum(1 - leverage, 1e-12), np.zeros_like(first)
    usual = np.quantile(distances, USUAL)
    alone[first] = (distances > FAR * usual + usual**0.5 / 2) | _few_and_long(products)
    return alone, ~first


def _few_and_long(products: np.ndarray) -> np.ndarray:
    """Marks a handful of long rows that point the same way, and so cover for one another."""
    lengths = np.diag(products)
    long = lengths > FAR * np.quantile(lengths, USUAL)
    alike = products[long] > ALIKE * np.sqrt(np.outer(lengths[long], lengths))
    long[long] = alike.sum(axis=1) < MIN_HOLDERS
    return long


def _standardised(rows: np.ndarray) -> np.ndarray:
    """Centres and scales the columns by the usual rows, so that no outlier hides another.

    A column of ones is added, by which a row also stands out for what it lacks.
    """
    # Rows that are centred on their mean would each be a combination of the others.
    rows = rows - np.median(rows[:: 1 + len(rows) // 64], axis=0).astype(np.float64)
    lengths = np.einsum("nd,nd->n", rows, rows)
    usual = rows[lengths <= np.quantile(lengths, USUAL)]
    unit, spread = column_units(usual.var(axis=0)), np.ptp(rows, axis=0)
    rows /= np.where(spread > 0, np.minimum(unit, spread), 1)
    np.clip(rows, -1e3, 1e3, out=rows)  # Keeps the products within float64's precision.
    return np.hstack([rows, np.ones((len(rows), 1))])


def _inverse_root(gram: np.ndarray) -> np.ndarray:
    """Returns R such that Rᵀ R is the inverse of `gram`, with `FAINT` added to its diagonal."""
    root = scipy.linalg.cholesky(gram + FAINT * np.eye(len(gram)), lower=True, check_finite=False)
    return scipy.linalg.lapack.dtrtri(root, lower=True)[0]


def _near_copies(products: np.ndarray) -> np.ndarray:
    """Marks all but the first row of each clump, whose mean would be that row.

    In many dimensions all rows are about equally far apart, and two near ones are a clump. In few,
    pairs come near by chance, so a clump has at least `MIN_HOLDERS` rows.
    """
    lengths = np.diag(products)
    distances = lengths[:, None] + lengths - 2 * products
    np.fill_diagonal(distances, lengths.sum())
    closer, usual = np.quantile(distances.min(axis=1), (0.25, 0.75))
    fewest = 2 if 2 * closer > usual else MIN_HOLDERS
    near = distances < NEAR**2 * usual - 1e-12 * lengths.max()
    return (near.sum(axis=1) + 1 >= fewest) & np.tril(near).any(axis=1)


class Screen:
    """Passes a stream of rows on in blocks, without those that are `exposed`.

    A row that stands alone in its block waits for the next, where it may find company.

    Attributes:
        left_out: How many rows have been dropped for standing alone.
    """

    def __init__(self) -> None:
        self.left_out = 0
        self._waiting: list[np.ndarray] = []
        self._alone: list[np.ndarray] = []
        self._passed: list[np.ndarray] = []

    def add(self, rows: np.ndarray) -> list[np.ndarray]:
        """Takes rows `[n, d]`, and returns the blocks that are ready.

        Raises:
            FloatingPointError: A value is NaN or infinite.
        """
        if not np.isfinite(rows).all():
            raise FloatingPointError
        self._waiting += list(rows)
        return [self._next_block() for _ in range(len(self._waiting) // BLOCK_ROWS)]

    def finish(self) -> list[np.ndarray]:
        """Returns what is left to pass on."""
        blocks = [self._next_block()] if self._waiting else []
        self.left_out += len(self._alone)
        self._alone, self._passed = [], []
        return blocks

    def _next_block(self) -> np.ndarray:
        new, self._waiting = self._waiting[:BLOCK_ROWS], self._waiting[BLOCK_ROWS:]
        company = self._passed[len(new) :]  # Fills a short last block.
        rows = np.array(company + self._alone + new)
        alone, copies = (marks[len(company) :] for marks in exposed(rows))
        rows = rows[len(company) :]
        self._alone = list(rows[alone])
        self.left_out += max(0, len(self._alone) - BLOCK_ROWS // 4)
        self._alone = self._alone[-(BLOCK_ROWS // 4) :]
        self._passed = list(passed := rows[~alone & ~copies])
        return passed


def screened(rows: np.ndarray) -> np.ndarray:
    """Returns the places of the rows `[n, d]` that are not `exposed` within their block."""
    blocks = np.array_split(np.arange(len(rows)), max(1, len(rows) // BLOCK_ROWS))
    return np.concatenate([block[~np.logical_or(*exposed(rows[block]))] for block in blocks])


# Two words that five documents have each may share just one, which their rows then give away. So
# in sparse data a column is rare below this share of the rows, up to `MIN_EXAMPLES`. Data is sparse
# if such columns have this share of all uses. Treating turned digits so cost 0.65 points.
RARE_SHARE = 0.02
# A moment with as many directions as rows loses this share of them, the weakest.
DROPPED_SHARE = 0.1
# A wide moment has a row for each rare column: for at most this many, the strongest.
MAX_AXES = 4096
# A variance or an eigenvalue below this share of its scale is float32 rounding.
ROUNDING = 1e-7


def power_sums(rows: np.ndarray) -> np.ndarray:
    """Returns the sums of the powers 0 to 4 of rows `[groups, n, d]`, as `[5, groups, d]`."""
    count, ones = rows.shape[1], np.ones(rows.shape[1], rows.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        centre = ones @ rows / max(1, count)  # About their mean, float32 is precise enough.
        first = rows - centre[:, None]
        second = first * first
        higher = [np.einsum("gnd,gnd->gd", second, one) for one in (first, second)]
        sums = [np.full(centre.shape, count), ones @ first, ones @ second, *higher]
        return _shifted(np.array(sums, np.float64), centre.astype(np.float64))


def _shifted(sums: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Turns the power sums of x into those of x + shift."""
    return np.array(
        [sum(math.comb(p, k) * sums[k] * shift ** (p - k) for k in range(p + 1)) for p in range(5)]
    )


def rare_columns(sums: np.ndarray) -> np.ndarray:
    """Marks the columns in which only a few rows differ from the others, from their `power_sums`.

    For deviations z from the mean, (Σ z²)² / Σ z⁴ counts those rows, whatever the column's scale
    and offset.
    """
    count = sums[0]
    with np.errstate(all="ignore"):
        _, _, second, _, fourth = _shifted(sums, -sums[1] / np.maximum(count, 1))
        varies = (second > ROUNDING * sums[2]) & (fourth > 0) & np.isfinite(fourth)
        users = np.where(varies, second**2 / fourth, 0)
    seldom = users < np.clip(RARE_SHARE * count, MIN_HOLDERS, MIN_EXAMPLES)
    sparse = users[seldom].sum() > RARE_SHARE * users.sum()
    return varies & (seldom if sparse else users < MIN_HOLDERS)


def concealed(moment: Moment, total: np.ndarray, count: float, rare: np.ndarray) -> Moment:
    """Returns the moment as it may be kept. That of ordinary, plentiful data stays as it is.

    A rare column keeps its mean and its variance, and so its protection, but counts as independent
    of all others. Of under `MIN_HOLDERS` rows, only the diagonal is kept.

    Args:
        moment: XᵀX.
        total: The sum of X's rows, `[groups, d]`.
        count: Their number.
        rare: See `rare_columns`. It may lack the bias's column.
    """
    rare = np.pad(rare, [(0, 0), (0, moment.dim - rare.shape[1])])
    if count < MIN_HOLDERS:
        rare, total = np.ones_like(rare), np.zeros_like(total)
    common = _decoupled(moment, total / max(count, 1) ** 0.5, rare) if rare.any() else moment
    own = np.maximum(moment.diagonal() - common.diagonal(), 0) * rare
    if count < moment.dim:
        common = _without_weakest(common, count)
    return _with_diagonal(common, own) if own.any() else common


def _decoupled(moment: Moment, mean: np.ndarray, rare: np.ndarray) -> Moment:
    """Sets the rare columns to their means. `mean` is scaled so that its square is a sum."""
    if moment.form == "gram":
        values, touched = moment.values.copy(), rare[:, :, None] | rare[:, None, :]
        np.copyto(values, mean[:, :, None] * mean[:, None, :], "same_kind", touched)
        return Moment("gram", values, moment.lost)
    values = moment.values.copy()
    for rows, centre, columns in zip(values, mean, rare, strict=True):
        # The rows may be combinations of the examples, so find the one that is their mean.
        products = inner(both := rows.T[None], both)[0]
        products += np.eye(len(rows)) * (1e-12 * np.trace(products) + 1e-30)
        weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(products), rows @ centre)
        rows[:, columns] = np.outer(weights, centre[columns])
    return Moment("rows", values, moment.lost)


def _without_weakest(moment: Moment, count: float) -> Moment:
    """Makes the moment of `count` rows span none of them, unless they share a few directions."""
    wide = Moment(moment.form, moment.values.astype(np.float64, copy=False))
    energies, directions = spectrum(wide)
    rank = int((energies > ROUNDING * energies[:, :1]).sum(axis=1).max())
    if rank <= count / 2:
        return moment
    kept = int((1 - DROPPED_SHARE) * rank)
    rows = (directions[:, :, :kept] * np.sqrt(energies[:, None, :kept])).mT
    lost = moment.lost + energies[:, kept:].sum(axis=1)
    return Moment("rows", np.ascontiguousarray(rows, moment.values.dtype), lost)


def _with_diagonal(moment: Moment, diagonal: np.ndarray) -> Moment:
    groups, count, dim = moment.values.shape
    used = np.flatnonzero(diagonal.any(axis=0))
    used = used[np.argsort(-diagonal[:, used].sum(axis=0), kind="stable")]
    if moment.form == "rows" and count + min(len(used), MAX_AXES) <= dim:
        used, rest = used[:MAX_AXES], used[MAX_AXES:]
        axes = np.zeros((groups, len(used), dim), moment.values.dtype)
        axes[:, np.arange(len(used)), used] = np.sqrt(diagonal[:, used])
        lost = moment.lost + diagonal[:, rest].sum(axis=1)
        return Moment("rows", np.concatenate([moment.values, axes], axis=1), lost)
    values = moment.expanded().values.copy()
    values[:, used, used] += diagonal[:, used]
    return Moment("gram", values, moment.lost)
