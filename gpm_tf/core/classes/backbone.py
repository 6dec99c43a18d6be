"""Remembers the backbone that the head's sums were taken under, and notices when it changes."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend, internals

_START_AGAIN = "Load the model as it was, or learn all classes again with a new IncrementalHead."
_ADAPTED = f"Adapt a layer only once, before the first `learn_classes`. {_START_AGAIN}"
_NEW_LAYERS = f"The backbone has other layers than when the head last learned. {_START_AGAIN}"
NEW_VOCABULARY = f"A vocabulary of the backbone has changed since the head learned. {_ADAPTED}"
NEW_WEIGHTS = (
    "The backbone's weights have changed since its IncrementalHead last learned. Call "
    "`gpm_tf.learn_classes(model, x, correct_only=True)` on the latest inputs first."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Imprint:
    """A backbone at one time. Each weight is keyed by its layer's position and its own name.

    Attributes:
        digests: A hash of each weight. Under LoRA, it is of the weight with its factors merged in.
        values: A copy of each weight's bytes, if copies are kept.
        tables: A hash of each vocabulary, and of whatever else `adapt` sets that is not a weight.
    """

    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    values: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    tables: tuple[str, ...] = ()

    def differs_from(self, other: Imprint) -> bool:
        """Whether both are of a backbone with weights, and these are not the same."""
        if not self.digests or not other.digests:
            return False
        return sorted(self.digests.values()) != sorted(other.digests.values())

    def find_conflict(self, other: Imprint) -> str | None:
        """Says what has changed, unless one backbone is the other or a part of it."""
        if not _are_nested(self.tables, other.tables):
            return NEW_VOCABULARY
        if not _are_nested(self.digests.values(), other.digests.values()):
            return NEW_WEIGHTS
        return None

    def fill_in_from(self, other: Imprint) -> Imprint:
        """Fills in what this one lacks, as when the head alone was given its features."""
        with_weights = self if self.digests else other
        return Imprint(with_weights.digests, with_weights.values, self.tables or other.tables)

    def without_copies_in(self, model: keras.Layer) -> Imprint:
        """Drops the copies that `with_copies_from` can take from the model again."""
        if not self.values:
            return self
        in_model = set(take_imprint(model, copy=False).digests.values())
        kept = {key: copy for key, copy in self.values.items() if self.digests[key] not in in_model}
        return dataclasses.replace(self, values=kept)

    def with_copies_from(self, model: keras.Layer) -> Imprint:
        """Adds the copies that are missing, as far as the model has those very weights."""
        if self.digests.keys() <= self.values.keys():
            return self
        now = take_imprint(model, copy=True)
        in_model = {digest: now.values[key] for key, digest in now.digests.items()}
        copies = {
            key: in_model[digest] for key, digest in self.digests.items() if digest in in_model
        }
        return dataclasses.replace(self, values=copies | self.values)


def _are_nested(first: Iterable[str], second: Iterable[str]) -> bool:
    """Whether one multiset of hashes is contained in the other."""
    first_counts = collections.Counter(first)
    second_counts = collections.Counter(second)
    return first_counts <= second_counts or second_counts <= first_counts


def take_imprint(model: keras.Layer, copy: bool) -> Imprint:
    """Returns the imprint of the model as it is now."""
    imprint = Imprint(tables=_hash_tables(model))
    for key, (layer, weight) in _index_weights(model).items():
        if not _is_lora_factor(layer, weight):
            weight_bytes = _read_bytes(layer, weight)
            imprint.digests[key] = hashlib.sha256(weight_bytes.data).hexdigest()
            if copy:
                imprint.values[key] = weight_bytes
    return imprint


def contains_layer(model: keras.Layer, wanted: keras.Layer) -> bool:
    """Whether a layer is in the model, at any depth, or is the model itself."""
    return any(layer is wanted for layer in internals.all_layers(model))


def recall_moved_weights(
    model: keras.Layer, then: Imprint, now: Imprint
) -> list[tuple[keras.Variable, np.ndarray]]:
    """Returns the weights of each layer that has moved, with the values that they had.

    Raises:
        ValueError: The backbone cannot be run as it was.
    """
    if not _are_nested(then.tables, now.tables):
        raise ValueError(NEW_VOCABULARY)
    if not then.differs_from(now):
        return []
    weights = _index_weights(model)
    if not now.digests.keys() <= then.digests.keys() <= weights.keys():
        raise ValueError(_NEW_LAYERS)
    moved_layers = {
        id(weights[key][0]) for key in then.digests if then.digests[key] != now.digests.get(key)
    }
    return [
        (weight, _recall_value(then, key, layer, weight))
        for key, (layer, weight) in weights.items()
        if id(layer) in moved_layers
    ]


def _recall_value(
    then: Imprint, key: str, layer: keras.Layer, weight: keras.Variable
) -> np.ndarray:
    if hasattr(layer, "adapt"):  # Such a layer computes with constants, not with its weights.
        raise ValueError(f"Layer '{layer.name}' was adapted again. {_ADAPTED}")
    if key not in then.digests:  # A LoRA factor, whose earlier value is merged into the kernel's.
        return np.zeros_like(backend.to_numpy(weight))
    if key not in then.values:
        raise ValueError(
            "The backbone's weights have changed since the head last learned, and it has no "
            f"copy of them to correct from, as with `follow_drift=False`. {_START_AGAIN}"
        )
    current = np.asarray(weight.numpy())
    if then.values[key].size != current.nbytes:
        raise ValueError(_NEW_LAYERS)
    return then.values[key].view(current.dtype).reshape(current.shape)


def _index_weights(model: keras.Layer) -> dict[str, tuple[keras.Layer, keras.Variable]]:
    """Returns each weight with its layer, under the key that an `Imprint` gives it."""
    layers = filter(internals.own_weights, internals.all_layers(model))
    return {
        f"{index}/{name}": (layer, weight)
        for index, layer in enumerate(layers)
        for name, weight in internals.own_weights(layer).items()
    }


def _merges_lora(layer: keras.Layer) -> bool:
    """Whether the layer's `kernel` or `embeddings` property includes its LoRA update."""
    return getattr(layer, "lora_enabled", False) and not getattr(layer, "quantization_mode", None)


def _is_lora_factor(layer: keras.Layer, weight: keras.Variable) -> bool:
    return _merges_lora(layer) and weight.name.startswith("lora_")


def _has_lora_update(layer: keras.Layer, weight: keras.Variable) -> bool:
    return _merges_lora(layer) and weight.name in ("kernel", "embeddings")


def _read_bytes(layer: keras.Layer, weight: keras.Variable) -> np.ndarray:
    """Returns a weight's bytes, with its LoRA update merged in."""
    if _has_lora_update(layer, weight):
        array = backend.to_numpy(getattr(layer, weight.name)).astype(weight.dtype)
    else:
        array = weight.numpy()
    return np.frombuffer(np.asarray(array).tobytes(), np.uint8)


def _hash_tables(model: keras.Layer) -> tuple[str, ...]:
    digests = []
    for layer in internals.all_layers(model):
        table = _read_table(layer)
        if isinstance(table, dict):
            table = sorted(table.items())
        if table is not None:
            digests.append(hashlib.sha256("\0".join(map(str, table)).encode()).hexdigest())
    return tuple(digests)


def _read_table(layer: keras.Layer) -> Any:
    """Returns a layer's bin boundaries, or its vocabulary and any IDF weights, or `None`."""
    boundaries = getattr(layer, "bin_boundaries", None)
    if boundaries is not None:
        return np.asarray(boundaries, np.float32).tolist()
    if not (hasattr(layer, "get_vocabulary") and hasattr(layer, "vocabulary_size")):
        return None
    try:
        vocabulary = layer.get_vocabulary()
    except (ValueError, NotImplementedError):  # A tokenizer that has no vocabulary.
        return None
    if vocabulary is None or getattr(layer, "idf_weights", None) is None:
        return vocabulary
    return [*vocabulary, np.asarray(layer.idf_weights, np.float32).tolist()]
