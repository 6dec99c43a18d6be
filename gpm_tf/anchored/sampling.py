"""Samples a task's inputs where they enter the layers that train, and makes its record."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf.adapters.layers import takes_any_batch
from gpm_tf.adapters.lora import trains_factors_alone
from gpm_tf.anchored import features, moments, refining, tasks
from gpm_tf.anchored.answers import Decider, checksum
from gpm_tf.anchored.features import Features
from gpm_tf.anchored.pools import Layout, Leaf, Pool, draw, of_rows
from gpm_tf.anchored.stages import Chain
from gpm_tf.anchored.tasks import Answer, Task
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Context, Workers
from gpm_tf.outputs import CONTINUOUS
from gpm_tf.privacy.limits import MIN_EXAMPLES
from gpm_tf.privacy.tokens import without_rare_ids

# Moments are taken from a random sample of at most this many examples, and this many numbers.
MAX_EXAMPLES, MAX_NUMBERS = 2**14, 2**25
# A task holds out stand-ins of this many numbers, within these bounds on their count. A small
# task holds out no more than half as many as it has examples.
HELD_OUT_NUMBERS, HELD_OUT_ROWS = 2**20, (64, 1024)
# The mismatch of stand-ins is measured on this many, and on as many real inputs.
MEASURED = 256
# Rows are in float32, which would turn a larger id into another one.
MAX_ID = 2**24


class Sample:
    """A uniform sample of the examples in a stream of batches.

    Examples of varying length are padded with zeros to the longest.

    Args:
        model: What the batches are for.
        known: The layouts of earlier tasks' pools, by the id of their layer. A task whose examples
            fit into one is padded to it, so that the tasks share a buffer.
        keep: How many examples to keep as they are.
        texts: A language model's own samples, which it rehearses in place of drawn inputs.
        seed: For the sample and the stand-ins.
        has_ids: Whether whole numbers may be ids, of which the rare ones must be concealed.

    Attributes:
        entry: The layer where the sample is taken.
        obstacle: Why there are no moments, if there are none.
    """

    def __init__(
        self,
        model: keras.Layer,
        known: Mapping[int, Layout],
        keep: int,
        texts: Any,
        seed: int,
        has_ids: bool,
    ) -> None:
        self.chain, self.obstacle, self._any_batch = Chain(model), "", takes_any_batch(model)
        self.entry = self.chain.entry(past_frozen=texts is None)
        self._start = self.chain.start(self.entry) or 0
        self._known = known.get(id(self.entry)) if texts is None else None
        self._keep, self._texts, self._rng = keep, texts, np.random.default_rng(seed)
        self._seed = seed
        self._has_ids = has_ids
        self._layout: Layout | None = None
        self._examples, self._seen = list[list[np.ndarray]](), 0

    def add(self, batch: Any, size: int, undisguised: Callable[[], Context]) -> None:
        """Takes a batch of `size` examples, by reservoir sampling.

        The frozen layers disguise rare tokens, except within `undisguised`. So an example that may
        be kept has its arrays twice: for the moments, and then as they are.
        """
        if self.obstacle or (self._texts is not None and not self._keep):
            return
        numbers = self._seen + np.arange(size)
        self._seen += len(numbers)
        room = len(self._examples) if len(self._examples) < numbers[0] else self._room()
        places = np.where(numbers < room, numbers, self._rng.integers(numbers + 1))
        arrays = self._entering(batch) if (places < room).any() else []
        if arrays and self._keep and self._has_ids:
            with undisguised():
                arrays += self._entering(batch)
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
        arrays = list(map(backend.to_numpy, flat))
        if any(one.dtype.kind in "iu" and (np.abs(one) > MAX_ID).any() for one in arrays):
            return self._give_up(
                f"a stand-in cannot hold the integers above {MAX_ID:,} that enter "
                f"'{self.entry.name}'. Look such ids up before the model, or in a Functional one"
            )
        self._layout = layout
        return arrays

    def _give_up(self, obstacle: str) -> list[np.ndarray]:
        self.obstacle, self._layout, self._examples = obstacle, None, []
        return []

    def task(self, answers: Mapping[int, Answer], workers: Workers, in_sequences: bool) -> Task:
        """Returns the task's record, with each layer named by its `id` as a string.

        `answers` are by the output's number. With several workers, the pools are the first one's.
        `in_sequences` is whether the model looks up several tokens of one table for an example.
        """
        if workers.sum([bool(self.obstacle)])[0] and not self.obstacle:
            self._give_up("another worker's inputs allow no stand-ins")
        found, layout, rows = list[Pool](), self._layout, np.zeros((0, 0), np.float32)
        held_out, mismatch = None, 0.0
        if layout:
            count = len(layout.leaves)
            rows = workers.from_chief(_rows(layout, [arrays[:count] for arrays in self._examples]))
            chosen = self._rng.permutation(len(self._examples))[: self._keep]
            kept = workers.from_chief(_rows(layout, [self._examples[n][-count:] for n in chosen]))
            shapes = (workers.from_chief(np.array(one.shape, np.int32)) for one in layout.leaves)
            layout = layout.with_shapes([shape.tolist() for shape in shapes])
        if layout and self._keep:
            found.append(of_rows("kept", layout, kept))
        if self._texts is not None and not found:
            texts = list(map(list, zip(*self._entering(self._texts), strict=True)))
            if layout := self._layout:
                held_out, own = np.split(_rows(layout, texts), [len(texts) // 16])
                found.append(of_rows("sampled", layout, own))
        elif (
            self._texts is None
            and layout
            and len(usable := self._usable(layout, rows, in_sequences)) >= MIN_EXAMPLES
        ):
            pool, held_out, mismatch = self._stand_ins(layout, usable, workers)
            found.append(pool)
        if not found and not self.obstacle:
            self.obstacle = (
                f"moments of under {MIN_EXAMPLES} distinct examples would give them away"
            )

        def agreed(pool: Pool, parts: int) -> Pool:
            arrays = pool.arrays | {"shares": pool.shares / parts}
            arrays = {name: workers.from_chief(array) for name, array in arrays.items()}
            return pool.with_arrays(arrays | {"entry": str(id(self.entry))})

        pools = tuple(agreed(pool, len(found)) for pool in found)
        matrices = sum(weight.ndim > 1 for weight in self.chain.model.trainable_weights)
        lora = trains_factors_alone(self.chain.model)
        share = tasks.pull_share(pools, len(rows), mismatch, matrices, lora)
        task = Task("", pools=pools, answers=tuple(answers.values()), pull_share=share)
        if layout is None or held_out is None or not len(held_out) or not self._any_batch:
            return task
        if all(one.kind in CONTINUOUS for one in answers.values()):
            held_out = held_out[:MEASURED]  # A mean of numbers needs fewer than a share does.
        pool = agreed(of_rows("held out", layout, held_out), 1)
        kinds = {index: one.kind for index, one in answers.items()}
        decided = Decider(self.chain, self._start, layout, kinds)(pool.means)
        return dataclasses.replace(
            task,
            answers=tuple(dataclasses.replace(answers[n], decisions=decided[n]) for n in answers),
            held_out=pool,
            mismatch=mismatch,
            checksum=checksum(self.chain, self._start),
        )

    def _usable(self, layout: Layout, rows: np.ndarray, in_sequences: bool) -> np.ndarray:
        """Returns the rows that moments may be taken of."""
        if self._has_ids:
            rng = np.random.default_rng(self._seed)
            tensors = (rows[:, span] for _, span in layout.spans())
            rows = np.hstack([without_rare_ids(ids, in_sequences, rng) for ids in tensors])
        return moments.usable(rows)

    def _stand_ins(
        self, layout: Layout, rows: np.ndarray, workers: Workers
    ) -> tuple[Pool, np.ndarray, float]:
        """Returns a pool, rows to hold out, and their mismatch. Poor draws are refined."""
        rng = np.random.default_rng([len(rows), self._seed])  # The same on every worker.
        drawn = moments.fitted(layout, rows, rng)
        count = int(np.clip(min(HELD_OUT_NUMBERS // layout.width, len(rows) // 2), *HELD_OUT_ROWS))
        measured = draw([(drawn, 1.0)], max(count, MEASURED), rng)
        made = measured[:count]
        if not self._any_batch:
            return drawn, made, 0.0
        looks, rows = Features(self.chain, self._start, layout), rng.permutation(rows)
        real = looks.of(rows[:MEASURED])

        def mismatch(made: np.ndarray) -> float:
            own = features.mismatch(real, looks.of(made[:MEASURED]))
            return float(workers.from_chief(np.array([own]))[0])

        first = mismatch(measured)
        if first <= features.POOR or not refining.can_improve(drawn) or not np.isfinite(rows).all():
            return drawn, made, first
        if len(more := rows[MEASURED : refining.EXAMPLES]):
            real = list(map(np.vstack, zip(real, looks.of(more), strict=True)))
        refined = refining.refined(looks, layout, rows[: refining.EXAMPLES], real, rng)
        held_out, own = np.split(refined, [HELD_OUT_ROWS[0]])
        if (second := mismatch(held_out)) >= first:
            return drawn, made, first
        return of_rows("refined", layout, own), held_out, second


def _is_numeric(value: Any) -> bool:
    return keras.ops.is_tensor(value) and "string" not in str(value.dtype)


def _rows(layout: Layout, examples: list[list[np.ndarray]]) -> np.ndarray:
    """Pads each example's arrays to the layout, and joins them into one row."""
    rows, spans = np.zeros((len(examples), layout.width), np.float32), layout.spans()
    for row, arrays in zip(rows, examples, strict=True):
        for (leaf, span), array in zip(spans, arrays, strict=True):
            row[span].reshape(leaf.shape)[tuple(map(slice, array.shape))] = array
    return rows
