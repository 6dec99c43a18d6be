"""Describes a sample of inputs by a few Gaussians, in none of which one example can be made out."""

from __future__ import annotations

import dataclasses
import warnings

import numpy as np
import scipy.cluster.vq
import scipy.special

from gpm_tf.anchored.pools import Layout, Leaf, Pool
from gpm_tf.privacy.limits import MIN_EXAMPLES, MIN_HOLDERS
from gpm_tf.privacy.screening import column_units, screened

# The most numbers that all tasks' moments take, and their kept rows: 32 and 128 MiB.
MOMENTS_BUDGET, KEPT_BUDGET = 2**23, 2**25
# A task has a group for each so many examples, and at most so many groups, of at most this rank.
# Larger groups cost accuracy on the validation set of ETTh1, and smaller ones hide examples less.
GROUP_EXAMPLES, MAX_GROUPS, MAX_RANK = 128, 32, 32
# A row of more numbers leaves no room for a group within the budget.
MAX_WIDTH = MOMENTS_BUDGET // 8


def usable(rows: np.ndarray) -> np.ndarray:
    """Returns the rows without near copies, and without those that moments would give away."""
    return rows[screened(_filled(rows)[0])]


def fitted(layout: Layout, rows: np.ndarray, rng: np.random.Generator) -> Pool:
    """Returns the pool for at least `MIN_EXAMPLES` rows that are `usable`."""
    (rows, gaps), width = _filled(rows), rows.shape[1]
    leaves = tuple(_judged(leaf, rows[:, span], gaps[:, span]) for leaf, span in layout.spans())
    layout = dataclasses.replace(layout, leaves=leaves)
    common = _without_rare_columns(rows)
    parts = [common[:, span] for leaf, span in layout.spans() if leaf.discrete]
    discrete = np.hstack([rows[:, :0], *(np.where(_common(one), one, np.nan) for one in parts)])
    columns = np.concatenate([np.full(leaf.size, leaf.discrete) for leaf in leaves])
    steps = int(np.clip(2**13 // max(1, discrete.shape[1]), 16, 256))
    rank = int(np.clip(MOMENTS_BUDGET // (16 * width) - 4, 1, min(MAX_RANK, width)))
    unit = column_units(rows.var(axis=0))
    arrays = []
    for members in groups((rows - rows.mean(axis=0)) / unit, GROUP_EXAMPLES, rng):
        share, members = len(members) / len(rows), members[screened(rows[members])]
        mean, directions, margins = gaussian(common[members], unit, rank, rng)
        values = common[members][:, columns]
        margins[1:, columns] = _impersonal(margins[1:, columns], discrete, values)
        table = _table(discrete[members], values, margins[1:, columns], steps)
        missing = [gaps[members].mean(axis=0)] if any(leaf.gaps for leaf in leaves) else []
        arrays.append((share, mean, directions, margins, table, *missing))
    return Pool("drawn", layout, *(np.array(one, np.float32) for one in zip(*arrays, strict=True)))


def _filled(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Puts a column's median for what is not finite in it. Marks the NaNs of columns with many."""
    finite = np.isfinite(rows)
    if finite.all():
        return rows, ~finite
    with warnings.catch_warnings(action="ignore"):  # It warns of a column that has no number.
        usual = np.nanquantile(np.where(finite, rows, np.nan), 0.5, axis=0, method="lower")
    gaps = np.isnan(rows)
    return np.where(finite, rows, np.nan_to_num(usual)), gaps & (gaps.sum(axis=0) >= MIN_HOLDERS)


def _without_rare_columns(rows: np.ndarray) -> np.ndarray:
    """Gives its usual value to each column in which only a few rows have another."""
    usual = np.median(rows[:MIN_EXAMPLES], axis=0)
    return np.where((rows != usual).sum(axis=0) < MIN_HOLDERS, usual, rows)


def _impersonal(limits: np.ndarray, common: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Replaces a limit that is a rare category by the mean of the outermost values."""
    ordered = np.sort(values, axis=0)
    tails = ordered[: 2 * MIN_HOLDERS].mean(axis=0), ordered[-2 * MIN_HOLDERS :].mean(axis=0)
    is_common = [(common == limit).any(axis=0) for limit in limits]
    return np.where(is_common, limits, tails)


def _judged(leaf: Leaf, values: np.ndarray, gaps: np.ndarray) -> Leaf:
    discrete = len(leaf.shape) < 2 and bool((values == np.round(values)).all())
    zeros = values == 0
    padded = discrete and leaf.size > 1 and zeros.any() and (zeros[:, 1:] >= zeros[:, :-1]).all()
    choices = _choices(values, not discrete) if len(leaf.shape) == 1 else ()
    return Leaf(
        leaf.shape, leaf.dtype, discrete, bool(padded and not choices), bool(gaps.any()), choices
    )


def _choices(values: np.ndarray, singles: bool) -> tuple[tuple[int, int], ...]:
    """Finds the runs of one-hot columns, and with `singles` each other column of 0 and 1."""
    binary, found, start = ((values == 0) | (values == 1)).all(axis=0), [], 0
    while start < len(binary):
        end, on = start, np.zeros(len(values))
        while (
            end < len(binary) and binary[end] and (on + values[:, end]).max() <= 1 and not on.all()
        ):
            on, end = on + values[:, end], end + 1
        is_run = end > start + 1 and on.all()
        if is_run or (singles and binary[start] and values[:, start].std() > 0):
            found.append((start, end if is_run else start + 1))
        start = end if is_run or (end > start and not on.any()) else start + 1
    return tuple(found)


def _common(values: np.ndarray) -> np.ndarray:
    """Marks the entries whose value at least `MIN_HOLDERS` rows have."""
    ordered = np.sort(values, axis=1)
    firsts = np.diff(ordered, axis=1, prepend=-np.inf) != 0
    found, holders = np.unique(ordered[firsts], return_counts=True)
    return np.isin(values, found[holders >= MIN_HOLDERS])


def _leading(rows: np.ndarray, rank: int, rng: np.random.Generator) -> np.ndarray:
    """Returns the rows' principal directions, each as long as the rows are along it."""
    span = rng.standard_normal((len(rows), min(rank + 8, *rows.shape)), np.float32)
    for _ in range(2):
        span = np.linalg.qr(rows @ (rows.T @ span)).Q
    inside = span.T @ rows
    return np.linalg.eigh(inside @ inside.T).eigenvectors.T[::-1][:rank] @ inside


def groups(rows: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Splits rows by k-means into groups of about `size`. One that is too small is shared out."""
    axes = _leading(rows, 2 * MAX_RANK, rng)
    points = rows @ (axes / np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), 1e-30)).T
    count = int(np.clip(len(rows) // size, 1, MAX_GROUPS))
    with warnings.catch_warnings(action="ignore"):  # It warns of an empty group.
        centres, _ = scipy.cluster.vq.kmeans2(
            points, rng.choice(points, count, False), 20, minit="matrix"
        )
    while True:
        labels, _ = scipy.cluster.vq.vq(points, centres)
        sizes = np.bincount(labels, minlength=len(centres))
        if sizes.min() >= MIN_EXAMPLES:
            return [np.flatnonzero(labels == group) for group in range(len(centres))]
        centres = np.delete(centres, sizes.argmin(), axis=0)


def gaussian(
    rows: np.ndarray, unit: np.ndarray, rank: int, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a group's mean, directions and margins, as a `Pool` has them.

    An example that stands out would be a direction by itself, so such are first drawn in. There are
    at least `MIN_HOLDERS` examples for each direction.
    """
    count, outer = len(rows), max(2, len(rows) // 200)
    low, high = np.partition(rows, (outer, -1 - outer), axis=0)[[outer, -1 - outer]]
    rows = np.clip(rows, low, high)
    mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    rows = (rows - mean) / unit
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    rows *= np.minimum(1, np.quantile(lengths, 0.95) / lengths) / count**0.5
    found = _leading(rows, min(rank, count // MIN_HOLDERS), rng)
    rest = np.sqrt(np.maximum(np.square(rows).sum(axis=0) - np.square(found).sum(axis=0), 0))
    directions = np.pad(found * unit, [(0, rank - len(found)), (0, 0)])
    return mean, directions, np.stack([rest * unit, low, high])


def _table(common: np.ndarray, values: np.ndarray, limits: np.ndarray, steps: int) -> np.ndarray:
    """Takes the quantiles of each column's common values, or if they are few, of a Gaussian."""
    levels, counts = (np.arange(steps) + 0.5) / steps, np.isfinite(common).sum(axis=0)
    seen = np.take_along_axis(np.sort(common, axis=0), (levels[:, None] * counts).astype(int), 0)
    smooth = values.mean(axis=0) + scipy.special.ndtri(levels)[:, None] * values.std(axis=0)
    return np.where(2 * counts >= len(common), seen, np.round(np.clip(smooth, *limits))).T


def reduced(pool: Pool, count: int, rng: np.random.Generator) -> Pool:
    """Returns the pool with at most `count` groups, and the same total share."""
    if len(pool.shares) <= count:
        return pool
    return _merged(pool, count, rng) if pool.kind == "drawn" else _thinned(pool, count, rng)


def _thinned(pool: Pool, count: int, rng: np.random.Generator) -> Pool:
    """Drops rows at random. The others take their shares."""
    running = np.cumsum(pool.shares, dtype=np.float64)
    levels = (np.arange(count) + rng.random()) * running[-1] / count
    rows, times = np.unique(np.searchsorted(running, levels), return_counts=True)
    return pool.only(rows).with_arrays({"shares": (times * running[-1] / count).astype("f4")})


def _merged(pool: Pool, count: int, rng: np.random.Generator) -> Pool:
    """Joins the groups that are most alike, by Ward's measure."""
    assert pool.directions is not None and pool.margins is not None
    within = np.square(pool.directions).sum(axis=1) + np.square(pool.margins[:, 0])
    unit = column_units(within.mean(axis=0) + pool.means.var(axis=0))
    arrays, alive = {k: a.copy() for k, a in pool.arrays.items()}, np.arange(len(pool.shares))
    while len(alive) > count:
        means, shares = (arrays["means"][alive] - pool.means[0]) / unit, arrays["shares"][alive]
        products = means @ means.T
        distances = np.diag(products)[:, None] + np.diag(products) - 2 * products
        costs = distances * np.outer(shares, shares) / np.add.outer(shares, shares)
        np.fill_diagonal(costs, np.inf)
        pair = alive[list(np.unravel_index(costs.argmin(), costs.shape))]
        for name, value in _joined({k: a[pair] for k, a in arrays.items()}, unit, rng).items():
            arrays[name][pair[0]] = value
        alive = alive[alive != pair[1]]
    return pool.with_arrays(arrays).only(alive)


def _joined(
    pair: dict[str, np.ndarray], unit: np.ndarray, rng: np.random.Generator
) -> dict[str, np.ndarray]:
    """Returns one group with the mean and the variances that two have together."""
    weights, (rest, low, high) = (
        pair["shares"] / pair["shares"].sum(),
        pair["margins"].swapaxes(0, 1),
    )
    gap = (pair["means"][0] - pair["means"][1]) * weights.prod() ** 0.5
    rows = np.vstack([*(pair["directions"] * np.sqrt(weights)[:, None, None]), gap])
    directions = _leading(rows / unit, pair["directions"].shape[1], rng) * unit
    variance = weights @ np.square(rest) + np.square(rows).sum(0) - np.square(directions).sum(0)
    steps = pair["tables"].shape[2]
    counts = [first := round(steps * float(weights[0])), steps - first]
    picks = [((np.arange(count) + 0.5) * steps / max(1, count)).astype(int) for count in counts]
    gaps = {"gaps": weights @ pair["gaps"]} if "gaps" in pair else {}
    return gaps | {
        "shares": pair["shares"].sum(),
        "means": weights @ pair["means"],
        "directions": directions,
        "margins": np.stack([np.sqrt(np.maximum(variance, 0)), low.min(0), high.max(0)]),
        "tables": np.sort(np.hstack([pair["tables"][n][:, picks[n]] for n in (0, 1)]), axis=1),
    }
