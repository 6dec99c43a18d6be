"""The library's anchored rule, as a user of `compile` and `fit` has it."""

from __future__ import annotations

from typing import Any

import keras

from gpm_tf import AnchoredRule
from gpm_tf.benchmarks import Task
from gpm_tf.methods.gpm import GPM
from gpm_tf.methods.parts import checks
from gpm_tf.training import Step, Trainer

# By default a task is recorded from this share of its examples, within these limits.
EXAMPLES_SHARE, FEWEST_EXAMPLES, MOST_EXAMPLES = 1 / 3, 1000, 10_000
BATCH_SIZE = 32


class Anchored(GPM):
    """Pulls the weights back where the old tasks' outputs would change: see `gpm_tf.AnchoredRule`.

    A task's own head shapes what is recorded, and is not anchored itself.

    Args:
        strength: See the rule.
        interval: See the rule.
        recorded: How many random training examples a task is recorded from. By default a third of
            them, but at least 1,000 and at most 10,000.
        rehearse: See the rule.
        options: Those of `GPM`. Its thresholds and `examples` have no effect.
    """

    name = "anchored"

    def __init__(
        self,
        strength: float = 1.0,
        interval: int | None = None,
        recorded: int | None = None,
        rehearse: bool = True,
        **options: Any,
    ) -> None:
        super().__init__(**{**options, "threshold": 1.0, "threshold_step": 0.0, "examples": 1})
        self.strength, self.interval, self.rehearse = strength, interval, rehearse
        self.recorded = None if recorded is None else checks.count("recorded", recorded)
        self.rule = AnchoredRule(strength, interval, rehearse)

    def protected(self, index: int) -> keras.Model:
        return self.network.model(index)

    def step(self, task: Task) -> Step:
        step = super().step(task)
        step.finalizes_epochs = True
        wrap, loss = step.wrap, step.loss

        def rehearsing(inner: Any) -> Any:
            optimizer = wrap(inner)

            def total(x: Any, y: Any) -> Any:
                own = loss(x, y)
                with self.network.validating():  # No stored statistics are right for all tasks.
                    term = optimizer.rehearsal_loss(step.model, x)
                return own + term - keras.ops.stop_gradient(term)

            vars(step)["loss"] = total
            return optimizer

        step.wrap = rehearsing
        return step

    def consolidate(self, task: Task, trainer: Trainer) -> None:
        usual = min(max(FEWEST_EXAMPLES, int(EXAMPLES_SHARE * len(task.train))), MOST_EXAMPLES)
        chosen = trainer.random(task, 1).permutation(len(task.train))[: self.recorded or usual]
        own = chosen[trainer.cluster.worker :: trainer.cluster.workers]
        model = self.protected(task.spec.index)
        head = [] if self.network.shares_head else [model.layers[-1]]
        self.memory.update(
            model,
            [task.train.take(own[i : i + BATCH_SIZE])[0] for i in range(0, len(own), BATCH_SIZE)],
            exclude=[*self.network.task_statistics(), *head],
            max_rank=self.max_rank,
            seed=self.network.seed_for(task.spec.index),
            outputs="logits",
            verbose=False,
        )

    def attach_memory(self) -> None:
        """Every old head must be found again, and is then rehearsed through its own model."""
        models = list(dict.fromkeys(map(self.protected, range(self.memory.tasks))))
        if models[1:] and not self.network.grows:
            self.memory.attach(keras.Model(models[0].input, [model.output for model in models]))
        for model in models[-1:] if self.network.grows else models:
            self.memory.attach(model)

    def footprint(self) -> dict[str, int]:
        return {**super().footprint(), "bases": self.memory.nbytes // 4}
