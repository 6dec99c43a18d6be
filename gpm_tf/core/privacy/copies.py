"""Counts each example once, however often it comes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from keras import tree

from gpm_tf.core.backend import backend

# The hashes of this many examples are kept, in about 70 MB. Later ones are only compared to them.
MAX_REMEMBERED = 2**20

# A batch, and True for each of its examples that is to be recorded.
Marked = tuple[Any, np.ndarray]


class Distinct:
    """The batches of `source`, each with a mark on the examples that have not come before.

    Args:
        source: The batches.
        share: The chance that a new example is marked.
        seed: For that chance.

    Attributes:
        examples: How many have been read, with their copies.
    """

    def __init__(self, source: Iterable[Any], share: float = 1.0, seed: int = 0) -> None:
        self.examples = 0
        self._source = source
        self._seen: set[int] = set()
        self._share = share
        self._rng = np.random.default_rng(seed)

    def count(self) -> int:
        """Reads all of the source, and returns the number of marked examples."""
        return sum(int(marks.sum()) for _, marks in self)

    def __iter__(self) -> Iterator[Marked]:
        for batch in self._source:
            marks = self._mark_new(batch)
            marks &= self._rng.random(len(marks)) < self._share
            self.examples += len(marks)
            yield batch, marks

    def _mark_new(self, batch: Any) -> np.ndarray:
        leaves = tree.flatten(batch)
        if not has_rows(batch):
            return np.ones(leaves[0].shape[0], bool)
        new = []
        for example in zip(*map(backend.examples_of, leaves), strict=True):
            key = hash(tuple(map(_to_hashable, example)))
            new.append(key not in self._seen)
            if len(self._seen) < MAX_REMEMBERED:
                self._seen.add(key)
        return np.array(new, bool)


def has_rows(batch: Any) -> bool:
    """Whether each of a batch's tensors has a row for every example."""
    shapes: list[Any] = [getattr(leaf, "shape", ()) for leaf in tree.flatten(batch)]
    return all(map(len, shapes)) and len({shape[0] for shape in shapes}) == 1


def _to_hashable(value: Any) -> bytes | str:
    array = np.asarray(value)
    if array.dtype.kind in "OSUT":  # The bytes of objects and strings may be pointers or padding.
        return repr(array.tolist())
    return array.tobytes()


def keep_marked(source: Iterable[Marked], whole: bool = False) -> Iterator[Any]:
    """Yields batches of the marked examples alone.

    What is left of a batch waits for the next one, so that batches keep their size: JAX compiles
    each operation again for a new shape. Sparse and ragged batches only get shorter.

    Args:
        source: The batches with their marks.
        whole: Whether the last batch must be as large as the others. It then repeats examples.
    """
    queue = _Queue(whole)
    for batch, marks in source:
        if not queue.fits(batch):
            yield from queue.flush()
        if not has_rows(batch) or (marks.all() and queue.is_empty):
            queue.note_passed(batch)
            yield batch
        elif all(map(backend.is_dense, tree.flatten(batch))):
            yield from queue.add(batch, marks)
        elif marks.any():
            yield tree.map_structure(lambda leaf, marks=marks: backend.select(leaf, marks), batch)
    yield from queue.flush()


class _Queue:
    """Examples of one shape that wait for a batch."""

    def __init__(self, whole: bool) -> None:
        self._whole = whole
        self._waiting: list[np.ndarray] = []
        self._last_added: Any = None
        self._last_passed: Any = None

    @property
    def is_empty(self) -> bool:
        return not self._waiting or not len(self._waiting[0])

    def fits(self, batch: Any) -> bool:
        return self.is_empty or _example_shapes(batch) == _example_shapes(self._last_added)

    def note_passed(self, batch: Any) -> None:
        self._last_passed = batch

    def add(self, batch: Any, marks: np.ndarray) -> Iterator[Any]:
        """Takes the marked examples, and yields a batch if there are now enough."""
        arrays = [array[marks] for array in _to_arrays(batch)]
        if not self.is_empty:
            arrays = _concatenate(self._waiting, arrays)
        self._last_added = batch
        self._waiting = arrays
        if len(arrays[0]) >= len(marks):
            self._waiting = [array[len(marks) :] for array in arrays]
            self._last_passed = self._pack([array[: len(marks)] for array in arrays])
            yield self._last_passed

    def flush(self) -> Iterator[Any]:
        """Yields those that still wait. A whole batch is filled up from the one before it."""
        if self.is_empty:
            return
        arrays = self._waiting
        if self._whole:
            if self._last_passed is not None and _example_shapes(
                self._last_passed
            ) == _example_shapes(self._last_added):
                arrays = _concatenate(arrays, _to_arrays(self._last_passed))
            rows = np.arange(tree.flatten(self._last_added)[0].shape[0]) % len(arrays[0])
            arrays = [array[rows] for array in arrays]
        self._waiting = []
        yield self._pack(arrays)

    def _pack(self, arrays: list[np.ndarray]) -> Any:
        return tree.pack_sequence_as(self._last_added, list(map(backend.to_tensor, arrays)))


def _to_arrays(batch: Any) -> list[np.ndarray]:
    return [backend.examples_of(leaf) for leaf in tree.flatten(batch)]


def _concatenate(first: list[np.ndarray], second: list[np.ndarray]) -> list[np.ndarray]:
    return [np.concatenate(pair) for pair in zip(first, second, strict=True)]


def _example_shapes(batch: Any) -> list[tuple[int, ...]]:
    return [tuple(getattr(leaf, "shape", ()))[1:] for leaf in tree.flatten(batch)]
