"""The anchored rule, and its pull back to the old weights."""

from __future__ import annotations

import dataclasses
import math
import numbers
from typing import ClassVar

import numpy as np

from gpm_tf.subspace.curvature import Curvature, Factor
from gpm_tf.subspace.matrix_memory import MatrixMemory, Statistics
from gpm_tf.subspace.rules import Rule


@dataclasses.dataclass(frozen=True)
class AnchoredRule(Rule):
    """Holds the old tasks' outputs: by rehearsing them, and by a pull on the weights.

    An update keeps moments of the task's inputs, and the weights as an anchor. Each later step
    draws inputs from those moments, and adds to its loss how far the model's answers to them are
    from the anchor's. After the step, a pull takes the weights back where a quadratic model says
    that the old outputs would change (after Ritter, Botev and Barber, 2018). The loss that `fit`
    reports stays your own. No labels are needed. `threshold` has no effect, except that 1 records
    every example as it is, where the default conceals them.

    Args:
        strength: Higher keeps more of the old tasks, and learns less of the new one. A new
            strength acts at once, also on tasks that were recorded with another.
        interval: The steps from one pull to the next. By default 1 for a small model, and up to 24
            where that keeps the pull's cost near a twentieth of the steps'.
        rehearse: False leaves the pull alone, which is faster and less accurate, and keeps no
            moments of the inputs. By default True.

    Raises:
        ValueError: `strength` is not above 0, `interval` not a count, or `rehearse` not a bool.

    Example:

    >>> model = keras.Sequential([keras.Input((8,)), keras.layers.Dense(2)])
    >>> rule = gpm_tf.AnchoredRule(strength=1000)
    >>> model.compile(gpm_tf.GPMOptimizer(keras.optimizers.SGD(0.1), rule=rule), loss="mse")
    >>> old, new = np.eye(8)[:3], np.ones((3, 8))
    >>> report = model.optimizer.update_memory(model, old)
    >>> before = model(old)
    >>> history = model.fit(new, np.ones((3, 2)), epochs=20, verbose=0)
    >>> np.allclose(model(old), before, atol=0.01)
    True
    """

    name: ClassVar[str] = "anchored"
    soft: ClassVar[bool] = True
    needs_errors: ClassVar[bool] = True
    strength: float = 1.0
    interval: int | None = None
    rehearse: bool = True

    def __post_init__(self) -> None:
        value = self.strength
        if (
            isinstance(value, bool)
            or not isinstance(value, numbers.Real)
            or not 0 < value < math.inf
        ):
            raise ValueError(f"`strength` must be a number above 0, such as 1. Received: {value!r}")
        object.__setattr__(self, "strength", float(value))
        if self.interval is not None and (type(self.interval) is not int or self.interval < 1):
            raise ValueError(f"`interval` must be a positive integer. Received: {self.interval!r}")
        if not isinstance(self.rehearse, bool):
            raise ValueError(f"`rehearse` must be True or False. Received: {self.rehearse!r}")

    def updated(
        self,
        old: MatrixMemory,
        seen: Statistics,
        threshold: float,
        cap: int | None,
        twin: MatrixMemory | None = None,
    ) -> MatrixMemory:
        if seen.errors is None or seen.mass is None or seen.weights is None:
            # What the outputs feel is unknown, so the paper's rule protects all that they might.
            return Rule().updated(old, seen, threshold, cap)
        before, energy = old.curvature, seen.inputs.energy()
        rank = cap or max(seen.weights.shape[1:])
        if twin and twin.curvature:
            inputs = twin.curvature.inputs
        else:  # Tasks count on the input side as much as their outputs feel the matrix.
            scale = seen.mass / np.where(energy > 0, energy, 1)
            inputs = Factor.of(seen.inputs, scale, rank, before.inputs if before else None)
        earlier = before.outputs if before else None
        # Each matrix is weighed alone, but changes to n matrices can add up to n times the sum of
        # their separate harms (by the Cauchy-Schwarz inequality), so each counts n times.
        outputs = Factor.of(seen.errors, np.full_like(energy, seen.matrices), rank, earlier)
        # Data that is recorded with no training since the last is more of the same task.
        tasks = before.tasks + (not np.array_equal(before.anchor, seen.weights)) if before else 1
        counts = tasks, before.recordings + 1 if before else 1
        uses = seen.rows / seen.examples
        curvature = Curvature(
            inputs, outputs, seen.weights, uses, self.strength, self.interval, *counts
        )
        return dataclasses.replace(old, curvature=curvature)

    def adopted(self, memory: MatrixMemory) -> MatrixMemory:
        if memory.curvature is None:
            return memory
        curvature = dataclasses.replace(
            memory.curvature, strength=self.strength, interval=self.interval
        )
        return dataclasses.replace(memory, curvature=curvature)
