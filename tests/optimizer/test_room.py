"""GPM's default on real images: what it keeps, and when it says that it blocks a task."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from gpm_tf import GPMOptimizer, ProjectionMemory, ProtectionWarning
from tests.helpers import ROOT

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")


@pytest.fixture(scope="module")
def clothes():
    with np.load(ROOT / "gpm_tf/benchmarks/sample/fashion_mnist_sample.npz") as data:
        x, y = data["x_train"][:3000].reshape(-1, 14, 2, 14, 2), data["y_train"][:3000]
    return x.mean(axis=(2, 4), dtype="f4") / 255, y.astype("int32")


def network(optimizer):
    keras.utils.set_random_seed(0)
    layers = L.Flatten(), L.Dense(64, "relu"), L.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((14, 14)), *layers])
    model.compile(optimizer, "sparse_categorical_crossentropy", steps_per_execution=25)
    return model


@pytest.mark.parametrize("form", ["arrays", "dataset"])
def test_more_of_the_same_data_is_said_to_be_blocked(clothes, form):
    (x, y), model = clothes, network(GPMOptimizer("sgd"))
    model.fit(x[:800], y[:800], verbose=0)
    model.optimizer.update_memory(model, x[:800])
    data = x[800:1600], y[800:1600]
    data = data if form == "arrays" else [tf.data.Dataset.from_tensor_slices(data).batch(32)]
    with pytest.warns(ProtectionWarning, match="blocks most"):
        model.fit(*data, verbose=0)


@pytest.mark.parametrize("shade", [lambda x: x, lambda x: 1 - x / 2], ids=["dark", "bright"])
def test_a_task_that_is_learned_gives_no_warning_and_the_old_one_stays(clothes, shade):
    x, y = shade(clothes[0]), clothes[1]
    losses = []
    for optimizer in keras.optimizers.Adam(0.003), GPMOptimizer(keras.optimizers.Adam(0.003)):
        model = network(optimizer)
        model.fit(x, y, epochs=4, verbose=0)
        before = np.mean(np.argmax(model(x), axis=1) == y)
        if isinstance(optimizer, GPMOptimizer):
            with warnings.catch_warnings(action="ignore"):
                optimizer.update_memory(model, x)
        model.fit(np.rot90(x, 1, (1, 2)), y, epochs=4, verbose=0)
        losses.append(before - np.mean(np.argmax(model(x), axis=1) == y))
    assert losses[0] > 0.4 and losses[1] < 0.15 * losses[0]


def test_the_default_protects_faint_directions_where_a_few_carry_the_signal(rng):
    lengths = np.r_[10, 10, np.full(8, 0.3), np.zeros(50)]
    x = (rng.normal(size=(1000, 60)) * lengths @ np.linalg.qr(rng.normal(size=(60, 60))).Q).astype(
        "f4"
    )
    for threshold, rank in (None, 10), (0.97, 2):
        model = keras.Sequential([keras.Input((60,)), L.Dense(2, use_bias=False, name="out")])
        assert ProjectionMemory().update(model, x, threshold).ranks == {"out/kernel": rank}


def test_a_fresh_adam_keeps_as_much_of_bright_images_as_of_dark_ones(clothes):
    kept = []
    for x in clothes[0], 1 - clothes[0] / 2:
        y, accuracies = clothes[1], []
        model = network(keras.optimizers.Adam(0.003))
        model.fit(x, y, epochs=4, verbose=0)
        start = np.mean(np.argmax(model(x), axis=1) == y)
        for optimizer in keras.optimizers.Adam(0.003), GPMOptimizer(keras.optimizers.Adam(0.003)):
            (later := network(optimizer)).set_weights(model.get_weights())
            with warnings.catch_warnings(action="ignore"):
                if isinstance(optimizer, GPMOptimizer):
                    optimizer.update_memory(later, x[:500])
                later.fit(np.rot90(x, 1, (1, 2)), y, epochs=4, verbose=0)
            accuracies.append(np.mean(np.argmax(later(x), axis=1) == y))
        kept.append((accuracies[1] - accuracies[0]) / (start - accuracies[0]))
    assert kept[1] > kept[0] - 0.1 and kept[0] > 0.8
