"""KerasHub's model families, tiny and random, and inputs for them."""

import keras
import numpy as np
import pytest

hub = pytest.importorskip("keras_hub", reason="needs the `hub` extra")

M = hub.models
SIZES = {"vocabulary_size": 50, "num_layers": 1, "hidden_dim": 32, "intermediate_dim": 32}
HEADS = {"num_query_heads": 2, "num_key_value_heads": 1}
BLOCK = {"num_layers": 1, "num_heads": 2, "hidden_dim": 32}
EXPERTS = {"num_experts": 3, "top_k": 2}


def clip():
    vision = M.CLIPVisionEncoder(4, **BLOCK, intermediate_dim=32, image_shape=(8, 8, 3))
    text = M.CLIPTextEncoder(50, 32, **BLOCK, intermediate_dim=32, max_sequence_length=4)
    return M.CLIPBackbone(vision, text, projection_dim=8)


TINY = {
    "gpt2": lambda **o: M.GPT2Backbone(
        **SIZES, num_heads=2, max_sequence_length=16, dropout=0, **o
    ),
    "bert": lambda: M.BertBackbone(**SIZES, num_heads=2, max_sequence_length=16, dropout=0),
    "llama": lambda **o: M.LlamaBackbone(**SIZES, **HEADS, **o),
    "gemma": lambda: M.GemmaBackbone(**SIZES, **HEADS, head_dim=16),
    "qwen": lambda: M.QwenBackbone(**SIZES, **HEADS),
    "mixtral": lambda: M.MixtralBackbone(**SIZES, **HEADS, **EXPERTS),
    "qwen_moe": lambda: M.QwenMoeBackbone(
        **SIZES, **HEADS, **EXPERTS, moe_intermediate_dim=16, shared_expert_intermediate_dim=16
    ),
    "qwen3_moe": lambda: M.Qwen3MoeBackbone(
        **SIZES, **HEADS, **EXPERTS, moe_intermediate_dim=16, head_dim=16
    ),
    "gpt_oss": lambda: M.GptOssBackbone(**SIZES, **HEADS, **EXPERTS, head_dim=16),
    "t5": lambda: M.T5Backbone(**SIZES, num_heads=2, dropout=0),
    "whisper": lambda: M.WhisperBackbone(
        **SIZES,
        num_heads=2,
        num_mels=6,
        max_encoder_sequence_length=6,
        max_decoder_sequence_length=16,
    ),
    "vit": lambda: M.ViTBackbone((8, 8, 3), 4, **BLOCK, mlp_dim=32),
    "clip": clip,
}


def inputs(model, seed, examples, padding=0):
    """Each has 4 tokens, and for a decoder beside an encoder 3, before `padding` more places."""
    rng = np.random.default_rng(seed)

    def one(name, shape):
        own = np.random.default_rng([seed, len(name.replace("padding_mask", "token_ids"))])
        if not name.endswith(("ids", "mask")):
            return rng.normal(size=(examples, *(n or 6 for n in shape[1:]))).astype("float32")
        ids = own.integers(1, 9 if seed == 0 else 50, (examples, 4))
        ids[:, 3] *= not name.startswith("decoder")
        ids = np.pad(ids, [(0, 0), (0, padding)]).astype("int32")
        return np.sign(ids) if name.endswith("mask") else ids * (name != "segment_ids")

    if isinstance(model.input, dict):
        return {name: one(name, value.shape) for name, value in model.input.items()}
    return one("images", model.input.shape)


def outputs(model, x):
    """Returns all that the model gives, but for padded positions."""
    found = model(x)
    found = found if isinstance(found, dict) else {"": found}
    masks = {n[:7]: m for n, m in x.items() if n.endswith("mask")} if isinstance(x, dict) else {}
    arrays = {name: np.array(keras.ops.cast(value, "float32")) for name, value in found.items()}
    return np.concatenate(
        [(a[masks[n[:7]] > 0] if n[:7] in masks else a).ravel() for n, a in arrays.items()]
    )
