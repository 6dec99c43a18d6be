"""In each of KerasHub's families, what trains is protected, and padding changes nothing."""

import warnings

import keras
import numpy as np
import pytest

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory, ProtectionWarning
from tests.adapters.hub_families import TINY, M, inputs, outputs
from tests.helpers import train

pytestmark = pytest.mark.filterwarnings("ignore:.*(projected|not called|Gradients|a mask).*")
RULES = pytest.mark.parametrize("rule", ["gpm", AnchoredRule(1e7, 1, False)], ids=["gpm", "pull"])


def recorded(model, rule="gpm", padding=0, **options):
    memory, old = ProjectionMemory(rule=rule), inputs(model, 0, 2, padding)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        memory.update(model, old, 1.0, outputs="regression", **options)
    return memory, " ".join(str(warning.message) for warning in caught)


def assert_keeps_and_learns(model, share=2e-3, rate=0.01):
    old, new = inputs(model, 0, 2), inputs(model, 1, 6)
    before = outputs(model, old), outputs(model, new)
    train(model, GPMOptimizer(keras.optimizers.Adam(rate)), new, steps=2)
    pairs = zip((old, new), before, strict=True)
    kept, moved = (np.abs(outputs(model, x) - y).max() for x, y in pairs)
    assert moved > 1e-3 and kept < share * moved


@pytest.mark.parametrize("name", TINY)
def test_a_family_saves_loads_and_learns_on_however_it_is_padded(name, tmp_path):
    keras.utils.set_random_seed(0)
    memory, said = recorded(model := TINY[name]())
    assert "position" not in said and "tied" not in said and "Experts" not in said
    model.save(tmp_path / "m.keras")
    if name not in ("vit", "clip"):  # They take no mask.
        padded, _ = recorded(model, padding=7)
        assert list(padded.ranks().values()) == list(memory.ranks().values())
    loaded = keras.saving.load_model(tmp_path / "m.keras")
    assert_keeps_and_learns(loaded)
    for old, new in zip(model.weights, loaded.weights, strict=True):
        if len(old.shape) > 1 and (
            "expert" in old.name or old.path.endswith("token_embedding/embeddings")
        ):
            assert np.abs(old.numpy() - new.numpy()).max() > 1e-3, old.path


def test_experts_are_anchored():
    recorded(model := TINY["qwen_moe"](), AnchoredRule(1e7, 1, False))
    assert_keeps_and_learns(model, 0.05)


@RULES
def test_float32_factors_learn_over_a_bfloat16_base(rule):
    model = TINY["llama"](dtype="bfloat16")
    model.enable_lora(4)
    for _ in range(2):
        memory, said = recorded(model, rule, include="trainable")
        memory.attach(model)
    assert "rounding" not in said
    assert_keeps_and_learns(model, 0.25, rate=0.3)  # The outputs have only 8 bits.


@RULES
@pytest.mark.parametrize("tied", [True, False])
def test_a_vocabulary_gains_tokens(rule, tied, tmp_path):
    model = M.GPT2CausalLM(TINY["gpt2"]()) if tied else M.LlamaCausalLM(TINY["llama"]())
    recorded(model, rule)
    wide = gpm_tf.widen(model, model.backbone.token_embedding, 53)
    wide.save(tmp_path / "m.keras")
    wide = keras.saving.load_model(tmp_path / "m.keras")
    old, new = inputs(model, 0, 2), inputs(model, 1, 6)
    new["token_ids"][:, 0] = 51
    table = wide.backbone.token_embedding.embeddings.numpy().copy()
    train(wide, GPMOptimizer(keras.optimizers.Adam(0.01)), new, steps=2)
    np.testing.assert_allclose(wide(old)[..., :50], model(old), atol=2e-3)
    assert np.abs(wide.backbone.token_embedding.embeddings.numpy() - table)[50:].max() > 5e-3
    assert type(wide) is type(model) and wide.backbone.vocabulary_size == 53


@pytest.mark.filterwarnings("error:.*adapter.*")
def test_an_adapter_goes_on_with_its_memory_and_tells_of_what_it_lacks(tmp_path):
    def preset():
        keras.utils.set_random_seed(0)
        return TINY["llama"]()

    (model := preset()).enable_lora(4)
    train(model, keras.optimizers.Adam(0.01), inputs(model, 0, 2), steps=2)
    memory, _ = recorded(model, AnchoredRule(1e7, 1, False), include="trainable")
    with pytest.warns(ProtectionWarning, match="cannot hold the memory"):
        model.save_lora_weights(tmp_path / "a.lora.h5")
    memory.save(tmp_path / "a.gpm")
    model.save_lora_weights(tmp_path / "a.lora.h5")

    (model := preset()).load_lora_weights(tmp_path / "a.lora.h5")
    assert ProjectionMemory.load(tmp_path / "a.gpm", model).tasks == 1
    assert_keeps_and_learns(model, 0.1)
    gpm_tf.merge_lora(model)
    with pytest.warns(ProtectionWarning, match="will not fit the preset"):
        model.save_lora_weights(tmp_path / "b.lora.h5")
