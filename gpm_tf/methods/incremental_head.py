"""The library's `IncrementalHead`, on a body that is frozen or goes on learning."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

import gpm_tf
from gpm_tf.architectures import Architecture
from gpm_tf.benchmarks import TaskSpec
from gpm_tf.methods.anchored import Anchored
from gpm_tf.methods.finetune import Finetune
from gpm_tf.methods.gpm import GPM
from gpm_tf.methods.read_out import ReadOut, Stream

LEARNERS = {"anchored": Anchored, "gpm": GPM, None: Finetune}


class ClosedForm(ReadOut):
    """Calls `gpm_tf.learn_classes` once a task, which also corrects for the body's drift.

    Args:
        width: See `gpm_tf.IncrementalHead`.
        penalty: Likewise.
        rule: What protects a body that learns on more than one task: `"anchored"` or `"gpm"`, each
            at its defaults, or `None` for nothing.
        options: Those of `ReadOut`.
    """

    name = "incremental_head"

    def __init__(
        self,
        width: int | None = None,
        penalty: float | None = None,
        rule: str | None = "anchored",
        **options: Any,
    ) -> None:
        super().__init__(**options)
        if rule not in list(LEARNERS):
            raise ValueError(f"`rule` must be one of {list(LEARNERS)}. Received: {rule!r}")
        self.width, self.penalty, self.rule = width, penalty, rule

    def new_learner(self) -> Finetune:
        return LEARNERS[self.rule if self._protects() else None]()

    def _protects(self) -> bool:
        return self.learning_tasks > 1 and self.feature_layer != "inputs"

    def build(self, architecture: Architecture, specs: Sequence[TaskSpec], seed: int) -> None:
        super().build(architecture, specs, seed)
        self.head = gpm_tf.IncrementalHead(self.width, self.penalty, self._protects(), seed)
        self.model = keras.Model(self.features.input, self.head(self.features.output))

    def add(self, batches: Stream, classes: int) -> None:
        # The stream ends by itself, so its batches need no limit. A run goes on where old classes
        # may be lost, since it has their test sets and is there to measure that loss.
        gpm_tf.learn_classes(self.model, batches, force=True, steps=2**31, verbose=False)
        if len(missing := np.setdiff1d(np.arange(classes), self.head.classes)):
            raise ValueError(
                f"The class with the output {missing[0]} has no training examples. Give it some, "
                "or take it out of the test set."
            )

    def _arrays(self) -> dict[str, np.ndarray]:
        self.head.save_own_variables(arrays := dict[str, np.ndarray]())
        return arrays

    def get_state(self) -> dict[str, Any]:
        return {**super().get_state(), "head": self._arrays()}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        self.head.load_own_variables(state["head"])

    def footprint(self) -> dict[str, int]:
        sizes = {name: array.size for name, array in self._arrays().items()}
        found = super().footprint()
        copy = found["weights"] if self.head.follow_drift else 0
        sums = sum(sizes.get(name, 0) for name in ("counts", "totals", "products"))
        return {**found, "sums": sums, "weight_copies": copy}
