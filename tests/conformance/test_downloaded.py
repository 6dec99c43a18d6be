"""An image classifier keeps its classes without any data, on images that it makes itself."""

import copy

import keras
import numpy as np
import pytest
import scipy.special
from keras import layers as L

import gpm_tf
from gpm_tf.core.anchored import inverting
from gpm_tf.core.anchored.at_head import refitting
from gpm_tf.core.anchored.at_head.rows import Labelled
from tests.helpers import normal, outputs

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
SPARSE = "sparse_categorical_crossentropy"
# The mean colour of each class.
COLOURS = np.indices((2, 2, 2)).reshape(3, -1).T - 0.5


@pytest.fixture(autouse=True)
def _few_images(monkeypatch):
    monkeypatch.setattr(inverting, "BATCHES", 2)


def images(rng, count, classes):
    y = np.resize(classes, count)
    leaves = np.stack([inverting.dead_leaves((8, 8, 3), rng) for _ in y])
    return (COLOURS[y][:, None, None] + leaves / 2 - 0.25).astype("f4"), y


def network(classes, *norm):
    body = [L.Conv2D(16, 3), *norm, L.ReLU(), L.GlobalAveragePooling2D()]
    model = keras.Sequential([keras.Input((8, 8, 3)), *body, L.Dense(classes, "softmax", name="h")])
    model.compile(gpm_tf.GPMOptimizer(keras.optimizers.Adam(0.02), rule="anchored"), SPARSE)
    return model


def test_a_classifier_gains_classes_twice_and_keeps_its_own(rng):
    old, *new = (images(rng, 192, classes) for classes in (range(6), [6], [7]))
    model = network(6, L.BatchNormalization(momentum=0.5))
    model.fit(*old, epochs=8, verbose=0)
    assert "64 inputs refined" in model.optimizer.update_memory(model).rehearsal
    ((made,),) = (task.stand_ins for task in model.optimizer.memory.live.tasks)
    assert made.arrays[0].astype("f4").min() < -0.5  # Batch norm has told the range of the pixels.
    for size, task in enumerate(new, 7):
        model = gpm_tf.widen(copy.deepcopy(model), "h", size)
        model.fit(*task, epochs=3, verbose=0)
        model.optimizer.update_memory(model, task[0])
    for x, y in old, *new:
        assert np.mean(outputs(model, x).argmax(axis=1) == y) > 0.9


def test_without_batch_norm_any_photographs_will_do():
    model = network(6)
    with pytest.raises(ValueError, match=r"no batch norm.*Any will do"):
        model.optimizer.update_memory(model)


def test_a_class_is_fitted_beside_others_whose_weights_stay(rng):
    kernel = np.c_[3 * np.eye(9, 8, dtype="f4"), np.zeros(9, "f4")]
    labels = np.arange(900) % 9
    features = 4 * np.eye(9, dtype="f4")[labels] + normal(rng, 900, 9) / 4
    parts = [(Labelled(features, labels), 1.0)]
    fitted, bias = refitting.fit_some_classes(parts, [8], kernel, np.zeros(9, "f4"), rng)
    np.testing.assert_array_equal(fitted[:, :8], kernel[:, :8])
    assert scipy.special.softmax(features @ fitted + bias, axis=1)[range(900), labels].min() > 0.5
