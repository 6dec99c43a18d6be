"""Takes out of a finished moment what only a few examples have put in."""

from __future__ import annotations

import math

import numpy as np
import scipy.linalg

from gpm_tf.privacy.limits import MIN_EXAMPLES, MIN_HOLDERS
from gpm_tf.subspace import Moment
from gpm_tf.subspace.moments import inner
from gpm_tf.subspace.spectra import spectrum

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
