"""What the memory holds about one layer. Records are never changed, only replaced."""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Iterator

import keras

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import Site, Unprojectable, sites_of
from gpm_tf.adapters.hold import rewrites_itself
from gpm_tf.subspace import History, Subspace


class ProtectionWarning(UserWarning):
    """Protection is weaker than asked for, or leaves a layer no room to learn."""


def warn(message: str) -> None:
    warnings.warn(message, ProtectionWarning, stacklevel=3)


def some(names: list[str], limit: int = 8) -> str:
    """Joins names for a message, shortening a long list."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


@dataclasses.dataclass(frozen=True, eq=False)
class SiteState:
    subspace: Subspace
    history: History | None = None


@dataclasses.dataclass(frozen=True, eq=False)
class Record:
    """A layer's protection.

    Attributes:
        name: The layer's path in the model; unique within a memory.
        states: By site name.
        frozen: Why each frozen weight is, by its key in `internals.own_weights`.
        free: Likewise, for weights that are left free.
    """

    name: str
    states: dict[str, SiteState]
    frozen: dict[str, str]
    free: dict[str, str]


@dataclasses.dataclass(frozen=True, eq=False)
class Entry:
    """A record on its live layer."""

    layer: keras.Layer
    record: Record

    def sites(self) -> Iterator[tuple[Site, SiteState]]:
        """Yields the recorded sites that the layer still has."""
        try:
            sites = sites_of(self.layer)
        except Unprojectable:
            return
        for site in sites:
            state = self.record.states.get(site.name)
            if state is not None and state.subspace.dim == site.dim:
                yield site, state

    def with_states(self, states: dict[str, SiteState]) -> Entry:
        merged = {**self.record.states, **states}
        return Entry(self.layer, dataclasses.replace(self.record, states=merged))

    def treatment(self) -> dict[str, tuple[str, str]]:
        """Maps each weight's key to `projected`, `frozen` or `free`, and the reason."""
        projected = {id(part.variable) for site, _ in self.sites() for part in site.parts}
        result = {}
        for key, weight in internals.own_weights(self.layer).items():
            if key in self.record.frozen:
                result[key] = ("frozen", self.record.frozen[key])
            elif key in self.record.free:
                result[key] = ("free", self.record.free[key])
            elif id(weight) in projected:
                result[key] = ("projected", "")
            elif self.protects:
                result[key] = ("frozen", "added to a protected layer")
            else:
                result[key] = ("free", "new")
        return result

    @property
    def protects(self) -> bool:
        return bool(self.record.states or self.record.frozen)

    @property
    def held(self) -> bool:
        """Whether the layer must stay in inference mode."""
        state = {id(weight) for weight in internals.state_weights(self.layer)}
        weights = internals.own_weights(self.layer)
        frozen = any(id(weights.get(key)) in state for key in self.record.frozen)
        return frozen and rewrites_itself(self.layer)


# By the layer's id.
Entries = dict[int, Entry]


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
