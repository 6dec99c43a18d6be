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
# In a window's size, a string or an axis of unknown length counts as this many numbers.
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
            if not self._lookups and not _find_inputs_with_positions(batch):
                yield batch, marks
                continue
            if numbers >= WINDOW_NUMBERS:
                yield from self._sift_window(window)
                window = []
                numbers = 0
            window.append((batch, marks.copy()))
            numbers += sum(map(_count_numbers, tree.flatten(batch)))
        yield from self._sift_window(window)

    def _sift_window(self, window: list[Marked]) -> list[Marked]:
        if any(marks.any() for _, marks in window):
            if self._lookups:
                self._count_tokens(window)
            window = self._conceal_positions(window)
        return window

    def _count_tokens(self, window: list[Marked]) -> None:
        """Unmarks near copies among texts, and counts each token's holders among the others."""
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
            holdings[vocabulary] = vocabulary.make_holdings(owners, flat, count)
        if holdings:
            copies = bags.mark_near_copies(list(holdings.values()))
            _unmark(window, copies)
            for vocabulary, held in holdings.items():
                vocabulary.count_holders(held[~copies])

    def _conceal_positions(self, window: list[Marked]) -> list[Marked]:
        """Unmarks near copies and outliers among series or images, and scatters rare channels."""
        inputs = _find_inputs_with_positions(window[0][0])
        if any(_find_inputs_with_positions(batch) != inputs for batch, _ in window) or not inputs:
            return window
        _unmark(
            window, positions.mark_near_copies([_gather_marked(window, index) for index in inputs])
        )
        for index in inputs:
            outliers = positions.mark_outliers(_gather_marked(window, index))
            self.left_out += int(outliers.sum())
            _unmark(window, outliers)
        for index in inputs:
            batches = _gather_marked(window, index)
            channels = positions.find_rare_channels(batches)
            if len(channels):
                scattered = positions.scatter(batches, channels, self._rng)
                window = [
                    (_put_back(batch, index, marks, examples), marks)
                    for (batch, marks), examples in zip(window, scattered, strict=True)
                ]
        return window


def _find_inputs_with_positions(batch: Any) -> dict[int, int]:
    """Returns the channels of each input that has real vectors at many positions, by its index."""
    if not has_rows(batch):
        return {}
    return {
        index: leaf.shape[-1]
        for index, leaf in enumerate(tree.flatten(batch))
        if backend.is_dense(leaf) and "float" in str(leaf.dtype)
        if len(leaf.shape) > 2 and all(leaf.shape)
    }


def _count_numbers(leaf: Any) -> int:
    size = math.prod(length or TEXT_NUMBERS for length in getattr(leaf, "shape", ()))
    if "string" in str(getattr(leaf, "dtype", "")):
        return size * TEXT_NUMBERS
    return size


def _gather_marked(window: list[Marked], index: int) -> positions.Batches:
    """Returns one input of the marked examples, with all positions along one axis."""
    batches = []
    for batch, marks in window:
        array = backend.to_numpy(tree.flatten(batch)[index])
        array = array.astype(np.promote_types(array.dtype, np.float32), copy=False)
        array = array.reshape(len(array), -1, array.shape[-1])
        if not marks.all():
            array = array[marks]
        batches.append(array)
    return batches


def _put_back(batch: Any, index: int, marks: np.ndarray, examples: np.ndarray) -> Any:
    """Returns the batch with `examples` in place of the marked ones, in its input `index`."""
    leaves = tree.flatten(batch)
    array = backend.to_numpy(leaves[index]).copy()
    array[marks] = examples.reshape(len(examples), *array.shape[1:])
    leaves[index] = backend.shaped_like(leaves[index], array)
    return tree.pack_sequence_as(batch, leaves)


def _unmark(window: list[Marked], dropped: np.ndarray) -> None:
    """Unmarks examples in place. `dropped` has an entry for each one that is still marked."""
    start = 0
    for _, marks in window:
        count = int(marks.sum())
        marks[marks.copy()] = ~dropped[start : start + count]
        start += count
