"""Teaches a merged model each source's answers on that source's stand-ins, by distillation."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from gpm_tf import outputs
from gpm_tf.anchored import pools, tasks
from gpm_tf.anchored.loss import softened_divergence
from gpm_tf.anchored.stages import Chain
from gpm_tf.merging.sources import Members, Source


class Lesson(keras.Model):
    """Takes a batch of stand-ins for each model, and gives the student's divergence from all."""

    def __init__(self, student: keras.Model, sources: list[Source], members: Members) -> None:
        # Under mixed precision the rows would be cast to 16 bits, which turns ids into others.
        super().__init__(name="lesson", dtype="float32")
        self.student, self.built = student, True
        parts = collections.defaultdict[tuple[Source, Any], list[tuple[pools.Pool, float]]](list)
        for source in sources:
            for task in source.live.tasks:
                for pool in task.pools:
                    parts[source, pool.place].append((pool, source.shares[task.name]))
        # Keras would take the weights of the other models for its own, and train them too.
        self.__dict__.update(parts=dict(parts), members=members, chain=Chain(student))

    def batches(self, rows: int, rng: np.random.Generator) -> Iterator[Any]:
        while True:
            drawn = [np.split(pools.draw(own, 16 * rows, rng), 16) for own in self.parts.values()]
            yield from ((batch,) for batch in zip(*drawn, strict=True))

    def call(self, batches: Any) -> Any:
        terms = []
        for ((source, _), own), rows in zip(self.parts.items(), batches, strict=True):
            entry, values = source.named[own[0][0].entry], own[0][0].layout.unpacked(rows)
            then = source.chain.outputs(values, source.chain.start(entry) or 0, {})
            now = self.chain.outputs(values, self.chain.start(source.twins[id(entry)]), {})
            for (name, position), one in tasks.answers_of(source.live.tasks).items():
                head, twin = source.named[name], source.twins[id(source.named[name])]
                if (source, head) in self.members[twin]:
                    pair = (
                        _output(self.chain, now, twin, position),
                        _output(source.chain, then, head, position),
                    )
                    ours, theirs = (outputs.scores(value, one.kind) for value in pair)
                    weight = one.weight * sum(
                        share * float(pool.shares.sum()) for pool, share in own
                    )
                    terms.append(weight * softened_divergence(ours, theirs, one.kind, None))
        return sum(terms)

    def compute_loss(
        self, x: Any = None, y: Any = None, y_pred: Any = None, *_: Any, **__: Any
    ) -> Any:
        return y_pred


def _output(chain: Chain, values: list[Any], head: keras.Layer, position: int) -> Any:
    pairs = zip(values, chain.heads(len(values)), strict=True)
    return [value for value, one in pairs if one is head][position]
