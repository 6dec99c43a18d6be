"""What the memory holds about one layer. These values are never changed, only replaced."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator

import keras

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import Unprojectable, loose_sites, sites_of
from gpm_tf.adapters.hold import rewrites_itself
from gpm_tf.adapters.sites import Site
from gpm_tf.subspace import MatrixMemory

# Why a weight is free, if `include="trainable"` passed it over. Training it later is a mistake.
SKIPPED = "not trainable when it was recorded"


class ProtectionWarning(UserWarning):
    """Protection is weaker than asked for, or leaves a layer no room to learn.

    Its message names the cause and the fix. In a job that nobody watches, make it an error.

    Example:

    >>> import warnings
    >>> model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, use_bias=False)])
    >>> with warnings.catch_warnings():  # Within this block, each such warning is an error.
    ...     warnings.simplefilter("error", gpm_tf.ProtectionWarning)
    ...     gpm_tf.ProjectionMemory().update(model, np.eye(2))  # Both directions are in use.
    Traceback (most recent call last):
    gpm_tf.memory.records.ProtectionWarning: The memory is saturated, ...
    """


def warn(message: str) -> None:
    warnings.warn(message, ProtectionWarning, stacklevel=3)


def listed(names: list[str], limit: int = 8) -> str:
    """Joins names for a message, shortening a long list."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


@dataclasses.dataclass(frozen=True, eq=False)
class LayerMemory:
    """A layer's protection, apart from any live layer.

    Attributes:
        name: The layer's path in the model; unique within a memory.
        matrices: By site name.
        frozen: Why each frozen weight is, by its key in `internals.own_weights`.
        free: Likewise, for weights that are left free.
    """

    name: str
    matrices: dict[str, MatrixMemory] = dataclasses.field(default_factory=dict)
    frozen: dict[str, str] = dataclasses.field(default_factory=dict)
    free: dict[str, str] = dataclasses.field(default_factory=dict)

    @property
    def protects(self) -> bool:
        return bool(self.matrices or self.frozen)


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
    """Returns the `variable_key` of every weight in these layers."""
    weights = (w for bound in layers.values() for w in internals.own_weights(bound.layer).values())
    return set(map(internals.variable_key, weights))


def named_matrices(memories: list[LayerMemory]) -> dict[str, MatrixMemory]:
    """Returns the matrices by path, without anchored vectors, which have no directions to show."""
    return {
        f"{memory.name}/{name}": matrix
        for memory in memories
        for name, matrix in memory.matrices.items()
        if not matrix.is_vector
    }


def weighted_layers(*roots: keras.Layer) -> list[keras.Layer]:
    return [layer for layer in internals.all_layers(*roots) if internals.own_weights(layer)]


def layer_paths(model: keras.Layer) -> dict[int, str]:
    """Names each layer by its path below `model`."""
    paths = {id(model): model.name}
    for parent in internals.all_layers(model):
        prefix = "" if parent is model else f"{paths[id(parent)]}/"
        for child in internals.children(parent):
            paths.setdefault(id(child), prefix + child.name)
    return paths
