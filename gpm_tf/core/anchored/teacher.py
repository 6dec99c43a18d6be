"""Finds the outputs that rehearsal holds, and runs them with the present weights or the anchor's.

The model with its weights at the anchor is the *teacher*. It answers where a task has no scores.
"""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import keras
from keras import ops

from gpm_tf.core import outputs
from gpm_tf.core.anchored import objective
from gpm_tf.core.anchored.stages import Chain
from gpm_tf.core.anchored.stand_ins import OutputKey, Place
from gpm_tf.core.anchored.tasks import Answer
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor

# Returns the values, by the variables' ids, that put the weights at their anchors.
Anchors = Callable[[], dict[int, Tensor]]
# The memory's layers by name, each with the last model in which it was a head.
NamedLayers = Mapping[str, tuple[keras.Layer, keras.Layer | None]]


@dataclasses.dataclass(frozen=True)
class Held:
    """Output number `index` of a model, which rehearsal holds."""

    chain: Chain
    index: int
    answer: Answer

    def start(self, place: Place, layers: NamedLayers) -> int | None:
        """Returns the stage of its model where such stand-ins enter, if they fit any."""
        return self.chain.start_for(place, layers[place.entry][0])


# For each output, what enters its model, and at which stage.
Inputs = dict[Held, tuple[Any, int]]


class Pass:
    """Runs each output's model on its inputs, with other `weights`. It changes nothing.

    Attributes:
        scores: Those of each output.
        losses: What the layers gave to `add_loss`.
    """

    def __init__(self, model: keras.Layer, inputs: Inputs, weights: dict[int, Tensor]) -> None:
        self._inputs = inputs
        self._shared: dict[Hashable, Any] = {}
        self.losses: list[Tensor] = []
        results: dict[Chain, list[Tensor]] = {}
        with (
            internals.stateless_scope(internals.scope_values() | weights, self.losses),
            internals.keeping_losses(model),
        ):
            for held, (values, start) in inputs.items():
                if held.chain not in results:
                    results[held.chain] = held.chain.outputs(values, start, self._shared)
        self.scores = {
            held: outputs.scores(results[held.chain][held.index], held.answer.kind)
            for held in inputs
        }

    def features(self, held: Held) -> Tensor | None:
        """Returns what entered a classifier's head, if that is known."""
        if held.answer.kind in outputs.CONTINUOUS:
            return None
        return held.chain.features(held.index, self._inputs[held][1], self._shared)


def teach(model: keras.Layer, inputs: Inputs, anchors: Anchors) -> Pass:
    """Runs the teacher. It knows nothing of the columns that an output has gained since."""
    with backend.in_step():
        teacher = Pass(model, inputs, anchors())
    for held, scores in teacher.scores.items():
        width = held.answer.width
        if width is not None and width < scores.shape[-1]:
            unknown = objective.unknown_score(held.answer.kind)
            teacher.scores[held] = ops.where(ops.arange(scores.shape[-1]) < width, scores, unknown)
    return teacher


def with_teacher(model: keras.Layer, inputs: Inputs, anchors: Anchors) -> tuple[Pass, Pass]:
    """Runs the model and then the teacher, on the same random numbers."""
    with backend.same_draws() as rewind:
        student = Pass(model, inputs, {})
        rewind()
        return student, teach(model, inputs, anchors)


def held_outputs(
    model: keras.Layer, answers: Mapping[OutputKey, Answer], layers: NamedLayers
) -> list[Held]:
    """Finds each recorded output: in `model`, or else in the model that its head was last in."""
    unmatched = {
        (id(layers[answer.head][0]), answer.position): answer for answer in answers.values()
    }
    count = 1 + max((position for _, position in answers), default=0)
    owners = [model, *(layers[head][1] for head, _ in answers)]
    held = []
    for owner in {id(owner): owner for owner in owners if owner is not None}.values():
        chain = Chain(owner)
        positions = collections.Counter[int]()
        compiled = []
        if owner is model:
            compiled = outputs.describe_graph(model)
        for index, head in enumerate(map(id, chain.heads(count))):
            if answer := unmatched.pop((head, positions[head]), None):
                # A loss that was compiled since then tells the kind more surely than a guess did.
                if compiled:
                    answer = dataclasses.replace(answer, kind=compiled[index].kind or answer.kind)
                held.append(Held(chain, index, answer))
            positions[head] += 1
    return held
