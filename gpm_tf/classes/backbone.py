"""Remembers the weights that the head's sums were taken under, and notices when they move."""

from __future__ import annotations

import dataclasses
import hashlib

import keras
import numpy as np

from gpm_tf.backend import backend, internals

_START_AGAIN = "Load the model as it was, or learn all classes again with a new IncrementalHead."


@dataclasses.dataclass(frozen=True, eq=False)
class Imprint:
    """A backbone's weights at one time, each under its layer's position and its own name.

    Attributes:
        digests: A hash of each weight.
        values: A copy of each weight's bytes, if copies are kept.
    """

    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    values: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)

    def differs_from(self, other: Imprint) -> bool:
        """Whether both are of a backbone with weights, and these are not the same."""
        ours, theirs = sorted(self.digests.values()), sorted(other.digests.values())
        return bool(ours and theirs) and ours != theirs


def imprint(model: keras.Layer, copy: bool) -> Imprint:
    """Returns the imprint of the model's weights as they are now."""
    found = Imprint()
    for key, (_, weight) in _weights(model).items():
        value = np.frombuffer(np.asarray(weight.numpy()).tobytes(), np.uint8)
        found.digests[key] = hashlib.sha256(value.data).hexdigest()
        if copy:
            found.values[key] = value
    return found


def earlier_values(
    model: keras.Layer, then: Imprint, now: Imprint
) -> list[tuple[keras.Variable, np.ndarray]]:
    """Returns each weight that has moved, with the value that it had.

    Raises:
        ValueError: The backbone cannot be run as it was.
    """
    if not then.differs_from(now):
        return []
    if not then.values:
        raise ValueError(
            "The backbone's weights have changed since the head last learned, and with "
            f"`follow_drift=False` the head cannot correct for that. {_START_AGAIN}"
        )
    weights, found = _weights(model), []
    other = f"The backbone has other layers than when the head last learned. {_START_AGAIN}"
    if not then.values.keys() <= weights.keys():
        raise ValueError(other)
    for key, (layer, weight) in weights.items():
        if then.digests.get(key) == now.digests[key]:
            continue
        if hasattr(layer, "adapt"):  # Such a layer computes with constants, not with its weights.
            raise ValueError(
                f"Layer '{layer.name}' was adapted again after the head had learned. Adapt it "
                f"only once, before the first `learn_classes`. {_START_AGAIN}"
            )
        current = np.asarray(weight.numpy())
        if key not in then.values and "lora_" in key:  # Factors that were added since.
            found.append((weight, np.zeros_like(backend.to_numpy(weight))))
        elif key in then.values and then.values[key].size == current.nbytes:
            found.append((weight, then.values[key].view(current.dtype).reshape(current.shape)))
        else:
            raise ValueError(other)
    return found


def _weights(model: keras.Layer) -> dict[str, tuple[keras.Layer, keras.Variable]]:
    layers = [layer for layer in internals.all_layers(model) if internals.own_weights(layer)]
    return {
        f"{index}/{name}": (layer, weight)
        for index, layer in enumerate(layers)
        for name, weight in internals.own_weights(layer).items()
    }
