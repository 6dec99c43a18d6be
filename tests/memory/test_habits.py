"""Ordinary Keras habits keep protection and learning, or the user is told the cause and the fix."""

import itertools
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

import gpm_tf
from gpm_tf import GPMOptimizer, ProjectionMemory, ProtectionWarning
from gpm_tf.core.recording import batches
from tests.helpers import compiled, low_rank, mlp, normal, pull_alone, train

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")

RNG = np.random.default_rng(0)
OLD, NEW, TARGETS = normal(RNG, 3, 12), normal(RNG, 16, 12), normal(RNG, 16, 3)


def recorded(**dense):
    model = mlp(**dense)
    optimizer = compiled(model)
    train(model, optimizer, OLD, steps=1)
    optimizer.update_memory(model, OLD, 1.0)
    return model, optimizer.memory


def fit(model, **options):
    model.fit(NEW, TARGETS, epochs=2, verbose=0, **options)


def assert_protects_and_learns(model, learn=None, atol=2e-5):
    old, new = model(OLD), model(NEW)
    (learn or (lambda model: train(model, model.optimizer, NEW)))(model)
    np.testing.assert_allclose(model(OLD), old, atol=atol)
    assert np.abs(model(NEW) - new).max() > 1e-3


def test_a_head_that_was_widened_by_hand_is_recognised():
    model, memory = recorded()
    wide = keras.Sequential([keras.Input((12,)), model.layers[0], L.Dense(5)])
    for new, old in zip(wide.layers[1].weights, model.layers[1].weights, strict=True):
        new[..., :3].assign(old)
    compiled(wide, memory=memory)
    before = wide(OLD).numpy()
    wide.fit(NEW, np.ones((16, 5)), epochs=2, verbose=0)
    np.testing.assert_allclose(wide(OLD)[:, :3], before[:, :3], atol=2e-5)
    assert np.abs(wide(OLD)[:, 3:] - before[:, 3:]).min() > 1e-4


@pytest.mark.parametrize(
    "data",
    [
        lambda: [OLD[:1], OLD[1:]],
        lambda: [(OLD[:2], TARGETS[:2]), (OLD[2:], TARGETS[:1])],
        lambda: list(OLD),
        lambda: tf.sparse.from_dense(OLD),
    ],
    ids=["batches", "labelled batches", "examples", "sparse"],
)
def test_all_of_the_data_is_recorded(data):
    report = ProjectionMemory().update(mlp(), data(), 1.0)
    assert (report.examples, report.matrices[0].rank) == (3, 3)


def test_a_huge_column_hides_no_other(rng):
    x = low_rank(rng, 200, 12, 5) + np.eye(12, dtype="f4")[0] * 1e7 * rng.uniform(1, 2, (200, 1))
    model = keras.Sequential([keras.Input((12,)), L.Dense(3, use_bias=False, name="out")])
    memory = ProjectionMemory()
    with pytest.warns(ProtectionWarning, match="Scale the columns alike"):
        memory.update(model, x)
    memory.update(model, x, 1.0)
    assert memory.ranks() == {"out/kernel": 6}


@pytest.mark.parametrize("rule", ["gpm", gpm_tf.AnchoredRule(1e6)], ids=["gpm", "anchored"])
@pull_alone
def test_lora_on_a_quantized_layer_learns(rule):
    model, memory = mlp(), ProjectionMemory(rule=rule)
    memory.update(model, OLD, 1.0, outputs="regression")
    model.quantize("int8")
    for layer in model.layers:
        layer.enable_lora(8)
    compiled(model, memory=memory)
    old, new = model(OLD), model(NEW)
    train(model, model.optimizer, NEW, steps=8)
    assert np.abs(model(NEW) - new).max() > 10 * np.abs(model(OLD) - old).max()


def test_recording_and_reading_change_no_weight(tmp_path):
    model = mlp(lora_rank=8)
    start = model.get_weights()
    memory = compiled(model).memory
    memory.update(model, OLD, 1.0)
    layer = model.layers[0]
    assert memory.nbytes and memory.ranks() and memory.summary() and memory.variables
    assert memory.basis(layer.lora_kernel_a).shape == (12, 3)
    assert not any(memory.drift().values())
    memory.save(tmp_path / "m.gpm")
    np.testing.assert_equal(model.get_weights(), start)
    model.set_weights(start)
    assert_protects_and_learns(model)
    model.set_weights(start)
    assert_protects_and_learns(model)


def test_an_address_is_refused_and_makes_no_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model, memory = recorded()
    for use in (
        memory.save,
        lambda path: gpm_tf.export(model, path),
        lambda path: ProjectionMemory.load(path, model),
    ):
        with pytest.raises(ValueError, match="is an address"):
            use("ram://bucket/m")
    assert not list(tmp_path.iterdir())


def test_endless_data_is_refused_or_cut_at_the_stated_limit(monkeypatch):
    model, dataset = mlp(), tf.data.Dataset.from_tensors(OLD)
    for endless in (
        dataset.repeat(),
        dataset.filter(lambda x: True).repeat(),
        itertools.cycle([OLD]),
    ):
        with pytest.raises(ValueError, match="never ends"):
            ProjectionMemory().update(model, endless)
    assert ProjectionMemory().update(mlp(), dataset.repeat(), steps=2).examples == 6
    monkeypatch.setattr(batches, "MAX_UNKNOWN_BATCHES", 4)
    with pytest.warns(ProtectionWarning, match="length is unknown"):
        assert ProjectionMemory().update(model, (OLD for _ in itertools.count())).examples == 12


@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_a_plateau_callback_reaches_the_members_of_a_multi_optimizer():
    def rates(wrap):
        members = keras.optimizers.SGD(0.1), keras.optimizers.Adam(0.01)
        by_name = keras.optimizers.OptimizerMap(members[0], {".*bias": members[1]})
        model = mlp()
        model.compile(wrap(keras.optimizers.MultiOptimizer(by_name)), "mse", run_eagerly=True)
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=1e9)
        fit(model, callbacks=[plateau])
        return [float(member.learning_rate) for member in members]

    assert rates(GPMOptimizer) == rates(lambda inner: inner)


def test_a_truncated_keras_file_is_named(tmp_path):
    model, _ = recorded()
    model.save(path := tmp_path / "m.keras")
    path.write_bytes(path.read_bytes()[:2000])
    with pytest.raises(ValueError, match=r"m\.keras"):
        ProjectionMemory.load(path, model)


def test_an_export_removes_what_a_killed_one_left(tmp_path):
    model, _ = recorded()
    gpm_tf.export(model, tmp_path / "saved_model")
    shutil.move(tmp_path / "saved_model", tmp_path / ".saved_model.3f9a.tmp")
    gpm_tf.export(model, tmp_path / "saved_model")
    assert [path.name for path in tmp_path.iterdir()] == ["saved_model"]


def test_an_optimizer_from_before_a_new_head_names_the_fix():
    model, _ = recorded()
    longer = keras.Sequential([keras.Input((12,)), *model.layers, L.Dense(3)])
    with pytest.raises(ValueError, match="new GPMOptimizer"):
        train(longer, model.optimizer, NEW)


def test_the_anchored_rule_on_a_memory_of_another_says_when_it_starts():
    model, memory = recorded()
    with pytest.warns(ProtectionWarning, match="recorded under another rule"):
        train(model, GPMOptimizer("sgd", memory, rule="anchored"), NEW, steps=1)


@pytest.mark.parametrize("rule", ["gpm", "anchored"])
@pull_alone
def test_a_kernel_under_spectral_normalisation_does_not_freeze_in_silence(rule):
    model = keras.Sequential([keras.Input((12,)), L.SpectralNormalization(L.Dense(3))])
    with pytest.warns(ProtectionWarning, match="stop learning"):
        ProjectionMemory(rule=rule).update(model, OLD, outputs="regression")


@pytest.mark.parametrize("rule", ["gpm", "anchored"])
@pytest.mark.parametrize("has_length", [False, True])
def test_fit_gets_every_batch_of_a_generator_that_runs_only_once(rng, rule, has_length):
    model = mlp()
    model.compile(GPMOptimizer("sgd", rule=rule), "mse")
    model.optimizer.update_memory(model, low_rank(rng, 64, 12, 2), 0.9)
    once = ((NEW, TARGETS) for _ in range(16))
    specs = tf.TensorSpec([None, 12]), tf.TensorSpec([None, 3])
    data = tf.data.Dataset.from_generator(lambda: once, output_signature=specs)
    data = data.apply(tf.data.experimental.assert_cardinality(16)) if has_length else data
    model.fit(data.prefetch(2), verbose=0)
    assert int(model.optimizer.iterations) == 16
