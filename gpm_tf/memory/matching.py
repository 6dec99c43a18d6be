"""The one rule that pairs the layers of a stand-alone or older memory with those of a model.

In a model that is laid out as the saved one was, each layer keeps its place. In any other, a layer
goes by the name that its user gave it, and those without one go in the order in which they were
made. Either way its type and the shapes of its weights must fit.
"""

from __future__ import annotations

import dataclasses
import re

import keras

from gpm_tf.backend import internals

# The axis of each weight along which a layer may have grown since it was recorded.
WIDENING_AXES = {
    "Dense": {"kernel": -1, "bias": -1},
    "Embedding": {"embeddings": 0},
    "ReversibleEmbedding": {"embeddings": 0, "reverse_embeddings": -1},
}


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
        weights = {k: w for k, w in internals.own_weights(layer).items() if "lora_" not in k}
        shapes = {key: [int(n) for n in weight.shape] for key, weight in weights.items()}
        return cls(layer.name, type(layer).__name__, shapes, position, path)

    def __str__(self) -> str:
        shapes = ", ".join(f"{key} {tuple(self.shapes[key])}" for key in sorted(self.shapes))
        return f"'{self.name}' ({self.kind} with {shapes})"

    @property
    def given_name(self) -> str | None:
        automatic = re.sub(r"(_\d+)?$|_", "", self.name) == self.kind.lower().replace("_", "")
        return None if automatic else self.name

    @property
    def age(self) -> int:
        """Keras numbers the layers of a type as it makes them."""
        number = None if self.given_name else re.search(r"_(\d+)$", self.name)
        return int(number[1]) if number else 0

    def fits(self, other: Identity, wider: bool = False) -> bool:
        """Whether `other` is of this type and these shapes, or else, if allowed, has grown."""
        if self.kind != other.kind or self.shapes.keys() != other.shapes.keys():
            return False
        for key, old in self.shapes.items():
            new = list(other.shapes[key])
            if wider and (axis := WIDENING_AXES.get(self.kind, {}).get(key)) is not None:
                new[axis] = min(new[axis], old[axis])
            if new != old:
                return False
        return True


def match(
    stored: list[Identity], layer_count: int, layers: list[keras.Layer]
) -> list[keras.Layer | None]:
    """Returns the layer of each stored identity, or `None` where there is none.

    Args:
        stored: The layers to find.
        layer_count: The number of layers with weights in the model that was saved.
        layers: Those of the live model.
    """
    live = [Identity.of(layer) for layer in layers]
    names = {one.given_name for one in live} - {None}
    placed = {one: one.position for one in stored if one.position is not None}
    same_layout = layer_count == len(live) and all(
        one.fits(live[place], wider=True)
        and (one.name not in names or one.name == live[place].name)
        for one, place in placed.items()
    )
    found = placed if same_layout else {}
    free = sorted(set(range(len(live))) - set(found.values()), key=lambda i: (live[i].age, i))
    waiting = sorted(stored, key=lambda one: (one.position is None, one.age, one.position))
    for wider in False, True:
        for one in (one for one in waiting if one not in found):
            alike = (i for i in free if one.given_name == live[i].given_name)
            if (place := next((i for i in alike if one.fits(live[i], wider)), None)) is not None:
                found[one] = free.pop(free.index(place))
    return [layers[found[one]] if one in found else None for one in stored]
