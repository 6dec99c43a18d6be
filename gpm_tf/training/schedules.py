"""Learning-rate schedules. Each is a function of the losses so far, so resuming needs no state."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence


class Schedule:
    """Sets the rate of each step, and may end a task early.

    Attributes:
        keeps_best: Whether a task ends with the weights of its lowest validation loss.
    """

    keeps_best = False

    def rate(self, initial: float, progress: float, losses: Sequence[float]) -> float:
        """Returns the rate at `progress` in [0, 1), after epochs with these validation losses."""
        return initial

    def finished(self, initial: float, losses: Sequence[float]) -> bool:
        return False

    def is_best(self, losses: Sequence[float], epochs: int) -> bool:
        """Whether the task should end with the weights of its newest epoch, unless one follows."""
        return self.keeps_best and losses[-1] < min(losses[:-1], default=math.inf)


@dataclasses.dataclass
class Constant(Schedule):
    """Keeps the initial rate."""


@dataclasses.dataclass
class LinearDecay(Schedule):
    """Holds the rate for the share `hold` of a task's steps, then lowers it linearly to 0."""

    hold: float = 0.5

    def __post_init__(self) -> None:
        if not 0 <= self.hold < 1:
            raise ValueError(f"`hold` must be in [0, 1). Received: {self.hold!r}")

    def rate(self, initial: float, progress: float, losses: Sequence[float]) -> float:
        return initial * min(1.0, (1 - progress) / (1 - self.hold))


@dataclasses.dataclass
class ExponentialDecay(Schedule):
    """Multiplies the rate by `factor` after each epoch, and keeps the best of the `last` epochs."""

    factor: float = 0.95
    last: int = 5
    keeps_best = True

    def __post_init__(self) -> None:
        if not 0 < self.factor <= 1 or self.last < 1:
            raise ValueError(f"`factor` must be in (0, 1] and `last` at least 1. Received: {self}")

    def rate(self, initial: float, progress: float, losses: Sequence[float]) -> float:
        return initial * self.factor ** len(losses)

    def is_best(self, losses: Sequence[float], epochs: int) -> bool:
        recent = losses[max(0, epochs - self.last) :]
        return bool(recent) and super().is_best(recent, epochs)


@dataclasses.dataclass
class Plateau(Schedule):
    """The paper's schedule, which also keeps the best epoch's weights.

    Args:
        patience: Epochs without a new lowest validation loss before the rate is divided.
        divisor: What it is divided by.
        minimum: The task ends once the rate is below this.
    """

    patience: int = 6
    divisor: float = 2.0
    minimum: float = 1e-5
    keeps_best = True

    def __post_init__(self) -> None:
        if self.patience < 1 or self.divisor <= 1:
            raise ValueError(
                f"`patience` must be at least 1 and `divisor` above 1. Received: {self}"
            )

    def rate(self, initial: float, progress: float, losses: Sequence[float]) -> float:
        rate, best, waited = initial, math.inf, 0
        for loss in losses:
            best, waited = (loss, 0) if loss < best else (best, waited + 1)
            if waited == self.patience:
                rate, waited = rate / self.divisor, 0
        return rate

    def finished(self, initial: float, losses: Sequence[float]) -> bool:
        return self.rate(initial, 0.0, losses) < min(self.minimum, initial)
