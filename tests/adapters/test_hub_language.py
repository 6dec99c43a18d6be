"""A KerasHub language model writes its own text, and learns two styles as the example has it."""

import contextlib
import functools
import string

import keras
import numpy as np
import pytest

import gpm_tf
from examples import two_styles
from gpm_tf.core.anchored import writing
from tests.adapters.hub_families import HEADS, SIZES, TINY, M, hub


@pytest.fixture(autouse=True)
def few_texts(monkeypatch):
    for name, value in {"TEXTS": 8, "BATCH_SIZE": 4, "LENGTH": 6}.items():
        monkeypatch.setattr(writing, name, value)


def test_texts_that_are_written_differ_from_their_second_token_on():
    model = M.LlamaCausalLM(TINY["llama"]())
    model.set_weights(
        [20 * weight if weight.ndim > 1 else weight for weight in model.get_weights()]
    )
    found = writing.write_texts(model, 0)["token_ids"]
    assert len(np.unique(found[:, 1])) > 2


def test_writing_leaves_the_model_s_own_generation_alone():
    model = M.GPT2CausalLM(TINY["gpt2"]())
    model.compile(sampler="greedy")
    prompt = {"token_ids": np.ones((2, 6), "int32"), "padding_mask": np.arange(6) < [[1], [1]]}
    writing.write_texts(model, 0)
    if keras.backend.backend() == "tensorflow":
        assert "generate_function" not in model._trackable_children()
    first, second = model.generate(prompt, stop_token_ids=None)["token_ids"]
    np.testing.assert_array_equal(first, second)


def rwkv():
    return M.RWKV7CausalLM(M.RWKV7Backbone(16, 8, 1, 50, 16, 4, 4, 4, 4))


def gemma4():
    return M.Gemma4CausalLM(None, M.Gemma4Backbone(**SIZES, **HEADS, head_dim=16, image_size=None))


def bart():
    words = ["<s>", "<pad>", "</s>", "<mask>", *string.ascii_lowercase, "ab"]
    tokenizer = M.BartTokenizer({word: n for n, word in enumerate(words)}, ["a b"])
    backbone = M.BartBackbone(**SIZES, num_heads=2, dropout=0, max_sequence_length=16)
    return M.BartSeq2SeqLM(backbone, M.BartSeq2SeqLMPreprocessor(tokenizer))


@pytest.mark.parametrize("make", [rwkv, gemma4, bart])
def test_a_family_with_other_inputs_writes_what_it_would_predict(make, monkeypatch):
    greedy, written = hub.samplers.GreedySampler(), []
    monkeypatch.setattr(hub.samplers, "RandomSampler", lambda seed: greedy)
    name = "write_pairs" if make is bart else "write_texts"
    write = getattr(writing, name)
    monkeypatch.setattr(writing, name, lambda *args: written.append(write(*args)) or written[0])
    model, memory = make(), gpm_tf.ProjectionMemory(rule="anchored")
    model.run_eagerly = True
    told = pytest.warns(gpm_tf.ProtectionWarning, match="make the sources up")
    with told if make is bart else contextlib.nullcontext():
        assert "8 of the model's own samples" in memory.update(model, steps=1).rehearsal
    (batch,), given = written, 2 if make is bart else 1
    tokens = batch["decoder_token_ids" if make is bart else "token_ids"]
    predicted = np.argmax(model(batch), axis=-1)
    np.testing.assert_array_equal(tokens[:, given:], predicted[:, given - 1 : -1])
    assert make is not bart or (tokens[:, :2] == [2, 0]).all()


def tiny_preset():
    keras.utils.set_random_seed(0)
    words = ["<|endoftext|>", "Ġ", *string.ascii_lowercase, "ab"]
    tokenizer = M.GPT2Tokenizer({word: n for n, word in enumerate(words)}, ["a b"])
    model = M.GPT2CausalLM(TINY["gpt2"](), M.GPT2CausalLMPreprocessor(tokenizer, sequence_length=8))
    model.compile = functools.partial(model.compile, run_eagerly=True)  # Saves six traces.
    return model


@pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
def test_the_example_of_two_styles(monkeypatch, tmp_path):
    monkeypatch.setattr(two_styles, "RATE", 0.1)
    styles = []
    for letters in "cd", "ef":
        (tmp_path / "style.txt").write_text(letters * 2000)
        styles.append(two_styles.pieces(tmp_path / "style.txt", 12))
    general = tiny_preset().preprocessor(["ghij" * 100])[0]

    def losses(model):
        batches = (model.preprocessor(texts[:2]) for texts in styles)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        return [float(loss(y, model(x), live)) for x, y, live in batches]

    def divergence(model):
        then, now = (keras.ops.log_softmax(one(general)) for one in (untouched, model))
        return float(np.mean(np.sum(np.exp(then) * (then - now), axis=-1)))

    untouched, first, second, plain = (tiny_preset() for _ in range(4))
    two_styles.learn(first, styles[0], tmp_path / "first", None)
    two_styles.learn(second, styles[1], tmp_path / "second", tmp_path / "first")
    plain.backbone.enable_lora(8)
    plain.compile(optimizer=keras.optimizers.Adam(0.1), weighted_metrics=[])
    plain.fit(styles[0] + styles[1], batch_size=2, shuffle=False, verbose=0)
    assert losses(first)[0] < losses(untouched)[0] and losses(second)[1] < losses(first)[1]
    assert divergence(second) < divergence(plain) and losses(second)[0] < losses(plain)[0]
