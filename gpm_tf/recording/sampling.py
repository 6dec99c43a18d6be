"""Samples a task's inputs where they enter the layers that train, and makes pools of them."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Workers
from gpm_tf.recording.batches import size_of
from gpm_tf.rehearsal import moments
from gpm_tf.rehearsal.pools import Layout, Leaf, Pool
from gpm_tf.rehearsal.stages import Chain

# Moments are taken from a random sample of at most this many examples, and this many numbers.
MAX_EXAMPLES, MAX_NUMBERS = 2**14, 2**25


class Sample:
    """A uniform sample of the examples in a stream of batches.

    Args:
        model: What the batches are for.
        known: The layouts of earlier tasks' pools, by the id of their layer. Examples of varying
            length are cut or padded to those, or else to the first batch's.
        keep: How many examples to keep as they are.
        texts: A language model's own samples, which it rehearses in place of drawn inputs.

    Attributes:
        entry: The layer where the sample is taken.
        obstacle: Why there are no moments, if there are none.
    """

    def __init__(
        self, model: keras.Layer, known: Mapping[int, Layout], keep: int, texts: Any, seed: int
    ) -> None:
        self.chain, self.obstacle = Chain(model), ""
        self.entry = self.chain.entry(past_frozen=texts is None)
        self._start, self._known = self.chain.start(self.entry) or 0, known.get(id(self.entry))
        self._keep, self._texts, self._rng = keep, texts, np.random.default_rng(seed)
        self._layout: Layout | None = None
        self._rows, self._seen = list[np.ndarray](), 0

    def add(self, batch: Any) -> None:
        """Each example replaces a random one of the sample, as often as it would be in one."""
        if self.obstacle or (self._texts is not None and not self._keep):
            return
        numbers = self._seen + np.arange(size_of(batch))
        self._seen += len(numbers)
        rows = None if self._layout else self._flat(batch)
        if self._layout is None:
            return
        room = max(self._keep, min(MAX_EXAMPLES, MAX_NUMBERS // self._layout.width))
        places = np.where(numbers < room, numbers, self._rng.integers(numbers + 1))
        for row in np.flatnonzero(places < room):
            rows = self._flat(batch) if rows is None else rows
            self._rows[places[row] : places[row] + 1] = [rows[row].copy()]

    def _flat(self, batch: Any) -> np.ndarray:
        with backend.in_step(), internals.stateless_scope({}):
            values = self.chain.entering(batch, self._start)
        flat = tree.flatten(values)
        if not all(map(_is_dense, flat)):
            self.obstacle = f"the inputs of '{self.entry.name}' are not all dense numbers"
            return np.zeros((0, 0))
        if self._layout is None:
            leaves = [
                Leaf(tuple(x.shape[1:]), keras.backend.standardize_dtype(x.dtype)) for x in flat
            ]
            numbered = tree.pack_sequence_as(values, list(range(len(flat))))
            self._layout = Layout(tuple(leaves), json.loads(json.dumps(numbered)))
            if self._known and self._texts is None and self._known.resembles(self._layout):
                self._layout = self._known
        if self._layout.width > moments.MAX_WIDTH:
            self.obstacle = (
                f"an example has over {moments.MAX_WIDTH:,} numbers at '{self.entry.name}'"
            )
            self._layout = None
            return np.zeros((0, 0))
        return np.hstack(list(map(_resized, flat, self._layout.leaves)), dtype=np.float32)

    def pools(self, workers: Workers) -> list[Pool]:
        """Returns the pools of this task. With several workers, they are the first one's."""
        found, rows = [], np.array(self._rows, np.float32)
        if workers.several:
            rows = workers.from_chief(rows.reshape(len(rows), -1 if len(rows) else 0))
        if self._layout and self._keep:
            found.append(_examples("kept", self._layout, self._rng.permutation(rows)[: self._keep]))
        if self._texts is not None and not found:
            rows = self._flat(self._texts)
            found += [_examples("sampled", self._layout, rows)] if self._layout else []
        elif self._texts is None and self._layout and len(rows) >= moments.MIN_EXAMPLES:
            found.append(moments.fitted(self._layout, rows, np.random.default_rng(len(rows))))
        elif not found and not self.obstacle:
            self.obstacle = f"moments of under {moments.MIN_EXAMPLES} examples would give them away"
        return [
            pool.with_arrays(
                {k: workers.from_chief(a) for k, a in pool.arrays.items()}
                | {"shares": workers.from_chief(pool.shares / len(found))}
            )
            for pool in found
        ]


def _is_dense(value: Any) -> bool:
    plain = ops.is_tensor(value) and not any(kind in type(value).__name__ for kind in _UNEVEN)
    return plain and "string" not in str(value.dtype) and len(value.shape) > 0


_UNEVEN = "Sparse", "Ragged", "BCOO"


def _resized(tensor: Any, leaf: Leaf) -> np.ndarray:
    array = backend.to_numpy(tensor)[(slice(None), *map(slice, leaf.shape))]
    missing = [(0, wanted - size) for wanted, size in zip(leaf.shape, array.shape[1:], strict=True)]
    return np.pad(array, [(0, 0), *missing]).reshape(len(array), -1)


def _examples(kind: str, layout: Layout, rows: np.ndarray) -> Pool:
    leaves = tuple(Leaf(leaf.shape, leaf.dtype) for leaf in layout.leaves)
    shares = np.full(len(rows), 1 / len(rows), np.float32)
    return Pool(kind, dataclasses.replace(layout, leaves=leaves), shares, rows)
