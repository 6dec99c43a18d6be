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

# An update writes this many texts, of at most this many tokens, and this many at a time.
TEXTS, LENGTH, BATCH_SIZE = 128, 64, 32
Batch = dict[str, np.ndarray]
_TEXT = {"token_ids", "padding_mask"}
_PAIR = {f"{side}_{name}" for side in ("encoder", "decoder") for name in _TEXT}


def own_samples(model: keras.Layer, seed: int) -> Any:
    """Returns a batch of the model's inputs, or `None` if it is no language model."""
    rng = np.random.default_rng(seed)
    if names := _hub_inputs(model):
        return _from_keras_hub(model, rng) if names - {"position_ids"} == _TEXT else None
    return _from_graph(model, rng) if _predicts_tokens(model) else None


def own_pairs(model: Any, seed: int) -> Batch | None:
    """Returns sources and their answers, or `None` if it is no KerasHub text-to-text model.

    Such a model writes only in answer to a source. So its answers to random tokens become the
    sources, and it answers those in turn.
    """
    if _hub_inputs(model) != _PAIR:
        return None
    rng = np.random.default_rng(seed)
    prompts, given = _prompts(model, rng)
    if model.preprocessor is not None:  # It knows how an answer starts: BART's takes two tokens.
        empty = model.preprocessor.generate_preprocess([""], sequence_length=prompts.shape[1])
        prompts[:] = backend.to_numpy(empty["decoder_token_ids"])
        given[:] = backend.to_numpy(empty["decoder_padding_mask"])
    whole = np.ones_like(prompts)
    answers = rng.integers(model.output.shape[-1], size=prompts.shape, dtype=np.int32)
    with _writer(model, rng, "decoder_token_ids") as write:
        for _ in range(2):
            sources = {"encoder_token_ids": answers, "encoder_padding_mask": whole}
            answers = write(sources | {"decoder_token_ids": prompts, "decoder_padding_mask": given})
    return sources | {"decoder_token_ids": answers, "decoder_padding_mask": whole}


def _hub_inputs(model: keras.Layer) -> set[str]:
    """Returns the names of the inputs of a KerasHub model that can write. Others have none."""
    inputs = getattr(model, "input", None)
    return set(inputs) if isinstance(inputs, Mapping) and hasattr(model, "generate_step") else set()


def _prompts(model: Any, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Returns texts that have only the tokenizer's first token, or else any, and their mask."""
    length = min(LENGTH, getattr(model.backbone, "max_sequence_length", LENGTH))
    first = getattr(getattr(model.preprocessor, "tokenizer", None), "start_token_id", None)
    prompts = np.zeros((TEXTS, length), np.int32)
    prompts[:, 0] = rng.integers(model.output.shape[-1], size=TEXTS) if first is None else first
    return prompts, np.tile(np.arange(length) == 0, (TEXTS, 1))


@contextlib.contextmanager
def _writer(
    model: Any, rng: np.random.Generator, output: str
) -> Iterator[Callable[[Batch], np.ndarray]]:
    """Yields a function that samples the rest of all prompts, a batch at a time."""
    sampler = sys.modules["keras_hub"].samplers.RandomSampler(seed=int(rng.integers(2**31)))

    def write(inputs: Batch) -> np.ndarray:
        batches = (
            {name: ops.convert_to_tensor(array[rows]) for name, array in inputs.items()}
            for rows in np.split(np.arange(TEXTS), TEXTS // BATCH_SIZE)
        )
        return np.concatenate([backend.to_numpy(generate(one)[output]) for one in batches])

    with internals.writer(model, sampler) as generate, internals.one_prompt(model):
        yield write


def _from_keras_hub(model: Any, rng: np.random.Generator) -> Batch:
    prompts, given = _prompts(model, rng)
    inputs = {"token_ids": prompts, "padding_mask": given}
    if hasattr(model.backbone, "rwkv_layers"):
        # RWKV reads a context, which here is one token of padding, and writes its text after that.
        context = np.zeros((TEXTS, 1), np.int32)
        inputs.update(token_ids=context, input_padding_mask=context, predict_token_ids=prompts)
    with _writer(model, rng, "token_ids") as write:
        tokens = write(inputs)[:, -prompts.shape[1] :]
    places = np.indices(tokens.shape, np.int32)[1]
    batch = {"token_ids": tokens, "padding_mask": np.ones_like(tokens), "position_ids": places}
    return {name: array for name, array in batch.items() if name in model.input}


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
