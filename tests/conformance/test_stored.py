"""Files of every format version, and from every backend, open on this one and train on.

`python -m tests.conformance.test_stored` writes this backend's file of the present version.
"""

import json
import zipfile

import keras
import numpy as np
import pytest
from keras import layers as L
from packaging.version import Version

from gpm_tf import GPMOptimizer, ProjectionMemory
from gpm_tf.core.backend import NAMES
from gpm_tf.core.memory.storage import FORMAT_VERSION
from tests.helpers import BACKEND, ROOT, compiled, normal, outputs, train

pytestmark = pytest.mark.filterwarnings(
    "error::gpm_tf.ProtectionWarning", "ignore:Skipping variable loading", "ignore:The new labels"
)

STORED = ROOT / "tests" / "stored"
OLD, NEW = np.array([[1, 2, 3, 4]]), np.arange(20).reshape(5, 4) % 9


def load_stored(path, **options):
    written_by = json.loads(zipfile.Path(path, "metadata.json").read_text())["keras_version"]
    if Version(written_by) > Version(keras.__version__):
        pytest.skip("Keras cannot open the files of a later Keras")
    return keras.saving.load_model(path, **options)


def build():
    """The model in the files of every version."""
    return keras.Sequential(
        [
            keras.Input((4,), dtype="int32"),
            L.Embedding(9, 2, name="embedding"),
            L.DepthwiseConv1D(4, name="depthwise"),
            L.BatchNormalization(name="norm"),
            L.Flatten(),
            L.Dense(2, name="out"),
        ]
    )


def assert_opened_whole(model, version):
    expected, memory = np.load(STORED / f"v{version}/expected.npz"), model.optimizer.memory
    for layer, weight in [("embedding", "embeddings"), ("depthwise", "kernel"), ("out", "kernel")]:
        basis = memory.basis(getattr(model.get_layer(layer), weight))
        np.testing.assert_array_equal(basis, expected[layer])
    np.testing.assert_allclose(list(memory.drift().values()), expected["drift"], rtol=1e-4)
    assert (memory.rule.name, memory.tasks) == ("gpm" if version == 1 else "sgp", 2)
    importance = memory.importance(model.get_layer("out").kernel)
    np.testing.assert_array_equal(importance, expected.get("importance", 1))
    return expected


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_keras_files_and_memory_files_of_every_version_open_whole(version):
    folder = STORED / f"v{version}"
    (model := build()).load_weights(folder / "model.weights.h5")
    compiled(model)
    assert_opened_whole(model, version)
    for name in "memory.gpm", "model.weights.h5", "model.keras":
        compiled(model, memory=ProjectionMemory.load(folder / name, model))
        assert_opened_whole(model, version)
    compiled(model := load_stored(folder / "model.keras", compile=False))
    assert_opened_whole(model, version)
    expected = assert_opened_whole(model := load_stored(folder / "model.keras"), version)
    train(model, model.optimizer, NEW)
    np.testing.assert_allclose(
        outputs(model, expected["x"]), expected["y"], atol=1e-5 if version == 1 else 0.01
    )


def learn_task(model, number):
    """Each task has larger inputs along an axis of its own, and other answers."""
    x = normal(np.random.default_rng(number), 512, 3) * (1 + np.eye(3, dtype="f4")[number])
    model.fit(x, (number - 1) * x[:, :2], batch_size=128, epochs=40, shuffle=False, verbose=0)
    return x


@pytest.mark.parametrize("version", range(5, FORMAT_VERSION + 1))
def test_stored_stand_ins_are_rehearsed_with_the_weights_that_they_had(version):
    model = load_stored(STORED / f"v{version}/rehearsing.keras")
    memory, start = model.optimizer.memory, np.vstack(model.get_weights())
    assert memory.names == ["1", "2"] and "20 kept inputs" in memory.summary()
    learn_task(model, 2)
    if version < 7:  # Its stand-ins are drawn anew, so the last steps' noise is another.
        model.optimizer.learning_rate = 0.001
        learn_task(model, 2)
    expected = np.load(STORED / f"v{version}/rehearsing.npy")
    missed = np.linalg.norm(np.vstack(model.get_weights()) - expected)
    assert missed < 0.1 * np.linalg.norm(expected - start)


def write():
    keras.utils.set_random_seed(0)
    middle = L.Conv1D(8, 2), L.BatchNormalization(momentum=0.5), L.GRU(8), L.Dense(2)
    model = keras.Sequential([keras.Input((4,), dtype="int32"), L.Embedding(9, 6), *middle])
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.05)), "mse")
    model.fit(OLD, np.ones((1, 2)), epochs=3, verbose=0)
    model.optimizer.update_memory(model, OLD, 1.0)
    model.save(STORED / f"v{FORMAT_VERSION}/{BACKEND}.keras")
    np.save(STORED / f"v{FORMAT_VERSION}/{BACKEND}.npy", outputs(model, OLD))


@pytest.mark.parametrize("version", range(5, FORMAT_VERSION + 1))
@pytest.mark.parametrize("writer", [name for name in NAMES if name != BACKEND])
def test_a_model_from_another_backend_trains_on_protected(rng, writer, version):
    model = load_stored(STORED / f"v{version}/{writer}.keras")
    before = outputs(model, NEW)
    model.fit(NEW, normal(rng, 5, 2), epochs=5, verbose=0)
    assert np.abs(outputs(model, NEW) - before).max() > 0.05
    kept = np.load(STORED / f"v{version}/{writer}.npy")
    np.testing.assert_allclose(outputs(model, OLD), kept, rtol=0, atol=1e-5)


if __name__ == "__main__":
    write()
