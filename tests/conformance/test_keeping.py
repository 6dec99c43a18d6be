"""Ordinary operations on a recorded model lose no file, no stand-in and no setting."""

import copy
import functools
import gc

import keras
import numpy as np
import pytest
from keras import layers as L

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ScaledRule
from gpm_tf.core.memory import freezing
from gpm_tf.core.outputs import describe_graph
from tests.helpers import normal, outputs

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")


def network(*first, rule="anchored"):
    layers = *first, L.Dense(8, "tanh", name="first"), L.Dense(1, name="head")
    model = keras.Sequential([keras.Input((4,)), *layers])
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.02), rule=rule), "mse")
    return model


def learn(model, x, y, epochs=1, name=None):
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)
    model.optimizer.update_memory(model, x, name=name)


@pytest.mark.parametrize("more", [{"size": 12}, {"inputs": 5}], ids=["outputs", "inputs"])
def test_a_model_that_was_widened_and_has_forgotten_a_task_loads_and_trains(rng, more):
    model = network()
    for name in "january", "february":
        learn(model, normal(rng, 128, 4), np.zeros(128), name=name)
    model = gpm_tf.widen(model, "first", **more)
    model.optimizer.memory.forget("january")
    model = copy.deepcopy(model)
    assert dict(model.optimizer.memory.check(model)) == {"february": pytest.approx(0, abs=1e-5)}
    model.fit(normal(rng, 64, model.input_shape[1]), np.zeros(64), verbose=0)
    assert model.optimizer.memory.check(model)["february"] > 1e-3


@pytest.mark.parametrize("released", ["norm", "first", "head"])
def test_releasing_a_layer_keeps_the_stand_ins(rng, released):
    model, x = network(L.BatchNormalization(name="norm")), normal(rng, 256, 4)
    learn(model, x, x[:, :1])
    model.optimizer.memory.release(released)
    model = copy.deepcopy(model)
    memory, before = model.optimizer.memory, outputs(model, x)
    assert memory.check(model)["1"] == 0 and "inputs drawn from" in memory.summary()
    model.fit(x + 3, np.ones(256), batch_size=64, verbose=0)
    truth = np.sqrt(np.mean(np.square(outputs(model, x) - before)))
    assert memory.check(model)["1"] == pytest.approx(truth, rel=0.3) and truth > 1e-3


@pytest.mark.parametrize("rule", [AnchoredRule(3, half_life=2), ScaledRule(alpha=4)])
def test_a_rules_name_keeps_its_settings_and_a_rule_replaces_them(rng, rule):
    model = network(rule=rule)
    model.optimizer.update_memory(model, normal(rng, 64, 4) * [1, 1, 0, 0], 0.9)
    model = copy.deepcopy(model)
    model.compile(GPMOptimizer("adam", rule=rule.name), "mse")
    assert model.optimizer.memory.rule == rule
    model.compile(GPMOptimizer("adam", memory=model.optimizer.memory, rule=rule.name), "mse")
    assert model.optimizer.memory.rule == rule
    model.compile(GPMOptimizer("adam", rule=type(rule)()), "mse")
    assert model.optimizer.memory.rule == type(rule)()


def test_the_anchored_rule_has_its_settings_again_after_another_rule():
    memory = network(rule=AnchoredRule(3, half_life=2)).optimizer.memory
    memory.rule = "gpm"
    memory.rule = "anchored"
    assert memory.rule == AnchoredRule(3, half_life=2)


@pytest.mark.parametrize("name", ["mean_nll", "loss_on_indices", "binary_crossentropy", "sigmoid"])
def test_the_names_of_a_users_functions_do_not_decide_what_an_output_is(name):
    def function(*tensors):
        return tensors[-1]

    function.__name__ = name
    for activation, kind in ("softmax", "probabilities"), (function, "regression"):
        model = keras.Sequential([keras.Input((4,)), L.Dense(3, activation)])
        model.compile("sgd", function)
        assert [output.kind for output in describe_graph(model)] == [kind]


def test_a_users_function_with_keras_hubs_name_saves_the_stand_ins(rng, tmp_path):
    def save_to_preset(model):
        model.save(tmp_path / "model.keras")

    model = network()
    model.optimizer.update_memory(model, normal(rng, 64, 4))
    save_to_preset(model)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.optimizer.memory.check(loaded)["1"] == 0


def test_the_seed_of_an_update_decides_its_stand_ins(rng):
    x, stand_ins = normal(rng, 300, 4), []
    for seed in 1, 1, 2:
        model = network()
        model.optimizer.update_memory(model, x, seed=seed)
        stand_ins.append(model.optimizer.memory.live.tasks[0].held_out.arrays[0])
    assert np.array_equal(*stand_ins[:2]) and not np.allclose(*stand_ins[1:], atol=0.1)


def test_a_step_is_traced_again_after_the_garbage_collector_was_frozen(rng):
    model, old = network(rule="gpm"), normal(rng, 2, 4)
    model.fit(old, np.zeros(2), verbose=0)
    gc.freeze()
    model.optimizer.update_memory(model, old, 1.0)
    before = outputs(model, old)
    model.fit(normal(rng, 2, 4), np.ones(2), verbose=0)
    np.testing.assert_allclose(outputs(model, old), before, atol=1e-5)


def backbone_of(*layers):
    return keras.Model(x := keras.Input((4,)), functools.reduce(lambda x, f: f(x), layers, x))


@keras.saving.register_keras_serializable("tests")
class MakesItsLayers(keras.Model):
    def build(self, shape):
        self.backbone = backbone_of(L.Dense(4), L.BatchNormalization(), L.Dense(4))
        self.head = L.Dense(1)
        self.head.build((None, 4))

    def call(self, x):
        return self.head(self.backbone(x))


def with_a_partly_frozen_backbone(outer):
    backbone = backbone_of(L.Dense(4), L.BatchNormalization(), L.Dense(4))
    if outer == "Functional":
        model = backbone_of(backbone, L.Dense(1))
    elif outer == "Sequential":
        model = keras.Sequential([keras.Input((4,)), backbone, L.Dense(1)])
    else:
        (model := MakesItsLayers())(np.zeros((1, 4)))
        backbone = model.backbone
    for layer in backbone.layers[:3]:
        layer.trainable = False
    model.compile(GPMOptimizer("adam", rule="anchored"), "mse")
    return model


def test_a_file_without_the_flags_is_frozen_as_its_memory_says(rng, monkeypatch):
    model = with_a_partly_frozen_backbone("Functional")
    model.optimizer.update_memory(model, normal(rng, 64, 4), include="trainable")
    monkeypatch.setattr(freezing, "flags_of", lambda model: [])
    assert len(copy.deepcopy(model).trainable_weights) == 4


@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("compile_", [True, False])
@pytest.mark.parametrize("outer", ["Functional", "Sequential", "subclassed"])
def test_a_nested_backbone_that_was_frozen_layer_by_layer_stays_so(rng, tmp_path, outer, compile_):
    model = with_a_partly_frozen_backbone(outer)
    model.fit(x := normal(rng, 64, 4), x[:, 0], verbose=0)
    model.optimizer.update_memory(model, x, include="trainable")
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras", compile=compile_)
    if not compile_:
        loaded.compile(GPMOptimizer("adam"), "mse")
    loaded.fit(x + 2, x[:, 1], verbose=0)
    same = list(map(np.array_equal, model.get_weights(), loaded.get_weights()))
    assert same == [True] * 6 + [False] * 4
    assert int(loaded.optimizer.iterations) == (4 if compile_ else 2)


@pytest.mark.parametrize("before", ["batch norm", "ids"])
def test_stand_ins_gain_a_column_that_a_later_layer_reads(rng, before):
    model, x = network(L.BatchNormalization()), normal(rng, 128, 4)
    if before == "ids":
        ids, numbers = keras.Input((), dtype="int32"), keras.Input((4,))
        joined = L.Concatenate()([L.Embedding(3, 2)(ids), numbers])
        model = keras.Model([ids, numbers], L.Dense(1, name="first")(joined))
        model.compile(GPMOptimizer("adam", rule="anchored"), "mse")
        x = [rng.integers(3, size=128), x]
    model.optimizer.update_memory(model, x)
    wide = copy.deepcopy(gpm_tf.widen(model, "first", inputs=5))
    assert wide.optimizer.memory.check(wide)["1"] < 1e-5
