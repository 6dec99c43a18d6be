"""`widen` and `merge_lora` change no old output, and keep the protection."""

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import ProjectionMemory
from tests.helpers import compiled, mlp, normal, outputs, pull_alone, train

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")

RNG = np.random.default_rng(0)
OLD, NEW = normal(RNG, 3, 12), normal(RNG, 16, 12)
RULES = pytest.mark.parametrize("rule", ["gpm", gpm_tf.AnchoredRule(1e7)], ids=["gpm", "anchored"])


def sequential():
    return keras.Sequential([keras.Input((12,)), L.Dense(16, "tanh"), L.Dense(3, name="head")])


def functional():
    inputs = keras.Input((12,))
    return keras.Model(inputs, L.Dense(3, name="head")(inputs + L.Dense(12, "tanh")(inputs)))


def nested():
    return keras.Sequential([keras.Input((12,)), L.Dense(12), functional()])


@pytest.mark.parametrize(
    ("make", "rule"), [(sequential, "gpm"), (nested, "gpm"), (functional, gpm_tf.AnchoredRule(1e7))]
)
@pull_alone
def test_a_wider_head_keeps_its_old_outputs_and_learns_the_new_ones(make, rule):
    model, memory = make(), ProjectionMemory(rule=rule)
    compiled(model, memory=memory).update_memory(model, OLD, 1.0)
    old = outputs(model, OLD)
    wide = gpm_tf.widen(model, "head", 5)
    compiled(wide, keras.optimizers.Adam(0.02), memory)
    before = outputs(wide, OLD)
    train(wide, wide.optimizer, NEW)
    np.testing.assert_allclose(outputs(wide, OLD)[:, :3], old, atol=2e-5 if rule == "gpm" else 5e-3)
    assert np.abs(outputs(wide, OLD)[:, 3:] - before[:, 3:]).max() > 0.05


def test_the_next_update_protects_the_new_outputs_too_and_both_survive_a_file(tmp_path):
    model = sequential()
    compiled(model).update_memory(model, OLD, 1.0)
    wide = gpm_tf.widen(model, model.layers[-1], 5)
    compiled(wide, memory=model.optimizer.memory).build(wide.trainable_variables)
    for protected in 3, 5:
        wide.save(tmp_path / "wide.keras")
        wide = keras.saving.load_model(tmp_path / "wide.keras")
        before = outputs(wide, OLD)
        train(wide, wide.optimizer, NEW)
        assert list(np.abs(outputs(wide, OLD) - before).max(axis=0) < 2e-5) == list(
            np.arange(5) < protected
        )
        wide.optimizer.update_memory(wide, OLD, 1.0)


@pytest.mark.parametrize("make", [sequential, functional])
def test_a_wider_model_is_compiled_with_what_keras_could_not_load(make):
    class Flat(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.05

        def get_config(self):
            return {}

    def loss(y, found):
        return keras.ops.mean(keras.ops.square(y - found), axis=-1)

    metrics = [loss, keras.metrics.MeanMetricWrapper(loss, "same"), keras.metrics.R2Score()]
    optimizer = gpm_tf.GPMOptimizer(keras.optimizers.SGD(Flat()))
    (model := make()).compile(optimizer, loss, metrics=metrics, run_eagerly=True)
    model.train_on_batch(OLD, OLD[:, :3])
    optimizer.update_memory(model, OLD, 1.0, outputs="regression")
    old, wide = outputs(model, OLD), gpm_tf.widen(model, "head", 5)
    assert int(wide.optimizer.iterations) == 0 and wide.optimizer.memory.tasks == 1
    expected = np.square(outputs(wide, NEW) - NEW[:, :5]).mean()
    found = wide.fit(NEW, NEW[:, :5], verbose=0).history
    assert [*found["loss"], *found["same"]] == pytest.approx([expected] * 2, rel=1e-5)
    np.testing.assert_allclose(outputs(wide, OLD)[:, :3], old, atol=2e-5)


def test_a_longer_embedding_keeps_its_old_rows():
    layers = [L.Embedding(5, 4, name="words"), L.Flatten(), L.Dense(2)]
    model, old = keras.Sequential([keras.Input((2,), dtype="int32"), *layers]), np.array([[0, 3]])
    compiled(model).update_memory(model, old, 1.0)
    long = gpm_tf.widen(model, "words", 8)
    start = long.get_layer("words").get_weights()[0]
    train(long, compiled(long, memory=model.optimizer.memory), np.arange(8).reshape(4, 2))
    moved = np.abs(long.get_layer("words").get_weights()[0] - start).max(axis=1) > 0
    assert list(np.flatnonzero(~moved)) == [0, 3]
    np.testing.assert_allclose(outputs(long, old), outputs(model, old), atol=2e-5)


@pytest.mark.parametrize(
    ("layer", "size", "message"),
    [
        ("head", 2, "at least 3"),
        ("head", 4.0, "whole number"),
        ("hed", 5, "matches 0.*head"),
        ("hidden", 9, "need its old size"),
        ("norm", 9, "which cannot be widened"),
    ],
)
def test_what_cannot_be_widened_is_refused(layer, size, message):
    layers = L.Dense(4, name="hidden"), L.LayerNormalization(name="norm"), L.Dense(3, name="head")
    with pytest.raises(ValueError, match=message):
        gpm_tf.widen(keras.Sequential([keras.Input((12,)), *layers]), layer, size)


@RULES
@pull_alone
def test_lora_learns_task_after_task(rule):
    model, memory = mlp(dim=40, hidden=40, lora_rank=2), ProjectionMemory(rule=rule)
    tasks, learned = normal(np.random.default_rng(1), 3, 3, 40), []
    for x in tasks:
        before = outputs(model, x)
        train(model, compiled(model, keras.optimizers.Adam(0.02), memory), x, steps=4)
        learned.append(outputs(model, x))
        assert np.abs(learned[-1] - before).max() > 0.05
        memory.update(model, x, 1.0)
        gpm_tf.merge_lora(model)
        assert not any(np.any(layer.lora_kernel_b) for layer in model.layers)
    found = [outputs(model, x) for x in tasks]
    np.testing.assert_allclose(found, learned, atol=5e-5 if rule == "gpm" else 0.03)


def test_fresh_lora_is_reported_alike_everywhere_and_takes_another_threshold():
    model, memory = mlp(lora_rank=8), ProjectionMemory()
    report = memory.update(model, OLD, 1.0)
    assert [site.rank for site in report.matrices] == list(memory.ranks().values()) == [3, 3]
    assert memory.set_threshold(0.3).matrices[0].rank == 1


def test_merging_needs_factors_that_are_not_quantized():
    model = mlp()
    with pytest.raises(ValueError, match="enable_lora"):
        gpm_tf.merge_lora(model)
    model.quantize("int8")
    model.layers[0].enable_lora(2)
    with pytest.raises(ValueError, match="quantized"):
        gpm_tf.merge_lora(model)
