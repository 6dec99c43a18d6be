"""The gate of docs/production.md stops a ruined model, and passes a sound one."""

import copy

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer
from tests.helpers import normal, outputs, spikes

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
SPARSE = "sparse_categorical_crossentropy"


def passes(check):
    figures = [*check.values(), *(s for task in check.by_class.values() for s in task.values())]
    return all(figure < 0.2 for figure in figures)


def anchored(model, loss=SPARSE, **rule):
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.03), rule=AnchoredRule(**rule)), loss)
    return model.optimizer.memory


def fit(model, x, y, epochs=8, **options):
    return model.fit(x, y, batch_size=64, epochs=epochs, verbose=0, **options).history


def network(at_head, scale=1.0, offset=0.0):
    body = [L.Conv1D(24, 1, activation="relu"), L.GlobalAveragePooling1D()]
    layers = body if at_head else [L.Dense(24, "relu")]
    inputs = keras.Input((64, 4) if at_head else (4,))
    return keras.Sequential([inputs, L.Rescaling(scale, offset), *layers, L.Dense(4, "softmax")])


def examples(rng, at_head, count=512):
    if at_head:
        return spikes(rng, count, range(4))
    y = np.arange(count) % 4
    return normal(rng, count, 4) + 5 * np.eye(4, dtype="f4")[y], y


def ruined(rng, model, at_head, way):
    """Returns a copy that has lost at least one class, in a way that is partly random."""
    scaling = (-rng.uniform(1, 3) * (not at_head), rng.uniform(2, 4))
    other = network(at_head, *(scaling if way == "preprocessing" else ()))
    weights = [np.array(weight) for weight in model.get_weights()]
    some = rng.choice([0, 2])
    if way == "not finite":
        weights[some].flat[rng.integers(weights[some].size)] = np.nan
    elif way == "a class is gone":
        weights[-1][rng.integers(4)] = -1e4
    elif way == "classes are swapped":
        weights[-2] = np.roll(weights[-2], rng.integers(1, 4), axis=1)
    elif way == "untrained":
        weights[some] = normal(rng, *weights[some].shape)
    elif way == "zeros":
        weights[some] *= 0
    other.set_weights(weights)
    return other


@pytest.mark.parametrize("at_head", [False, True])
def test_the_gate_stops_every_ruined_model_and_passes_the_untouched_one(rng, at_head):
    model, (x, y), (test, truth) = network(at_head), examples(rng, at_head), examples(rng, at_head)
    memory = anchored(model)
    fit(model, x, y, validation_split=0.25, callbacks=[gpm_tf.UpdateMemory(x[:384], batch_size=64)])
    assert bool(memory.live.tasks[0].features) == at_head
    for sound in model, ruined(rng, model, at_head, "not at all"):
        assert passes(memory.check(sound)) and passes(memory.check(sound, test[:64]))
    ways = "not finite", "a class is gone", "classes are swapped", "untrained", "zeros"
    for way in [*ways, "preprocessing"] * 2:
        other = ruined(rng, model, at_head, way)
        is_right = outputs(other, test).argmax(1) == truth
        assert min(is_right[truth == label].mean() for label in range(4)) < 0.6, way
        assert not passes(memory.check(other)) and not passes(memory.check(other, test[:64])), way
    model.layers[0].offset = 3.0
    assert np.isnan(memory.check(model, test[:64])["1"])


def test_other_settings_a_rare_class_counts_as_much_as_a_common_one(rng):
    x = normal(rng, 4000, 3)
    model = keras.Sequential([keras.Input((3,)), L.Dense(8, "tanh"), L.Dense(1, "sigmoid")])
    memory = anchored(model, "binary_crossentropy")
    fit(model, x, x[:, :1] > 2, 3, callbacks=[gpm_tf.UpdateMemory(x)])
    model.layers[-1].bias.assign([-1e4])
    check = memory.check(model)
    assert check["1"] == 0.5 and check.by_class["1"] == {0: 0, 1: 1}
    assert "100.0% of those of class 1" in str(check)


def test_other_settings_tags_that_are_all_off_have_lost_their_positives(rng):
    x = normal(rng, 4000, 6)
    model = keras.Sequential([keras.Input((6,)), L.Dense(6, "sigmoid")])
    model.set_weights([9 * np.eye(6), np.full(6, -18)])
    (memory := anchored(model, "binary_crossentropy")).update(model, x)
    model.layers[-1].bias.assign(np.full(6, -1e4))
    assert memory.check(model).by_class["1"] == dict.fromkeys(range(6), 0.5)


def test_other_settings_any_output_that_is_not_finite_fails(rng):
    inputs = keras.Input((2,))
    heads = L.Dense(1), L.Dense(1)
    model = keras.Model(inputs, [head(inputs) for head in heads])
    (memory := anchored(model, ["mse", "mse"])).update(model, normal(rng, 64, 2))
    heads[1].bias.assign([np.nan])
    assert memory.check(model)["1"] == np.inf


def test_other_settings_the_logs_show_the_worst_task(rng):
    model = keras.Sequential([keras.Input((2,)), L.Dense(1, use_bias=False)])
    memory = anchored(model, "mse", strength=1e-3)
    for scale in [0.01, 1], [1, 0.01]:
        x = normal(rng, 128, 2) * scale
        fit(model, x, np.zeros((128, 1)), 30, callbacks=[gpm_tf.UpdateMemory(x)])
    logged = fit(model, x, 3 * x[:, :1])["forgetting"][-1]
    check = memory.check(model)
    assert logged == pytest.approx(check["2"], rel=0.01) and check["2"] > 2 * check["1"]


def test_other_settings_features_need_held_out_inputs_and_current_ones_once_they_move(rng):
    model, (x, y), (test, _) = network(True), examples(rng, True), examples(rng, True)
    memory = anchored(model, strength=1e-6)
    fit(model, x, y)
    blind = copy.deepcopy(model)
    blind.optimizer.update_memory(blind, x, batch_size=64)
    check = blind.optimizer.memory.check(blind)
    assert np.isnan(check["1"]) and "validation=" in check.doubts["1"]
    memory.update(model, x, validation=examples(rng, True)[0], batch_size=64)
    then = outputs(model, test).argmax(1)
    logged = fit(model, x, np.minimum(y, 2))["forgetting"][-1]
    truth = np.mean(outputs(model, test).argmax(1) != then)
    assert "check(model, x)" in memory.check(model).doubts["1"]
    assert truth > 0.2 and logged == pytest.approx(truth, rel=0.3)
    assert memory.check(model, x)["1"] == pytest.approx(truth, rel=0.3)
    memory.update(model, x, batch_size=64)
    assert memory.check(model)["1"] == pytest.approx(truth, rel=0.3)
