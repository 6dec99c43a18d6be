"""KerasHub's conventions and layers, known by their names so that it need not be installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.core.adapters import lora
from gpm_tf.core.adapters.base import Adapter, Call
from gpm_tf.core.adapters.layers import start_with, weighted_layers
from gpm_tf.core.adapters.sites import Part, Site
from gpm_tf.core.backend import backend, internals


def has_preprocessor(model: keras.Layer) -> bool:
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def preprocessed(model: keras.Layer, inputs: Any) -> Any:
    """Sends raw strings or images through a task's preprocessor, as its `fit` does."""
    if not has_preprocessor(model):
        return inputs
    names = model.input if isinstance(model.input, Mapping) else None
    if names and isinstance(inputs, Mapping) and set(inputs) == set(names):
        return inputs  # They have been through it.
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0]


def made_up_samples(model: Any) -> Any:
    """Returns two texts, or else two images, for a task's preprocessor."""
    if getattr(model.preprocessor, "tokenizer", None) is not None:
        return ["It is 1 of The,", "and NOT a."]
    return np.linspace(0, 255, 2 * 32 * 32 * 3, dtype=np.float32).reshape(2, 32, 32, 3)


def preprocessing(model: Any) -> Any:
    """Returns a task's preprocessor as a config without names, which is equal for two alike."""
    if not has_preprocessor(model):
        return None
    return _without_names(keras.saving.serialize_keras_object(model.preprocessor))


def _without_names(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    ignored = "name", "shared_object_id", "build_config"
    return {key: _without_names(value) for key, value in config.items() if key not in ignored}


def is_vocabulary(model: Any, layer: keras.Layer) -> bool:
    """Whether `layer` is the token embedding of a KerasHub backbone, or of a task's."""
    backbone = getattr(model, "backbone", model)
    return getattr(backbone, "token_embedding", None) is layer and hasattr(model, "from_preset")


def with_vocabulary(model: Any, size: int) -> keras.Model:
    """Returns a copy with more tokens. A preset's config holds that number, so none is shared."""
    backbone = getattr(model, "backbone", model)
    wide = type(backbone).from_config(backbone.get_config() | {"vocabulary_size": size})
    if setup := lora.setup_of(backbone):
        lora.set_up(wide, setup)
    if backbone is not model:
        parts = {"backbone": wide, "preprocessor": model.preprocessor}
        wide = type(model).from_config(model.get_config() | parts)
    for old, new in zip(weighted_layers(model), weighted_layers(wide), strict=True):
        new.trainable = old.trainable
        pairs = zip(*(internals.own_weights(one).values() for one in (old, new)), strict=True)
        for before, after in pairs:
            start_with(after, backend.to_numpy(before))
            after.trainable = before.trainable
    return wide


def is_classifier(model: Any) -> bool:
    """Whether `model` is a KerasHub task that is made for a number of classes."""
    return all(hasattr(model, name) for name in ("from_preset", "backbone", "num_classes"))


def with_classes(model: Any, count: int) -> keras.Model:
    """Returns a task on the same backbone and preprocessor, whose other layers are new."""
    shared = {"backbone": model.backbone, "preprocessor": model.preprocessor}
    return type(model).from_config(model.get_config() | shared | {"num_classes": count})


class PositionEmbeddingAdapter(Adapter):
    """A lookup table whose indices are the positions in a sequence."""

    def sites(self, layer: Any) -> list[Site]:
        return [Site("embeddings", layer.position_embeddings, lookup=True)]

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        shape, positions = call.inputs.shape[:-1], call.arguments.get("positions")
        if positions is None:
            positions = int(call.arguments["start_index"]) + np.arange(shape[-1])
        yield (
            "embeddings",
            call.unpadded(np.broadcast_to(backend.to_numpy(positions), shape)).ravel(),
        )


class ExpertsAdapter(Adapter):
    """A bank of feed-forward experts, each of which runs on every token.

    Its weights are `[experts, d, out]`, perhaps each with a bias. The last reads each expert's own
    hidden units, and the others read the tokens.
    """

    def sites(self, layer: Any) -> list[Site]:
        weights = internals.own_weights(layer)
        names = [name for name, weight in weights.items() if len(weight.shape) == 3]
        sites = []
        for name in names:
            groups, bias = [0] * (name == names[-1]), weights.get(f"{name}_bias")
            bias = None if bias is None else Part(bias, (), groups)
            sites.append(Site(name, Part(weights[name], [1], groups), bias))
        return sites

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        *first, last = self.sites(layer)
        tokens, output = call.unpadded(call.inputs), last.kernel
        yield from ((site.name, tokens) for site in first)
        # Each family has its own activation. With an identity as its last weight, it shows it.
        dtype = output.variable.dtype
        identity = ops.tile(ops.eye(output.dim, dtype=dtype)[None], [output.groups, 1, 1])
        values = {id(output.variable): identity}
        if last.bias:
            values[id(last.bias.variable)] = ops.zeros(identity.shape[:2], dtype)
        with internals.stateless_scope(values):
            hidden = type(layer).call(layer, ops.cast(tokens, dtype))
        yield last.name, backend.to_numpy(hidden)


_BANKS = "MixtralMoe", "QwenMoe", "Qwen3Moe", "Qwen3_5Moe", "GptOss"

ADAPTERS: dict[tuple[str, str], Adapter] = {
    ("keras_hub", "PositionEmbedding"): PositionEmbeddingAdapter(),
    **{("keras_hub", f"{family}Experts"): ExpertsAdapter() for family in _BANKS},
}
