"""Layers that give each word or id a number, on whose order the weights after them rely."""

from __future__ import annotations

import zlib
from collections.abc import Iterable
from typing import Any

import keras

from gpm_tf.core.backend import internals

# The layers that have a vocabulary. The first two hold it themselves.
LOOKUPS = keras.layers.StringLookup, keras.layers.IntegerLookup, keras.layers.TextVectorization
# The advice that ends each message about a vocabulary that has changed.
HOW_TO_GROW = "To add words or ids, call `gpm_tf.widen(model, layer, new_ones)`."


def lookups(model: keras.Layer) -> list[Any]:
    """Returns a model's layers with a vocabulary. A `TextVectorization` has its own within it."""
    return [layer for layer in internals.all_layers(model) if isinstance(layer, LOOKUPS[:2])]


def _compute_checksum(tokens: list[Any]) -> int:
    return zlib.crc32("\0".join(map(str, tokens)).encode(errors="replace"))


def fingerprint(model: keras.Layer) -> tuple[tuple[int, int], ...]:
    """Returns the size and the checksum of each vocabulary."""
    vocabularies = (layer.get_vocabulary() for layer in lookups(model))
    return tuple((len(tokens), _compute_checksum(tokens)) for tokens in vocabularies)


def find_reordered(model: keras.Layer, recorded: tuple[tuple[int, int], ...]) -> keras.Layer | None:
    """Returns a layer whose vocabulary begins with none of the `recorded` ones, if any."""
    if not recorded:
        return None
    layers = lookups(model)
    if len(layers) != len(recorded):
        return None
    for layer in layers:
        tokens = layer.get_vocabulary()
        if not any(_compute_checksum(tokens[:size]) == checksum for size, checksum in recorded):
            return layer
    return None


def check_order(model: keras.Layer, recorded: tuple[tuple[int, int], ...]) -> None:
    layer = find_reordered(model, recorded)
    if layer is not None:
        raise ValueError(
            f"The vocabulary of '{layer.name}' is not in the order that the memory recorded, "
            f"so old words or ids would get the weights of others. {HOW_TO_GROW}"
        )


def add_tokens(layer: Any, tokens: Iterable[Any]) -> Any:
    """Returns a copy of a lookup layer that also knows `tokens`. Known ones keep their numbers.

    A `TextVectorization` takes `tokens` as texts, and learns their words.
    """
    old_config = layer.get_config()
    config = old_config | {"vocabulary": None, "max_tokens": None, "vocabulary_size": None}
    if config["output_mode"] == "tf_idf" or config.get("invert"):
        raise ValueError(
            f"'{layer.name}' is inverted, or has a weight for each token, so it cannot be widened."
        )
    config["pad_to_max_tokens"] = False
    tokens = list(tokens)
    if isinstance(layer, keras.layers.TextVectorization) and tokens:
        reader = type(layer).from_config(config)
        reader.adapt(list(map(str, tokens)))
        tokens = reader.get_vocabulary(include_special_tokens=False)
    convert = int if isinstance(layer, keras.layers.IntegerLookup) else str
    vocabulary = list(map(convert, layer.get_vocabulary()))
    known = set(vocabulary)
    vocabulary += [token for token in dict.fromkeys(map(convert, tokens)) if token not in known]
    if old_config["max_tokens"] is not None:
        config["max_tokens"] = max(old_config["max_tokens"], len(vocabulary))
        config["pad_to_max_tokens"] = old_config["pad_to_max_tokens"]
    return type(layer).from_config(config | {"vocabulary": vocabulary})
