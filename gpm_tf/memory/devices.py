"""The memory's arrays as non-trainable variables, each beside the weight that it protects."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import keras
import numpy as np

from gpm_tf.backend import backend
from gpm_tf.memory.records import LayerMemory
from gpm_tf.subspace import Projector, Subspace


class Devices:
    """Holds each array once, however many matrices share it, and only once a step needs it."""

    def __init__(self) -> None:
        # Each value keeps its arrays alive, so that their ids stay theirs.
        self._variables: dict[int, tuple[np.ndarray, Any]] = {}
        self._projectors: dict[Hashable, tuple[Subspace, Projector]] = {}

    def keep_only(self, memories: Iterable[LayerMemory]) -> None:
        """Lets go of all but the variables of these layers' own arrays."""
        used = {id(array) for memory in memories for array in memory.large_arrays}
        self._variables = {key: pair for key, pair in self._variables.items() if key in used}
        self._projectors = {}

    @property
    def variables(self) -> list[Any]:
        return [variable for _, variable in self._variables.values()]

    def variable(self, beside: keras.Variable, array: np.ndarray) -> Any:
        if id(array) not in self._variables:
            self._variables[id(array)] = array, backend.constant(array, beside)
        return self._variables[id(array)][1]

    def hold(self, beside: keras.Variable) -> Callable[[np.ndarray], Any]:
        return functools.partial(self.variable, beside)

    def projector(self, subspace: Subspace, weight: keras.Variable, rows: slice) -> Projector:
        """Returns the projector for a matrix of which only `rows` can change."""
        key = id(subspace.basis), id(subspace.importance), rows.indices(subspace.dim)
        if key not in self._projectors:
            projector = Projector(subspace.restricted(rows), self.hold(weight))
            self._projectors[key] = subspace, projector
        return self._projectors[key][1]
