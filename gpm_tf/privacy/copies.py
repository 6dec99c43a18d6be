"""Counts each example once, however often it comes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from keras import tree

from gpm_tf.backend import backend

# The hashes of this many examples are kept, in about 70 MB. Later ones are only compared to them.
MAX_REMEMBERED = 2**20


class Distinct:
    """The batches of `source` without the examples that came before.

    What is left of a batch waits for the next one, so that batches keep their size: JAX compiles
    each operation again for a new shape. Sparse and ragged batches are passed on as they are.

    Args:
        source: The batches.
        share: The chance that a new example is passed on.
        seed: For that chance.

    Attributes:
        dropped: How many examples have not been passed on.
    """

    def __init__(self, source: Iterable[Any], share: float = 1.0, seed: int = 0) -> None:
        self._source, self._seen, self.dropped = source, set[int](), 0
        self._share, self._rng = share, np.random.default_rng(seed)

    def count(self) -> int:
        """Reads all of the source, and returns the number of its distinct examples."""
        return sum(int(self._new(_arrays(batch)).sum()) for batch in self._source)

    def __iter__(self) -> Iterator[Any]:
        waiting: list[np.ndarray] = []
        last = None
        for batch in self._source:
            arrays = _arrays(batch)
            if waiting and _shapes(waiting) != _shapes(arrays):
                yield _packed(last, waiting)
                waiting = []
            new = self._new(arrays)
            new &= self._rng.random(len(new)) < self._share
            self.dropped += int((~new).sum())
            if new.all() and not waiting:
                yield batch
                continue
            last, size, arrays = batch, len(new), [array[new] for array in arrays]
            if waiting:
                arrays = [np.concatenate(pair) for pair in zip(waiting, arrays, strict=True)]
            if len(arrays[0]) >= size:
                yield _packed(batch, [array[:size] for array in arrays])
                arrays = [array[size:] for array in arrays]
            waiting = arrays if len(arrays[0]) else []
        if waiting:
            yield _packed(last, waiting)

    def _new(self, arrays: list[np.ndarray]) -> np.ndarray:
        """Marks the examples that have not been seen yet."""
        new = []
        for example in zip(*arrays, strict=True):
            key = hash(tuple(map(_content, example)))
            new.append(key not in self._seen)
            if len(self._seen) < MAX_REMEMBERED:
                self._seen.add(key)
        return np.array(new, bool)


def _content(value: Any) -> bytes | str:
    array = np.asarray(value)
    return repr(array.tolist()) if array.dtype.kind in "OSUT" else array.tobytes()


def _arrays(batch: Any) -> list[np.ndarray]:
    """Returns a batch's tensors in NumPy, or none unless each has a row for every example."""
    leaves = tree.flatten(batch)
    if not all(map(backend.is_dense, leaves)) or len({leaf.shape[0] for leaf in leaves}) > 1:
        return []
    return [leaf if isinstance(leaf, np.ndarray) else backend.to_numpy(leaf) for leaf in leaves]


def _shapes(arrays: list[np.ndarray]) -> list[tuple[int, ...]]:
    return [array.shape[1:] for array in arrays]


def _packed(like: Any, arrays: list[np.ndarray]) -> Any:
    return tree.pack_sequence_as(like, list(map(backend.to_tensor, arrays)))
