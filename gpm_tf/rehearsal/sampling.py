"""Samples a task's inputs where they enter the layers that train, and makes pools of them."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Workers
from gpm_tf.privacy import MIN_EXAMPLES
from gpm_tf.rehearsal import moments
from gpm_tf.rehearsal.pools import Layout, Leaf, Pool
from gpm_tf.rehearsal.stages import Chain

# Moments are taken from a random sample of at most this many examples, and this many numbers.
MAX_EXAMPLES, MAX_NUMBERS = 2**14, 2**25


class Sample:
    """A uniform sample of the examples in a stream of batches.

    Examples of varying length are padded with zeros to the longest.

    Args:
        model: What the batches are for.
        known: The layouts of earlier tasks' pools, by the id of their layer. A task whose examples
            fit into one is padded to it, so that the tasks share a buffer.
        keep: How many examples to keep as they are.
        texts: A language model's own samples, which it rehearses in place of drawn inputs.

    Attributes:
        entry: The layer where the sample is taken.
        obstacle: Why there are no moments, if there are none.
        count: The number of examples in the sample, once `pools` has been called.
    """

    def __init__(
        self, model: keras.Layer, known: Mapping[int, Layout], keep: int, texts: Any, seed: int
    ) -> None:
        self.chain, self.obstacle, self.count = Chain(model), "", 0
        self.entry = self.chain.entry(past_frozen=texts is None)
        self._start = self.chain.start(self.entry) or 0
        self._known = known.get(id(self.entry)) if texts is None else None
        self._keep, self._texts, self._rng = keep, texts, np.random.default_rng(seed)
        self._layout: Layout | None = None
        self._examples, self._seen = list[list[np.ndarray]](), 0

    def add(self, batch: Any, size: int) -> None:
        """Takes a batch of `size` examples, by reservoir sampling."""
        if self.obstacle or (self._texts is not None and not self._keep):
            return
        numbers = self._seen + np.arange(size)
        self._seen += len(numbers)
        room = len(self._examples) if len(self._examples) < numbers[0] else self._room()
        places = np.where(numbers < room, numbers, self._rng.integers(numbers + 1))
        arrays = self._entering(batch) if (places < room).any() else []
        for row in np.flatnonzero(places < room) if arrays else ():
            self._examples[places[row] : places[row] + 1] = [[one[row].copy() for one in arrays]]
        if len(self._examples) > self._room():  # Longer examples have come.
            kept = self._rng.permutation(len(self._examples))[: self._room()]
            self._examples = [self._examples[place] for place in kept]

    def _room(self) -> int:
        width = self._layout.width if self._layout else 1
        return max(self._keep, min(MAX_EXAMPLES, MAX_NUMBERS // width))

    def _entering(self, batch: Any) -> list[np.ndarray]:
        """Returns what enters the layers that train, and widens the layout to hold it."""
        with backend.in_step(), internals.stateless_scope({}):
            values = self.chain.entering(batch, self._start)
        flat = tree.flatten(values)
        if not all(backend.is_dense(one) and _is_numeric(one) for one in flat):
            return self._give_up(f"the inputs of '{self.entry.name}' are not all dense numbers")
        leaves = (Leaf(tuple(x.shape[1:]), keras.backend.standardize_dtype(x.dtype)) for x in flat)
        numbered = tree.pack_sequence_as(values, list(range(len(flat))))
        layout = Layout(tuple(leaves), json.loads(json.dumps(numbered)))
        earlier = self._layout or self._known
        if earlier and earlier.resembles(layout):
            layout = layout.holding(earlier)
        if layout.width > moments.MAX_WIDTH:
            return self._give_up(
                f"an example has over {moments.MAX_WIDTH:,} numbers at '{self.entry.name}'"
            )
        self._layout = layout
        return list(map(backend.to_numpy, flat))

    def _give_up(self, obstacle: str) -> list[np.ndarray]:
        self.obstacle, self._layout, self._examples = obstacle, None, []
        return []

    def pools(self, workers: Workers) -> list[Pool]:
        """Returns the pools of this task. With several workers, they are the first one's."""
        found, layout, rows = [], self._layout, np.zeros((0, 0), np.float32)
        if layout:
            rows = workers.from_chief(_rows(layout, self._examples))
            self.count = len(rows)
            shapes = (workers.from_chief(np.array(one.shape, np.int32)) for one in layout.leaves)
            layout = layout.with_shapes([shape.tolist() for shape in shapes])
        if layout and self._keep:
            found.append(_examples("kept", layout, self._rng.permutation(rows)[: self._keep]))
        if self._texts is not None and not found:
            texts = list(map(list, zip(*self._entering(self._texts), strict=True)))
            if self._layout:
                found.append(_examples("sampled", self._layout, _rows(self._layout, texts)))
        elif self._texts is None and layout:
            drawn = moments.fitted(layout, rows, np.random.default_rng(len(rows)))
            found += [drawn] if drawn else []
        if not found and not self.obstacle:
            self.obstacle = (
                f"moments of under {MIN_EXAMPLES} distinct examples would give them away"
            )
        return [
            pool.with_arrays(
                {k: workers.from_chief(a) for k, a in pool.arrays.items()}
                | {"shares": workers.from_chief(pool.shares / len(found))}
                | {"entry": str(id(self.entry))}
            )
            for pool in found
        ]


def _is_numeric(value: Any) -> bool:
    return keras.ops.is_tensor(value) and "string" not in str(value.dtype)


def _rows(layout: Layout, examples: list[list[np.ndarray]]) -> np.ndarray:
    """Pads each example's arrays to the layout, and joins them into one row."""
    rows, spans = np.zeros((len(examples), layout.width), np.float32), layout.spans()
    for row, arrays in zip(rows, examples, strict=True):
        for (leaf, span), array in zip(spans, arrays, strict=True):
            row[span].reshape(leaf.shape)[tuple(map(slice, array.shape))] = array
    return rows


def _examples(kind: str, layout: Layout, rows: np.ndarray) -> Pool:
    return Pool(kind, layout, np.full(len(rows), 1 / len(rows), np.float32), rows)
