"""The memory's arrays as TensorFlow variables, each beside the weight that it protects."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from gpm_tf.memory.workers import variable_beside
from gpm_tf.subspace import MatrixMemory, Projector, Subspace


class Devices:
    """Holds each array of one state of the memory once, however many matrices share it.

    A projector is made when a step first needs it, so a layer that stays frozen has none.

    Args:
        matrices: Each matrix's memory, with a weight of its layer.
        earlier: That of the state before, from which unchanged arrays are taken over.
    """

    def __init__(
        self, matrices: list[tuple[MatrixMemory, keras.Variable]], earlier: Devices | None = None
    ) -> None:
        # Each value keeps its arrays alive, so that their ids stay theirs.
        self._variables: dict[int, tuple[np.ndarray, tf.Variable]] = {}
        self._projectors: dict[Hashable, tuple[Subspace, Projector]] = {}
        for matrix, weight in matrices:
            for array in matrix.large_arrays:
                if id(array) not in self._variables:
                    found = earlier and earlier._variables.get(id(array))
                    self._variables[id(array)] = found or (array, variable_beside(weight, array))

    def hold(self, weight: keras.Variable) -> Callable[[np.ndarray], Any]:
        """Returns a function that gives an array's variable, or makes one beside `weight`."""
        variables = self._variables
        return lambda a: variables[id(a)][1] if id(a) in variables else variable_beside(weight, a)

    def projector(
        self, subspace: Subspace, weight: keras.Variable, rows: slice = slice(None)
    ) -> Projector:
        """Returns the projector for a matrix of which only `rows` can change."""
        key = id(subspace.basis), id(subspace.importance), rows.indices(subspace.dim)
        if key not in self._projectors:
            projector = Projector(subspace.restricted(rows), self.hold(weight))
            self._projectors[key] = subspace, projector
        return self._projectors[key][1]
