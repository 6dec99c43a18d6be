"""Every way to keep a memory brings it back on the right layers, or raises."""

import json
import zipfile

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from packaging.version import Version

import gpm_tf
from gpm_tf import GPMOptimizer, ProjectionMemory, ProtectionWarning
from gpm_tf.core.memory import storage, stores
from tests.conformance.test_stored import STORED, assert_opened_whole, build, load_stored
from tests.helpers import compiled, mlp, normal, python, train

pytestmark = pytest.mark.filterwarnings(
    "ignore:Skipping variable loading", "ignore:The memory is saturated"
)

OLD = normal(np.random.default_rng(5), 3, 12)
NEW = normal(np.random.default_rng(6), 16, 12), normal(np.random.default_rng(7), 16, 12)


def functional():
    """Three layers of one shape, so that a basis could land on the wrong one."""
    x = inputs = keras.Input((12,))
    for layer in (
        L.Dense(12, activation="tanh"),
        L.BatchNormalization(momentum=0.5),
        L.Dense(12),
        L.Dense(12),
    ):
        x = layer(x)
    return keras.Model(inputs, x)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """Keras loads attributes in alphabetical order, so the optimizer comes before most layers."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.z, self.y = L.Dense(12, activation="tanh"), L.BatchNormalization(momentum=0.5)
        self.x, self.a = L.Dense(12), L.Dense(12)
        self(OLD)

    def build(self, shape):
        for layer in self.layers:
            layer.build((None, 12))

    def call(self, x):
        return self.a(self.x(self.y(self.z(x))))


def recorded(make=functional):
    model = make()
    optimizer = compiled(model, keras.optimizers.Adam(0.02))
    model.fit(*NEW, verbose=0)
    optimizer.update_memory(model, OLD, 1.0)
    return model, optimizer.memory


def bases(model, memory):
    return [
        np.array(memory.basis(layer.kernel)) for layer in model.layers if isinstance(layer, L.Dense)
    ]


def check(restored, model, memory):
    """Trains first, since asking for a basis could itself repair a memory that was not bound."""
    before = restored(NEW[0])
    restored.fit(*NEW, epochs=2, verbose=0)
    np.testing.assert_allclose(restored(OLD), model(OLD), atol=2e-5)
    assert not np.allclose(restored(NEW[0]), before, atol=1e-3)
    np.testing.assert_equal(bases(restored, restored.optimizer.memory), bases(model, memory))
    assert restored.optimizer.memory.tasks == 1


def fresh(make):
    model = make()
    compiled(model, keras.optimizers.Adam(0.02)).build(model.trainable_variables)
    return model


def by_keras(model, memory, make, folder):
    model.save(folder / "m.keras")
    return keras.saving.load_model(folder / "m.keras")


def by_weights(model, memory, make, folder):
    model.save_weights(folder / "m.weights.h5")
    restored = fresh(make)
    restored.fit(*NEW, verbose=0)  # Its trace has no memory.
    restored.load_weights(folder / "m.weights.h5")
    return restored


def by_checkpoint(model, memory, make, folder):
    path = tf.train.Checkpoint(model=model, optimizer=model.optimizer).save(str(folder / "c"))
    restored = fresh(make)
    tf.train.Checkpoint(model=restored, optimizer=restored.optimizer).restore(path).expect_partial()
    return restored


def by_path(write, name):
    def route(model, memory, make, folder):
        write(model, memory, folder / name)
        restored = make()
        restored.set_weights(model.get_weights())
        compiled(
            restored, keras.optimizers.Adam(0.02), ProjectionMemory.load(folder / name, restored)
        )
        return restored

    return route


ROUTES = {
    "keras": by_keras,
    "weights": by_weights,
    "checkpoint": by_checkpoint,
    "file": by_path(lambda model, memory, path: memory.save(path), "new folder/mémoire"),
    "export": by_path(lambda model, memory, path: gpm_tf.export(model, path), "export"),
    "from a keras file": by_path(lambda model, memory, path: model.save(path), "m.keras"),
}


@pytest.mark.parametrize(
    ("route", "make"),
    [(route, functional) for route in ROUTES]
    + [(route, Subclassed) for route in ("keras", "checkpoint", "export")],
)
def test_the_memory_comes_back_also_after_a_layer_is_frozen(tmp_path, route, make):
    model, memory = recorded(make)
    model.layers[-2].trainable = False
    restored = ROUTES[route](model, memory, make, tmp_path)
    check(restored, model, memory)
    if route != "export":  # It has no statistics.
        assert restored.optimizer.memory.drift().keys() == memory.drift().keys()


def test_mixed_precision_models_keep_their_memory(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    model, memory = recorded()
    restored = by_keras(model, memory, None, tmp_path)
    np.testing.assert_equal(
        bases(restored, restored.optimizer.inner_optimizer.memory), bases(model, memory)
    )


def test_identical_layers_keep_their_own_bases(tmp_path):
    def twins():
        layers = [L.Dense(12, activation="relu", kernel_initializer="identity") for _ in range(2)]
        return keras.Sequential([keras.Input((12,)), *layers])

    model = twins()
    optimizer = compiled(model)
    optimizer.update_memory(model, OLD, 1.0)
    for route in ("keras", "file"):
        restored = ROUTES[route](model, optimizer.memory, twins, tmp_path)
        np.testing.assert_equal(
            bases(restored, restored.optimizer.memory), bases(model, optimizer.memory)
        )


def test_a_checkpoint_without_the_model_needs_attach(tmp_path):
    model, memory = recorded()
    path = tf.train.Checkpoint(memory=memory).save(str(tmp_path / "c"))
    restored = fresh(functional)
    restored.set_weights(model.get_weights())
    tf.train.Checkpoint(memory=restored.optimizer.memory).restore(path)
    check(restored, model, memory)  # A compiled optimizer knows its model.
    restored, optimizer = functional(), GPMOptimizer("sgd")
    restored.set_weights(model.get_weights())
    tf.train.Checkpoint(memory=optimizer.memory).restore(path)
    with pytest.raises(RuntimeError, match="attach"):
        train(restored, optimizer, OLD)
    restored.set_weights(model.get_weights())
    optimizer.memory.attach(restored)
    restored.compile(optimizer, "mse")
    check(restored, model, memory)


def test_a_custom_loops_checkpoint_brings_the_memory_or_says_that_it_lacks_it(tmp_path):
    model, optimizer = functional(), GPMOptimizer("sgd")
    optimizer.update_memory(model, OLD, 1.0)
    with pytest.warns(ProtectionWarning, match="checkpoint has protected weights without"):
        tf.train.Checkpoint(model=model).save(str(tmp_path / "bare"))
    path = tf.train.Checkpoint(model=model, optimizer=optimizer).save(str(tmp_path / "c"))
    restored, optimizer = functional(), GPMOptimizer("sgd")
    tf.train.Checkpoint(model=restored, optimizer=optimizer).restore(path).expect_partial()
    train(restored, optimizer, NEW[0])
    np.testing.assert_allclose(restored(OLD), model(OLD), atol=2e-5)


def test_a_file_finds_its_layers_after_more_training_and_a_new_head(tmp_path):
    model, memory = recorded()
    memory.save(tmp_path / "m")
    train(model, model.optimizer, NEW[0])
    copy, head = functional(), L.Dense(12)
    copy.set_weights(model.get_weights())
    wider = keras.Model(copy.input, [head(copy.layers[1].output), copy.output])
    loaded = ProjectionMemory.load(tmp_path / "m", wider)
    np.testing.assert_equal(bases(copy, loaded), bases(model, memory))
    assert f"{head.name}/kernel" in loaded.summary()
    with pytest.raises(ValueError, match="no basis"):
        loaded.basis(head.kernel)


def test_an_old_heads_basis_never_lands_on_its_replacement(tmp_path):
    model, memory = recorded()
    memory.save(tmp_path / "m")
    head = L.Dense(12)
    replaced = keras.Model(model.input, head(model.layers[-2].output))
    with pytest.warns(ProtectionWarning, match=f"{head.name} are not those.*skip_missing"):
        ProjectionMemory.load(tmp_path / "m", replaced)
    with pytest.raises(ValueError, match="skip_missing"):
        ProjectionMemory.load(tmp_path / "m", keras.Model(model.input, model.layers[-2].output))
    assert len(ProjectionMemory.load(tmp_path / "m", replaced, skip_missing=True).ranks()) == 2

    compiled(replaced, memory=memory)
    restored = by_keras(replaced, memory, None, tmp_path)
    assert len(restored.optimizer.memory.ranks()) == 2
    replaced.save_weights(tmp_path / "m.weights.h5")
    replaced.load_weights(tmp_path / "m.weights.h5")
    assert len(memory.ranks()) == 3  # The old head is still in use here.


def test_other_models_and_other_weights_are_told_apart(tmp_path):
    recorded()[1].save(tmp_path / "m")
    with pytest.raises(ValueError, match=r"another model.*\(12, 12\)"):
        ProjectionMemory.load(tmp_path / "m", mlp())
    with pytest.warns(ProtectionWarning, match="not those that the memory was saved with"):
        assert len(ProjectionMemory.load(tmp_path / "m", functional()).ranks()) == 3


def test_loading_weights_from_before_an_update_warns(tmp_path):
    model = fresh(functional)
    model.save_weights(tmp_path / "best.weights.h5")
    model.optimizer.update_memory(model, OLD)
    with pytest.warns(ProtectionWarning, match="from 1 recorded tasks to 0"):
        model.load_weights(tmp_path / "best.weights.h5")


def rewritten(path, change):
    with np.load(path) as file:
        arrays = dict(file)
    manifest = json.loads(arrays["manifest"].tobytes())
    change(manifest, arrays)
    with path.open("wb") as file:
        np.savez(file, **{**arrays, "manifest": np.frombuffer(json.dumps(manifest).encode(), "u1")})


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda p: rewritten(p, lambda m, a: m.update(format_version=99)), "version 99.*Upgrade"),
        (
            lambda p: rewritten(p, lambda m, a: a.update({"0.0.basis": a["0.0.basis"] * 2})),
            "orthonormal",
        ),
        (lambda p: rewritten(p, lambda m, a: a.update({"0.0.basis": np.array([print])})), "pickle"),
        (lambda p: p.write_bytes(p.read_bytes()[:3000]), "damaged"),
        (lambda p: p.write_bytes(p.read_bytes()[:400] + b"flip" + p.read_bytes()[404:]), "damaged"),
        (lambda p: p.write_bytes(b""), "damaged"),
        (lambda p: p.unlink(), "does not exist"),
    ],
)
def test_bad_files_are_refused_with_the_cause(tmp_path, damage, message):
    model = mlp()
    optimizer = GPMOptimizer("sgd")
    optimizer.update_memory(model, OLD)
    optimizer.memory.save(tmp_path / "m")
    damage(tmp_path / "m")
    with pytest.raises((ValueError, FileNotFoundError), match=message):
        ProjectionMemory.load(tmp_path / "m", model)


def test_a_failed_save_keeps_the_old_file(tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (tmp_path / "m").write_bytes(b"old")
    monkeypatch.setattr(stores.os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        ProjectionMemory().save(tmp_path / "m")
    assert [(path.name, path.read_bytes()) for path in tmp_path.iterdir()] == [("m", b"old")]


def test_export_stores_each_array_once_and_can_leave_the_memory_out(tmp_path):
    model, _ = recorded()
    gpm_tf.export(model, tmp_path / "e")
    with zipfile.ZipFile(tmp_path / "e" / stores.EXPORT_FILE) as archive:
        assert not any("basis" in name for name in archive.namelist())
    shapes = [
        shape for _, shape in tf.train.list_variables(str(tmp_path / "e/variables/variables"))
    ]
    if Version(keras.__version__) >= Version("3.16"):  # Under Keras 3.13 some are stored twice.
        assert shapes.count([12, 12]) == 3 and shapes.count([13, 3]) == 3

    gpm_tf.export(model, tmp_path / "e", include_memory=False)
    assert not hasattr(tf.saved_model.load(str(tmp_path / "e")), "gpm_bases")
    with pytest.raises(ValueError, match="holds no memory"):
        ProjectionMemory.load(tmp_path / "e", model)
    with pytest.raises(FileExistsError, match="not a SavedModel"):
        gpm_tf.export(model, tmp_path)
    with pytest.raises(ValueError, match="include_memory=False"):
        gpm_tf.export(mlp(), tmp_path / "plain")
    assert [path.name for path in tmp_path.iterdir()] == ["e"]


def test_a_new_process_serves_without_gpm_tf(tmp_path):
    model, memory = recorded()
    gpm_tf.export(model, tmp_path / "e")
    np.savez(tmp_path / "data.npz", x=OLD, y=model(OLD), basis=bases(model, memory)[0])
    script = f"""
import sys, numpy as np, tensorflow as tf
data, served = np.load("data.npz"), tf.saved_model.load("e")
np.testing.assert_allclose(served.serve(data["x"]), data["y"], atol=1e-5)
np.testing.assert_array_equal(served.gpm_bases()["{model.layers[1].name}/kernel"], data["basis"])
assert "gpm_tf" not in sys.modules
"""
    python("-c", script, cwd=tmp_path)


@pytest.mark.parametrize("version", range(1, storage.FORMAT_VERSION + 1))
def test_checkpoints_and_exports_of_every_format_version_open_whole(version):
    folder = STORED / f"v{version}"
    compiled(model := build()).build(model.trainable_variables)
    tf.train.Checkpoint(model=model).read(str(folder / "checkpoint")).expect_partial()
    expected = assert_opened_whole(model, version)
    compiled(model, memory=ProjectionMemory.load(folder / "export", model))
    assert_opened_whole(model, version)
    train(model, model.optimizer, np.arange(20).reshape(5, 4) % 9)
    np.testing.assert_allclose(
        model(expected["x"]), expected["y"], atol=1e-5 if version == 1 else 0.01
    )


@pytest.mark.parametrize("version", range(3, storage.FORMAT_VERSION + 1))
def test_a_stored_anchored_model_trains_on_as_it_would_have(version):
    """The weights that are expected of the older files are those that commit 5aadaa7 reaches."""
    from tests.stored.make import trained_on

    stored = STORED / f"v{version}"
    model = load_stored(stored / "anchored.keras")
    assert model.optimizer.memory.rule == gpm_tf.AnchoredRule(strength=30)
    np.testing.assert_allclose(trained_on(model), np.load(stored / "anchored.npy"), atol=1e-4)


def test_no_flipped_bit_in_the_list_of_a_files_entries_changes_the_memory_in_silence(rng):
    memory = ProjectionMemory(rule="anchored")
    memory.update(
        keras.Sequential([keras.Input((2,)), keras.layers.Dense(2)]),
        normal(rng, 64, 2),
        outputs="regression",
    )
    blob = memory.to_bytes()
    whole, refused = storage.encode(storage.decode(blob, "It")), 0
    for place in range(blob.index(b"PK\x01\x02"), len(blob)):
        damaged = bytearray(blob)
        damaged[place] ^= 1 << place % 8
        try:
            snapshot = storage.decode(bytes(damaged), "It")
        except ValueError as error:
            refused += "It is damaged" in str(error)
        else:
            assert storage.encode(snapshot) == whole
    assert refused > 400


def test_a_weights_file_whose_memory_has_lost_its_name_is_refused(tmp_path):
    model = mlp()
    GPMOptimizer("sgd").update_memory(model, OLD)
    model.save_weights(tmp_path / "m.weights.h5")
    with h5py.File(tmp_path / "m.weights.h5", "r+") as file:
        file.move("gpm_memory/0", "gpm_memory/8")
    with pytest.raises(ValueError, match="damaged"):
        mlp().load_weights(tmp_path / "m.weights.h5")
