"""The term that holds a model's old answers: on inputs like the old ones, and on the new ones."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import keras
from keras import ops, tree

from gpm_tf.backend import backend, internals
from gpm_tf.backend.base import Tensor
from gpm_tf.memory.binding import Binding
from gpm_tf.memory.records import current
from gpm_tf.memory.slots import Slot
from gpm_tf.optimizer.divergence import divergence
from gpm_tf.optimizer.pull import Pull
from gpm_tf.recording import outputs
from gpm_tf.recording.outputs import Output
from gpm_tf.rehearsal.drawing import Drawer
from gpm_tf.rehearsal.pools import Answer
from gpm_tf.rehearsal.stages import Chain

# A step rehearses as many rows as its batch has, or this share of them if an example takes the
# layers that train more than so many multiply-adds.
COSTLY_SHARE, COSTLY = 0.25, 2**20
# Whole texts would be more than that share of a small batch, so they are cut, but not below this.
SHORTEST_TEXT = 16
# A classifier that is sure feels no change until it errs, so its scores are divided by this. It was
# chosen on the validation set of turned digits. Scores for each token of a text need none.
TEMPERATURE = 3.0
# Where all old tasks are rehearsed, the pull only makes up for the share of variance that their
# moments miss. It keeps the cube of that share of its weight, and at least this. More held back
# the forecaster of ETTh1 and the digits, on their validation sets.
LEAST_PULL = 0.001
# Steps along the plain gradient bear a term of this weight, and the pull takes the rest.
MOST_UNDER_SGD = 1.0


@dataclasses.dataclass(frozen=True)
class _Held:
    """Output number `index` of a model. The new task does not train one that is `idle`."""

    chain: Chain
    index: int
    answer: Answer
    idle: bool


@dataclasses.dataclass(frozen=True)
class _Pass:
    """One batch to rehearse on: from a pool, or without a `drawer`, of the new task's inputs.

    Attributes:
        starts: The outputs that it holds, each with the stage where the batch enters its model.
        share: Its weight against the other passes'.
    """

    drawer: Drawer | None
    starts: dict[_Held, int]
    share: float

    @property
    def has_free_length(self) -> bool:
        """Whether it has a language model's own texts, of which any beginning would do."""
        if self.drawer is None or self.drawer.pool.kind != "sampled":
            return False
        shapes = [(1,)] * len(self.drawer.pool.layout.leaves)
        return all(held.chain.takes(shapes, start) for held, start in self.starts.items())


class Rehearsal:
    """What there is to rehearse, for one state of the memory.

    Args:
        binding: The memory.
        plain: Whether the optimizer is SGD, whose steps grow with the gradient.

    Attributes:
        wanted: Whether the memory has anything.
    """

    def __init__(self, binding: Binding, plain: bool) -> None:
        layers = current(binding.layers) if getattr(binding.rule, "rehearse", False) else []
        self.strength = getattr(binding.rule, "strength", 1.0)
        found = [m.curvature for one in layers for m in one.memory.matrices.values() if m.curvature]
        self._tasks = max((one.tasks for one in found), default=1)
        self._recordings = max((one.recordings for one in found), default=1)
        self._borne = 1.0
        if plain:
            self._borne = min(1.0, MOST_UNDER_SGD / (min(1.0, self.strength) * self._tasks))
        self._heads = {id(one.layer): one for one in layers if one.memory.answers}
        self._drawers = [
            (one.layer, Drawer(pool, binding.devices.hold(one.layer.weights[0])))
            for one in layers
            for pool in one.memory.pools
        ]
        self.wanted = bool(self._heads and self._drawers)
        self._models: dict[int, tuple[keras.Layer, list[_Held]]] = {}

    def _held(self, model: keras.Layer, found: Sequence[Output]) -> list[_Held]:
        """Finds each recorded head's outputs: in `model`, or else in the model that it last had."""
        if id(model) not in self._models:
            left = {key: list(head.memory.answers) for key, head in self._heads.items()}
            others = (Slot.of(head.layer).model for head in self._heads.values())
            held = _answering(Chain(model), left, found, idle=False)
            for other in {id(one): one for one in others if one not in (None, model)}.values():
                held += _answering(Chain(other), left, (), idle=True)
            self._models[id(model)] = model, held
        return self._models[id(model)][1]

    def described(self, model: keras.Layer, found: Sequence[Output]) -> list[Output]:
        """Gives outputs of no known kind the one that they were recorded with."""
        held = {h.index: h.answer.kind for h in self._held(model, found) if h.chain.model is model}
        return [dataclasses.replace(one, kind=held.get(n, one.kind)) for n, one in enumerate(found)]

    def term(
        self,
        model: keras.Layer,
        found: Sequence[Output],
        x: Any,
        size: Any,
        pull: Pull,
        step: Tensor,
    ) -> tuple[Tensor, float | None]:
        """Returns the old tasks' summed divergence from the anchored model, and the pull's share.

        The share is `None` if nothing is rehearsed.

        Args:
            model: What is being trained.
            found: Its outputs, if they are known.
            x: The batch's inputs, if they are known.
            size: Its number of examples.
            pull: Knows the anchors.
            step: The optimizer's count, which seeds the draws.
        """
        passes = self._passes(model, self._held(model, found), x)
        rows = COSTLY_SHARE if pull.example_cost > COSTLY else 1.0
        stateful = any(getattr(one, "stateful", False) for one in internals.all_layers(model))
        anchors, term = pull.anchors() if passes else {}, ops.zeros((), "float32")
        for number, one in enumerate(passes):
            part = rows * one.share / sum(other.share for other in passes)
            count = size if stateful else _ceiling(size, part)
            if one.drawer is None:
                first = tree.map_structure(lambda leaf, count=count: leaf[:count], x)
                inputs = {held: (held.chain.entering(first), 0) for held in one.starts}
            else:
                drawn = one.drawer(count, step, number + len(passes) * backend.replica())
                if rows < 1 and one.has_free_length:
                    drawn = _cut(drawn, count, x, part)
                inputs = {held: (drawn, start) for held, start in one.starts.items()}
            now = _scores(model, inputs, {})
            with backend.in_step():
                then = _scores(model, inputs, anchors)
            for held in one.starts:
                share = one.share / sum(other.share for other in passes if held in other.starts)
                term = term + share * _harm(now[held], then[held], held.answer)
        return self.strength * self._borne * term, self._pull_share(passes) if passes else None

    def _passes(self, model: keras.Layer, held: list[_Held], x: Any) -> list[_Pass]:
        passes = []
        for layer, drawer in self._drawers:
            shapes = [leaf.shape for leaf in drawer.pool.layout.leaves]
            places = ((one, one.chain.start(layer)) for one in held)
            starts = {k: n for k, n in places if n is not None and k.chain.takes(shapes, n)}
            passes += [_Pass(drawer, starts, drawer.share)] if starts else []
        idle = {one: 0 for one in held if one.idle and self._takes(one.chain, model, x)}
        return passes + [_Pass(None, idle, sum(one.share for one in passes) or 1.0)] * bool(idle)

    def _pull_share(self, passes: list[_Pass]) -> float:
        """The pull stays whole if a task lacks moments or a head, or a layer trains before them."""
        pools = [one.drawer.pool for one in passes if one.drawer]
        starts = [pair for one in passes if one.drawer for pair in one.starts.items()]
        tasks = collections.Counter[Chain]()
        for held, _ in starts:
            tasks[held.chain] = max(tasks[held.chain], held.answer.tasks)
        missed = [pool.missed for pool in pools if pool.kind == "drawn"]
        if (
            not missed
            or sum(pool.shares.sum() for pool in pools) < self._recordings - 0.25
            or tasks.total() < self._tasks
            or any(start > (one.chain.start(one.chain.entry()) or 0) for one, start in starts)
        ):
            return 1.0
        return max(LEAST_PULL, max(missed) ** 3, 1 - self._borne)

    def _takes(self, chain: Chain, model: keras.Layer, x: Any) -> bool:
        """Whether a model can run on the new task's inputs."""
        if not all(
            hasattr(one, "__getitem__") and hasattr(one, "shape") for one in tree.flatten(x)
        ):
            return False
        shapes = [tuple(one.shape[1:]) for one in tree.flatten(x)]
        if chain.model is model or internals.nodes_of(chain.model):
            return chain.model is model or chain.takes(shapes, 0)
        pools = (drawer.pool for layer, drawer in self._drawers if chain.start(layer) is not None)
        return any(shapes == [leaf.shape for leaf in pool.layout.leaves] for pool in pools)


def _answering(
    chain: Chain, left: dict[int, list[Answer | None]], found: Sequence[Output], idle: bool
) -> list[_Held]:
    """Takes the answers of a model's heads out of `left`. Its compiled losses may know better."""
    heads, held = chain.heads(len(found) or max(map(len, left.values()), default=0)), []
    for index, key in enumerate(map(id, heads)):
        if left.get(key) and (answer := left[key].pop(0)):
            own = found[index] if len(found) == len(heads) else Output("", None, 1.0, not idle)
            answer = dataclasses.replace(answer, kind=own.kind or answer.kind)
            held.append(_Held(chain, index, answer, not own.trained))
    return held


def _harm(now: Tensor, then: Tensor, answer: Answer) -> Tensor:
    soft = TEMPERATURE if len(now.shape) < 3 else 1.0
    found = divergence(now / soft, ops.stop_gradient(then) / soft, answer.kind, answer.width)
    return answer.tasks * answer.weight * soft**2 * found


def _ceiling(size: Any, share: float) -> Any:
    """Returns `share` of a number of rows, which may be a tensor, rounded up."""
    return (size * max(1, round(share * 256)) + 255) // 256


def _cut(texts: Any, count: Any, x: Any, share: float) -> Any:
    """Cuts `count` texts to `share` of the tokens in the batch `x`."""
    tokens = next(iter(tree.flatten(x)), None)
    if len(getattr(tokens, "shape", ())) != 2:
        return texts
    size, length = ops.shape(tokens)
    length = (_ceiling(size * length, share) + count - 1) // count
    length = (max if isinstance(length, int) else ops.maximum)(length, SHORTEST_TEXT)
    return tree.map_structure(lambda leaf: leaf[:, :length], texts)


def _scores(
    model: keras.Layer, inputs: dict[_Held, tuple[Any, int]], weights: dict[int, Tensor]
) -> dict[_Held, Tensor]:
    """Runs each output's model on its inputs, with other `weights`. It changes nothing."""
    shared: dict[Hashable, Any] = {}
    found: dict[Chain, list[Tensor]] = {}
    with (
        internals.stateless_scope(internals.scope_values() | weights),
        internals.keeping_losses(model),
    ):
        for held, (values, start) in inputs.items():
            if held.chain not in found:
                found[held.chain] = held.chain.outputs(values, start, shared)
    return {one: outputs.scores(found[one.chain][one.index], one.answer.kind) for one in inputs}
