"""KerasHub's own files give the tuned model, and a preset holds no example."""

import keras
import numpy as np
import pytest

import gpm_tf
from gpm_tf import GPMOptimizer, ProjectionMemory, ProtectionWarning
from tests.adapters.hub_families import TINY, M, inputs, outputs
from tests.helpers import train

pytestmark = pytest.mark.filterwarnings("error:.*adapter.*", "ignore:.*not called.*")


def gpt2():
    keras.utils.set_random_seed(0)
    return M.GPT2CausalLM(TINY["gpt2"]())


def fit(model, optimizer, seed=1):
    model.compile(optimizer=optimizer, run_eagerly=True)
    x = inputs(model, seed, 4)
    model.fit(x, x["token_ids"], epochs=2, verbose=0)


def test_the_base_and_the_adapter_give_the_tuned_model_task_after_task(tmp_path):
    model, memory = gpt2(), ProjectionMemory(rule=gpm_tf.AnchoredRule(rehearse=False))
    x = inputs(model, 1, 4)
    model.backbone.enable_lora(4)
    for task in 1, 2:
        before, optimizer = outputs(model, x), GPMOptimizer(keras.optimizers.Adam(0.05), memory)
        fit(model, optimizer, task)
        memory.update(model, inputs(model, task, 2), include="trainable")
        memory.save(tmp_path / "a.gpm")
        model.backbone.save_lora_weights(tmp_path / "a.lora.h5")
        tuned, model = outputs(model, x), gpt2()
        model.backbone.load_lora_weights(tmp_path / "a.lora.h5")
        np.testing.assert_array_equal(outputs(model, x), tuned)
        assert np.abs(tuned - before).max() > 1e-3
        memory = ProjectionMemory.load(tmp_path / "a.gpm", model)


def test_only_the_factors_train_if_lora_is_enabled_after_the_memory_came():
    (model := gpt2()).compile(optimizer=GPMOptimizer("adam"))
    model.backbone.enable_lora(4)
    assert {weight.name for weight in model.trainable_weights} == {"lora_kernel_a", "lora_kernel_b"}


@pytest.mark.parametrize("cause", ["bias", "gamma"])
def test_an_adapter_tells_of_other_weights_that_train(tmp_path, cause):
    (model := gpt2()).backbone.enable_lora(4)
    if cause == "bias":
        fit(model, "adam")
    model.compile(optimizer=GPMOptimizer("adam"))
    if cause == "gamma":
        model.backbone.layer_norm.trainable = True
    with pytest.warns(ProtectionWarning, match=f"{cause}.* train too"):
        model.backbone.save_lora_weights(tmp_path / "a.lora.h5")


def test_an_adapter_of_a_loaded_model_tells_that_saving_has_merged_the_factors(tmp_path):
    (model := gpt2()).backbone.enable_lora(4)
    model.compile(optimizer=GPMOptimizer("adam"))
    model.save(tmp_path / "m.keras")
    backbone = keras.saving.load_model(tmp_path / "m.keras").backbone
    with pytest.warns(ProtectionWarning, match="will not fit the preset"):
        backbone.save_lora_weights(tmp_path / "a.lora.h5")


@pytest.mark.parametrize(
    "make",
    [lambda: M.GemmaCausalLM(TINY["gemma"]()), TINY["gemma"], gpt2],
    ids=["gemma", "its backbone", "gpt2"],
)
def test_an_export_to_transformers_has_what_lora_learned(tmp_path, make):
    from safetensors.numpy import load_file

    def exported():
        model.export_to_transformers(str(tmp_path))
        return load_file(tmp_path / "model.safetensors")

    model = make()
    untuned = exported()
    getattr(model, "backbone", model).enable_lora(4)
    ProjectionMemory().attach(model)
    for weight in model.trainable_weights:
        weight.assign_add(keras.random.normal(weight.shape, seed=0))
    weights, found = model.get_weights(), exported()
    np.testing.assert_equal(model.get_weights(), weights)
    gpm_tf.merge_lora(model)
    np.testing.assert_equal(found, exported())
    assert any(np.abs(found[name] - untuned[name]).max() > 1 for name in found)


@pytest.mark.parametrize(("kind", "shard"), [("backbone", 10), ("task", 10), ("task", 1e-5)])
def test_a_preset_has_the_memory_but_no_kept_example(tmp_path, kind, shard):
    def holds_the_example():
        row = x["token_ids"][0].astype("int64").tobytes()
        return any(row in path.read_bytes() for path in tmp_path.glob("*.h5"))

    model = TINY["bert"]() if kind == "backbone" else M.BertTextClassifier(TINY["bert"](), 2)
    memory, x = ProjectionMemory(rule="anchored"), inputs(model, 1, 2)
    memory.update(model, x, keep=2, outputs="regression")
    model.save_to_preset(str(tmp_path), max_shard_size=shard)
    assert not holds_the_example() and (tmp_path / "model.weights.json").exists() == (shard < 1)
    loaded = type(model).from_preset(str(tmp_path))
    loaded.compile(optimizer=GPMOptimizer("adam"), loss="mse")
    assert sorted(loaded.optimizer.memory.ranks().values()) == sorted(memory.ranks().values())
    if shard < 1:
        train(loaded, loaded.optimizer, x, steps=1)
    model.save_weights(tmp_path / "own.weights.h5")
    assert holds_the_example()


class HeadedTask(M.Task):
    def __init__(self, backbone, preprocessor=None, **options):
        self.backbone, self.preprocessor = backbone, preprocessor
        self.head = gpm_tf.IncrementalHead(16)
        pooled = backbone(backbone.input)["pooled_output"]
        super().__init__(backbone.input, self.head(pooled), **options)


def test_a_task_keeps_a_head_that_learned_alone_in_its_preset(tmp_path):
    task = HeadedTask(M.BertBackbone(50, 1, 1, 8, 8), compile=False)
    gpm_tf.learn_classes(task.head, np.eye(8), [0, 1] * 4)
    task.save_to_preset(str(tmp_path))
    loaded = HeadedTask(task.backbone)
    loaded.load_task_weights(str(tmp_path / "task.weights.h5"))
    assert loaded.head.classes.tolist() == [0, 1]
