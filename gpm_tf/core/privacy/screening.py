"""Holds back the rows that a moment would show: outliers, and clumps of near copies."""

from __future__ import annotations

import numpy as np
import scipy.linalg

from gpm_tf.core.privacy import bags
from gpm_tf.core.privacy.limits import MIN_HOLDERS

# Rows are compared within blocks of at least this many. The time per row grows with the block.
BLOCK_ROWS = 512
# The usual squared distance of rows is this quantile of their squared distances.
USUAL = 0.9
# A row stands alone at this many times the usual squared distance. For scale, an example that is
# twice as long as the others has four times theirs.
FAR = 3.0
# The ridge that is added to a moment of standardised rows before it is inverted. A direction with
# less energy than this counts as unused.
FAINT = 0.05
# Rows are near copies within this share of the usual distance from a row to its nearest one.
NEAR = 0.2
# Rows point the same way from this cosine on.
ALIKE = 0.7
# Rows with under this share of entries that are not 0 are compared as bags of words too.
SPARSE = 0.05


def column_units(variances: np.ndarray) -> np.ndarray:
    """Returns a unit for each column, so that a few large ones do not decide everything."""
    typical = 1.0
    if variances.any():
        typical = np.median(variances[variances > 0])
    return np.sqrt(np.maximum(variances, typical)).astype(variances.dtype)


def mark_exposed(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Marks the rows `[n, d]` that stand alone, and those that are near copies of an earlier one.

    A row's distance is Mahalanobis', under the moment of all other rows. So it is large for an
    outlier, and also for the only row with some category, however that is encoded. A moment shows
    such a row once its distance passes the root of the usual one, as sampling noise then no
    longer covers it (Baik, Ben Arous and Péché, 2005).
    """
    first = np.ones(len(rows), bool)  # True for the rows that copy no earlier one.
    if np.count_nonzero(rows) < SPARSE * rows.size:
        first = ~bags.mark_near_copies([bags.Holdings(rows != 0, dtype=np.float32)])
    rows = _standardise(rows)
    products = rows @ rows.T
    first &= ~mark_near_copies(products)
    if not first.all():
        rows = rows[first]
        products = products[first][:, first]
    if rows.shape[1] < len(rows):
        leverage = _ridge_leverages(rows)
    else:  # With few rows, their products give the same leverages for less.
        leverage = 1 - FAINT * np.square(_inverse_root(products)).sum(axis=0)
    alone = np.zeros_like(first)
    alone[first] = stand_alone(leverage) | _mark_few_and_long(products)
    return alone, ~first


def stand_alone(leverages: np.ndarray) -> np.ndarray:
    """Marks the rows that are far from all the others, given their leverages."""
    return are_far(leverages / np.maximum(1 - leverages, 1e-12))


def are_far(distances: np.ndarray) -> np.ndarray:
    """Marks the squared distances that are far beyond the usual one, and beyond its noise."""
    usual = np.quantile(distances, USUAL)
    return distances > FAR * usual + usual**0.5 / 2


def measure_leverages(rows: np.ndarray) -> np.ndarray:
    """Returns each row's share in its own direction of the moment of many rows `[n, d]`."""
    return _ridge_leverages(_standardise(rows))


def _ridge_leverages(rows: np.ndarray) -> np.ndarray:
    whitened = rows @ _inverse_root(rows.T @ rows).T
    return np.einsum("nd,nd->n", whitened, whitened)


def _mark_few_and_long(products: np.ndarray) -> np.ndarray:
    """Marks a handful of long rows that point the same way, and so cover for one another."""
    lengths = np.diag(products)
    long = lengths > FAR * np.quantile(lengths, USUAL)
    alike = products[long] > ALIKE * np.sqrt(np.outer(lengths[long], lengths))
    long[long] = alike.sum(axis=1) < MIN_HOLDERS
    return long


def _standardise(rows: np.ndarray) -> np.ndarray:
    """Centres and scales the columns by the usual rows, so that no outlier hides another.

    A column of ones is added, by which a row also stands out for what it lacks.
    """
    # Rows that are centred on their mean would each be a combination of the others.
    rows = rows - np.median(rows[:: 1 + len(rows) // 64], axis=0).astype(np.float64)
    lengths = np.einsum("nd,nd->n", rows, rows)
    usual = rows[lengths <= np.quantile(lengths, USUAL)]
    unit = column_units(usual.var(axis=0))
    spread = np.ptp(rows, axis=0)
    rows /= np.where(spread > 0, np.minimum(unit, spread), 1)
    np.clip(rows, -1e3, 1e3, out=rows)  # Keeps the products within float64's precision.
    return np.hstack([rows, np.ones((len(rows), 1))])


def _inverse_root(gram: np.ndarray) -> np.ndarray:
    """Returns R such that Rᵀ R is the inverse of `gram`, with `FAINT` added to its diagonal."""
    root = scipy.linalg.cholesky(gram + FAINT * np.eye(len(gram)), lower=True, check_finite=False)
    return scipy.linalg.lapack.dtrtri(root, lower=True)[0]


def mark_near_copies(products: np.ndarray) -> np.ndarray:
    """Marks all but the first row of each clump, whose mean would be that row.

    In many dimensions all rows are about equally far apart, and two near ones are a clump. In few,
    pairs come near by chance, so a clump has at least `MIN_HOLDERS` rows.
    """
    lengths = np.diag(products)
    distances = -2 * products
    distances += lengths
    distances += lengths[:, None]
    np.fill_diagonal(distances, lengths.sum())
    closer, usual = np.quantile(distances.min(axis=1), (0.25, 0.75))
    fewest = 2 if 2 * closer > usual else MIN_HOLDERS
    near = distances < NEAR**2 * usual - 1e-12 * lengths.max()
    neighbours = np.count_nonzero(near, axis=1)
    has_earlier_one = near.argmax(axis=1) < np.arange(len(near))
    return (neighbours + 1 >= fewest) & has_earlier_one


class Screen:
    """Passes a stream of rows on in blocks, without those that `mark_exposed` marks.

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
        return [self._screen_block() for _ in range(len(self._waiting) // BLOCK_ROWS)]

    def finish(self) -> list[np.ndarray]:
        """Returns what is left to pass on."""
        blocks = []
        if self._waiting:
            blocks.append(self._screen_block())
        self.left_out += len(self._alone)
        self._alone = []
        self._passed = []
        return blocks

    def _screen_block(self) -> np.ndarray:
        new = self._waiting[:BLOCK_ROWS]
        self._waiting = self._waiting[BLOCK_ROWS:]
        company = self._passed[len(new) :]  # Fills a short last block.
        rows = np.array(company + self._alone + new)
        alone, copies = (marks[len(company) :] for marks in mark_exposed(rows))
        rows = rows[len(company) :]
        self._alone = list(rows[alone])
        # Those that have waited longest give up, so that at most a quarter of a block waits.
        self.left_out += max(0, len(self._alone) - BLOCK_ROWS // 4)
        self._alone = self._alone[-(BLOCK_ROWS // 4) :]
        passed = rows[~alone & ~copies]
        self._passed = list(passed)
        return passed


def find_unexposed(rows: np.ndarray) -> np.ndarray:
    """Returns the indices of the rows `[n, d]` that are not exposed within their block."""
    blocks = cut_blocks(len(rows))
    return np.concatenate([block[~np.logical_or(*mark_exposed(rows[block]))] for block in blocks])


def cut_blocks(count: int) -> list[np.ndarray]:
    """Cuts the indices of so many rows into blocks, within which they are compared."""
    return np.array_split(np.arange(count), max(1, count // BLOCK_ROWS))
