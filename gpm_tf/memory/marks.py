"""Marks by which protected weights are known again when they turn up without their memory.

A variable carries a flag for as long as it lives. Its values are their own mark: a few of them
identify every copy, whichever way it was made.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import keras
import numpy as np

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import to_numpy
from gpm_tf.memory.records import Layers

_FLAG = "_gpm_protected"
_ENTRIES = 16


def set_protected(layer: keras.Layer, protected: bool) -> None:
    for weight in internals.own_weights(layer).values():
        vars(weight)[_FLAG] = protected


def is_protected(variable: Any) -> bool:
    """Whether any memory has protected this variable, and not released it."""
    return bool(vars(variable).get(_FLAG))


@dataclasses.dataclass(frozen=True)
class Mark:
    """A few values of a protected weight, at places that follow from its shape."""

    name: str
    shape: list[int]
    values: list[float]

    def is_on(self, variable: Any) -> bool:
        """Whether `variable` is a copy of the weight, or starts with one."""
        shape = list(variable.shape)
        if len(shape) != len(self.shape) or any(np.less(shape, self.shape)):
            return False
        if np.not_equal(shape, self.shape).sum() > 1 or "float" not in str(variable.dtype):
            return False
        return bool(np.allclose(_entries(variable, self.shape), self.values, rtol=1e-6, atol=0))


def marks_of(layers: Layers) -> list[Mark]:
    """Marks each protected matrix as it is now, the largest first."""
    marks = []
    for bound in layers.values():
        for site, _ in bound.sites():
            weight = site.kernel.variable
            if len(weight.shape) > 1 and not site.quantized:
                values = _entries(weight, list(weight.shape)).tolist()
                if (
                    len(set(values)) > 2 and np.isfinite(values).all()
                ):  # More than an initialiser's.
                    marks.append(Mark(bound.memory.name, list(map(int, weight.shape)), values))
    return sorted(marks, key=lambda mark: -math.prod(mark.shape))


def _entries(variable: Any, shape: list[int]) -> np.ndarray:
    places = np.linspace(0, math.prod(shape) - 1, _ENTRIES).astype(int)
    return to_numpy(variable)[np.unravel_index(places, shape)].astype(float)
