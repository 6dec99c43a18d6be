"""Rehearsal as replay: a buffer of stand-ins is filled between steps, and each step takes some.

The buffer's shape never changes, so a step that was compiled for one task serves the next. For a
small model the buffer holds the teacher's answers too, and a step runs the model only once more. A
costly model rehearses so few rows that its teacher adds little, so there it runs within the step.
"""

from __future__ import annotations

import collections
import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.adapters.layers import takes_any_batch
from gpm_tf.anchored import pools, tasks
from gpm_tf.anchored.pools import Pool
from gpm_tf.anchored.tasks import Answer, Tasks
from gpm_tf.anchored.teacher import Anchors, Answerer, Held, Inputs, Teacher, held_outputs
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.outputs import Output
from gpm_tf.subspace import AnchoredRule

# A buffer has at most this many rows, and this many numbers: 32 MiB.
MAX_ROWS, MAX_NUMBERS = 2**13, 2**23
# The teacher answers this many rows at a time. A buffer with fewer holds no answers.
TEACHER_ROWS = 2**11
# A step rehearses as many rows as its batch has, or this share of them if an example takes the
# layers that train more than so many multiply-adds. That keeps a step near 1.5 plain ones.
# Refined stand-ins get a larger share, which was chosen on validation images of CIFAR-100.
COSTLY_SHARE, REFINED_SHARE, COSTLY = 0.25, 0.5, 2**20
# Whole texts would be more than that share of a small batch, so they are cut, but not below this.
SHORTEST_TEXT = 16


@dataclasses.dataclass
class _Buffer:
    """The stand-ins of all tasks that enter at one place.

    Attributes:
        pool: One of their pools, which tells the place and the layout.
        starts: The outputs that they reach, each with the stage of its model where they enter.
        refined: Whether some of them are refined.
        count: The number of rows.
        answer_shapes: The shape of the teacher's answer for each output. These follow the inputs
            in each row. Without them the teacher runs within the step.
        rows: The variable that holds the rows.
        answerer: Gives the teacher's answers to rows.
    """

    pool: Pool
    starts: dict[Held, int]
    refined: bool
    count: int
    answer_shapes: list[tuple[int, ...]] = dataclasses.field(default_factory=list)
    rows: Any = None
    answerer: Answerer | None = None

    def entering(self, rows: Tensor) -> Inputs:
        """Returns what enters each output's model, for some of the rows."""
        return self.starting(self.pool.layout.unpacked(rows))

    def starting(self, values: Any) -> Inputs:
        return {held: (values, start) for held, start in self.starts.items()}


class Rehearsal:
    """What one model rehearses, while its tasks keep their `tasks.outline`. Call `fill` next.

    Args:
        model: The model that is being trained.
        records: The memory's tasks.
        layers: The memory's layers by name, each with the last model in which it was a head.
        anchors: Gives the teacher's weights.
        example_cost: The multiply-adds that one example takes in the layers that train.
        stores_answers: Whether a buffer may hold the teacher's answers. A custom loop may run the
            model in a mode of its own, which only a teacher within the step would share.

    Attributes:
        batch_share: The rows that a step rehearses, for each example of its batch.
        filled_at: The optimizer's step count when the buffers were last filled.
    """

    def __init__(
        self,
        model: keras.Layer,
        records: Tasks,
        layers: Mapping[str, tuple[keras.Layer, keras.Layer | None]],
        anchors: Anchors,
        example_cost: float,
        stores_answers: bool,
    ) -> None:
        self.model, self.teacher, self.filled_at = model, Teacher(model, anchors), 0
        found = tasks.pools_of(records)
        share = REFINED_SHARE if any(pool.kind == "refined" for pool in found) else COSTLY_SHARE
        self.batch_share = share if example_cost > COSTLY else 1.0
        self._held = held_outputs(model, tasks.answers_of(records), layers)
        self._buffers: list[_Buffer] = []
        self._whole_batches = not takes_any_batch(model)
        self._weights: Any = None
        self._pull_share: Any = None
        stores = stores_answers and self.batch_share == 1 and _is_small(model)
        for pool in {pool.place: pool for pool in found}.values():
            shapes, entry = [leaf.shape for leaf in pool.layout.leaves], layers[pool.entry][0]
            places = ((held, held.chain.start(entry)) for held in self._held)
            starts = {k: n for k, n in places if n is not None and k.chain.takes(shapes, n)}
            if starts:
                refined = any(p.kind == "refined" and p.place == pool.place for p in found)
                buffer = _Buffer(pool, starts, refined, _row_count(pool.layout.width))
                self._buffers.append(self._with_answers(buffer) if stores else buffer)

    def _with_answers(self, buffer: _Buffer) -> _Buffer:
        """Gives a buffer room for the teacher's answers, if they are small."""
        pool, starts = buffer.pool, buffer.starts
        if buffer.count >= TEACHER_ROWS and pool.kind != "sampled" and not buffer.refined:
            one = pools.draw([(pool, 1.0)], 1, np.random.default_rng(0))
            shapes = [found.shape[1:] for found in self._answers(buffer, [one]) if len(found) == 1]
            count = _row_count(pool.layout.width + sum(map(math.prod, shapes)))
            if count >= TEACHER_ROWS and len(shapes) == len(starts):
                buffer.count, buffer.answer_shapes = count, shapes
        return buffer

    @property
    def variables(self) -> list[Any]:
        """What a step reads."""
        return [self._weights, self._pull_share, *(buffer.rows for buffer in self._buffers)]

    @property
    def pull_share(self) -> Tensor:
        """What the pull is multiplied by in a step that rehearses."""
        return backend.read(self._pull_share)

    def steps_per_fill(self, batch_size: int) -> float:
        """Returns after how many steps the rows of a buffer have each been used about twice."""
        counts = (buffer.count for buffer in self._buffers if buffer.pool.kind != "sampled")
        rows = min(counts, default=math.inf) * max(1, len(self._buffers))
        return 2 * rows / (self.batch_share * batch_size)

    def fill(self, records: Tasks, rule: AnchoredRule, sgd: bool, step: int) -> None:
        """Draws new stand-ins, and sets the weights. The same arguments give the same rows."""
        weights = tasks.weights(records, rule, self._rehearsed(records), sgd)
        rng, shares = np.random.default_rng([len(records), step]), []
        for buffer in self._buffers:
            weighted = [
                (pool, weights.rehearsal[task.name])
                for task in records
                for pool in task.pools
                if pool.place == buffer.pool.place
            ]
            shares.append(sum(weight * pool.shares.sum() for pool, weight in weighted))
            rows = pools.draw(weighted, buffer.count, rng)
            if buffer.answer_shapes:
                answers = self._answers(buffer, np.split(rows, buffer.count // TEACHER_ROWS))
                rows = np.hstack([rows, *(one.reshape(len(rows), -1) for one in answers)])
            buffer.rows = self._stored(buffer.rows, rows)
        self._weights = self._stored(self._weights, self._table(records, weights, shares))
        self._pull_share = self._stored(self._pull_share, np.array(weights.pull_share))
        self.filled_at = step

    def _stored(self, variable: Any, value: np.ndarray) -> Any:
        value = value.astype(np.float32, copy=False)
        if variable is None:
            return backend.variable(value, self.model.weights[0])
        variable.assign(value)
        return variable

    def _rehearsed(self, records: Tasks) -> set[str]:
        """Names the tasks whose stand-ins pass all layers that train, and reach their head."""
        covered = {
            (buffer.pool.place, held.key)
            for buffer in self._buffers
            for held, start in buffer.starts.items()
            if start <= (held.chain.start(held.chain.entry()) or 0)
        }
        return {
            task.name
            for task in records
            for pool in task.pools
            if any((pool.place, (one.head, one.position)) in covered for one in task.answers)
        }

    def _table(self, records: Tasks, weights: tasks.Weights, shares: list[float]) -> np.ndarray:
        """Returns each output's weight for each buffer, and in a last row its whole weight."""
        whole = collections.defaultdict[Hashable, float](float)
        for task in records:
            for one in task.answers:
                whole[one.head, one.position] += weights.rehearsal[task.name] * one.weight
        table = np.zeros((len(shares) + 1, len(self._held)))
        for row, buffer, share in zip(table, self._buffers, shares, strict=False):
            row[:] = [share * (held in buffer.starts) for held in self._held]
        table /= np.maximum(table.sum(axis=0), 1e-30)
        table[-1] = 1
        return table * [whole[held.key] for held in self._held]

    def _answers(self, buffer: _Buffer, batches: list[np.ndarray]) -> list[np.ndarray]:
        """Returns the teacher's answers to some batches of rows, for each output."""
        buffer.answerer = buffer.answerer or self.teacher.answerer(buffer.entering, buffer.starts)
        return buffer.answerer(batches)

    @property
    def answers(self) -> dict[int, Answer]:
        """The record of each output of the model that is held, by its number."""
        return {one.index: one.answer for one in self._held if one.chain.model is self.model}

    def moved(self, task: tasks.Task, index: int) -> float:
        """Returns the divergence of an output from the teacher's, on a task's stand-ins."""
        for buffer in self._buffers:
            own = [(pool, 1.0) for pool in task.pools if pool.place == buffer.pool.place]
            for held, start in buffer.starts.items() if own else ():
                if held.chain.model is self.model and held.index == index:
                    rows = pools.draw(own, 128, np.random.default_rng(0))
                    rows = backend.to_tensor(buffer.pool.layout.batches(rows)[0])
                    with backend.in_step():
                        inputs = {held: (buffer.pool.layout.unpacked(rows), start)}
                        return float(self.teacher.divergences(inputs)[held])
        return 0.0

    def described(self, found: Sequence[Output]) -> list[Output]:
        """Gives the model's outputs the kinds that they are rehearsed as."""
        kinds = {index: answer.kind for index, answer in self.answers.items()}
        return [
            dataclasses.replace(one, kind=kinds.get(n, one.kind)) for n, one in enumerate(found)
        ]

    def term(self, found: Sequence[Output], x: Any, size: Any, step: Tensor) -> Tensor | None:
        """Returns the old tasks' weighted divergence from the teacher, or `None` if there is none.

        A head that the new task does not train is also held on the new task's inputs.

        Args:
            found: The model's outputs, if they are known.
            x: The batch's inputs, if they are known.
            size: Its number of examples.
            step: The optimizer's count, which picks the rows.
        """
        idle = [held for held in self._held if self._is_idle(held, found, x)]
        share = self.batch_share / (2 if idle and self._buffers else 1)
        share /= max(1, len(self._buffers))
        table, terms = backend.read(self._weights), []
        for number, buffer in enumerate(self._buffers):
            count = size if self._whole_batches else _ceiling(size, share)
            for held, divergence in self._replayed(buffer, count, step, x, share).items():
                term = table[number, self._held.index(held)] * divergence
                terms.append(term / 2 if held in idle else term)
        if idle:
            # Evenly spaced examples are the same, however the batch is shared among replicas.
            stride = round((2 if self._buffers else 1) / self.batch_share)
            stride = 1 if self._whole_batches else stride
            some = tree.map_structure(lambda leaf: leaf[::stride], x)
            inputs = {held: (held.chain.entering(some), 0) for held in idle}
            for held, divergence in self.teacher.divergences(inputs).items():
                term = table[-1, self._held.index(held)] * divergence
                terms.append(term / 2 if any(held in b.starts for b in self._buffers) else term)
        return sum(terms[1:], terms[0]) if terms else None

    def _replayed(
        self, buffer: _Buffer, count: Any, step: Tensor, x: Any, share: float
    ) -> dict[Held, Tensor]:
        """Takes `count` rows of a buffer. Replicas together take those that one device would."""
        start = ops.cast(step % buffer.count, "int32") * (
            int(buffer.count * pools.GOLDEN_RATIO) | 1
        )
        places = start + backend.replica() + backend.replicas() * ops.arange(count, dtype="int32")
        rows = backend.gather(buffer.rows, places % buffer.count)
        values, column, answers = buffer.pool.layout.unpacked(rows), buffer.pool.layout.width, []
        for shape in buffer.answer_shapes:
            answers.append(ops.reshape(rows[:, column : column + math.prod(shape)], [-1, *shape]))
            column += math.prod(shape)
        if self.batch_share < 1 and _has_free_length(buffer):
            values = _cut(values, count, x, share)
        if answers:
            return self.teacher.divergences_from(answers, buffer.starting(values))
        return self.teacher.divergences(buffer.starting(values), features=buffer.refined)

    def _is_idle(self, held: Held, found: Sequence[Output], x: Any) -> bool:
        """Whether the new task does not train an output, whose model can run on its inputs `x`."""
        leaves, chain = tree.flatten(x), held.chain
        if not all(hasattr(one, "__getitem__") and hasattr(one, "shape") for one in leaves):
            return False  # No examples can be taken from them.
        if chain.model is self.model:
            return held.index < len(found) and not found[held.index].trained
        shapes = [tuple(one.shape[1:]) for one in leaves]
        if internals.nodes_of(chain.model):
            return chain.takes(shapes, 0)
        layouts = (buffer.pool.layout for buffer in self._buffers if held in buffer.starts)
        return any(shapes == [leaf.shape for leaf in layout.leaves] for layout in layouts)


def _is_small(model: keras.Layer) -> bool:
    """Whether thousands of rows go through the model at once, with its frozen layers too."""
    tables = (one for one in internals.all_layers(model) if isinstance(one, keras.layers.Embedding))
    looked_up = sum(table.count_params() for table in tables)
    size = sum(math.prod(weight.shape) for weight in model.weights)
    return size - looked_up <= COSTLY and takes_any_batch(model)


def _row_count(width: int) -> int:
    """Returns the rows of a buffer, which are a power of two."""
    return min(MAX_ROWS, 2 ** int(math.log2(max(1, MAX_NUMBERS // width))))


def _ceiling(size: Any, share: float) -> Any:
    """Returns `share` of a number of rows, which may be a tensor, rounded up."""
    return size if share == 1 else (size * max(1, round(share * 256)) + 255) // 256


def _has_free_length(buffer: _Buffer) -> bool:
    """Whether it has a language model's own texts, of which any beginning would do."""
    shapes = [(1,)] * len(buffer.pool.layout.leaves)
    takes_any = (held.chain.takes(shapes, start) for held, start in buffer.starts.items())
    return buffer.pool.kind == "sampled" and all(takes_any)


def _cut(texts: Any, count: Any, x: Any, share: float) -> Any:
    """Cuts `count` texts to `share` of the tokens in the batch `x`."""
    tokens = next(iter(tree.flatten(x)), None)
    if len(getattr(tokens, "shape", ())) != 2:
        return texts
    size, length = ops.shape(tokens)
    length = (_ceiling(size * length, share) + count - 1) // count
    length = (max if isinstance(length, int) else ops.maximum)(length, SHORTEST_TEXT)
    return tree.map_structure(lambda leaf: leaf[:, :length], texts)
