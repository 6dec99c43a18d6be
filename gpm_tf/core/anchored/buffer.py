"""The stand-ins of all tasks that enter at one place, in variables from which a step takes some.

A buffer's shape never changes, so a step that was compiled for one task serves the next.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core import outputs
from gpm_tf.core.anchored import answers, objective, teacher
from gpm_tf.core.anchored.scale import Scales
from gpm_tf.core.anchored.stand_ins import StandIns, apportion, interleave
from gpm_tf.core.anchored.tasks import Answer
from gpm_tf.core.anchored.teacher import Anchors, Held, Inputs, NamedLayers, Pass
from gpm_tf.core.backend import backend
from gpm_tf.core.backend.base import Tensor

# A buffer has at most this many rows.
MAX_ROWS = 2**15
# It has at most this many numbers: 64 MiB.
MAX_NUMBERS = 2**24
# Its multiples, modulo 1, are spread more evenly than those of any other number.
GOLDEN_RATIO = (5**0.5 - 1) / 2
# Whole texts would be too much for a small batch, so they are cut, but not below this.
SHORTEST_TEXT = 16

# A set of stand-ins, and those of its task's outputs that it holds.
Member = tuple[StandIns, Sequence[Answer]]


class Buffer:
    """Proves on a few stand-ins that they run, and reach their outputs. Call `fill` next.

    Args:
        model: The model that is being trained.
        members: What the buffer will hold.
        held: All outputs that are held.
        layers: The memory's layers.

    Attributes:
        starts: The outputs that the stand-ins reach, each with the stage where they enter.
        obstacle: Why they do not reach some output.
        variables: One for each tensor of the inputs, and one for the weights and the scores.
    """

    def __init__(
        self, model: keras.Layer, members: list[Member], held: list[Held], layers: NamedLayers
    ) -> None:
        first = members[0][0]
        self._model = model
        self._place = first.place
        self._is_written = first.origin == "written"
        self._is_refined = any(rows.origin == "refined" for rows, _ in members)
        self.variables: list[Any] = []
        self.obstacle = (
            f"the model takes other inputs at '{self._place.entry}' than its stand-ins, whose "
            f"shapes are {self._place.shapes}"
        )
        starts = {output: output.start(self._place, layers) for output in held}
        self.starts = {output: start for output, start in starts.items() if start is not None}
        # The shape of one row's scores, for each output that is not left to the teacher.
        self._shapes: dict[Held, tuple[int, ...]] = {}
        self._needs_teacher = self._is_refined
        try:
            self._prove(members)
        except Exception as error:  # The user's layers may raise anything.
            self.starts = {}
            self.obstacle = f"the model fails on its stand-ins with {error!r:.300}"
        width = self._place.width + sum(map(math.prod, self._shapes.values()))
        self._count = int(np.clip(MAX_NUMBERS // width, 1, MAX_ROWS))

    def _prove(self, members: list[Member]) -> None:
        """Stored scores serve only if an input has one answer, whatever else is in its batch.

        That is not so for a model that is random or stateful, or for a loop that runs batch norm
        on each batch's statistics. There the teacher answers within the step.
        """
        rows = members[0][0]
        trial = self._try(rows, [0, 1])
        scores = trial.scores
        stored = [output for output in self.starts if _has_scores(members, output)]
        again = self._try(rows, [2, 0]).scores if stored else {}
        for output in stored:
            if answers.agree([scores[output][0]], [again[output][1]], output.chain):
                self._shapes[output] = tuple(scores[output].shape[1:])
                for rows, _ in members:  # It raises if the shapes do not fit.
                    self._stored_scores(rows, output.answer, output, np.arange(1))
        if trial.losses or self._shapes.keys() != self.starts.keys():
            self._needs_teacher = True

    def _try(self, rows: StandIns, indices: list[int]) -> Pass:
        size = next((x.shape[0] for x in getattr(self._model, "inputs", None) or []), None)
        values = rows.values(np.resize(indices, size or len(indices)) % len(rows))
        with backend.in_step(), backend.with_gradients():
            return Pass(self._model, self.inputs(values), {})

    def inputs(self, values: Sequence[Any]) -> Inputs:
        """Returns what enters each output's model, from an array or a tensor for each leaf."""
        batch = self._place.nest(values)
        return {output: (batch, start) for output, start in self.starts.items()}

    def fill(
        self,
        members: list[Member],
        weights: list[float],
        teacher_weights: Mapping[Held, float],
        rng: np.random.Generator,
    ) -> None:
        """Takes rows from each member in proportion to its weight.

        An output that the teacher answers is held on all rows, with its `teacher_weights`.
        """
        counts = apportion(weights, self._count, rng)
        parts = []
        for (rows, own_answers), count in zip(members, counts, strict=True):
            indices = (rng.integers(len(rows)) + np.arange(count)) % len(rows)
            by_key = {answer.key: answer for answer in own_answers}
            factors = np.tile([teacher_weights[output] for output in self.starts], (count, 1))
            scores = []
            for column, output in enumerate(self.starts):
                if output in self._shapes:
                    answer = by_key.get(output.answer.key)
                    factors[:, column] = sum(weights) * answer.weight if answer else 0
                    scores.append(self._stored_scores(rows, answer, output, indices))
            parts.append([*rows.values(indices), np.hstack([factors, *scores], dtype=np.float32)])
        order = interleave(counts, counts)
        arrays = [np.concatenate(column)[order] for column in zip(*parts, strict=True)]
        if self.variables:
            for variable, array in zip(self.variables, arrays, strict=True):
                variable.assign(array)
        else:
            self.variables = [backend.variable(array, self._model.weights[0]) for array in arrays]

    def _stored_scores(
        self, rows: StandIns, answer: Answer | None, output: Held, indices: np.ndarray
    ) -> np.ndarray:
        """Returns a task's scores for an output as it is now, with a flat row for each index."""
        kind = output.answer.kind
        shape = self._shapes[output]
        scores = np.full((len(indices), *shape), objective.unknown_score(kind), np.float32)
        if answer and (stored := (rows.scores or {}).get(answer.key)) is not None:
            stored = stored[indices]
            if kind != answer.kind:
                converted = outputs.scores(outputs.from_scores(stored, answer.kind), kind)
                stored = backend.to_numpy(converted)
            scores[..., : stored.shape[-1]] = stored
        return scores.reshape(len(indices), math.prod(shape))

    def divergences(
        self, count: Any, step: Tensor, anchors: Anchors, scales: Scales, tokens: Any = None
    ) -> dict[Held, Tensor]:
        """Returns each output's weighted divergence on `count` rows.

        Replicas together take the rows that one device would. A language model's own texts are cut
        to so many `tokens` in all, if it takes any length.
        """
        start = ops.cast(step % self._count, "int32") * (int(self._count * GOLDEN_RATIO) | 1)
        indices = start + backend.replica() + backend.replicas() * ops.arange(count, dtype="int32")
        *values, targets = (backend.gather(v, indices % self._count) for v in self.variables)
        if tokens is not None and self._has_free_length():
            length = (tokens + count - 1) // count
            length = (max if isinstance(length, int) else ops.maximum)(length, SHORTEST_TEXT)
            values = [value[:, :length] for value in values]
        inputs = self.inputs(values)
        if self._needs_teacher:
            now, then = teacher.with_teacher(self._model, inputs, anchors)
        else:
            now = Pass(self._model, inputs, {})
            then = Pass(self._model, {}, {})
        scores = dict(then.scores)
        column = len(inputs)
        for output, shape in self._shapes.items():
            end = column + math.prod(shape)
            scores[output] = ops.reshape(targets[:, column:end], [-1, *shape])
            column = end
        terms = {}
        for column, output in enumerate(inputs):
            is_ours = output.chain.model is self._model
            weights = scales.columns.get(output.index, 1.0) if is_ours else 1.0
            kind = output.answer.kind
            errors = objective.distillation(now.scores[output], scores[output], kind, weights)
            if self._is_refined and (features := then.features(output)) is not None:
                errors = errors + objective.feature_distillation(now.features(output), features)
            terms[output] = ops.mean(targets[:, column] * errors)
        if then.losses:
            first = next(iter(inputs))
            change = objective.loss_change(now.losses, then.losses)
            terms[first] += ops.mean(targets[:, 0]) * change / scales.overall
        return terms

    def _has_free_length(self) -> bool:
        shapes = [(1,)] * len(self._place.leaves)
        takes_any = all(output.chain.takes(shapes, start) for output, start in self.starts.items())
        return self._is_written and takes_any

    def takes(self, x: Any) -> bool:
        """Whether the examples of a batch have the shapes of its stand-ins."""
        return [tuple(leaf.shape[1:]) for leaf in tree.flatten(x)] == self._place.shapes


def _has_scores(members: list[Member], output: Held) -> bool:
    """Whether each task that has an output has kept its scores."""
    key = output.answer.key
    owners = (rows for rows, answers in members if any(answer.key == key for answer in answers))
    return all(key in (rows.scores or ()) for rows in owners)
