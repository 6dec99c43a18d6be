"""What the memory holds about one layer. These values are never changed, only replaced."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator

import keras
import numpy as np

from gpm_tf.adapters.base import Unprojectable, loose_sites, sites_of
from gpm_tf.adapters.layers import SKIPPED, rewrites_itself
from gpm_tf.adapters.sites import Site
from gpm_tf.backend import backend, internals
from gpm_tf.rehearsal.pools import Answer, Pool
from gpm_tf.subspace import MatrixMemory


@dataclasses.dataclass(frozen=True, eq=False)
class LayerMemory:
    """A layer's protection, apart from any live layer.

    Attributes:
        name: The layer's path in the model; unique within a memory.
        matrices: By site name.
        frozen: Why each frozen weight is, by its key in `internals.own_weights`.
        free: Likewise, for weights that are left free.
        pools: The inputs to rehearse on that enter the model here.
        answers: The outputs that this layer makes, in the model's order.
    """

    name: str
    matrices: dict[str, MatrixMemory] = dataclasses.field(default_factory=dict)
    frozen: dict[str, str] = dataclasses.field(default_factory=dict)
    free: dict[str, str] = dataclasses.field(default_factory=dict)
    pools: tuple[Pool, ...] = ()
    answers: tuple[Answer | None, ...] = ()

    @property
    def protects(self) -> bool:
        return bool(self.matrices or self.frozen)

    @property
    def large_arrays(self) -> list[np.ndarray]:
        """The arrays that a training step reads from variables."""
        arrays = [array for matrix in self.matrices.values() for array in matrix.large_arrays]
        return arrays + [array for pool in self.pools for array in pool.arrays.values()]


@dataclasses.dataclass(frozen=True, eq=False)
class BoundLayer:
    """A live layer with its memory.

    Attributes:
        superseded: Whether a wider layer or a copy has taken over this memory. The layer stays
            protected, but reports leave it out, and so do the files of other models.
    """

    layer: keras.Layer
    memory: LayerMemory
    superseded: bool = False

    def sites(self) -> Iterator[tuple[Site, MatrixMemory]]:
        """Yields the recorded sites that the layer still has."""
        try:
            sites = sites_of(self.layer)
        except Unprojectable:
            sites = []
        for site in [*sites, *loose_sites(self.layer, sites)]:
            matrix = self.memory.matrices.get(site.name)
            known = matrix is not None and (site in sites or matrix.curvature is not None)
            if known and matrix and matrix.subspace.dim == site.dim:
                yield site, matrix

    def drifts(self) -> dict[str, float | None]:
        """Returns the drift of each matrix, or `None` for one that has no statistics."""
        sites = ((s, m) for s, m in self.sites() if not s.quantized and not m.is_vector)
        return {site.name: matrix.drift(site.matrix()) for site, matrix in sites}

    def with_matrices(self, matrices: dict[str, MatrixMemory]) -> BoundLayer:
        memory = dataclasses.replace(self.memory, matrices={**self.memory.matrices, **matrices})
        return dataclasses.replace(self, memory=memory)

    def treatment(self) -> dict[str, tuple[str, str]]:
        """Maps each weight's key to `protected`, `frozen` or `free`, and the reason."""
        protected = {id(variable) for site, _ in self.sites() for variable in site.variables}
        result = {}
        for key, weight in internals.own_weights(self.layer).items():
            if key in self.memory.frozen:
                result[key] = ("frozen", self.memory.frozen[key])
            elif key in self.memory.free:
                result[key] = ("free", self.memory.free[key])
            elif id(weight) in protected:
                result[key] = ("protected", "")
            elif self.memory.protects:
                result[key] = ("frozen", "added to a protected layer")
            elif SKIPPED in self.memory.free.values():
                result[key] = ("free", SKIPPED)
            else:
                result[key] = ("free", "new")
        return result

    @property
    def stays_in_inference(self) -> bool:
        """Whether the layer would rewrite frozen weights, such as statistics, in training."""
        state = {id(weight) for weight in internals.state_weights(self.layer)}
        weights = internals.own_weights(self.layer)
        frozen = any(id(weights.get(key)) in state for key in self.memory.frozen)
        return frozen and rewrites_itself(self.layer)


# By the layer's id.
Layers = dict[int, BoundLayer]


def current(layers: Layers) -> list[BoundLayer]:
    """Returns the layers that reports show."""
    return [bound for bound in layers.values() if not bound.superseded]


def keys_of(layers: Layers) -> set[int]:
    """Returns the `backend.key` of every weight in these layers."""
    weights = (w for bound in layers.values() for w in internals.own_weights(bound.layer).values())
    return set(map(backend.key, weights))


def named_matrices(memories: list[LayerMemory]) -> dict[str, MatrixMemory]:
    """Returns the matrices by path, without anchored vectors, which have no directions to show."""
    return {
        f"{memory.name}/{name}": matrix
        for memory in memories
        for name, matrix in memory.matrices.items()
        if not matrix.is_vector
    }


def free_name(layers: Layers, wanted: str) -> str:
    """Returns `wanted`, with a number after it if one of `layers` has that name."""
    taken = {bound.memory.name for bound in current(layers)}
    names = (f"{wanted}~{copy}" if copy > 1 else wanted for copy in itertools.count(1))
    return next(name for name in names if name not in taken)


def joined(layers: Layers, more: Layers) -> Layers:
    """Adds those of `more` that `layers` lacks, under names of their own."""
    layers = dict(layers)
    for key, bound in more.items():
        if key not in layers:
            memory = dataclasses.replace(bound.memory, name=free_name(layers, bound.memory.name))
            layers[key] = dataclasses.replace(bound, memory=memory)
    return layers
