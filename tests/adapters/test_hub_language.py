"""A KerasHub language model writes its own text, and learns two styles as the example has it."""

import argparse
import contextlib
import functools
import string
from pydoc_data import topics

import keras
import numpy as np
import pytest

from examples import two_styles
from gpm_tf.backend import internals
from gpm_tf.rehearsal import writing
from perf import job
from tests.adapters.hub_families import TINY, M


@pytest.fixture(autouse=True)
def few_texts(monkeypatch):
    for name, value in {"TEXTS": 8, "BATCH_SIZE": 4, "LENGTH": 6}.items():
        monkeypatch.setattr(writing, name, value)


def test_a_cache_from_one_prompt_changes_no_text(monkeypatch):
    model = M.LlamaCausalLM(TINY["llama"]())
    model.set_weights(
        [20 * weight if weight.ndim > 1 else weight for weight in model.get_weights()]
    )
    found = writing.own_samples(model, 0)["token_ids"]
    monkeypatch.setattr(internals, "one_prompt", lambda model: contextlib.nullcontext())
    np.testing.assert_array_equal(found, writing.own_samples(model, 0)["token_ids"])
    assert len(np.unique(found[:, 1])) > 2


def test_writing_leaves_the_model_s_own_generation_alone():
    model = M.GPT2CausalLM(TINY["gpt2"]())
    model.compile(sampler="greedy")
    prompt = {"token_ids": np.ones((2, 6), "int32"), "padding_mask": np.arange(6) < [[1], [1]]}
    writing.own_samples(model, 0)
    if keras.backend.backend() == "tensorflow":
        assert "generate_function" not in model._trackable_children()
    first, second = model.generate(prompt, stop_token_ids=None)["token_ids"]
    np.testing.assert_array_equal(first, second)


def tiny_preset():
    keras.utils.set_random_seed(0)
    words = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, "ab"]
    tokenizer = M.GPT2Tokenizer({word: n for n, word in enumerate(words)}, ["a b"])
    model = M.GPT2CausalLM(TINY["gpt2"](), M.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8))
    model.compile = functools.partial(model.compile, run_eagerly=True)  # Saves six traces.
    return model


@pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
def test_the_example_of_two_styles(monkeypatch, tmp_path):
    monkeypatch.setattr(two_styles, "preset", tiny_preset)
    monkeypatch.setattr(two_styles, "RATE", 0.1)
    monkeypatch.setattr(two_styles, "RECORDED", 8)
    texts = [tmp_path / f"{style}.txt" for style in ("cd", "ef", "ghij")]
    for path in texts:
        path.write_text(path.stem * 2000)
    options = argparse.Namespace(texts=texts, steps=[6, 6], scored=2, folder=tmp_path)
    for way, task in two_styles.RUNS:
        two_styles.teach(options, way, task)
    table = two_styles.compare(options)
    assert table["anchored, style 1"][0] < table["untouched"][0]
    assert table["anchored, style 2"][1] < table["anchored, style 1"][1]
    assert table["anchored, style 2"][2] < table["plain, style 2"][2]
    assert table["replay, style 2"][0] < table["plain, style 2"][0]
    monkeypatch.setattr(topics, "topics", {"help": "cd" * 2000})
    (tmp_path / "job").mkdir()
    job.smollm2("plain", 1)(tmp_path / "job")
    assert (tmp_path / "job/plain1.lora.h5").exists()
