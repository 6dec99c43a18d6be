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
# Each step starts this share of the buffer after the last one. The multiples of this number, modulo
# 1, are spread more evenly than those of any other.
GOLDEN_RATIO = (5**0.5 - 1) / 2
# Whole texts would be too much for a small batch, so they are cut, but not below this many tokens.
SHORTEST_TEXT = 16

# A set of stand-ins, and those of its task's outputs that it holds.
Member = tuple[StandIns, Sequence[Answer]]


class Buffer:
    """Holds stand-ins and their targets on the device. Call `fill` before it is used.

    It first proves on a few stand-ins that they run, and reach their outputs.

    Args:
        model: The model that is being trained.
        members: What the buffer will hold.
        held: All outputs that are held.
        layers: The memory's layers.

    Attributes:
        starts: The outputs that the stand-ins reach, each with the stage where they enter.
        obstacle: Why they do not reach some output.
        variables: One for each tensor of the inputs, and a last one for the targets. A row of that
            has a weight for each output in `starts`, and then the stored scores.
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
        self._score_shapes: dict[Held, tuple[int, ...]] = {}
        self._needs_teacher = self._is_refined
        try:
            self._prove(members)
        except Exception as error:  # The user's layers may raise anything.
            self.starts = {}
            self.obstacle = f"the model fails on its stand-ins with {error!r:.300}"
        width = self._place.width + sum(map(math.prod, self._score_shapes.values()))
        self._count = int(np.clip(MAX_NUMBERS // width, 1, MAX_ROWS))

    def _prove(self, members: list[Member]) -> None:
        """Runs a few stand-ins, and finds the outputs whose stored scores can be the targets.

        Those serve only if an input has one answer, whatever else is in its batch. That is not so
        for a model that is random or stateful, or for a loop that runs batch norm on each batch's
        statistics. There the teacher answers within the step.
        """
        rows = members[0][0]
        trial = self._try(rows, [0, 1])
        stored = [output for output in self.starts if _has_scores(members, output)]
        # The first row runs again, in another position and beside another row.
        again = self._try(rows, [2, 0]).scores if stored else {}
        for output in stored:
            scores = trial.scores[output]
            if answers.agree([scores[0]], [again[output][1]], output.chain):
                self._score_shapes[output] = tuple(scores.shape[1:])
                for rows, _ in members:  # It raises if the shapes do not fit.
                    self._stored_scores(rows, output.answer, output, np.arange(1))
        if trial.losses or self._score_shapes.keys() != self.starts.keys():
            self._needs_teacher = True

    def _try(self, rows: StandIns, indices: list[int]) -> Pass:
        """Runs some rows, which are repeated if the model fixes its batch size."""
        model_inputs = getattr(self._model, "inputs", None) or []
        size = next((tensor.shape[0] for tensor in model_inputs), None)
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
        for (rows, task_answers), count in zip(members, counts, strict=True):
            indices = (rng.integers(len(rows)) + np.arange(count)) % len(rows)
            by_key = {answer.key: answer for answer in task_answers}
            factors = np.tile([teacher_weights[output] for output in self.starts], (count, 1))
            scores = []
            for column, output in enumerate(self.starts):
                if output in self._score_shapes:
                    answer = by_key.get(output.answer.key)
                    factors[:, column] = 0
                    if answer:
                        factors[:, column] = sum(weights) * answer.weight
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
        shape = self._score_shapes[output]
        scores = np.full((len(indices), *shape), objective.unknown_score(kind), np.float32)
        if answer and rows.scores and answer.key in rows.scores:
            stored = rows.scores[answer.key][indices]
            if kind != answer.kind:
                converted = outputs.scores(outputs.from_scores(stored, answer.kind), kind)
                stored = backend.to_numpy(converted)
            scores[..., : stored.shape[-1]] = stored
        return scores.reshape(len(indices), math.prod(shape))

    def divergences(
        self, count: Any, step: Tensor, anchors: Anchors, scales: Scales, tokens: Any = None
    ) -> dict[Held, Tensor]:
        """Returns each output's weighted distillation loss on `count` rows.

        A language model's own texts are cut to so many `tokens` in all, if it takes any length.
        """
        *values, targets = self._gather_rows(count, step)
        if tokens is not None and self._has_free_length():
            values = _cut_texts(values, (tokens + count - 1) // count)
        inputs = self.inputs(values)
        if self._needs_teacher:
            student, anchored = teacher.with_teacher(self._model, inputs, anchors)
        else:
            student = Pass(self._model, inputs, {})
            anchored = Pass(self._model, {}, {})  # It runs nothing, and so has no scores or losses.
        wanted = anchored.scores | self._unpack_scores(targets)
        terms = {}
        for column, output in enumerate(inputs):
            weights = 1.0
            if output.chain.model is self._model:
                weights = scales.columns.get(output.index, 1.0)
            kind = output.answer.kind
            errors = objective.distillation(student.scores[output], wanted[output], kind, weights)
            features = None
            if self._is_refined:
                features = anchored.features(output)
            if features is not None:
                errors = errors + objective.feature_distillation(student.features(output), features)
            terms[output] = ops.mean(targets[:, column] * errors)
        if anchored.losses:
            first = next(iter(inputs))
            change = objective.loss_change(student.losses, anchored.losses)
            terms[first] += ops.mean(targets[:, 0]) * change / scales.overall
        return terms

    def _gather_rows(self, count: Any, step: Tensor) -> list[Tensor]:
        """Returns a step's rows of each variable. Replicas share those that one device takes."""
        stride = int(self._count * GOLDEN_RATIO) | 1
        start = ops.cast(step % self._count, "int32") * stride
        indices = start + backend.replica() + backend.replicas() * ops.arange(count, dtype="int32")
        return [backend.gather(variable, indices % self._count) for variable in self.variables]

    def _unpack_scores(self, targets: Tensor) -> dict[Held, Tensor]:
        """Returns the stored scores in rows of the last variable, where they follow the weights."""
        scores = {}
        start = len(self.starts)
        for output, shape in self._score_shapes.items():
            end = start + math.prod(shape)
            scores[output] = ops.reshape(targets[:, start:end], [-1, *shape])
            start = end
        return scores

    def _has_free_length(self) -> bool:
        """Whether the rows are a language model's texts, which every model takes at any length."""
        shapes = [(1,)] * len(self._place.leaves)
        takes_any = all(output.chain.takes(shapes, start) for output, start in self.starts.items())
        return self._is_written and takes_any

    def takes(self, x: Any) -> bool:
        """Whether the examples of a batch have the shapes of its stand-ins."""
        return [tuple(leaf.shape[1:]) for leaf in tree.flatten(x)] == self._place.shapes


def _cut_texts(values: list[Tensor], length: Any) -> list[Tensor]:
    """Cuts texts to a `length`, which may be a tensor."""
    if isinstance(length, int):
        length = max(length, SHORTEST_TEXT)
    else:
        length = ops.maximum(length, SHORTEST_TEXT)
    return [value[:, :length] for value in values]


def _has_scores(members: list[Member], output: Held) -> bool:
    """Whether each task that has an output has kept its scores."""
    key = output.answer.key
    owners = (rows for rows, answers in members if any(answer.key == key for answer in answers))
    return all(key in (rows.scores or ()) for rows in owners)
