"""Judges examples among many others, before a recording runs the model on them."""

from __future__ import annotations

import collections
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
from keras import tree

from gpm_tf.core.backend import backend
from gpm_tf.core.privacy import bags, positions
from gpm_tf.core.privacy.copies import Marked, has_rows
from gpm_tf.core.recording.lookups import Lookups

# A window holds batches of about this many numbers, which are judged together.
WINDOW_NUMBERS = 2**22
# A text counts as so many numbers.
TEXT_NUMBERS = 64


class Sieve:
    """Unmarks outliers and near copies, scatters rare channels, and counts who has each token.

    Args:
        lookups: Those of the model, with their hooks in place.
        run: Runs the model on a batch, and changes nothing.
        seed: For the scattering.

    Attributes:
        left_out: How many examples it has unmarked for standing alone.
    """

    def __init__(self, lookups: Lookups, run: Callable[[Any], Any], seed: int) -> None:
        self.left_out = 0
        self._lookups = lookups
        self._run = run
        self._rng = np.random.default_rng(seed)

    def sift(self, source: Iterable[Marked]) -> Iterator[Marked]:
        """Yields the batches again, a window at a time."""
        window: list[Marked] = []
        numbers = 0
        for batch, marks in source:
            if not self._lookups and not _inputs_with_positions(batch):
                yield batch, marks
                continue
            if numbers >= WINDOW_NUMBERS:
                yield from self._sifted(window)
                window = []
                numbers = 0
            window.append((batch, marks.copy()))
            numbers += sum(map(_size, tree.flatten(batch)))
        yield from self._sifted(window)

    def _sifted(self, window: list[Marked]) -> list[Marked]:
        if any(marks.any() for _, marks in window):
            if self._lookups:
                self._count_tokens(window)
            window = self._with_positions_concealed(window)
        return window

    def _count_tokens(self, window: list[Marked]) -> None:
        examples = collections.defaultdict(list)
        ids = collections.defaultdict(list)
        count = 0
        for batch, marks in window:
            numbers = count + np.cumsum(marks) - 1  # Among the marked examples.
            for lookup in self._lookups.read(batch, len(marks), self._run):
                is_marked = marks[lookup.examples]
                examples[lookup.vocabulary].append(numbers[lookup.examples[is_marked]])
                ids[lookup.vocabulary].append(lookup.ids[is_marked])
            count += int(marks.sum())
        holdings = {}
        for vocabulary in ids:
            flat = np.concatenate(ids[vocabulary])
            vocabulary.uses += np.bincount(flat, minlength=len(vocabulary.uses))
            owners = np.concatenate(examples[vocabulary])
            holdings[vocabulary] = vocabulary.holdings(owners, flat, count)
        if holdings:
            copies = bags.near_copies(list(holdings.values()))
            _unmark(window, copies)
            for vocabulary, held in holdings.items():
                vocabulary.count_holders(held[~copies])

    def _with_positions_concealed(self, window: list[Marked]) -> list[Marked]:
        inputs = _inputs_with_positions(window[0][0])
        if any(_inputs_with_positions(batch) != inputs for batch, _ in window) or not inputs:
            return window
        _unmark(window, positions.near_copies([_marked(window, index) for index in inputs]))
        for index in inputs:
            outliers = positions.outliers(_marked(window, index))
            self.left_out += int(outliers.sum())
            _unmark(window, outliers)
        for index in inputs:
            batches = _marked(window, index)
            if len(channels := positions.rare_channels(batches)):
                scattered = positions.scattered(batches, channels, self._rng)
                window = [
                    (_with_examples(batch, index, marks, examples), marks)
                    for (batch, marks), examples in zip(window, scattered, strict=True)
                ]
        return window


def _inputs_with_positions(batch: Any) -> dict[int, int]:
    """Returns the channels of each input that has real vectors at many positions, by its index."""
    leaves = tree.flatten(batch) if has_rows(batch) else []
    return {
        index: leaf.shape[-1]
        for index, leaf in enumerate(leaves)
        if backend.is_dense(leaf) and "float" in str(leaf.dtype)
        if len(leaf.shape) > 2 and all(leaf.shape)
    }


def _size(leaf: Any) -> int:
    size = math.prod(length or TEXT_NUMBERS for length in getattr(leaf, "shape", ()))
    return size * TEXT_NUMBERS if "string" in str(getattr(leaf, "dtype", "")) else size


def _marked(window: list[Marked], index: int) -> positions.Batches:
    """Returns one input of the marked examples, with all positions along one axis."""
    batches = []
    for batch, marks in window:
        array = backend.to_numpy(tree.flatten(batch)[index])
        array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
        array = array.reshape(len(array), -1, array.shape[-1])
        batches.append(array if marks.all() else array[marks])
    return batches


def _with_examples(batch: Any, index: int, marks: np.ndarray, examples: np.ndarray) -> Any:
    """Undoes `_marked`, for one batch."""
    leaves = tree.flatten(batch)
    array = backend.to_numpy(leaves[index]).copy()
    array[marks] = examples.reshape(len(examples), *array.shape[1:])
    leaves[index] = backend.shaped_like(leaves[index], array)
    return tree.pack_sequence_as(batch, leaves)


def _unmark(window: list[Marked], dropped: np.ndarray) -> None:
    """Takes their marks from some of the marked examples."""
    start = 0
    for _, marks in window:
        count = int(marks.sum())
        marks[marks.copy()] = ~dropped[start : start + count]
        start += count
