"""Describes rows of numbers by a few Gaussians, in none of which one example can be made out."""

from __future__ import annotations

import dataclasses
import warnings

import numpy as np
import scipy.cluster.vq
import scipy.special

from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.stand_ins import apportion, interleave
from gpm_tf.core.privacy.limits import MIN_EXAMPLES, MIN_HOLDERS
from gpm_tf.core.privacy.screening import column_units, find_unexposed
from gpm_tf.core.subspace.spectra import find_directions


@dataclasses.dataclass(frozen=True)
class Columns:
    """Which columns of a row are not plain real numbers.

    Attributes:
        discrete: The indices of those in which only values that were seen may be drawn.
        choices: Each run of columns of which exactly one is 1. A run of one column is 0 or 1.
        lengths: The indices of those that hold the length of a padded series.
    """

    discrete: np.ndarray
    choices: list[slice]
    lengths: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Gaussian:
    """The moments of a group of rows of d numbers.

    Attributes:
        mean: `[d]`.
        directions: `[rank, d]`, each as long as the deviation along it.
        margins: `[3, d]`: the deviation that the directions leave, and the least and the greatest
            value to draw.
        table: `[discrete columns, steps]`, evenly spaced quantiles.
        gaps: The share of each column's values that are missing.
    """

    mean: np.ndarray
    directions: np.ndarray
    margins: np.ndarray
    table: np.ndarray
    gaps: np.ndarray | float = 0.0

    def draw(self, count: int, columns: Columns, rng: np.random.Generator) -> np.ndarray:
        """Returns `count` rows. Categories keep their correlations, through a Gaussian copula."""
        residual, low, high = self.margins
        change = draw_along(self.directions, count, rng)
        change += residual * rng.standard_normal(change.shape, np.float32)
        rows = np.clip(self.mean + change, low, high)
        # A discrete column takes the quantile of its table at which the Gaussian draw lies.
        deviations = np.sqrt(np.square(self.directions).sum(axis=0) + residual**2)
        z_scores = change[:, columns.discrete] / np.maximum(deviations[columns.discrete], 1e-30)
        steps = self.table.shape[1]
        levels = np.minimum((scipy.special.ndtr(z_scores) * steps).astype(int), steps - 1)
        rows[:, columns.discrete] = self.table[np.arange(len(self.table)), levels]
        for run in columns.choices:
            rows[:, run] = _choose(self.mean[run], change[:, run], high[run])
        if np.any(self.gaps):
            rows[rng.random(rows.shape) < self.gaps] = np.nan
        return rows


@dataclasses.dataclass(frozen=True)
class Mixture:
    """Gaussians, and the share of the draws that each gives."""

    gaussians: list[Gaussian]
    shares: list[float]
    columns: Columns

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Returns rows in an order in which any first part has each Gaussian's share."""
        counts = apportion(self.shares, count, rng)
        pairs = zip(self.gaussians, counts, strict=True)
        rows = np.concatenate([gaussian.draw(size, self.columns, rng) for gaussian, size in pairs])
        return rows[interleave(counts, counts)]

    @property
    def missed(self) -> float:
        """The share of the groups' variance that their directions leave to independent noise."""
        explained = [_sum_squares(gaussian.directions) for gaussian in self.gaussians]
        residual = [_sum_squares(gaussian.margins[0]) for gaussian in self.gaussians]
        total = np.dot(self.shares, np.add(explained, residual))
        return float(np.dot(self.shares, residual) / (total or 1))


def _sum_squares(array: np.ndarray) -> float:
    return np.square(array, dtype=np.float64).sum()


def draw_along(directions: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` Gaussian rows of mean 0, whose deviations are the `directions`."""
    return rng.standard_normal((count, len(directions)), np.float32) @ directions


def _choose(shares: np.ndarray, change: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Turns Gaussian draws for columns of 0 and 1 into such columns, which keep their correlations.

    Of several columns exactly one is on: that which lies furthest in the tail that its share gives.
    """
    spread = np.sqrt(np.maximum(shares * (1 - shares), 1e-12))
    tails = scipy.special.ndtr(-change / spread)
    if len(shares) == 1:
        return tails < shares
    # In a race of exponential waiting times, each column wins in proportion to its rate.
    waits = np.where(high > 0, -np.log1p(-0.999999 * tails) / np.maximum(shares, 1e-12), np.inf)
    return waits.argmin(axis=1)[:, None] == np.arange(len(shares))


def fit(
    rows: np.ndarray,
    gaps: np.ndarray,
    columns: Columns,
    strata: list[tuple[np.ndarray, float]],
    rng: np.random.Generator,
) -> Mixture:
    """Splits each stratum of the rows by k-means, and takes the moments of each group.

    Args:
        rows: `[n, d]`, all finite.
        gaps: True where a value was missing.
        columns: Those of the rows.
        strata: The indices of at least `MIN_EXAMPLES` rows each, and their share of the draws.
        rng: For k-means.
    """
    usable = rows[np.concatenate([indices for indices, _ in strata])]
    unit = column_units(usable.var(axis=0))
    # A length counts as much as all other columns, so that a group's series are of like length.
    unit[list(columns.lengths)] /= len(unit) ** 0.5
    usual = np.median(usable[:: max(1, len(usable) // MIN_EXAMPLES)], axis=0)
    # A column in which only a few rows differ would give those away, so it becomes constant.
    is_rare = (usable != usual).sum(axis=0) < MIN_HOLDERS
    size = max(objective.TUNING.group_examples, len(usable) // objective.TUNING.most_groups)
    gaussians = []
    shares = []
    for indices, share in strata:
        for group in cluster(rows[indices] / unit, size, rng):
            shares.append(share * len(group) / len(indices))
            members = indices[group]
            members = members[find_unexposed(rows[members])]
            values = np.where(is_rare, usual, rows[members])
            table = np.sort(values[:, columns.discrete], axis=0).T
            moments = estimate_moments(values, unit, rng, objective.TUNING.group_rank)
            gaussians.append(Gaussian(*moments, table, gaps[members].mean(0)))
    return Mixture(gaussians, shares, columns)


def cluster(rows: np.ndarray, size: int, rng: np.random.Generator) -> list[np.ndarray]:
    """Splits rows by k-means into groups of about `size`. One that is too small is shared out."""
    rows = rows - rows.mean(axis=0)
    axes = find_directions(rows, 2 * objective.TUNING.group_rank, rng)
    points = rows @ (axes / np.maximum(np.linalg.norm(axes, axis=1, keepdims=True), 1e-30)).T
    starts = rng.choice(points, max(1, len(rows) // size), replace=False)
    with warnings.catch_warnings(action="ignore"):  # It warns of an empty group.
        centres, _ = scipy.cluster.vq.kmeans2(points, starts, 20, minit="matrix")
    while True:
        labels, _ = scipy.cluster.vq.vq(points, centres)
        sizes = np.bincount(labels, minlength=len(centres))
        if sizes.min() >= MIN_EXAMPLES or len(centres) == 1:
            return [np.flatnonzero(labels == group) for group in range(len(centres))]
        centres = np.delete(centres, sizes.argmin(), axis=0)


def estimate_moments(
    rows: np.ndarray, unit: np.ndarray, rng: np.random.Generator, max_rank: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns a group's mean, directions and margins, as a `Gaussian` has them.

    An outlier would be a direction by itself. So each column is winsorized first, and the longest
    rows are shortened. There are at least `MIN_HOLDERS` examples for each direction.
    """
    trimmed = max(2, len(rows) // 200)
    low, high = np.partition(rows, (trimmed, -1 - trimmed), axis=0)[[trimmed, -1 - trimmed]]
    rows = np.clip(rows, low, high)
    mean = rows.mean(axis=0, dtype=np.float64).astype(np.float32)
    rows = (rows - mean) / unit
    lengths = np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)
    rows *= np.minimum(1, np.quantile(lengths, 0.95) / lengths) / len(rows) ** 0.5
    directions = find_directions(rows, min(max_rank, len(rows) // MIN_HOLDERS), rng)
    residual_variance = np.square(rows).sum(axis=0) - np.square(directions).sum(axis=0)
    residual = np.sqrt(np.maximum(residual_variance, 0))
    return mean, directions * unit, np.stack([residual * unit, low, high])
