"""What a memory holds, as values that are never changed, only replaced."""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from gpm_tf.core.adapters.base import known_sites, loose_sites
from gpm_tf.core.adapters.layers import SKIPPED, rewrites_itself, weighted_layers
from gpm_tf.core.adapters.sites import Site
from gpm_tf.core.anchored import tasks
from gpm_tf.core.anchored.tasks import Tasks
from gpm_tf.core.backend import backend, internals
from gpm_tf.core.messages import warn
from gpm_tf.core.subspace import AnchoredRule, MatrixMemory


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
        old_inputs: If it has gained inputs since the last update, True for each that it had.
    """

    layer: keras.Layer
    memory: LayerMemory
    superseded: bool = False
    old_inputs: np.ndarray | None = None

    def sites(self) -> Iterator[tuple[Site, MatrixMemory]]:
        """Yields the recorded sites that the layer still has."""
        sites = known_sites(self.layer)
        for site in [*sites, *loose_sites(self.layer, sites)]:
            matrix = self.memory.matrices.get(site.name)
            if matrix is None or matrix.subspace.dim != site.dim:
                continue
            if site in sites or matrix.curvature is not None:  # A loose weight is only anchored.
                yield site, matrix

    def drifts(self) -> dict[str, float | None]:
        """Returns the drift of each matrix, or `None` for one that has no statistics."""
        return {
            site.name: matrix.drift(site.matrix())
            for site, matrix in self.sites()
            if not site.quantized and not matrix.is_vector
        }

    def with_matrices(self, matrices: dict[str, MatrixMemory]) -> BoundLayer:
        memory = dataclasses.replace(self.memory, matrices={**self.memory.matrices, **matrices})
        return dataclasses.replace(self, memory=memory)

    def treatment(self) -> dict[str, tuple[str, str]]:
        """Maps each weight's key to `protected`, `frozen` or `free`, and the reason."""
        protected = {id(variable) for site, _ in self.sites() for variable in site.variables}
        treatments = {}
        for key, weight in internals.own_weights(self.layer).items():
            if key in self.memory.frozen:
                treatments[key] = ("frozen", self.memory.frozen[key])
            elif key in self.memory.free:
                treatments[key] = ("free", self.memory.free[key])
            elif id(weight) in protected:
                treatments[key] = ("protected", "")
            elif self.memory.protects:
                treatments[key] = ("frozen", "added to a protected layer")
            elif SKIPPED in self.memory.free.values():
                treatments[key] = ("free", SKIPPED)
            else:
                treatments[key] = ("free", "new")
        return treatments

    @property
    def stays_in_inference(self) -> bool:
        """Whether the layer would rewrite frozen weights, such as statistics, in training."""
        state = {id(weight) for weight in internals.state_weights(self.layer)}
        weights = internals.own_weights(self.layer)
        frozen = any(id(weights.get(key)) in state for key in self.memory.frozen)
        return frozen and rewrites_itself(self.layer)


# The recorded layers of a memory, each by the id of its Keras layer.
Layers = dict[int, BoundLayer]


def reported_layers(layers: Layers) -> list[BoundLayer]:
    """Returns the layers that reports show."""
    return [bound for bound in layers.values() if not bound.superseded]


def anchor_values(layers: Layers) -> dict[int, Any]:
    """Returns values, by the variables' ids, under which the layers are as they were recorded."""
    values: dict[int, Any] = {}
    with backend.in_step():
        for bound in reported_layers(layers):
            for site, matrix in bound.sites():
                if matrix.curvature:
                    site.put(backend.to_tensor(matrix.curvature.anchor), values)
    return values


def weight_keys(layers: Layers) -> set[int]:
    """Returns the `backend.key` of every weight in these layers."""
    return {
        backend.key(weight)
        for bound in layers.values()
        for weight in internals.own_weights(bound.layer).values()
    }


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
    taken = {bound.memory.name for bound in reported_layers(layers)}
    if wanted not in taken:
        return wanted
    numbered = (f"{wanted}~{number}" for number in itertools.count(2))
    return next(name for name in numbered if name not in taken)


def list_matrices(layers: Layers) -> list[MatrixMemory]:
    """Returns the memory of every matrix in these layers."""
    return [matrix for bound in layers.values() for matrix in bound.memory.matrices.values()]


def _join_layers(layers: Layers, more: Layers) -> Layers:
    """Adds those of `more` that `layers` lacks, under names of their own."""
    layers = dict(layers)
    for key, bound in more.items():
        if key in layers:
            continue
        memory = bound.memory
        if not bound.superseded:
            memory = dataclasses.replace(memory, name=free_name(layers, memory.name))
        layers[key] = dataclasses.replace(bound, memory=memory)
    return layers


def replace_within(old: Layers, new: Layers, models: Sequence[keras.Layer]) -> Layers:
    """Returns `new`, with what `old` has of layers outside `models`."""
    inside = set(map(id, weighted_layers(*models)))
    return _join_layers(new, {key: bound for key, bound in old.items() if key not in inside})


def add_part(
    layers: Layers, records: Tasks, part: Layers, part_records: Tasks
) -> tuple[Layers, Tasks]:
    """Adds a `part` of a model that another memory has recorded, with that memory's tasks."""
    whole = _join_layers(layers, part)
    new_names = {
        bound.memory.name: whole[key].memory.name
        for key, bound in part.items()
        if key not in layers
    }
    return whole, tasks.join(records, tuple(task.on_layers(new_names) for task in part_records))


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """How a stored layer is recognised.

    Attributes:
        position: Among the saved model's layers with weights, if it was one of them.
        path: Where one of Keras' files has the layer's weights, if the memory is in that file.
    """

    name: str
    kind: str
    shapes: dict[str, list[int]]
    position: int | None = None
    path: str | None = None

    @classmethod
    def of(
        cls, layer: keras.Layer, position: int | None = None, path: str | None = None
    ) -> Identity:
        # Saving merges LoRA factors into their weight, so they are no part of the identity.
        shapes = {
            key: list(map(int, weight.shape))
            for key, weight in internals.own_weights(layer).items()
            if "lora_" not in key
        }
        return cls(layer.name, type(layer).__name__, shapes, position, path)

    def __str__(self) -> str:
        shapes = ", ".join(f"{key} {tuple(self.shapes[key])}" for key in sorted(self.shapes))
        return f"'{self.name}' ({self.kind} with {shapes})"

    @property
    def given_name(self) -> str | None:
        """The layer's name, unless Keras has made it up from the type, as with `dense_3`."""
        stem = re.sub(r"(_\d+)?$|_", "", self.name)
        is_automatic = stem == self.kind.lower().replace("_", "")
        return None if is_automatic else self.name

    @property
    def age(self) -> int:
        """The number in an automatic name, or 0. Keras counts the layers of a type as it goes."""
        number = re.search(r"_(\d+)$", self.name)
        if self.given_name or number is None:
            return 0
        return int(number[1])

    def fits(self, other: Identity, wider: bool = False) -> bool:
        """Whether `other` is of this type and these shapes, or if allowed, wider along one axis."""
        if self.kind != other.kind or self.shapes.keys() != other.shapes.keys():
            return False
        for key, old in self.shapes.items():
            new = other.shapes[key]
            if len(new) != len(old):
                return False
            gains = [
                after - before for before, after in zip(old, new, strict=True) if before != after
            ]
            if gains and not (wider and len(gains) == 1 and gains[0] > 0):
                return False
        return True


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """A memory apart from any live model, as a file holds it.

    Attributes:
        settings: The arguments of `ProjectionMemory`.
        anchoring: The last anchored rule that the memory had, which sets the pull under any rule.
        layer_count: The layers with weights in the model that was saved.
        unrecorded: Whether the weights were saved while `fit` was teaching them a task.
        unconcealed: Whether it has a task from a release that did not conceal single examples,
            or rare tokens.
        lora: By Keras' path, what restores a backbone's LoRA, which its config does not hold.
    """

    settings: dict[str, Any]
    anchoring: AnchoredRule
    tasks: Tasks
    layer_count: int
    identities: list[Identity]
    memories: list[LayerMemory]
    unrecorded: bool = False
    unconcealed: bool = False
    lora: dict[str, Any] = dataclasses.field(default_factory=dict)

    def published(self) -> Snapshot:
        """Returns what may be handed out: the memory without statistics or inputs to rehearse."""
        if self.unconcealed:
            warn(
                "This memory has tasks that gpm_tf 0.1 recorded, or texts or ids that 0.2 did, so "
                "parts of single examples can be read back from it. Record them again into a new "
                "ProjectionMemory, or hand the model out without its memory."
            )
        memories = []
        for memory in self.memories:
            matrices = {
                name: dataclasses.replace(matrix, history=None)
                for name, matrix in memory.matrices.items()
            }
            memories.append(dataclasses.replace(memory, matrices=matrices))
        records = tuple(task.map_rows(lambda rows: None) for task in self.tasks)
        return dataclasses.replace(self, memories=memories, tasks=records)
