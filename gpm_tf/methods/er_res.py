"""Experience replay with reservoir sampling (Chaudhry et al., 2019)."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import ArrayExamples, Task, TaskSpec
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.parts import checks
from gpm_tf.methods.parts.pooling import JointStep, Pooled
from gpm_tf.training import Trainer


class ERRes(Finetune):
    """Joins each batch with examples from a memory, which is a uniform sample of all seen so far.

    Args:
        memory_size: The examples that it holds.
        replay_batch_size: How many of them join each batch.
        options: Those of `Finetune`.
    """

    name = "er_res"

    def __init__(
        self, memory_size: int = 1000, replay_batch_size: int = 10, **options: Any
    ) -> None:
        super().__init__(**options)
        self.memory_size = checks.count("memory_size", memory_size)
        self.replay_batch_size = checks.count("replay_batch_size", replay_batch_size)

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.x, self.y = np.zeros((0, *specs[0].input_shape), np.float32), np.zeros(0, np.int32)
        self.seen = 0

    def train(self, task: Task, trainer: Trainer) -> None:
        index, stored = task.spec.index, len(self.y)
        pool = Pooled([ArrayExamples(self.x, self.y), task.train], [0, self.network.offset(index)])
        # The memory does not depend on the weights, so it is kept as indices into the pool.
        slots, orders = list(range(stored)), list[np.ndarray]()

        def order(epoch: int) -> np.ndarray:
            while len(orders) <= epoch:  # A resumed fit goes through the earlier epochs too.
                random = trainer.random(task, 2, len(orders))
                stream = stored + random.permutation(len(task.train))
                orders.append(self._with_replay(stream, slots, trainer.batch_size, random))
            return orders[epoch]

        epochs = trainer.fit(
            JointStep(self.network, index),
            Task(task.spec, pool, task.validation),
            batch_size=trainer.batch_size + self.replay_batch_size,
            order=order,
        )
        order(epochs - 1)
        self.x, self.y = pool.take(np.array(slots))

    def measure_statistics(self, task: Task, trainer: Trainer) -> None:
        if self.network.grows:  # One set of statistics serves all classes so far.
            task = Task(task.spec, ArrayExamples(self.x, self.y), task.validation)
        super().measure_statistics(task, trainer)

    def _with_replay(
        self, stream: np.ndarray, slots: list[int], size: int, random: np.random.RandomState
    ) -> np.ndarray:
        """Follows each batch of `stream` with replayed examples, and then offers it to `slots`."""
        draws = np.random.default_rng(random.randint(2**31 - 1))
        order: list[int] = []
        for start in range(0, len(stream), size):
            batch = stream[start : start + size].tolist()
            source, count = slots or batch, self.replay_batch_size
            order += batch
            order += [source[i] for i in draws.choice(len(source), count, len(source) < count)]
            for example, lot in zip(batch, draws.random(len(batch)), strict=True):
                self.seen += 1
                if len(slots) < self.memory_size:
                    slots.append(example)
                elif (slot := int(lot * self.seen)) < self.memory_size:
                    slots[slot] = example
        return np.array(order)

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "x": self.x, "y": self.y, "seen": self.seen}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.x, self.y, self.seen = state["x"], state["y"], state["seen"]

    def footprint(self) -> dict[str, int]:
        return {**super().footprint(), "examples": self.x.size}
