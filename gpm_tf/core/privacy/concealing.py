"""Takes out of a finished moment what only a few examples have put in."""

from __future__ import annotations

import math

import numpy as np
import scipy.linalg

from gpm_tf.core.privacy.limits import MIN_HOLDERS, are_rare
from gpm_tf.core.subspace import Moment
from gpm_tf.core.subspace.moments import inner
from gpm_tf.core.subspace.spectra import spectrum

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
    return varies & are_rare(users, count)


def with_even_counts(sums: np.ndarray, rare: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's mean and variance, were it used as often as the mean rare column.

    A column is taken to have a usual value, and another in a few rows. Its first three moments
    tell both values and their shares, and only the shares change.
    """
    count = np.maximum(sums[0], 1)
    mean = sums[1] / count
    with np.errstate(all="ignore"):
        _, _, variance, third, _ = _shifted(sums, -mean) / count
        skew = third / variance
        jump = np.copysign(np.sqrt(skew**2 + 4 * variance), skew)
        share = (1 - skew / jump) / 2
    even_share = share[rare].mean()
    even_mean = mean + (even_share - share) * jump
    even_variance = even_share * (1 - even_share) * jump**2
    return np.where(rare, even_mean, mean), np.where(rare, even_variance, variance)


def concealed(moment: Moment, total: np.ndarray, count: float, sums: np.ndarray) -> Moment:
    """Returns the moment as it may be kept. That of ordinary, plentiful data stays as it is.

    A rare column keeps its protection, but counts as independent of all others, and as used no
    more often than other rare ones. Of under `MIN_HOLDERS` rows, only the diagonal is kept.

    Args:
        moment: XᵀX.
        total: The sum of X's rows, `[groups, d]`.
        count: Their number.
        sums: Their `power_sums`, which may lack the bias's column.
    """
    bias = [(0, 0), (0, moment.dim - sums.shape[2])]
    rare = rare_columns(sums)
    common = moment
    diagonal = np.zeros(total.shape)
    if count < MIN_HOLDERS:
        common = _decoupled(moment, 0 * total, np.ones(total.shape, bool), 0 * total)
        diagonal = moment.diagonal()
    elif rare.any():
        means, variances = (np.pad(part, bias) for part in with_even_counts(sums, rare))
        rare = np.pad(rare, bias)
        means = np.where(rare, means, total / count)
        common = _decoupled(moment, means * count**0.5, rare, total / count**0.5)
        diagonal = np.where(rare, variances * count, 0)
    if count < moment.dim:
        common = _without_weakest(common, count)
    return _with_diagonal(common, diagonal) if diagonal.any() else common


def _decoupled(moment: Moment, mean: np.ndarray, rare: np.ndarray, true_mean: np.ndarray) -> Moment:
    """Sets the rare columns to their `mean`. Both means are scaled so that a square is a sum."""
    if moment.form == "gram":
        values, touched = moment.values.copy(), rare[:, :, None] | rare[:, None, :]
        np.copyto(values, mean[:, :, None] * mean[:, None, :], "same_kind", touched)
        return Moment("gram", values, moment.lost)
    values = moment.values.copy()
    for rows, wanted, centre, columns in zip(values, mean, true_mean, rare, strict=True):
        # The rows may be combinations of the examples, so find the one that is their mean.
        products = inner(both := rows.T[None], both)[0]
        products += np.eye(len(rows)) * (1e-12 * np.trace(products) + 1e-30)
        weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(products), rows @ centre)
        rows[:, columns] = np.outer(weights, wanted[columns])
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
