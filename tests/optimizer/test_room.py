"""GPM's default on real images: what it keeps, and when it says that it blocks a task."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from gpm_tf import GPMOptimizer, ProtectionWarning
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
