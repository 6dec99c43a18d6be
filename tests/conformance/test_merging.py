"""A merge takes no model that computes otherwise, and weighs each task as its own model did."""

import copy

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer
from gpm_tf.rehearsal import tasks
from tests.helpers import normal, outputs

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning", "ignore:Skipping")


def compiled(*layers, dtype="float32", **settings):
    model = keras.Sequential([keras.Input((2,), dtype=dtype), *layers])
    model.compile(GPMOptimizer("adam", rule=AnchoredRule(**settings)), "mse")
    return model


def record(model, rng, name=None):
    """Records a task, after a change of the weights as if it had been learned."""
    for weight in model.trainable_weights:
        weight.assign(np.array(weight) + normal(rng, *weight.shape) / 20)
    model.optimizer.update_memory(model, normal(rng, 64, 2), name=name)
    return model


@pytest.mark.parametrize("place", [0, 1, 2])
@pytest.mark.parametrize(
    "layer",
    [lambda n: L.Rescaling(n / 255), lambda n: L.Rescaling(1.0, n), lambda n: L.LeakyReLU(n / 4)],
    ids=["scale", "offset", "slope"],
)
def test_models_whose_layers_have_other_settings_are_refused(rng, place, layer):
    def site(setting):
        layers = [L.Dense(4, use_bias=False), L.Dense(3, use_bias=False), L.Dropout(setting / 4)]
        layers[place:place] = L.Rescaling(1.0, -0.5), layer(setting)
        return record(compiled(*layers), rng)

    first = site(1)
    assert gpm_tf.merge([first, site(1)], steps=0).optimizer.memory.tasks == 2
    with pytest.raises(ValueError, match="model 2: with the same weights it would not answer"):
        gpm_tf.merge([first, site(2)], steps=0)
