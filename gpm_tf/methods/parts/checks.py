"""Checks of settings and pairings, made before any training."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import Any

from gpm_tf.benchmarks import TaskSpec, shares_head


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise ValueError(f"`{name}` must be a whole number of {least} or more. Received: {value!r}")
    return int(value)


def amount(name: str, value: Any, zero: bool = True) -> float:
    """Returns a finite number that is above 0, or is 0 where `zero` allows that."""
    real = isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)
    if not real or value < 0 or not (zero or value):
        allowed = "of 0 or more" if zero else "above 0"
        raise ValueError(f"`{name}` must be a number {allowed}. Received: {value!r}")
    return float(value)


def per_layer(name: str, value: Any, layers: int) -> list[Any]:
    """Spreads one value over the layers, or checks that a list has one for each."""
    values = list(value) if isinstance(value, list | tuple) else [value] * layers
    if len(values) != layers:
        raise ValueError(
            f"`{name}` has {len(values)} values, but the network has {layers} layers to apply it "
            "to. Give one value, or one for each."
        )
    return values


def own_heads(method: str, specs: Sequence[TaskSpec]) -> None:
    if shares_head(specs):
        raise ValueError(
            f"{method} needs the task's identity at test time, but these tasks share a head and do "
            "not give it. Choose a benchmark with a head per task. For permuted tasks, bind "
            "PermutedMNIST.shared_head=False."
        )
