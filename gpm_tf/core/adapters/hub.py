"""KerasHub's conventions and layers, known by their names so that it need not be installed."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.core.adapters import lora
from gpm_tf.core.adapters.base import Adapter, Call
from gpm_tf.core.adapters.layers import assign_old_entries, weighted_layers
from gpm_tf.core.adapters.sites import Part, Site
from gpm_tf.core.backend import backend, internals


def has_preprocessor(model: keras.Layer) -> bool:
    return hasattr(model, "preprocess_samples") and getattr(model, "preprocessor", None) is not None


def preprocess(model: keras.Layer, inputs: Any) -> Any:
    """Sends raw strings or images through a task's preprocessor, as its `fit` does."""
    if not has_preprocessor(model):
        return inputs
    is_keyed = isinstance(model.input, Mapping) and isinstance(inputs, Mapping)
    if is_keyed and model.input and set(inputs) == set(model.input):
        return inputs  # They have the keys of the model's inputs, so they are preprocessed already.
    return keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(inputs))[0]


def made_up_samples(model: Any) -> Any:
    """Returns two texts, or else two images, for a task's preprocessor."""
    if getattr(model.preprocessor, "tokenizer", None) is not None:
        return ["It is 1 of The,", "and NOT a."]
    return np.linspace(0, 255, 2 * 32 * 32 * 3, dtype=np.float32).reshape(2, 32, 32, 3)


def get_preprocessor_config(model: Any) -> Any:
    """Returns a task's preprocessor as a config without names, so that two can be compared."""
    if not has_preprocessor(model):
        return None
    return _strip_names(keras.saving.serialize_keras_object(model.preprocessor))


def _strip_names(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    ignored = "name", "shared_object_id", "build_config"
    return {key: _strip_names(value) for key, value in config.items() if key not in ignored}


def is_vocabulary(model: Any, layer: keras.Layer) -> bool:
    """Whether `layer` is the token embedding of a KerasHub backbone, or of a task's."""
    backbone = getattr(model, "backbone", model)
    return getattr(backbone, "token_embedding", None) is layer and hasattr(model, "from_preset")


def with_vocabulary(model: Any, size: int) -> keras.Model:
    """Returns a copy of the model whose vocabulary has `size` tokens.

    The backbone's config holds that number, so the whole backbone is rebuilt. No layer is shared.
    """
    backbone = getattr(model, "backbone", model)
    wide = type(backbone).from_config(backbone.get_config() | {"vocabulary_size": size})
    if setup := lora.describe_setup(backbone):
        lora.apply_setup(wide, setup)
    if backbone is not model:
        parts = {"backbone": wide, "preprocessor": model.preprocessor}
        wide = type(model).from_config(model.get_config() | parts)
    for old_layer, new_layer in zip(weighted_layers(model), weighted_layers(wide), strict=True):
        new_layer.trainable = old_layer.trainable
        old_weights = internals.own_weights(old_layer).values()
        new_weights = internals.own_weights(new_layer).values()
        for old_weight, new_weight in zip(old_weights, new_weights, strict=True):
            assign_old_entries(new_weight, backend.to_numpy(old_weight))
            new_weight.trainable = old_weight.trainable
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
        shape = call.inputs.shape[:-1]
        positions = call.arguments.get("positions")
        if positions is None:
            positions = int(call.arguments["start_index"]) + np.arange(shape[-1])
        positions = np.broadcast_to(backend.to_numpy(positions), shape)
        yield "embeddings", call.unpadded(positions).ravel()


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
            group_axes = [0] if name == names[-1] else []
            kernel = Part(weights[name], input_axes=[1], group_axes=group_axes)
            bias = weights.get(f"{name}_bias")
            if bias is not None:
                bias = Part(bias, input_axes=(), group_axes=group_axes)
            sites.append(Site(name, kernel, bias))
        return sites

    def rows(self, layer: Any, call: Call) -> Iterator[tuple[str, np.ndarray]]:
        *input_sites, output_site = self.sites(layer)
        tokens = call.unpadded(call.inputs)
        for site in input_sites:
            yield site.name, tokens
        # Each family of models has its own activation, so the hidden units are read from the layer
        # itself: it returns them if its last weight is the identity, and its last bias is zero.
        kernel = output_site.kernel
        dtype = kernel.variable.dtype
        identity = ops.tile(ops.eye(kernel.dim, dtype=dtype)[None], [kernel.groups, 1, 1])
        values = {id(kernel.variable): identity}
        if output_site.bias:
            values[id(output_site.bias.variable)] = ops.zeros(identity.shape[:2], dtype)
        with internals.stateless_scope(values):
            hidden = type(layer).call(layer, ops.cast(tokens, dtype))
        yield output_site.name, backend.to_numpy(hidden)


# The mixture-of-experts models whose experts `ExpertsAdapter` describes.
_EXPERT_FAMILIES = "MixtralMoe", "QwenMoe", "Qwen3Moe", "Qwen3_5Moe", "GptOss"

ADAPTERS: dict[tuple[str, str], Adapter] = {
    ("keras_hub", "PositionEmbedding"): PositionEmbeddingAdapter(),
    **{("keras_hub", f"{family}Experts"): ExpertsAdapter() for family in _EXPERT_FAMILIES},
}
