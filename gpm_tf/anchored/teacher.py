"""The teacher, which is the model with its weights at their anchors, and how far it is left."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import tree

from gpm_tf import outputs
from gpm_tf.anchored.loss import feature_divergence, softened_divergence
from gpm_tf.anchored.running import Inference
from gpm_tf.anchored.stages import Chain
from gpm_tf.anchored.tasks import Answer
from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor

# A network could keep its answers to a few refined stand-ins and still lose the features that real
# inputs need. So on those a classifier's last features are held too, with this weight. Its size
# comes from a prototype on validation images of CIFAR-100, where four times as much did as well.
FEATURE_WEIGHT = 4.0

# Returns the values, by the variables' ids, that put the weights at their anchors.
Anchors = Callable[[], dict[int, Tensor]]
Answerer = Callable[[list[np.ndarray]], list[np.ndarray]]


@dataclasses.dataclass(frozen=True)
class Held:
    """Output number `index` of a model, which rehearsal holds to the teacher's."""

    chain: Chain
    index: int
    answer: Answer

    @property
    def key(self) -> tuple[str, int]:
        return self.answer.head, self.answer.position

    def divergence(self, now: Tensor, then: Tensor) -> Tensor:
        return softened_divergence(now, then, self.answer.kind, self.answer.width)


# For each output, what enters its model, and at which stage.
Inputs = dict[Held, tuple[Any, int]]


class _Pass:
    """Runs each output's model on its inputs, with other `weights`. It changes nothing.

    Attributes:
        scores: Those of each output.
    """

    def __init__(self, model: keras.Layer, inputs: Inputs, weights: dict[int, Tensor]) -> None:
        self._inputs, self._shared = inputs, dict[Hashable, Any]()
        found: dict[Chain, list[Tensor]] = {}
        with (
            internals.stateless_scope(internals.scope_values() | weights),
            internals.keeping_losses(model),
        ):
            for held, (values, start) in inputs.items():
                if held.chain not in found:
                    found[held.chain] = held.chain.outputs(values, start, self._shared)
        self.scores = {
            held: outputs.scores(found[held.chain][held.index], held.answer.kind) for held in inputs
        }

    def features(self, held: Held) -> Tensor | None:
        """Returns what entered a classifier's head, if that is known."""
        if held.answer.kind in outputs.CONTINUOUS:
            return None
        return held.chain.features(held.index, self._inputs[held][1], self._shared)


class Teacher:
    """Compares a model that is being trained to what it was at the last update."""

    def __init__(self, model: keras.Layer, anchors: Anchors) -> None:
        self._model, self._anchors = model, anchors

    def outputs(self, x: Any) -> list[Tensor]:
        """Returns the teacher's outputs for a batch of the model's inputs."""
        with (
            backend.in_step(),
            internals.stateless_scope(internals.scope_values() | self._anchors()),
            internals.keeping_losses(self._model),
        ):
            return tree.flatten(self._model(x, training=False))

    def answerer(self, entering: Callable[[Tensor], Inputs], held: Iterable[Held]) -> Answerer:
        """Returns what gives the teacher's scores for each output, from batches of stand-ins."""

        def scores(rows: Tensor) -> list[Tensor]:
            return list(self._now(entering(rows)).scores.values())

        run = Inference([self._model, *(one.chain.model for one in held)], scores)

        def answers(batches: list[np.ndarray]) -> list[np.ndarray]:
            anchors = self._anchors()
            found = (map(backend.to_numpy, run(backend.to_tensor(one), anchors)) for one in batches)
            return [np.concatenate(parts) for parts in zip(*found, strict=True)]

        return answers

    def divergences(self, inputs: Inputs, features: bool = False) -> dict[Held, Tensor]:
        """Compares the model's scores to the teacher's, and perhaps what enters each head too."""
        now, then, found = self._now(inputs), self._then(inputs), {}
        for held, answers in then.scores.items():
            found[held] = held.divergence(now.scores[held], answers)
            if features and (old := then.features(held)) is not None:
                found[held] += FEATURE_WEIGHT * feature_divergence(now.features(held), old)
        return found

    def divergences_from(self, answers: Sequence[Tensor], inputs: Inputs) -> dict[Held, Tensor]:
        """Compares the model's scores to `answers`, which the teacher gave earlier."""
        pairs = zip(self._now(inputs).scores.items(), answers, strict=True)
        return {held: held.divergence(now, then) for (held, now), then in pairs}

    def _now(self, inputs: Inputs) -> _Pass:
        return _Pass(self._model, inputs, {})

    def _then(self, inputs: Inputs) -> _Pass:
        with backend.in_step():
            return _Pass(self._model, inputs, self._anchors())


def held_outputs(
    model: keras.Layer,
    answers: dict[tuple[str, int], Answer],
    layers: Mapping[str, tuple[keras.Layer, keras.Layer | None]],
) -> list[Held]:
    """Finds each recorded output: in `model`, or else in the model that its head was last in."""
    left = {(id(layers[head][0]), position): one for (head, position), one in answers.items()}
    count = 1 + max((position for _, position in answers), default=0)
    others = (layers[head][1] for head, _ in answers)
    held = []
    for owner in {id(one): one for one in (model, *others) if one is not None}.values():
        chain, positions = Chain(owner), collections.Counter[int]()
        compiled = outputs.of_graph(owner) if owner is model else []
        for index, head in enumerate(map(id, chain.heads(count))):
            if answer := left.pop((head, positions[head]), None):
                # A loss that was compiled since then tells the kind more surely than a guess did.
                kind = (compiled[index].kind if compiled else None) or answer.kind
                held.append(Held(chain, index, dataclasses.replace(answer, kind=kind)))
            positions[head] += 1
    return held
