"""One body with its heads, and the batch-norm statistics of each task."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf import architectures
from gpm_tf.architectures import Architecture, Tap, TaskModel
from gpm_tf.benchmarks import Task, TaskSpec, adds_classes, shares_head
from gpm_tf.training.scoring import mixed_batches

STATISTICS = ("per_task", "test_batch")
# Batch-norm statistics are measured on at most this many training examples.
STATISTICS_EXAMPLES = 5000
# Old tasks' statistics are moved as those of this many of the new task's examples move.
MOVING_EXAMPLES = 250
# Tasks count as alike up to this `unlikeness`. Those of miniImageNet stay below 0.1.
ALIKE = 0.25


class Network:
    """The fixed-size network that most methods train.

    Methods that protect old tasks share one policy for batch norm, and take it from here. Its scale
    and offset learn on the first task only (`learning`). With a head per task, each task has its
    own statistics (`task_statistics`), which follow the weights (`moving_statistics`). With a
    shared head, nothing says which task an example is from, so the first task's statistics can be
    kept for all (`freeze_shared_norms`).

    Args:
        architecture: The recipe.
        specs: The tasks. Heads are created as their tasks come.
        seed: For weights and dropout.
        statistics: What batch norm uses at test time: `per_task` statistics, measured on a task's
            training data just after learning it, or each `test_batch`'s own, as in the paper.
        widths: In place of the architecture's.
        tap: See `Architecture.body`.

    Attributes:
        shares_head: Whether tasks are told apart by nothing, not even batch-norm statistics.
        grows: Whether tasks add classes to one head. It is made of a layer for each task's new
            classes, and every task is tested with all of them.
    """

    def __init__(
        self,
        architecture: Architecture,
        specs: Sequence[TaskSpec],
        seed: int,
        statistics: str = "per_task",
        widths: Sequence[int] | None = None,
        tap: Tap | None = None,
    ) -> None:
        self.specs, self.shares_head = list(specs), shares_head(specs)
        self.grows = adds_classes(specs)
        self.body = architecture.body(specs[0].input_shape, seed=seed, widths=widths, tap=tap)
        self.norms = architectures.norm_layers(self.body)
        self._learning_norms = [norm for norm in self.norms if norm.trainable]
        self._architecture, self._seed = architecture, seed
        # A test batch is from one task, so its statistics would give that task's classes away.
        self._by_test_batch = statistics == "test_batch" and bool(self.norms) and not self.grows
        self._heads: dict[str, keras.layers.Dense] = {}
        self._models: dict[str, keras.Model] = {}
        self._statistics: dict[str, list[np.ndarray]] = {}
        self._views: dict[str, keras.Model] = {}

    def model(self, index: int) -> keras.Model:
        """Returns the body with a task's head, for training."""
        spec = self.specs[index]
        if self.grows:
            return self._grown(index)
        if spec.head not in self._models:
            seed = self.seed_for(index)
            head = self._architecture.head(
                self.body.output.shape[-1], spec.classes, name=f"head_{spec.head}", seed=seed
            )
            self._heads[spec.head] = head
            self._models[spec.head] = keras.Model(self.body.input, head(self.body.output))
        return self._models[spec.head]

    def _grown(self, index: int) -> keras.Model:
        """Returns the body with the outputs of the tasks up to `index`."""
        features, known, names = self.body.output, 0, []
        for spec in self.specs[: index + 1]:
            if spec.classes > known:
                names.append(name := f"task_{spec.index}")
                if name not in self._heads:
                    size, seed = spec.classes - known, self.seed_for(spec.index)
                    self._heads[name] = self._architecture.head(
                        features.shape[-1], size, name=f"head_{name}", seed=seed
                    )
                known = spec.classes
        if names[-1] not in self._models:
            logits = keras.ops.concatenate([self._heads[name](features) for name in names], axis=1)
            self._models[names[-1]] = keras.Model(self.body.input, logits)
        return self._models[names[-1]]

    def _newest(self) -> keras.Model:
        """Returns the model with all the outputs that a growing head has so far."""
        return max(self._models.values(), key=lambda model: model.output.shape[-1])

    def seed_for(self, index: int) -> int:
        """Returns a seed for what is created in one task."""
        return int(np.random.SeedSequence([self._seed, index]).generate_state(1)[0] >> 1)

    def shared(self) -> keras.Model:
        """Returns the part that all tasks train: the body, and the head if there is just one."""
        one_head = self.shares_head and len({spec.head for spec in self.specs}) == 1
        return self.model(0) if one_head and not self.grows else self.body

    def learning(self, index: int) -> list[keras.Variable]:
        """Returns a task's weights, without batch norm's scale and offset after the first task."""
        frozen = {id(weight) for norm in self.norms for weight in norm.weights if index}
        return [w for w in self.model(index).trainable_variables if id(w) not in frozen]

    def task_statistics(self) -> list[keras.Variable]:
        """Returns the batch-norm statistics that each task may overwrite with its own."""
        norms = [] if self.shares_head else self.norms
        return [weight for norm in norms for weight in (norm.moving_mean, norm.moving_variance)]

    def freeze_shared_norms(self) -> bool:
        """Under a shared head, fixes batch norm as it is now. Returns whether that changes any.

        Dropout ahead of a fixed norm is turned off. The statistics were measured without it, and
        no longer absorb its variance, which would grow from layer to layer: training would then
        fit a network with far larger outputs than the one that is tested.
        """
        if not (self.shares_head and self._learning_norms):
            return False
        for norm in self._learning_norms:
            norm.trainable = False
        for dropout in architectures.dropout_before_norms(self.body):
            dropout.rate = 0.0
        return True

    def offset(self, index: int) -> int:
        """Returns the number of classes in the heads that come before a task's."""
        classes = {spec.head: spec.classes for spec in self.specs}
        return sum(list(classes.values())[: list(classes).index(self.specs[index].head)])

    def name_of(self, index: int) -> str:
        """Names a task's own model in an export."""
        return f"task_{index}" if self.shares_head else self.specs[index].head

    def validating(self) -> contextlib.AbstractContextManager[None]:
        return architectures.batch_statistics(self.body)

    def measure_statistics(
        self, task: Task, batch_size: int, substitutes: Sequence[tuple[Any, Any]] = ()
    ) -> None:
        """Measures batch norm's statistics on a task, with any values in place of weights."""
        if not self.norms:
            return
        found = self._measured(task, STATISTICS_EXAMPLES, batch_size, substitutes)
        architectures.assign_statistics(self.body, found)
        if not self.shares_head:
            self._store(task.spec.head, found)

    @contextlib.contextmanager
    def moving_statistics(
        self,
        task: Task,
        batch_size: int,
        substitutes: Callable[[int], Sequence[tuple[Any, Any]]] | None = None,
        shielded: bool = False,
    ) -> Iterator[None]:
        """Keeps the stored statistics of earlier tasks right across the learning of `task`.

        `substitutes` gives, by an earlier task's index, any values that it has for weights. If
        the method has `shielded` the old inputs, the weights change mostly for inputs that are
        unlike them. So only a task that is like the new one then has its statistics moved.
        """
        earlier = [spec for spec in self.specs if spec.head in self._statistics]

        def measure() -> list[list[np.ndarray]]:
            if substitutes is None and earlier:
                return [self._measured(task, MOVING_EXAMPLES, batch_size, ())] * len(earlier)
            views = (substitutes(spec.index) for spec in earlier) if substitutes else ()
            return [self._measured(task, MOVING_EXAMPLES, batch_size, view) for view in views]

        before = measure()
        yield
        for spec, *change in zip(earlier, before, measure(), strict=True):
            old = self._statistics[spec.head]
            if not shielded or architectures.unlikeness(old, change[0]) <= ALIKE:
                self._store(spec.head, architectures.moved_statistics(self.body, old, *change))

    def _measured(
        self, task: Task, examples: int, batch_size: int, substitutes: Sequence[tuple[Any, Any]]
    ) -> list[np.ndarray]:
        batch_size = max(batch_size, 64)
        batches = (x for x, _ in mixed_batches(task.train, batch_size))
        with keras.StatelessScope(substitutes) if substitutes else contextlib.nullcontext():
            return architectures.measure_statistics(
                self.body, itertools.islice(batches, math.ceil(examples / batch_size))
            )

    def _store(self, head: str, statistics: list[np.ndarray]) -> None:
        self._statistics[head] = statistics
        if head in self._views:
            for variable, value in zip(self._views[head].statistics, statistics, strict=True):
                variable.assign(value)

    def for_testing(self, index: int) -> keras.Model:
        if self._by_test_batch:
            return _ByBatch(self.model(index))
        return self.stored(index)

    def stored(self, index: int) -> keras.Model:
        """Returns a task's model with stored statistics, which can be served."""
        return self._newest() if self.grows else self._view(self.specs[index].head)

    def for_serving(self) -> keras.Model | dict[str, keras.Model]:
        """Returns the one model, or a model per head, each with its stored statistics."""
        if self.grows:
            return self._newest()
        views = {name: self._view(name) for name in self._heads}
        return next(iter(views.values())) if self.shares_head and len(views) == 1 else views

    def _view(self, head: str) -> keras.Model:
        if head not in self._statistics:
            return self._models[head]
        if head not in self._views:
            self._views[head] = TaskModel(self.body, self._heads[head], self._statistics[head])
        return self._views[head]

    def footprint(self) -> dict[str, int]:
        weights = [w for layer in [self.body, *self._heads.values()] for w in layer.weights]
        return {
            "weights": sum(math.prod(weight.shape) for weight in weights),
            "task_statistics": sum(x.size for found in self._statistics.values() for x in found),
        }

    def ceiling(self) -> int:
        """Returns the sum of d² over the shared kernels, each with d inputs."""
        shapes = [weight.shape for weight in self.shared().weights if len(weight.shape) > 1]
        return sum(math.prod(shape[:-1]) ** 2 for shape in shapes)

    def get_state(self) -> dict[str, Any]:
        return {
            "body": [variable.numpy() for variable in self.body.variables],
            "heads": {name: head.get_weights() for name, head in self._heads.items()},
            "statistics": dict(self._statistics),
        }

    def set_state(self, state: dict[str, Any]) -> None:
        for variable, value in zip(self.body.variables, state["body"], strict=True):
            variable.assign(value)
        for spec in self.specs:
            if (name := f"task_{spec.index}" if self.grows else spec.head) in state["heads"]:
                self.model(spec.index)
                self._heads[name].set_weights(state["heads"][name])
        self._statistics, self._views = dict(state["statistics"]), {}


class _ByBatch(keras.Model):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(autocast=False)
        self.model, self.built = model, True

    def call(self, inputs: Any) -> Any:
        with architectures.batch_statistics(self.model):
            return self.model(inputs, training=False)
