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
# A moment that is held as rows gains one for each rare column, up to this many of the strongest.
MAX_AXES = 4096
# A variance or an eigenvalue below this share of its scale is float32 rounding.
ROUNDING = 1e-7


def sum_powers(rows: np.ndarray) -> np.ndarray:
    """Returns the sums of the powers 0 to 4 of rows `[groups, n, d]`, as `[5, groups, d]`."""
    count = rows.shape[1]
    ones = np.ones(count, rows.dtype)
    with np.errstate(over="ignore", invalid="ignore"):
        centre = ones @ rows / max(1, count)  # About their mean, float32 is precise enough.
        first = rows - centre[:, None]
        second = first * first
        higher = [np.einsum("gnd,gnd->gd", second, power) for power in (first, second)]
        sums = [np.full(centre.shape, count), ones @ first, ones @ second, *higher]
        return _shift(np.array(sums, np.float64), centre.astype(np.float64))


def _shift(sums: np.ndarray, shift: np.ndarray) -> np.ndarray:
    """Turns the power sums of x into those of x + shift, by the binomial theorem."""
    return np.array(
        [sum(math.comb(p, k) * sums[k] * shift ** (p - k) for k in range(p + 1)) for p in range(5)]
    )


def mark_rare_columns(sums: np.ndarray) -> np.ndarray:
    """Marks the columns in which only a few rows differ from the others, given `sum_powers`.

    For deviations z from the mean, (Σ z²)² / Σ z⁴ counts those rows, whatever the column's scale
    and offset.
    """
    count = sums[0]
    with np.errstate(all="ignore"):
        _, _, second, _, fourth = _shift(sums, -sums[1] / np.maximum(count, 1))
        varies = (second > ROUNDING * sums[2]) & (fourth > 0) & np.isfinite(fourth)
        holders = np.where(varies, second**2 / fourth, 0)
    return varies & are_rare(holders, count)


def _even_out_counts(sums: np.ndarray, rare: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns each column's mean and variance, were it used as often as the mean rare column.

    A column is taken to have a usual value, and another in a few rows. Its first three moments
    tell both values and their shares, and only the shares change.
    """
    count = np.maximum(sums[0], 1)
    mean = sums[1] / count
    with np.errstate(all="ignore"):
        _, _, variance, third, _ = _shift(sums, -mean) / count
        skew = third / variance
        jump = np.copysign(np.sqrt(skew**2 + 4 * variance), skew)
        share = (1 - skew / jump) / 2
    even_share = share[rare].mean()
    even_mean = mean + (even_share - share) * jump
    even_variance = even_share * (1 - even_share) * jump**2
    return np.where(rare, even_mean, mean), np.where(rare, even_variance, variance)


def conceal(moment: Moment, total: np.ndarray, count: float, sums: np.ndarray) -> Moment:
    """Returns the moment as it may be kept. That of ordinary, plentiful data stays as it is.

    A rare column keeps its protection, but counts as independent of all others, and as used no
    more often than other rare ones. Of under `MIN_HOLDERS` rows, only the diagonal is kept.

    Args:
        moment: XᵀX.
        total: The sum of X's rows, `[groups, d]`.
        count: Their number.
        sums: What `sum_powers` gives for them, which may lack the bias's column.
    """
    bias = [(0, 0), (0, moment.dim - sums.shape[2])]
    rare = mark_rare_columns(sums)
    common = moment
    diagonal = np.zeros(total.shape)
    if count < MIN_HOLDERS:
        common = _decouple(moment, 0 * total, np.ones(total.shape, bool), 0 * total)
        diagonal = moment.diagonal()
    elif rare.any():
        means, variances = (np.pad(part, bias) for part in _even_out_counts(sums, rare))
        rare = np.pad(rare, bias)
        means = np.where(rare, means, total / count)
        common = _decouple(moment, means * count**0.5, rare, total / count**0.5)
        diagonal = np.where(rare, variances * count, 0)
    if count < moment.dim:
        common = _drop_weakest(common, count)
    if diagonal.any():
        return _add_diagonal(common, diagonal)
    return common


def _decouple(moment: Moment, mean: np.ndarray, rare: np.ndarray, true_mean: np.ndarray) -> Moment:
    """Sets the rare columns to their `mean`. Both means are scaled so that a square is a sum."""
    values = moment.values.copy()
    if moment.form == "gram":
        touched = rare[:, :, None] | rare[:, None, :]
        np.copyto(values, mean[:, :, None] * mean[:, None, :], "same_kind", touched)
        return Moment("gram", values, moment.lost)
    for rows, wanted, centre, columns in zip(values, mean, true_mean, rare, strict=True):
        # The rows may be combinations of the examples, so find the one that is their mean.
        transposed = rows.T[None]
        products = inner(transposed, transposed)[0]
        products += np.eye(len(rows)) * (1e-12 * np.trace(products) + 1e-30)
        weights = scipy.linalg.cho_solve(scipy.linalg.cho_factor(products), rows @ centre)
        rows[:, columns] = np.outer(weights, wanted[columns])
    return Moment("rows", values, moment.lost)


def _drop_weakest(moment: Moment, count: float) -> Moment:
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


def _add_diagonal(moment: Moment, diagonal: np.ndarray) -> Moment:
    """Adds `diagonal` to the moment. One that is held as rows gains a row per entry, if few."""
    groups, count, dim = moment.values.shape
    used = np.flatnonzero(diagonal.any(axis=0))
    used = used[np.argsort(-diagonal[:, used].sum(axis=0), kind="stable")]
    if moment.form == "rows" and count + min(len(used), MAX_AXES) <= dim:
        rest = used[MAX_AXES:]
        used = used[:MAX_AXES]
        axes = np.zeros((groups, len(used), dim), moment.values.dtype)
        axes[:, np.arange(len(used)), used] = np.sqrt(diagonal[:, used])
        lost = moment.lost + diagonal[:, rest].sum(axis=1)
        return Moment("rows", np.concatenate([moment.values, axes], axis=1), lost)
    values = moment.expanded().values.copy()
    values[:, used, used] += diagonal[:, used]
    return Moment("gram", values, moment.lost)
