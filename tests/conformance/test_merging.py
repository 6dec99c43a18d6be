"""A merge takes no model that computes otherwise, and weighs each task as its own model did."""

import copy

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer
from gpm_tf.core.anchored import objective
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


def test_each_sites_months_fade_as_they_did_there(rng):
    sites = [compiled(L.Dense(1), half_life=1) for _ in range(2)]
    for month in "abc":
        record(sites[0], rng, f"north {month}")
        record(sites[1], rng, f"south {month}")
    memory = copy.deepcopy(gpm_tf.merge(sites, steps=0)).optimizer.memory
    weights = objective.weights(memory.live.tasks, memory.rule).rehearsal
    assert list(weights.values()) == [1 / 8, 1 / 4, 1 / 2] * 2


def test_an_ancestors_task_counts_once_after_many_rounds(rng):
    model = record(compiled(L.Dense(1)), rng)
    for _ in range(4):
        sites = [record(copy.deepcopy(model), rng, None) for _ in range(3)]
        model = gpm_tf.merge(sites, steps=0)
    live = model.optimizer.memory.live
    (matrix,) = live.layers[id(model.layers[0])].memory.matrices.values()
    assert len(set(model.optimizer.memory.names)) == len(live.tasks) == 13
    traces = sum(sum(task.traces.values()) for task in live.tasks)
    assert matrix.trace == pytest.approx(traces, rel=1e-3)


def test_a_name_that_every_round_uses_stays_unique(rng):
    model = compiled(L.Dense(1))
    for _ in range(2):
        model = gpm_tf.merge([record(copy.deepcopy(model), rng, "new") for _ in range(2)], steps=0)
    assert len(set(model.optimizer.memory.names)) == 4


def test_large_ids_stay_themselves_under_mixed_precision(rng):
    keras.config.set_dtype_policy("mixed_bfloat16")
    sites, inputs = [], [rng.integers(low, low + 8, (400, 2), "int32") for low in (4001, 4021)]
    for x in inputs:
        layers = L.Embedding(4100, 4, "normal"), L.Flatten(), L.Dense(1, dtype="float32")
        sites.append(compiled(*layers, dtype="int32"))
        layers[0].embeddings.assign(normal(rng, 4100, 4))
        sites[-1].optimizer.update_memory(sites[-1], x, 1.0)
    merged = gpm_tf.merge(sites, steps=300, verbose=False)
    for site, x in zip(sites, inputs, strict=True):
        assert np.abs(outputs(merged, x) - outputs(site, x)).mean() < 0.1
