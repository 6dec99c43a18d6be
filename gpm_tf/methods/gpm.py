"""Gradient Projection Memory (Saha, Garg and Roy, ICLR 2021)."""

from __future__ import annotations

import pathlib
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf import GPMOptimizer, ProjectionMemory, Rule
from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import Task, TaskSpec
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.parts import checks, kernels, serving
from gpm_tf.methods.parts.interference import EXAMPLES, interference
from gpm_tf.methods.parts.scaling import scale_gradients
from gpm_tf.training import Step, Trainer

# A rising threshold stops here: at 1 the memory would fill with the faintest directions.
MAX_RISING_THRESHOLD = 0.999


class GPM(Finetune):
    """Keeps each update orthogonal to the inputs that earlier tasks rely on.

    A shared head is projected like any layer; a task's own head is not. `Network` says what
    happens to batch norm.

    Args:
        threshold: The share of input energy to protect: one number, or one per projected layer.
            `None` is the library's default, which conceals single examples and takes no step.
        threshold_step: What each further task adds to it.
        examples: How many random training examples a task is recorded from: one number, or one
            per projected layer.
        max_rank: The most directions to protect in a layer: a count, or a share of all.
        keep_statistics: Whether the memory keeps what `drift` and `set_threshold` need.
        statistics: What batch norm uses at test time: `per_task` or `test_batch`.
        interference: Whether the results record how later tasks disturb each layer's response to
            the first task. That reads the first task's examples again, but never trains on them.
        gain: From the second task on, the body's rate is this many times the head's. That makes up
            for what the projection takes from each step; a head would not bear such a rate. It
            scales gradients, and so needs SGD.
        gain_step: What each further task adds to it.
        frozen_norm_gain: Multiplies the gain where a shared head fixes batch norm after the first
            task. The statistics then cannot adapt to a new task, so the kernels have more to learn.
            It has no effect under an adaptive optimizer.
    """

    name = "gpm"
    rule = Rule()
    shields_inputs = True

    def __init__(
        self,
        threshold: float | Sequence[float] | None = 0.97,
        threshold_step: float = 0.0,
        examples: int | Sequence[int] = 300,
        max_rank: int | float | None = None,
        keep_statistics: bool = False,
        statistics: str = "per_task",
        interference: bool = False,
        gain: float = 1.0,
        gain_step: float = 0.0,
        frozen_norm_gain: float = 1.0,
    ) -> None:
        super().__init__(statistics)
        checks.amount("threshold_step", threshold_step)
        self.gain = checks.amount("gain", gain, zero=False)
        self.gain_step = checks.amount("gain_step", gain_step)
        self.frozen_norm_gain = checks.amount("frozen_norm_gain", frozen_norm_gain, zero=False)
        if np.asarray(examples).dtype.kind != "i" or np.min(examples) < 1:
            raise ValueError(f"`examples` must be whole numbers above 0. Received: {examples!r}")
        self.threshold, self.threshold_step, self.examples = threshold, threshold_step, examples
        self.max_rank, self.keep_statistics = max_rank, keep_statistics
        self.interference = interference

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.memory = ProjectionMemory(keep_statistics=self.keep_statistics, rule=self.rule)
        # Finds a wrong threshold or count now, rather than after the first task.
        options = {"max_rank": self.max_rank, "first_examples": self.examples}
        self.memory.check_arguments(self.protected(0), self.threshold, **options)
        self._study: dict[str, Any] = {}
        if self.interference:
            kernels.kernel_layers(self.protected(0), "The interference study")

    def protected(self, index: int) -> keras.Model:
        """Returns what a task is recorded on: the body, with the head if tasks share heads."""
        return self.network.model(index) if self.network.shares_head else self.network.body

    def step(self, task: Task) -> Step:
        frozen = self.memory.tasks > 0 and self.network.freeze_shared_norms()
        step = self.unprotected(task)
        step.wrap = lambda inner: GPMOptimizer(inner, memory=self.memory)
        gain = self.gain + self.gain_step * (task.spec.index - 1)
        gain *= self.frozen_norm_gain if frozen else 1
        if task.spec.index and gain != 1:
            scale_gradients(step, [(w, gain) for w in self.network.body.trainable_variables])
        return step

    def unprotected(self, task: Task) -> Step:
        """Returns the step that the optimizer then protects."""
        return super().step(task)

    def learn(self, task: Task, past: Callable[[int], Task], trainer: Trainer) -> None:
        gains = (self.gain, self.gain_step) != (1, 0)
        if gains and not isinstance(trainer.new_optimizer(), keras.optimizers.SGD):
            raise ValueError(
                "`gain` scales gradients, which an adaptive optimizer would undo. "
                "Use SGD, or set `gain` to 1 and `gain_step` to 0."
            )
        super().learn(task, past, trainer)
        if self.interference:
            model, first = self.protected(0), past(0)
            layers = kernels.kernel_layers(model, "The interference study")
            before = self._study.setdefault("kernels", [layer.kernel.numpy() for layer in layers])
            chosen = trainer.random(first, 2).permutation(len(first.train))[:EXAMPLES]
            self._study["found"] = interference(model, before, first.train.take(chosen)[0])

    def analyses(self) -> dict[str, Any]:
        return {"interference": self._study["found"]} if self._study else {}

    def threshold_for(self, index: int) -> Any:
        if self.threshold is None:
            return None
        first = np.asarray(self.threshold, np.float64)
        rising = np.minimum(first + self.threshold_step * index, MAX_RISING_THRESHOLD)
        return np.maximum(first, rising).tolist()

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        chosen = trainer.random(task, 1).permutation(len(task.train))[: np.max(self.examples)]
        # Each worker records every n-th example, and so its share of any leading run.
        worker, workers = trainer.cluster.worker, trainer.cluster.workers
        own = chosen[worker::workers]
        counts = np.maximum(1, -((worker - np.asarray(self.examples)) // workers)).tolist()
        size = max(trainer.evaluation_batch_size, 64)
        with warnings.catch_warnings():  # The results show the ranks, and the paper fills layers.
            warnings.filterwarnings("ignore", "The memory is saturated")
            self.memory.update(
                self.protected(task.spec.index),
                (task.train.take(own[i : i + size])[0] for i in range(0, len(own), size)),
                self.threshold_for(task.spec.index),
                exclude=self.network.task_statistics(),
                max_rank=self.max_rank,
                first_examples=counts,
                verbose=False,
            )

    def get_state(self) -> dict[str, Any]:
        memory = np.frombuffer(self.memory.to_bytes(), np.uint8)
        return {**super().get_state(), "memory": memory, "study": self._study}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self._study = dict(state.get("study", {}))
        self.memory.restore(state["memory"].tobytes())
        self.attach_memory()
        self.memory.rule = self.rule

    def attach_memory(self) -> None:
        """Puts a memory that was read from a checkpoint on the network."""
        self.memory.attach(self.protected(self.memory.tasks - 1))

    def ranks(self) -> dict[str, int]:
        return {name.removesuffix("/kernel"): rank for name, rank in self.memory.ranks().items()}

    def footprint(self) -> dict[str, int]:
        bases = sum(variable.shape.num_elements() for variable in self.memory.variables)
        importances = sum(self.memory.ranks().values()) if self.rule.soft else 0
        return {**super().footprint(), "bases": bases + importances}

    def export(self, path: pathlib.Path) -> None:
        serving.export(self.for_serving(), self.network.specs[0], path, self.memory)
