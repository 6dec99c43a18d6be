"""Teaches a merged model each source's answers on that source's stand-ins, by distillation."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.core import outputs
from gpm_tf.core.anchored import tasks
from gpm_tf.core.anchored.objective import distillation
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import Arrays, Place, StandIns, apportion
from gpm_tf.core.merging.sources import Members, Source

# Sets of stand-ins that enter a model at the same place, each with its weight in the loss.
_WeightedSets = list[tuple[StandIns, float]]


class Lesson(keras.Model):
    """Takes a batch of stand-ins for each model, and gives the student's divergence from all."""

    def __init__(self, student: keras.Model, sources: list[Source], members: Members) -> None:
        # Under mixed precision the rows would be cast to 16 bits, which turns ids into others.
        super().__init__(name="lesson", dtype="float32")
        self.student = student
        self.built = True
        parts: dict[tuple[Source, Place], _WeightedSets] = collections.defaultdict(list)
        for source in sources:
            for task in source.live.tasks:
                for rows in task.stand_ins:
                    parts[source, rows.place].append((rows, source.shares[task.name] * rows.share))
        # Keras would take the weights of the other models for its own, and train them too.
        self.__dict__.update(parts=dict(parts), members=members, chain=Chain(student))

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Any]:
        """Yields without end a batch for each model and place, packed as the `x` of `fit`."""
        while True:
            yield (tuple(_draw_batch(weighted, size, rng) for weighted in self.parts.values()),)

    def call(self, batches: Any) -> Any:
        terms = []
        for ((source, place), weighted), batch in zip(self.parts.items(), batches, strict=True):
            entry = source.named[place.entry]
            values = place.nest(batch)
            teacher_start = source.chain.start_for(place, entry) or 0
            teacher_outputs = source.chain.outputs(values, teacher_start, {})
            student_start = self.chain.start_for(place, source.twins[id(entry)])
            student_outputs = self.chain.outputs(values, student_start, {})
            for answer in tasks.answers_of(source.live.tasks).values():
                head = source.named[answer.head]
                twin = source.twins[id(head)]
                if (source, head) in self.members[twin]:
                    student = _head_scores(self.chain, student_outputs, twin, answer)
                    teacher = _head_scores(source.chain, teacher_outputs, head, answer)
                    weight = answer.weight * sum(share for _, share in weighted)
                    terms.append(weight * ops.mean(distillation(student, teacher, answer.kind)))
        return sum(terms)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any
    ) -> Any:
        return y_pred


def _draw_batch(weighted: _WeightedSets, size: int, rng: np.random.Generator) -> Arrays:
    """Draws rows from each set, in proportion to its weight."""
    sets, shares = zip(*weighted, strict=True)
    counts = apportion(shares, size, rng)
    parts = (
        rows.values(rng.integers(len(rows), size=count))
        for rows, count in zip(sets, counts, strict=True)
    )
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _head_scores(chain: Chain, values: list[Any], head: keras.Layer, answer: tasks.Answer) -> Any:
    """Picks an answer's output among the `values` of all outputs, and returns its scores."""
    pairs = zip(values, chain.heads(len(values)), strict=True)
    of_head = [value for value, layer in pairs if layer is head]
    return outputs.scores(of_head[answer.position], answer.kind)
