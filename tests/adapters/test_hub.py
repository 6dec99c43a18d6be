"""KerasHub's models as they come: tiny and random here, and with real weights on request.

`GPM_TF_TEST_PRETRAINED=1` adds the models that have to be downloaded.
"""

import os

import keras
import numpy as np
import pytest

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory
from tests.adapters.hub_families import TINY, M, hub
from tests.helpers import normal, train

pytestmark = pytest.mark.filterwarnings("ignore:.*(tied|saturated|not a matrix).*")

RNG = np.random.default_rng(0)
OLD, NEW = RNG.integers(1, 9, (2, 4)), RNG.integers(1, 50, (6, 8))
FIRM = pytest.mark.parametrize("rule", ["gpm", AnchoredRule(1e7)], ids=["gpm", "anchored"])


def tokens(model, ids):
    ids = ids.astype("int32")
    inputs = {"token_ids": ids, "padding_mask": np.sign(ids), "segment_ids": 0 * ids}
    return {name: inputs[name] for name in model.input}


def assert_keeps_and_learns(model, rule, old, new, rate=0.01, **options):
    def outputs(x):
        return np.concatenate([np.ravel(y) for y in keras.tree.flatten(model(x))])

    optimizer = GPMOptimizer(keras.optimizers.Adam(rate), rule=rule)
    optimizer.update_memory(model, old, 1.0, outputs="regression", **options)
    before = outputs(old), outputs(new)
    train(model, optimizer, new, steps=2)
    optimizer.finalize_variable_values(model.trainable_variables)
    kept, moved = (np.abs(outputs(x) - y).max() for x, y in zip((old, new), before, strict=True))
    assert moved > 1e-3 and kept < (2e-3 if rule == "gpm" else 0.05) * moved
    return optimizer.memory


@pytest.mark.parametrize(
    ("name", "lora", "rule"),
    [
        ("gpt2", False, "gpm"),
        ("gpt2", True, AnchoredRule(1e7)),
        ("bert", False, AnchoredRule(1e7)),
        ("llama", True, "gpm"),
    ],
    ids=lambda value: getattr(value, "name", None),
)
def test_a_backbone_keeps_old_outputs_and_learns(name, lora, rule):
    model = TINY[name]()
    if lora:
        model.enable_lora(4)
    old, new = tokens(model, OLD), tokens(model, NEW)
    # A firm pull holds a fresh B back until A has turned away from the old inputs.
    rate = 0.1 if lora and rule != "gpm" else 0.01
    memory = assert_keeps_and_learns(model, rule, old, new, rate, include="trainable")
    if lora:
        before = keras.tree.flatten(model(new))[0]
        gpm_tf.merge_lora(model)
        np.testing.assert_allclose(keras.tree.flatten(model(new))[0], before, atol=1e-4)
    elif name in ("gpt2", "bert"):
        assert memory.ranks()["position_embedding/embeddings"] == 4


@FIRM
def test_a_tied_output_embedding_is_protected(rule):
    model = M.GPT2CausalLM(TINY["gpt2"]())
    assert_keeps_and_learns(model, rule, tokens(model, OLD), tokens(model, NEW))


@pytest.mark.filterwarnings("ignore:`compile..` was not called", "error:.*are being trained.*")
def test_a_task_comes_back_with_its_memory_and_its_lora(tmp_path):
    model = M.GPT2CausalLM(TINY["gpt2"]())
    model.backbone.enable_lora(4)
    old, new = tokens(model, OLD), tokens(model, NEW)
    model.compile(GPMOptimizer("adam"))
    model.optimizer.update_memory(model, old, 1.0, include="trainable")
    model.save(tmp_path / "m.keras")
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    shapes = [[w.shape for w in one.trainable_weights] for one in (model, loaded)]
    assert shapes[0] == shapes[1]
    with pytest.warns(gpm_tf.ProtectionWarning, match="plain Adam"):
        train(loaded, loaded.optimizer, new, steps=1)
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    train(loaded, GPMOptimizer(keras.optimizers.Adam(0.01)), new, steps=3)
    np.testing.assert_allclose(loaded(old), model(old), atol=1e-4)
    assert np.abs(loaded(new) - model(new)).max() > 1e-3
    with pytest.warns(gpm_tf.ProtectionWarning, match="will not fit|cannot hold"):
        loaded.backbone.save_lora_weights(tmp_path / "adapter.lora.h5")


def test_lora_on_quantized_weights_learns():
    model = TINY["gpt2"]()
    model.quantize("int8")
    model.enable_lora(4)
    optimizer, old, new = GPMOptimizer("adam"), tokens(model, OLD), tokens(model, NEW)
    optimizer.update_memory(model, old, 1.0, include="trainable")
    before = model(old), model(new)
    train(model, optimizer, new, steps=3)
    assert np.abs(model(old) - before[0]).max() < 0.2 * np.abs(model(new) - before[1]).max()


def test_raw_strings_go_through_the_preprocessor():
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "book", "a", "flight", "cancel", "it"]
    preprocessor = M.BertTextClassifierPreprocessor(M.BertTokenizer(words), sequence_length=12)
    texts, found = ["book a flight", "cancel it"], []
    for data in texts, preprocessor(texts):
        keras.utils.set_random_seed(0)
        model, memory = M.BertTextClassifier(TINY["bert"](), 2, preprocessor), ProjectionMemory()
        assert memory.update(model, data, 1.0).examples == 2
        found.append(list(memory.ranks().values()))
    assert found[0] == found[1] and max(found[0]) == 9


@pytest.mark.skipif(not os.environ.get("GPM_TF_TEST_PRETRAINED"), reason="downloads weights")
@pytest.mark.parametrize(
    ("task", "preset"),
    [
        ("CausalLM", "distilbert/distilgpt2"),
        ("TextClassifier", "sentence-transformers/all-MiniLM-L6-v2"),
        ("ImageClassifier", "google/vit-base-patch16-224"),
        ("ImageClassifier", "timm/resnet18.a1_in1k"),
    ],
)
def test_real_weights_with_raw_inputs(task, preset):
    options = {} if task == "CausalLM" else {"num_classes": 3}
    model = getattr(M, task).from_preset(f"hf://{preset}", **options)
    if task == "ImageClassifier":
        side = 224 if "vit" in preset else 40  # These presets do not resize.
        old, new = np.clip(128 + 60 * normal(RNG, 2, 1, side, side, 3), 0, 255)
    else:
        model.preprocessor.sequence_length = 12
        old, new = ["The river rose in the night."], ["Book me a flight to Oslo.", "Play jazz!"]
    if "resnet" not in preset:
        model.backbone.enable_lora(4)
    optimizer = GPMOptimizer(keras.optimizers.Adam(1e-3))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer=optimizer, loss=loss, jit_compile=False)
    optimizer.update_memory(model, old, 1.0, include="trainable")

    def outputs(raw):
        x = keras.utils.unpack_x_y_sample_weight(model.preprocess_samples(raw))[0]
        return model(x)[x["padding_mask"]] if task == "CausalLM" else model(x)

    before = outputs(old), outputs(new)
    labels = None if task == "CausalLM" else np.arange(len(new))
    model.fit(new, labels, batch_size=2, epochs=2, verbose=0)  # Step one makes room in LoRA's A.
    kept, moved = (np.abs(outputs(x) - y).max() for x, y in zip((old, new), before, strict=True))
    assert moved > 1e-3 and kept < 0.01 * moved


def text_classifier(rng):
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefgh"]
    preprocessor = M.BertTextClassifierPreprocessor(M.BertTokenizer(words), sequence_length=8)
    texts = np.array([" ".join(row) for row in rng.choice(words[5:], (64, 5))])
    return M.BertTextClassifier(TINY["bert"](), 2, preprocessor), texts.astype(object)


def image_classifier(rng):
    backbone = M.ResNetBackbone([64], [3], [64], [1], [1], "basic_block", image_shape=(8, 8, 3))
    converter = hub.layers.ResNetImageConverter((8, 8), scale=1 / 255, offset=-0.5)
    preprocessor = M.ResNetImageClassifierPreprocessor(converter)
    images = rng.uniform(0, 255, (64, 1, 1, 3)).astype("f4") + normal(rng, 64, 12, 12, 3)
    return M.ResNetImageClassifier(backbone, 2, preprocessor), images


@pytest.mark.parametrize("make", [text_classifier, image_classifier])
def test_a_widened_classifier_is_still_its_task_with_its_preprocessor(rng, tmp_path, make):
    model, x = make(rng)
    model.compile(GPMOptimizer("adam", rule="anchored"), jit_compile=False)
    model.optimizer.update_memory(model, x)
    before = model.predict(x, verbose=0)
    gpm_tf.widen(model, model.output_dense, 5).save(tmp_path / "wide.keras")
    wide = keras.saving.load_model(tmp_path / "wide.keras")
    wide.compile(GPMOptimizer("adam"), jit_compile=False)
    assert type(wide) is type(model) and wide.num_classes == 5
    after = wide.predict(x, verbose=0)
    np.testing.assert_allclose(after[:, :2], before, atol=1e-5)
    assert wide.optimizer.memory.check(wide)["1"] == 0
    wide.fit(x, np.full(64, 4), verbose=0)
    assert np.abs(wide.predict(x, verbose=0) - after)[:, 4].mean() > 1e-3
