"""Finds the live layer that each stored layer's memory belongs to.

Positions shift when a head is added, and Keras' automatic names differ between processes, so a
layer is known by its type, its weights' shapes and a sample of their values.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import re
from collections.abc import Callable

import keras
import numpy as np

from gpm_tf.adapters import internals
from gpm_tf.adapters.base import to_numpy
from gpm_tf.memory.records import listed, warn

_SAMPLES = 48
# Unrelated weights are at a distance of about 1.4; further training moves them far less.
_RELATED = 0.7
WIDENING_AXIS = {"Dense": -1, "Embedding": 0}


@dataclasses.dataclass(frozen=True, eq=False)
class Identity:
    """How a stored layer is recognised.

    Attributes:
        position: Among the saved model's layers with weights, if it was one of them.
    """

    name: str
    kind: str
    shapes: dict[str, list[int]]
    sample: list[float]
    position: int | None

    @classmethod
    def of(
        cls, layer: keras.Layer, position: int | None, within: dict[str, list[int]] | None = None
    ) -> Identity:
        """Describes a layer, or the leading blocks of its weights that have the shapes `within`."""
        # Saving merges LoRA factors into their weight, so they are no part of the identity.
        lora = getattr(layer, "lora_enabled", False)
        weights = {k: w for k, w in internals.own_weights(layer).items() if "lora_" not in k}
        sample: list[float] = []
        for key in sorted(weights):
            merged = lora and key in ("kernel", "embeddings")
            values = to_numpy(getattr(layer, key) if merged else weights[key])
            values = (values[tuple(map(slice, within[key]))] if within else values).ravel()
            if values.size and values.dtype.kind in "fiu":
                picks = np.linspace(0, values.size - 1, min(values.size, _SAMPLES)).astype(int)
                sample.extend(np.nan_to_num(values[picks].astype(float)).tolist())
        shapes = {key: [int(n) for n in weight.shape] for key, weight in weights.items()}
        return cls(layer.name, type(layer).__name__, shapes, sample, position)

    @property
    def signature(self) -> str:
        shapes = ", ".join(f"{key} {tuple(self.shapes[key])}" for key in sorted(self.shapes))
        return f"{self.kind} with {shapes}"

    @property
    def named(self) -> bool:
        """Whether the user chose the name."""
        return re.sub(r"(_\d+)?$|_", "", self.name) != self.kind.lower()

    @property
    def distinctive(self) -> bool:
        """Whether the values are more than an initialiser's zeros and ones."""
        return len(set(self.sample)) > 2

    def distance(self, other: Identity) -> float:
        if len(self.sample) != len(other.sample):
            return 2.0
        a, b = np.array(self.sample), np.array(other.sample)
        return math.hypot(*(a - b)) / max(math.hypot(*a), math.hypot(*b), 1e-30)


def widened_from(stored: Identity, layer: keras.Layer, tolerance: float) -> bool:
    """Whether `layer` is `stored` with more outputs, as a Dense, or rows, as an Embedding."""
    axis = WIDENING_AXIS.get(type(layer).__name__)
    if axis is None or stored.kind != type(layer).__name__ or not stored.distinctive:
        return False
    shapes = {k: list(w.shape) for k, w in internals.own_weights(layer).items() if "lora_" not in k}
    if shapes.keys() != stored.shapes.keys():
        return False
    for key, old in stored.shapes.items():
        new = shapes[key]
        if len(old) != len(new) or old[axis] >= new[axis]:
            return False
        if np.delete(old, axis).tolist() != np.delete(new, axis).tolist():
            return False
    return stored.distance(Identity.of(layer, None, stored.shapes)) < tolerance


def by_position(stored: list[Identity], layers: list[keras.Layer]) -> list[keras.Layer] | None:
    """Matches without looking at values, which may not be loaded yet."""
    if any(one.position is None or one.position >= len(layers) for one in stored):
        return None
    found = [layers[one.position or 0] for one in stored]
    pairs = zip(stored, found, strict=True)
    return found if all(a.signature == Identity.of(b, None).signature for a, b in pairs) else None


def match(
    stored: list[Identity], layer_count: int, layers: list[keras.Layer], skip_missing: bool = False
) -> list[keras.Layer | None]:
    """Returns the layer of each stored identity.

    Args:
        stored: The layers to find.
        layer_count: Layers with weights in the model that was saved.
        layers: Those of the live model.
        skip_missing: Whether to give `None` for a layer that is not found, rather than raise.
    """
    live = [Identity.of(layer, position) for position, layer in enumerate(layers)]
    matcher = _Matcher(stored, live)
    matcher.pair(lambda a, b: a.named and a.name == b.name and a.distance(b) < 1e-6)
    matcher.pair(lambda a, b: a.distance(b) < 1e-6, in_order=True)
    matcher.pair(lambda a, b: a.named and a.name == b.name)
    matcher.pair_nearest()
    matcher.pair(lambda a, b: a.distance(b) < _RELATED, in_order=True)
    recognised = any(
        a.distinctive and b.distinctive and a.distance(b) < _RELATED
        for a, b in matcher.found.items()
    )
    if not recognised and layer_count == len(live):  # The same architecture, with other weights.
        matcher.pair(lambda a, b: a.position == b.position)
    widened = {}
    for one in (one for one in stored if one not in matcher.found):
        free = [layers[b.position or 0] for b in live if b not in matcher.found.values()]
        wider = [layer for layer in free if widened_from(one, layer, _RELATED / 2)]
        if len(wider) == 1:
            widened[one] = wider[0]

    missing = [
        f"'{one.name}' ({one.signature})" for one in stored if one not in matcher.found | widened
    ]
    if missing and (not skip_missing or len(missing) == len(stored)):
        raise ValueError(
            "The memory belongs to another model: no layer here matches, in type, shape and "
            f"weights, {listed(missing, 4)}. Load the model's weights before its memory. Give "
            "layers names of your own if several are alike. If these layers were removed on "
            "purpose, pass `skip_missing=True` to `ProjectionMemory.load`."
        )
    strangers = [b.name for a, b in matcher.found.items() if a.distance(b) >= _RELATED]
    if strangers:
        warn(
            f"The weights of {listed(strangers)} are not those that the memory was saved with. It "
            "protects old tasks only on the weights that learned them: load those too."
        )
    found = {one: layers[other.position or 0] for one, other in matcher.found.items()} | widened
    return [found.get(one) for one in stored]


class _Matcher:
    """Pairs identities of equal signature, in rounds of falling certainty."""

    def __init__(self, stored: list[Identity], live: list[Identity]) -> None:
        self.found: dict[Identity, Identity] = {}
        self._groups: dict[str, tuple[list[Identity], list[Identity]]] = collections.defaultdict(
            lambda: ([], [])
        )
        for one in sorted(stored, key=lambda one: (one.position is None, one.position)):
            self._groups[one.signature][0].append(one)
        for one in live:
            self._groups[one.signature][1].append(one)

    def pair(self, fits: Callable[[Identity, Identity], bool], in_order: bool = False) -> None:
        """Pairs those that fit only each other, or with `in_order`, equally many that all fit."""
        for stored, live in self._groups.values():
            options = {one: [other for other in live if fits(one, other)] for one in stored}
            for one, candidates in options.items():
                rivals = [rival for rival in options if set(options[rival]) & set(candidates)]
                alike = all(options[rival] == candidates for rival in rivals)
                allowed = len(rivals) == 1 or (in_order and len(rivals) > 1)
                if alike and allowed and len(rivals) == len(candidates):
                    self._take(one, candidates[rivals.index(one)])

    def pair_nearest(self) -> None:
        for stored, live in self._groups.values():
            for one in list(stored):
                if not live:
                    break
                best = min(live, key=one.distance)
                others = [one.distance(other) for other in live if other is not best]
                others += [rival.distance(best) for rival in stored if rival is not one]
                if one.distance(best) < min([_RELATED, *(0.7 * other for other in others)]):
                    self._take(one, best)

    def _take(self, one: Identity, other: Identity) -> None:
        stored, live = self._groups[one.signature]
        stored.remove(one)
        live.remove(other)
        self.found[one] = other
