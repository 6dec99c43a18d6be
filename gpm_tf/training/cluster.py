"""The devices and workers of a run."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf


def on_gpu() -> bool:
    """Whether TensorFlow sees a GPU, and so trains on it."""
    return bool(tf.config.get_visible_devices("GPU"))


class Cluster:
    """A `tf.distribute` strategy, with what a training loop needs to know of it.

    Attributes:
        replicas: Replicas on all workers.
        workers: Processes.
        worker: This process's index. Number 0 is the chief, and the only one that writes.
    """

    def __init__(self, strategy: tf.distribute.Strategy | None = None) -> None:
        self.strategy = strategy or tf.distribute.get_strategy()
        if getattr(self.strategy.cluster_resolver, "task_type", None) == "evaluator":
            raise ValueError(
                "An evaluator stands outside the cluster, and would write as a second chief. "
                "The workers do the scoring: start no evaluator."
            )
        self.distributed = self.strategy is not tf.distribute.get_strategy() or (
            tf.distribute.has_strategy()
        )
        self.replicas = self.strategy.num_replicas_in_sync
        local: list[int] = []
        self.spread(lambda replica: local.append(replica) or 0)  # type: ignore[func-returns-value]
        self.workers = self.replicas // len(local)
        self.worker = min(local) // len(local)

    @property
    def is_chief(self) -> bool:
        return self.worker == 0

    def spread(self, value_of: Callable[[int], Any]) -> Any:
        """Gives each local replica `value_of(its number among all replicas)`."""
        return self.strategy.experimental_distribute_values_from_function(
            lambda context: value_of(int(context.replica_id_in_sync_group))
        )

    def agreed(self, values: Any) -> list[float]:
        """Returns the chief's list of numbers, for a decision that all workers must share."""
        return self.gather(values)[0].tolist()

    def gather(self, values: Any) -> np.ndarray:
        """Returns every worker's list of numbers, as rows. It waits for all of them."""
        row = np.asarray(values, np.float64)
        if self.workers == 1:
            return row[None]
        table = np.zeros((self.replicas, len(row)))

        def own_row(replica: int) -> tf.Tensor:
            mine = table.copy()
            mine[replica] = row
            return tf.constant(mine)

        table = self.strategy.reduce("SUM", self.spread(own_row), axis=None).numpy()
        return table[:: self.replicas // self.workers]
