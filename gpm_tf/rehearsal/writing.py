"""Lets a language model write the text that it will rehearse."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.backend import backend, internals

# An update writes this many texts, of at most this many tokens, and this many at a time.
TEXTS, LENGTH, BATCH_SIZE = 128, 64, 64


def own_samples(model: keras.Layer, seed: int) -> Any:
    """Returns a batch of the model's inputs, or `None` if it is no language model."""
    rng, inputs = np.random.default_rng(seed), getattr(model, "input", None)
    if isinstance(inputs, Mapping) and hasattr(model, "generate_step"):
        wanted = set(inputs) == {"token_ids", "padding_mask"}
        return _from_keras_hub(model, rng) if wanted else None
    return _from_graph(model, rng) if _predicts_tokens(model) else None


def _from_keras_hub(model: Any, rng: np.random.Generator) -> dict[str, np.ndarray]:
    """Each text starts with the tokenizer's first token, or without one, with any."""
    length = min(LENGTH, getattr(model.backbone, "max_sequence_length", LENGTH))
    first = getattr(getattr(model.preprocessor, "tokenizer", None), "start_token_id", None)
    prompts = np.zeros((TEXTS, length), np.int32)
    prompts[:, 0] = rng.integers(model.output.shape[-1], size=TEXTS) if first is None else first
    given = ops.convert_to_tensor(np.tile(np.arange(length) == 0, (BATCH_SIZE, 1)))
    sampler = sys.modules["keras_hub"].samplers.RandomSampler(seed=int(rng.integers(2**31)))
    with internals.writer(model, sampler) as write, internals.one_prompt(model):
        batches = map(ops.convert_to_tensor, np.split(prompts, TEXTS // BATCH_SIZE))
        texts = [write({"token_ids": one, "padding_mask": given}) for one in batches]
    tokens = np.concatenate([backend.to_numpy(one["token_ids"]) for one in texts])
    return {"token_ids": tokens, "padding_mask": np.ones_like(tokens)}


def _predicts_tokens(model: keras.Layer) -> bool:
    """Whether it gives a score for each word of its own embedding, from earlier tokens alone."""
    if not internals.nodes_of(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        return False
    given, scores = model.inputs[0].shape, model.outputs[0].shape
    tables = (one for one in internals.all_layers(model) if isinstance(one, keras.layers.Embedding))
    if (len(given), len(scores)) != (2, 3) or given[0] or given[1] != scores[1]:
        return False
    if scores[2] < 3 or all(table.input_dim != scores[2] for table in tables):
        return False
    tokens = np.ones((2, given[1] or 2), np.int32)
    tokens[1, -1] = 2
    one, other = backend.to_numpy(model(tokens, training=False))[:, :-1]
    return bool(one.size and np.allclose(one, other, atol=1e-6 * np.abs(one).max()))


def _from_graph(model: keras.Model, rng: np.random.Generator) -> np.ndarray:
    fixed, words = model.inputs[0].shape[1], model.outputs[0].shape[2]
    tokens = np.zeros((TEXTS, fixed or LENGTH), np.int32)
    tokens[:, 0] = rng.integers(1, words, size=TEXTS)
    for place in range(1, min(tokens.shape[1], LENGTH)):
        for batch in np.split(tokens, TEXTS // 16):
            with backend.in_step():
                scores = model(batch if fixed else batch[:, :place], training=False)[:, place - 1]
            scores = backend.to_numpy(scores)
            if scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.01):
                scores = np.log(scores + 1e-30)
            batch[:, place] = np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
    return tokens
