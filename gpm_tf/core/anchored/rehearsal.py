"""The extra loss of a step, which holds the old tasks' answers."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Hashable, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from gpm_tf.core.adapters.layers import takes_any_batch
from gpm_tf.core.anchored import objective, tasks, teacher
from gpm_tf.core.anchored.at_head.holding import Holding
from gpm_tf.core.anchored.buffer import Buffer, Member
from gpm_tf.core.anchored.scale import Scales
from gpm_tf.core.anchored.stand_ins import OutputKey, StandIns
from gpm_tf.core.anchored.tasks import Answer, Task, Tasks
from gpm_tf.core.anchored.teacher import Anchors, Held, Inputs, NamedLayers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.outputs import Output
from gpm_tf.core.subspace import AnchoredRule

RECORD_AGAIN = "If you still have its inputs, `forget` it and record them again"


class Rehearsal:
    """What one model rehearses, while its tasks keep their `tasks.outline`. Call `fill` next.

    Args:
        model: The model that is being trained.
        records: The memory's tasks.
        layers: The memory's layers.
        anchors: Gives the teacher's weights.
        example_cost: The multiply-adds that one example takes in the layers that train.

    Attributes:
        holding: The part for tasks that are rehearsed at the head, if there are any.
        batch_share: The rows that a step rehearses, for each example of its batch.
        obstacles: For each task that is not rehearsed through all layers that train, the cause and
            the fix.
    """

    def __init__(
        self,
        model: keras.Layer,
        records: Tasks,
        layers: NamedLayers,
        anchors: Anchors,
        example_cost: float,
    ) -> None:
        tuning = objective.TUNING
        self.model = model
        self.obstacles: dict[str, str] = {}
        self.batch_share = 1.0
        if example_cost > tuning.costly:
            is_refined = any(rows.origin == "refined" for rows in tasks.stand_ins_of(records))
            self.batch_share = tuning.refined_share if is_refined else tuning.costly_share
        self._anchors = anchors
        self._held = teacher.held_outputs(model, tasks.answers_of(records), layers)
        self._whole_batches = not takes_any_batch(model)
        self._all_buffers = {
            key: Buffer(model, list(members.values()), self._held, layers)
            for key, members in _by_buffer(records).items()
        }
        self._buffers = {key: buffer for key, buffer in self._all_buffers.items() if buffer.starts}
        self.holding = Holding.of(model, records, self._held, layers, anchors)
        # The share of the pull, and then each output's whole weight.
        self._weights: Any = None

    @property
    def variables(self) -> list[Any]:
        """What a step reads."""
        parts: list[Any] = [*self._buffers.values(), *filter(None, [self.holding])]
        return [self._weights, *(variable for part in parts for variable in part.variables)]

    @property
    def pull_share(self) -> Tensor:
        """What the pull is multiplied by in a step that rehearses."""
        share = backend.read(self._weights)[0]
        return share * self.holding.scarcity if self.holding else share

    def fill(self, records: Tasks, rule: AnchoredRule, sgd: bool) -> None:
        """Takes in the tasks' stand-ins and weights. The same arguments give the same rows."""
        obstacles = {task.name: self._obstacle(task) for task in records if task.anchored}
        self.obstacles = {name: obstacle for name, obstacle in obstacles.items() if obstacle}
        weights = objective.weights(records, rule, obstacles.keys() - self.obstacles.keys(), sgd)
        whole = collections.defaultdict[OutputKey, float](float)
        for task in records:
            for answer in task.answers:
                whole[answer.key] += weights.rehearsal[task.name] * answer.weight
        members = _by_buffer(records)
        shares = {
            key: [weights.rehearsal[name] * rows.share + 1e-30 for name, rows in members[key]]
            for key in self._buffers
        }
        reaching = collections.defaultdict[Held, float](float)
        for key, buffer in self._buffers.items():
            for held in buffer.starts:
                reaching[held] += sum(shares[key])
        rng = np.random.default_rng(len(records))
        for key, buffer in self._buffers.items():
            share = sum(shares[key])
            taught = {held: whole[held.answer.key] * share / reaching[held] for held in reaching}
            buffer.fill(list(members[key].values()), shares[key], taught, rng)
        if self.holding:
            self.holding.fill(
                records, weights.rehearsal, objective.weights(records, rule).rehearsal
            )
        values = [weights.pull_share, *(whole[held.answer.key] for held in self._held)]
        if self._weights is None:  # Within a replica's step, an assignment would miss the others.
            self._weights = backend.variable(np.array(values, np.float32), self.model.weights[0])
        else:
            self._weights.assign(np.array(values, np.float32))

    def _obstacle(self, task: Task) -> str:
        """Says why a task is not rehearsed through all layers that train, if it is not."""
        if not task.can_be_rehearsed:
            return f"it has no stand-ins, as an export has none. {RECORD_AGAIN}"
        if task.holds_features and not task.answers:
            return "" if self.holding else "this model has no head. Call its own `fit`"
        keys = {answer.key for answer in task.answers}
        outputs = [held for held in self._held if held.answer.key in keys]
        if not outputs:
            return "its head is in no model at hand. Call `memory.attach` on a model that has it"
        if task.features:
            return self._obstacle_at_head(task)
        buffers = [self._all_buffers[_buffer_key(rows)] for rows in task.stand_ins]
        reached = [(held, b.starts[held]) for b in buffers for held in outputs if held in b.starts]
        if not reached:
            return f"{buffers[0].obstacle}. Change a model with `gpm_tf.widen`. {RECORD_AGAIN}"
        if all(start > (held.chain.start(held.chain.entry()) or 0) for held, start in reached):
            return (
                f"its stand-ins enter at '{task.stand_ins[0].place.entry}', and earlier layers "
                f"train now. Freeze those again. {RECORD_AGAIN}"
            )
        return ""

    def _obstacle_at_head(self, task: Task) -> str:
        """Another model's head needs no rows, as it does not train."""
        is_in_model = task.answers[0].key in {answer.key for answer in self.answers.values()}
        if self.holding and (self.holding.old_classes or not is_in_model):
            return ""
        return (
            "its head is no longer a plain Dense layer with the features that it had. Change a "
            f"model with `gpm_tf.widen`. {RECORD_AGAIN}"
        )

    @property
    def answers(self) -> dict[int, Answer]:
        """The record of each output of the model that is held, by its number."""
        return {held.index: held.answer for held in self._held if held.chain.model is self.model}

    def teacher_outputs(self, x: Any) -> list[Tensor]:
        """Returns the teacher's outputs for a batch of the model's inputs."""
        with (
            backend.in_step(),
            internals.stateless_scope(internals.scope_values() | self._anchors()),
            internals.keeping_losses(self.model),
        ):
            return tree.flatten(self.model(x, training=False))

    def _from_teacher(self, inputs: Inputs) -> dict[Held, Tensor]:
        student, anchored = teacher.with_teacher(self.model, inputs, self._anchors)
        now = student.scores
        then = anchored.scores
        return {
            held: ops.mean(objective.distillation(now[held], then[held], held.answer.kind))
            for held in inputs
        }

    def described(self, compiled: Sequence[Output]) -> list[Output]:
        """Gives the model's outputs the kinds that they are rehearsed as."""
        outputs = list(compiled)
        for index, answer in self.answers.items():
            outputs[index] = dataclasses.replace(outputs[index], kind=answer.kind)
        return outputs

    def term(
        self, compiled: Sequence[Output], x: Any, size: Any, step: Tensor, scales: Scales
    ) -> Tensor | None:
        """Returns the old tasks' weighted divergence, or `None` if there is none.

        A head that the new task does not train is *idle*. It is also held on the new task's inputs.

        Args:
            compiled: The model's outputs, if they are known.
            x: The batch's inputs, if they are known.
            size: Its number of examples.
            step: The optimizer's count, which picks the rows.
            scales: Those of the user's loss. The result is still to be given the overall one.
        """
        buffers = self._buffers.values()
        idle = [held for held in self._held if self._is_idle(held, compiled, x)]
        share = self.batch_share / (2 if idle and buffers else 1)
        parts = collections.defaultdict[Held, list[Tensor]](list)
        for buffer in buffers:
            count = size if self._whole_batches else _ceiling(size, share / len(buffers))
            tokens = self._tokens(x, share / len(buffers))
            divergences = buffer.divergences(count, step, self._anchors, scales, tokens)
            for held, divergence in divergences.items():
                parts[held].append(divergence)
        terms = {held: sum(divergences[1:], divergences[0]) for held, divergences in parts.items()}
        if idle:
            # Evenly spaced examples are the same, however the batch is shared among replicas.
            stride = 1 if self._whole_batches else round(1 / share)
            some = tree.map_structure(lambda leaf: leaf[::stride], x)
            inputs = {held: (held.chain.entering(some), 0) for held in idle}
            for held, divergence in self._from_teacher(inputs).items():
                term = backend.read(self._weights)[1 + self._held.index(held)] * divergence
                terms[held] = (term + terms[held]) / 2 if held in terms else term
        return sum(terms.values()) if terms else None

    def _tokens(self, x: Any, share: float) -> Any:
        """Returns a `share` of the tokens in a batch, if the model is costly and it has any."""
        first = next(iter(tree.flatten(x)), None)
        if self.batch_share == 1 or len(getattr(first, "shape", ())) != 2:
            return None
        size, length = ops.shape(first)
        return _ceiling(size * length, share)

    def _is_idle(self, held: Held, compiled: Sequence[Output], x: Any) -> bool:
        """Whether the new task does not train an output, whose model can run on its inputs `x`."""
        leaves = tree.flatten(x)
        if not all(hasattr(leaf, "__getitem__") and hasattr(leaf, "shape") for leaf in leaves):
            return False  # No examples can be taken from them.
        if held.chain.model is self.model:
            return held.index < len(compiled) and not compiled[held.index].trained
        if internals.nodes_of(held.chain.model):
            return held.chain.takes([tuple(leaf.shape[1:]) for leaf in leaves], 0)
        return any(buffer.takes(x) for buffer in self._buffers.values() if held in buffer.starts)


def _buffer_key(rows: StandIns) -> Hashable:
    return rows.place, rows.origin == "written"


def _by_buffer(records: Tasks) -> dict[Hashable, dict[tuple[str, StandIns], Member]]:
    """Sorts the sets of stand-ins into buffers, each under its task's name and itself.

    What a head answered while it had no loss counts only until a later task trains it.
    """
    members = collections.defaultdict[Hashable, dict[tuple[str, StandIns], Member]](dict)
    trained_later: set[OutputKey] = set()
    for task in reversed(records):
        answers = [a for a in task.answers if a.trained or a.key not in trained_later]
        trained_later.update(answer.key for answer in answers if answer.trained)
        for rows in task.stand_ins:
            members[_buffer_key(rows)][task.name, rows] = rows, answers
    return members


def _ceiling(size: Any, share: float) -> Any:
    """Returns `share` of a number of rows, which may be a tensor, rounded up."""
    return size if share == 1 else (size * max(1, round(share * 256)) + 255) // 256
