"""Remembers the backbone that the head's sums were taken under, and notices when it changes."""

from __future__ import annotations

import collections
import dataclasses
import hashlib
import math
from typing import Any

import keras
import numpy as np

from gpm_tf.core.backend import backend, internals

_START_AGAIN = "Load the model as it was, or learn all classes again with a new IncrementalHead."
_ADAPTED = f"Adapt a layer only once, before the first `learn_classes`. {_START_AGAIN}"
NEW_VOCABULARY = f"A vocabulary of the backbone has changed since the head learned. {_ADAPTED}"
NEW_WEIGHTS = (
    "The backbone's weights have changed since its IncrementalHead last learned. Call "
    "`gpm_tf.learn_classes(model, x, correct_only=True)` on the latest inputs first."
)
# A quick check reads a backbone's smallest weights up to this many entries, which takes in every
# bias, norm and LoRA factor of most networks, and the vocabularies that have at most so many words.
QUICK_ENTRIES, QUICK_WORDS = 2**19, 2**11


@dataclasses.dataclass(frozen=True, eq=False)
class Imprint:
    """A backbone at one time. Each weight goes under its layer's position and its own name.

    Attributes:
        digests: A hash of each weight. Under LoRA, it is of the weight with its factors merged in.
        values: A copy of each weight's bytes, if copies are kept.
        tables: A hash of each vocabulary, and of what else `adapt` sets apart from weights.
    """

    digests: dict[str, str] = dataclasses.field(default_factory=dict)
    values: dict[str, np.ndarray] = dataclasses.field(default_factory=dict)
    tables: tuple[str, ...] = ()

    def differs_from(self, other: Imprint) -> bool:
        """Whether both are of a backbone with weights, and these are not the same."""
        ours, theirs = sorted(self.digests.values()), sorted(other.digests.values())
        return bool(ours and theirs) and ours != theirs

    def conflict(self, other: Imprint) -> str | None:
        """Says what has changed, unless one backbone is the other or a part of it."""
        if not _nested(self.tables, other.tables):
            return NEW_VOCABULARY
        return None if _nested(self.digests.values(), other.digests.values()) else NEW_WEIGHTS

    def or_else(self, other: Imprint) -> Imprint:
        """Fills in what this one lacks, as when the head alone was given its features."""
        weights = self if self.digests else other
        return Imprint(weights.digests, weights.values, self.tables or other.tables)

    def without_copies_in(self, model: keras.Layer) -> Imprint:
        """Drops the copies that `with_copies_from` can take from the model again."""
        there = set(imprint(model, copy=False).digests.values()) if self.values else set()
        values = {key: one for key, one in self.values.items() if self.digests[key] not in there}
        return dataclasses.replace(self, values=values)

    def with_copies_from(self, model: keras.Layer) -> Imprint:
        """Adds the copies that are missing, as far as the model has those very weights."""
        if self.digests.keys() <= self.values.keys():
            return self
        now = imprint(model, copy=True)
        there = {digest: now.values[key] for key, digest in now.digests.items()}
        values = {key: there[digest] for key, digest in self.digests.items() if digest in there}
        return dataclasses.replace(self, values=values | self.values)


def _nested(first: Any, second: Any) -> bool:
    first, second = collections.Counter(first), collections.Counter(second)
    return not first - second or not second - first


def imprint(model: keras.Layer, copy: bool) -> Imprint:
    """Returns the imprint of the model as it is now."""
    found = Imprint(tables=_tables(model, math.inf))
    for key, (layer, weight) in _weights(model).items():
        if not _is_factor(layer, weight):
            value = _bytes(layer, weight)
            found.digests[key] = hashlib.sha256(value.data).hexdigest()
            if copy:
                found.values[key] = value
    return found


def quick_conflict(model: keras.Layer, then: Imprint) -> str | None:
    """As `then.conflict(imprint(model))`, in a few milliseconds. It may miss a change."""
    if not _nested(then.tables, _tables(model, QUICK_WORDS)):
        return NEW_VOCABULARY
    known = [
        (then.digests[key], *one) for key, one in _weights(model).items() if key in then.digests
    ]
    known.sort(key=lambda one: math.prod(one[2].shape))
    # A kernel under LoRA is all that shows its factors, so the first one is read at any size.
    merged = [one for one in known if _merged_name(*one[1:])][:1]
    within = np.cumsum([math.prod(weight.shape) for *_, weight in known]) <= QUICK_ENTRIES
    for digest, layer, weight in known[: max(1, int(within.sum()))] + merged:
        if hashlib.sha256(_bytes(layer, weight).data).hexdigest() != digest:
            return NEW_WEIGHTS
    return None


def holder_of(layer: keras.Layer, root: keras.Layer, then: Imprint) -> keras.Layer | None:
    """Returns the model in `root`, around `layer`, whose weights are laid out as they were then."""
    for model in internals.all_layers(root):
        if isinstance(model, keras.Model) and any(x is layer for x in internals.all_layers(model)):
            keys = {key for key, one in _weights(model).items() if not _is_factor(*one)}
            if keys == then.digests.keys():
                return model
    return None


def earlier_values(
    model: keras.Layer, then: Imprint, now: Imprint
) -> list[tuple[keras.Variable, np.ndarray]]:
    """Returns each weight that has moved, with the value that it had.

    Raises:
        ValueError: The backbone cannot be run as it was.
    """
    if not _nested(then.tables, now.tables):
        raise ValueError(NEW_VOCABULARY)
    if not then.differs_from(now):
        return []
    weights, found = _weights(model), []
    other = f"The backbone has other layers than when the head last learned. {_START_AGAIN}"
    if not now.digests.keys() <= then.digests.keys() <= weights.keys():
        raise ValueError(other)
    moved = {
        id(weights[key][0]) for key in then.digests if then.digests[key] != now.digests.get(key)
    }
    for key, (layer, weight) in weights.items():
        if id(layer) not in moved:
            continue
        if hasattr(layer, "adapt"):  # Such a layer computes with constants, not with its weights.
            raise ValueError(f"Layer '{layer.name}' was adapted again. {_ADAPTED}")
        current = np.asarray(weight.numpy())
        if key not in then.digests:  # A factor, whose earlier value is merged into the kernel's.
            found.append((weight, np.zeros_like(backend.to_numpy(weight))))
        elif key not in then.values:
            raise ValueError(
                "The backbone's weights have changed since the head last learned, and it has no "
                f"copy of them to correct from, as with `follow_drift=False`. {_START_AGAIN}"
            )
        elif then.values[key].size == current.nbytes:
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


def _merges(layer: keras.Layer) -> bool:
    return getattr(layer, "lora_enabled", False) and not getattr(layer, "quantization_mode", None)


def _is_factor(layer: keras.Layer, weight: keras.Variable) -> bool:
    return _merges(layer) and weight.name.startswith("lora_")


def _merged_name(layer: keras.Layer, weight: keras.Variable) -> str | None:
    return weight.name if _merges(layer) and weight.name in ("kernel", "embeddings") else None


def _bytes(layer: keras.Layer, weight: keras.Variable) -> np.ndarray:
    name = _merged_name(layer, weight)
    value = backend.to_numpy(getattr(layer, name)).astype(weight.dtype) if name else weight.numpy()
    return np.frombuffer(np.asarray(value).tobytes(), np.uint8)


def _tables(model: keras.Layer, most_words: float) -> tuple[str, ...]:
    found = []
    for layer in internals.all_layers(model):
        table = getattr(layer, "bin_boundaries", None)
        if table is not None:
            table = np.asarray(table, np.float32).tolist()
        elif hasattr(layer, "get_vocabulary") and hasattr(layer, "vocabulary_size"):
            try:
                table = layer.get_vocabulary() if layer.vocabulary_size() <= most_words else None
            except (ValueError, NotImplementedError):  # A tokenizer that has no vocabulary.
                continue
            if table is not None and (idf := getattr(layer, "idf_weights", None)) is not None:
                table = [*table, np.asarray(idf, np.float32).tolist()]
        if table is not None:
            words = sorted(table.items()) if isinstance(table, dict) else table
            found.append(hashlib.sha256("\0".join(map(str, words)).encode()).hexdigest())
    return tuple(found)
