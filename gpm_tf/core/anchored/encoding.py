"""Turns examples into rows of real numbers that Gaussians can describe, and draws back again."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable

import numpy as np

from gpm_tf.core.anchored.gaussians import Columns
from gpm_tf.core.anchored.stand_ins import Arrays, Leaf, Place, flatten
from gpm_tf.core.privacy.limits import MIN_HOLDERS

# Float32 holds every whole number up to this one.
MAX_EXACT = 2**24

# Returns the whole-number columns `[n, d]` of one tensor, without any value that few examples have.
Conceal = Callable[[np.ndarray], np.ndarray]


class Encoding:
    """A sample of examples as flat rows in float32.

    Args:
        place: That of the examples.
        arrays: The examples.
        conceal: Is applied to categories.
        has_ids: Whether the model looks ids up, so that any whole number may be one.

    Attributes:
        rows: The examples, with a column's median for what is not finite.
        gaps: True for each NaN in a column that has many.
        columns: What kinds of values they hold.
        is_smooth: Whether they are all real numbers, which a gradient may move.
    """

    def __init__(self, place: Place, arrays: Arrays, conceal: Conceal, has_ids: bool) -> None:
        self._place = place
        self._tensors = [_EncodedTensor(array, conceal, has_ids) for array in arrays]
        self.rows = np.hstack([tensor.rows for tensor in self._tensors])
        self.gaps = np.hstack([tensor.gaps for tensor in self._tensors])
        self._starts = np.cumsum([0, *(tensor.rows.shape[1] for tensor in self._tensors)])
        choices = []
        lengths = []
        for start, tensor in zip(self._starts, self._tensors, strict=False):
            choices += [slice(start + run.start, start + run.stop) for run in tensor.choices]
            if tensor.has_lengths:
                lengths.append(start + tensor.rows.shape[1] - 1)
        is_discrete = np.concatenate([tensor.is_discrete for tensor in self._tensors])
        self.columns = Columns(np.flatnonzero(is_discrete), choices, tuple(lengths))
        are_real = all("float" in leaf.dtype for leaf in place.leaves)
        self.is_smooth = are_real and not is_discrete.any() and not self.gaps.any()

    def decode(self, rows: np.ndarray) -> Arrays:
        """Turns flat rows, real or drawn, back into examples."""
        parts = np.split(rows, self._starts[1:-1], axis=1)
        triples = zip(self._tensors, parts, self._place.leaves, strict=True)
        return tuple(as_leaf(tensor.decode(part), leaf) for tensor, part, leaf in triples)


class _EncodedTensor:
    """One tensor of the examples. A padded series gains a last column, which holds its length."""

    def __init__(self, array: np.ndarray, conceal: Conceal, has_ids: bool) -> None:
        self._shape = array.shape[1:]
        self._padding = _find_padding(array)
        values = flatten([array])
        self.has_lengths = self._padding is not None and array.ndim > 2
        if self._padding is not None and self.has_lengths:
            values = _append_lengths(array, self._padding)
        self.gaps = np.isnan(values)
        self.gaps &= self.gaps.sum(axis=0) >= MIN_HOLDERS
        values = _impute(values)
        is_whole = (values == np.round(values)).all(axis=0) & values.any(axis=0)
        # The whole numbers of a float image or series are measurements, and not categories.
        self.is_discrete = is_whole & (array.ndim <= 2 or array.dtype.kind == "i")
        if self._padding is not None:
            self.is_discrete[-1] = True
        concealed = self.is_discrete | (is_whole & has_ids)
        if concealed.any():
            values[:, concealed] = conceal(values[:, concealed])
        self.choices = _find_one_hot_runs(values) if array.ndim == 2 else []
        # Ids that float32 would round are replaced by their ranks, shifted so that 0 stays 0.
        self._ids = None
        if values.dtype.kind == "i" and np.abs(values).max() > MAX_EXACT:
            self._ids = np.union1d(values, [0])
            values = np.searchsorted(self._ids, values) - np.searchsorted(self._ids, 0)
        self.rows = values.astype(np.float32, copy=False)

    def decode(self, rows: np.ndarray) -> np.ndarray:
        if self._ids is not None:
            rows = self._ids[np.round(rows).astype(int) + np.searchsorted(self._ids, 0)]
        array = rows[:, : np.prod(self._shape, dtype=int)].reshape(len(rows), *self._shape)
        if self._padding is None:
            return array
        if array.ndim > 2:
            array = array.copy()
            array[np.arange(self._shape[0]) >= rows[:, -1:]] = self._padding
        return padding_last(array, self._padding)


def as_leaf(array: np.ndarray, leaf: Leaf) -> np.ndarray:
    """Rounds draws for a tensor whose type has only whole numbers."""
    if "float" not in leaf.dtype:
        array = np.round(array)
    return array.astype(leaf.storage, copy=False)


def _is_padding(array: np.ndarray, value: float) -> np.ndarray:
    """Marks the steps `[n, steps]` that have nothing but `value`."""
    return (array == value).reshape(*array.shape[:2], -1).all(axis=2)


def _find_padding(array: np.ndarray) -> float | None:
    """Returns the value with which sequences of tokens or of vectors are padded, if any."""
    if array.ndim < 2 or array.shape[1] < 2:
        return None
    if array.ndim == 2 and (array != np.round(array)).any():
        return None
    candidates = [0]
    if array.ndim > 2:
        candidates.append(array.min())
    for value in candidates:
        padded = _is_padding(array, value)
        is_only_at_ends = (padded[:, 1:] >= padded[:, :-1]).all()
        if padded.any() and is_only_at_ends and not padded[:, 0].all():
            return value
    return None


def padding_last(array: np.ndarray, value: float) -> np.ndarray:
    """Moves each sequence's padding to its end, as a draw may have some in the middle."""
    order = np.argsort(_is_padding(array, value), axis=1, kind="stable")
    return array[np.arange(len(array))[:, None], order]


def _append_lengths(array: np.ndarray, padding: float) -> np.ndarray:
    """Fills a series' padding with its own first steps, and adds its length as a last column."""
    lengths = (~_is_padding(array, padding)).sum(axis=1, keepdims=True)
    steps = np.arange(array.shape[1]) % np.maximum(lengths, 1)
    return flatten([array[np.arange(len(array))[:, None], steps], lengths.astype(array.dtype)])


def _impute(values: np.ndarray) -> np.ndarray:
    """Puts a column's median for what is not finite in it."""
    is_finite = np.isfinite(values)
    if is_finite.all():
        return values
    with warnings.catch_warnings(action="ignore"):  # It warns of a column that has no number.
        usual = np.nanquantile(np.where(is_finite, values, np.nan), 0.5, axis=0, method="lower")
    return np.where(is_finite, values, np.nan_to_num(usual))


def _find_one_hot_runs(values: np.ndarray) -> list[slice]:
    """Finds the runs of columns of which each row has exactly one on."""
    is_binary = ((values == 0) | (values == 1)).all(axis=0)
    runs: list[slice] = []
    for start in np.flatnonzero(is_binary & values.any(axis=0)):
        if runs and start < runs[-1].stop:
            continue
        ones_per_row = np.zeros(len(values))
        for end in itertools.takewhile(is_binary.__getitem__, range(start, len(is_binary))):
            ones_per_row += values[:, end]
            if ones_per_row.max() > 1 or ones_per_row.all():
                break
        if end > start and (ones_per_row == 1).all():
            runs.append(slice(start, end + 1))
    return runs
