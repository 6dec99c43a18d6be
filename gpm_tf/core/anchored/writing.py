"""Lets a language model write the text that it will rehearse."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras
import numpy as np
from keras import ops

from gpm_tf.core.backend import backend, internals

# An update writes this many texts.
TEXTS = 128
# A text has at most this many tokens.
LENGTH = 64
# A KerasHub model writes this many texts at a time.
BATCH_SIZE = 32

Batch = dict[str, np.ndarray]
# The names of the inputs of a KerasHub model that continues a text.
_TEXT = {"token_ids", "padding_mask"}
# Those of one that answers a source text with another.
_PAIR = {f"{side}_{name}" for side in ("encoder", "decoder") for name in _TEXT}


def write_texts(model: keras.Layer, seed: int) -> Any:
    """Returns a batch of the model's inputs, or `None` if it is no language model."""
    rng = np.random.default_rng(seed)
    input_names = _hub_inputs(model)
    if input_names - {"position_ids"} == _TEXT:
        return _write_with_keras_hub(model, rng)
    if not input_names and _predicts_tokens(model):
        return _write_with_graph(model, rng)
    return None


def write_pairs(model: Any, seed: int) -> Batch | None:
    """Returns sources and their answers, or `None` if it is no KerasHub text-to-text model.

    Such a model writes only in answer to a source. So its answers to random tokens become the
    sources, and it answers those in turn.
    """
    if _hub_inputs(model) != _PAIR:
        return None
    rng = np.random.default_rng(seed)
    prompts, prompt_mask = _make_prompts(model, rng)
    if model.preprocessor is not None:  # It knows how an answer starts: BART's takes two tokens.
        empty = model.preprocessor.generate_preprocess([""], sequence_length=prompts.shape[1])
        prompts[:] = backend.to_numpy(empty["decoder_token_ids"])
        prompt_mask[:] = backend.to_numpy(empty["decoder_padding_mask"])
    full_mask = np.ones_like(prompts)
    answers = rng.integers(model.output.shape[-1], size=prompts.shape, dtype=np.int32)
    with _writer(model, rng, "decoder_token_ids") as write:
        for _ in range(2):
            sources = {"encoder_token_ids": answers, "encoder_padding_mask": full_mask}
            answers = write(
                sources | {"decoder_token_ids": prompts, "decoder_padding_mask": prompt_mask}
            )
    return sources | {"decoder_token_ids": answers, "decoder_padding_mask": full_mask}


def _hub_inputs(model: keras.Layer) -> set[str]:
    """Returns the names of the inputs of a KerasHub model that can write. Others have none."""
    inputs = getattr(model, "input", None)
    if isinstance(inputs, Mapping) and hasattr(model, "generate_step"):
        return set(inputs)
    return set()


def _make_prompts(model: Any, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns texts of one token, the tokenizer's start token or a random one, and their mask."""
    length = min(LENGTH, getattr(model.backbone, "max_sequence_length", LENGTH))
    tokenizer = getattr(model.preprocessor, "tokenizer", None)
    first_token = getattr(tokenizer, "start_token_id", None)
    if first_token is None:
        first_token = rng.integers(model.output.shape[-1], size=TEXTS)
    prompts = np.zeros((TEXTS, length), np.int32)
    prompts[:, 0] = first_token
    return prompts, np.tile(np.arange(length) == 0, (TEXTS, 1))


@contextlib.contextmanager
def _writer(
    model: Any, rng: np.random.Generator, output: str
) -> Iterator[Callable[[Batch], np.ndarray]]:
    """Yields a function that samples the rest of all prompts, a batch at a time."""
    sampler = sys.modules["keras_hub"].samplers.RandomSampler(seed=int(rng.integers(2**31)))

    def write(inputs: Batch) -> np.ndarray:
        texts = []
        for rows in np.split(np.arange(TEXTS), TEXTS // BATCH_SIZE):
            batch = {name: ops.convert_to_tensor(array[rows]) for name, array in inputs.items()}
            texts.append(backend.to_numpy(generate(batch)[output]))
        return np.concatenate(texts)

    with internals.writer(model, sampler) as generate:
        yield write


def _write_with_keras_hub(model: Any, rng: np.random.Generator) -> Batch:
    prompts, prompt_mask = _make_prompts(model, rng)
    inputs = {"token_ids": prompts, "padding_mask": prompt_mask}
    if hasattr(model.backbone, "rwkv_layers"):
        # RWKV reads a context, which here is one token of padding, and writes its text after that.
        context = np.zeros((TEXTS, 1), np.int32)
        inputs.update(token_ids=context, input_padding_mask=context, predict_token_ids=prompts)
    with _writer(model, rng, "token_ids") as write:
        tokens = write(inputs)[:, -prompts.shape[1] :]
    positions = np.indices(tokens.shape, np.int32)[1]
    batch = {"token_ids": tokens, "padding_mask": np.ones_like(tokens), "position_ids": positions}
    return {name: array for name, array in batch.items() if name in model.input}


def _predicts_tokens(model: keras.Layer) -> bool:
    """Whether it gives a score for each word of its own embedding, from earlier tokens alone."""
    if not internals.nodes_of(model) or len(model.inputs) != 1 or len(model.outputs) != 1:
        return False
    input_shape = model.inputs[0].shape
    output_shape = model.outputs[0].shape
    if len(input_shape) != 2 or len(output_shape) != 3:
        return False
    batch_size, length = input_shape
    _, output_length, words = output_shape
    if batch_size or length != output_length or words < 3:
        return False
    layers = internals.all_layers(model)
    tables = [layer for layer in layers if isinstance(layer, keras.layers.Embedding)]
    return any(table.input_dim == words for table in tables) and _is_causal(model, length or 2)


def _is_causal(model: keras.Layer, length: int) -> bool:
    """Whether two texts that differ only in their last token get the same scores before it."""
    tokens = np.ones((2, length), np.int32)
    tokens[1, -1] = 2
    first, second = backend.to_numpy(model(tokens, training=False))[:, :-1]
    return bool(first.size and np.allclose(first, second, atol=1e-6 * np.abs(first).max()))


def _write_with_graph(model: keras.Model, rng: np.random.Generator) -> np.ndarray:
    """Samples texts from a plain Keras model, with a whole pass for each token."""
    fixed_length = model.inputs[0].shape[1]
    tokens = np.zeros((TEXTS, fixed_length or LENGTH), np.int32)
    tokens[:, 0] = rng.integers(1, model.outputs[0].shape[2], size=TEXTS)
    for position in range(1, min(tokens.shape[1], LENGTH)):
        for batch in np.split(tokens, TEXTS // 16):
            context = batch[:, : fixed_length or position]
            with backend.in_step():
                scores = model(context, training=False)[:, position - 1]
            batch[:, position] = _sample_tokens(backend.to_numpy(scores), rng)
    return tokens


def _sample_tokens(scores: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Draws a token for each row of logits or probabilities, by the Gumbel-max trick."""
    if scores.min() >= 0 and np.allclose(scores.sum(axis=1), 1, atol=0.01):
        scores = np.log(scores + 1e-30)
    return np.argmax(scores + rng.gumbel(size=scores.shape), axis=1)
