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


class Lesson(keras.Model):
    """Takes a batch of stand-ins for each model, and gives the student's divergence from all."""

    def __init__(self, student: keras.Model, sources: list[Source], members: Members) -> None:
        # Under mixed precision the rows would be cast to 16 bits, which turns ids into others.
        super().__init__(name="lesson", dtype="float32")
        self.student, self.built = student, True
        parts = collections.defaultdict[tuple[Source, Place], list[tuple[StandIns, float]]](list)
        for source in sources:
            for task in source.live.tasks:
                for rows in task.stand_ins:
                    parts[source, rows.place].append((rows, source.shares[task.name] * rows.share))
        # Keras would take the weights of the other models for its own, and train them too.
        self.__dict__.update(parts=dict(parts), members=members, chain=Chain(student))

    def batches(self, size: int, rng: np.random.Generator) -> Iterator[Any]:
        while True:
            yield (tuple(_batch(weighted, size, rng) for weighted in self.parts.values()),)

    def call(self, batches: Any) -> Any:
        terms = []
        for ((source, place), weighted), batch in zip(self.parts.items(), batches, strict=True):
            entry = source.named[place.entry]
            values = place.nest(batch)
            then = source.chain.outputs(values, source.chain.start_for(place, entry) or 0, {})
            now = self.chain.outputs(
                values, self.chain.start_for(place, source.twins[id(entry)]), {}
            )
            for answer in tasks.answers_of(source.live.tasks).values():
                head = source.named[answer.head]
                twin = source.twins[id(head)]
                if (source, head) in self.members[twin]:
                    ours = _scores(self.chain, now, twin, answer)
                    theirs = _scores(source.chain, then, head, answer)
                    weight = answer.weight * sum(share for _, share in weighted)
                    terms.append(weight * ops.mean(distillation(ours, theirs, answer.kind)))
        return sum(terms)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any
    ) -> Any:
        return y_pred


def _batch(weighted: list[tuple[StandIns, float]], size: int, rng: np.random.Generator) -> Arrays:
    sets, shares = zip(*weighted, strict=True)
    counts = apportion(shares, size, rng)
    parts = (
        rows.values(rng.integers(len(rows), size=n)) for rows, n in zip(sets, counts, strict=True)
    )
    return tuple(map(np.concatenate, zip(*parts, strict=True)))


def _scores(chain: Chain, values: list[Any], head: keras.Layer, answer: tasks.Answer) -> Any:
    pairs = zip(values, chain.heads(len(values)), strict=True)
    of_head = [value for value, layer in pairs if layer is head]
    return outputs.scores(of_head[answer.position], answer.kind)
