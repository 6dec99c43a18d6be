"""The extra loss of a step: a distillation loss that holds the old tasks' answers."""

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
from gpm_tf.core.anchored.teacher import Anchors, Held, NamedLayers
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.backend.base import Tensor
from gpm_tf.core.outputs import Output
from gpm_tf.core.subspace import AnchoredRule

# The fix that ends most warnings of a task that cannot be rehearsed.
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
            for key, members in _sort_into_buffers(records).items()
        }
        self._buffers = {key: buffer for key, buffer in self._all_buffers.items() if buffer.starts}
        self.holding = Holding.of(model, records, self._held, layers, anchors)
        # The share of the pull, and then each output's whole weight.
        self._weights: Any = None

    @property
    def variables(self) -> list[Any]:
        """What a step reads."""
        parts: list[Any] = list(self._buffers.values())
        if self.holding:
            parts.append(self.holding)
        return [self._weights, *(variable for part in parts for variable in part.variables)]

    @property
    def pull_share(self) -> Tensor:
        """What the pull is multiplied by in a step that rehearses."""
        share = backend.read(self._weights)[0]
        if self.holding:
            return share * self.holding.scarcity
        return share

    def fill(self, records: Tasks, rule: AnchoredRule, sgd: bool) -> None:
        """Takes in the tasks' stand-ins and weights. The same arguments give the same rows."""
        obstacles = {task.name: self._obstacle(task) for task in records if task.anchored}
        self.obstacles = {name: obstacle for name, obstacle in obstacles.items() if obstacle}
        rehearsed = obstacles.keys() - self.obstacles.keys()
        weights = objective.weights(records, rule, rehearsed, sgd)
        output_weights = collections.defaultdict[OutputKey, float](float)
        for task in records:
            for answer in task.answers:
                output_weights[answer.key] += weights.rehearsal[task.name] * answer.weight
        self._fill_buffers(records, weights.rehearsal, output_weights)
        if self.holding:
            in_refit = objective.weights(records, rule).rehearsal
            self.holding.fill(records, weights.rehearsal, in_refit)
        values = [weights.pull_share, *(output_weights[held.answer.key] for held in self._held)]
        if self._weights is None:  # Within a replica's step, an assignment would miss the others.
            self._weights = backend.schedule(np.array(values, np.float32), self.model.weights[0])
        else:
            self._weights.assign(np.array(values, np.float32))

    def _fill_buffers(
        self, records: Tasks, task_weights: dict[str, float], output_weights: dict[OutputKey, float]
    ) -> None:
        """Fills each buffer. Those that reach the same output share that output's weight."""
        members = _sort_into_buffers(records)
        shares = {
            key: [task_weights[name] * rows.share + 1e-30 for name, rows in members[key]]
            for key in self._buffers
        }
        totals = collections.defaultdict[Held, float](float)
        for key, buffer in self._buffers.items():
            for held in buffer.starts:
                totals[held] += sum(shares[key])
        rng = np.random.default_rng(len(records))
        for key, buffer in self._buffers.items():
            teacher_weights = {
                held: output_weights[held.answer.key] * sum(shares[key]) / total
                for held, total in totals.items()
            }
            buffer.fill(list(members[key].values()), shares[key], teacher_weights, rng)

    def _obstacle(self, task: Task) -> str:
        """Says why a task is not rehearsed through all layers that train, if it is not."""
        if not task.can_be_rehearsed:
            return f"it has no stand-ins, as an export has none. {RECORD_AGAIN}"
        if task.holds_features and not task.answers:
            if self.holding:
                return ""
            return "this model has no head. Call its own `fit`"
        keys = {answer.key for answer in task.answers}
        outputs = [held for held in self._held if held.answer.key in keys]
        if not outputs:
            return "its head is in no model at hand. Call `memory.attach` on a model that has it"
        if task.features:
            return self._obstacle_at_head(task)
        buffers = [self._all_buffers[_buffer_key(rows)] for rows in task.stand_ins]
        reached = []
        for buffer in buffers:
            reached += [(held, start) for held, start in buffer.starts.items() if held in outputs]
        if not reached:
            return f"{buffers[0].obstacle}. Change a model with `gpm_tf.widen`. {RECORD_AGAIN}"
        if all(start > (held.chain.start(held.chain.entry()) or 0) for held, start in reached):
            return (
                f"its stand-ins enter at '{task.stand_ins[0].place.entry}', and earlier layers "
                f"train now. Freeze those again. {RECORD_AGAIN}"
            )
        return ""

    def _obstacle_at_head(self, task: Task) -> str:
        """As `_obstacle`, for rows of features. Another model's head is safe without them."""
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

    def _distil_on_batch(self, outputs: list[Held], x: Any, share: float) -> dict[Held, Tensor]:
        """Returns each output's weighted divergence from the teacher, on a `share` of a batch."""
        # Evenly spaced examples are the same, however the batch is shared among replicas.
        stride = 1 if self._whole_batches else round(1 / share)
        examples = tree.map_structure(lambda leaf: leaf[::stride], x)
        inputs = {held: (held.chain.entering(examples), 0) for held in outputs}
        student, anchored = teacher.with_teacher(self.model, inputs, self._anchors)
        terms = {}
        for held in outputs:
            weight = backend.read(self._weights)[1 + self._held.index(held)]
            kind = held.answer.kind
            errors = objective.distillation(student.scores[held], anchored.scores[held], kind)
            terms[held] = weight * ops.mean(errors)
        return terms

    def _distil_on_stand_ins(
        self, x: Any, size: Any, share: float, step: Tensor, scales: Scales
    ) -> dict[Held, Tensor]:
        """Returns each output's weighted divergence. The buffers split a `share` of the batch."""
        terms: dict[Held, Tensor] = {}
        for buffer in self._buffers.values():
            buffer_share = share / len(self._buffers)
            count = size if self._whole_batches else _take_share(size, buffer_share)
            tokens = self._count_tokens(x, buffer_share)
            divergences = buffer.divergences(count, step, self._anchors, scales, tokens)
            for held, divergence in divergences.items():
                if held in terms:
                    divergence = terms[held] + divergence
                terms[held] = divergence
        return terms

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
        idle = [held for held in self._held if self._is_idle(held, compiled, x)]
        share = self.batch_share
        if idle and self._buffers:
            share /= 2  # Stand-ins and new inputs each get half of the rows.
        terms = self._distil_on_stand_ins(x, size, share, step, scales)
        if idle:
            for held, term in self._distil_on_batch(idle, x, share).items():
                if held in terms:
                    term = (term + terms[held]) / 2
                terms[held] = term
        return sum(terms.values()) if terms else None

    def _count_tokens(self, x: Any, share: float) -> Any:
        """Returns a `share` of the tokens in a batch, if the model is costly and it has any."""
        first = next(iter(tree.flatten(x)), None)
        if self.batch_share == 1 or len(getattr(first, "shape", ())) != 2:
            return None
        size, length = ops.shape(first)
        return _take_share(size * length, share)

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


def _sort_into_buffers(records: Tasks) -> dict[Hashable, dict[tuple[str, StandIns], Member]]:
    """Sorts the sets of stand-ins into buffers, each under its task's name and itself.

    What a head answered while it had no loss counts only until a later task trains it.
    """
    members = collections.defaultdict[Hashable, dict[tuple[str, StandIns], Member]](dict)
    trained_later: set[OutputKey] = set()
    for task in reversed(records):
        answers = [
            answer for answer in task.answers if answer.trained or answer.key not in trained_later
        ]
        trained_later.update(answer.key for answer in answers if answer.trained)
        for rows in task.stand_ins:
            members[_buffer_key(rows)][task.name, rows] = rows, answers
    return members


def _take_share(size: Any, share: float) -> Any:
    """Returns `share` of a number of rows, which may be a tensor, rounded up."""
    if share == 1:
        return size
    # The share is taken in 256ths, so that the arithmetic stays in whole numbers.
    return (size * max(1, round(share * 256)) + 255) // 256
