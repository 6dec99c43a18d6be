"""Soft protection has every layer type, optimizer and stored form that hard protection has."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import optimizers as O

import gpm_tf
from gpm_tf import GPMOptimizer
from gpm_tf.methods.covariance import CovarianceRule
from tests.helpers import low_rank, matrix, mlp, normal, train
from tests.memory import test_saving as saving

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpm_tf.ProtectionWarning", "ignore:Skipping variable loading"
)


def free_part(memory, kernel):
    basis = np.array(memory.basis(kernel), "f8")
    return np.eye(len(basis)) - basis * np.array(memory.importance(kernel)) @ basis.T


@pytest.mark.parametrize(
    ("rule", "options", "xla"),
    [
        ("sgp", {}, True),
        ("sgp", {"momentum": 0.9}, False),
        (CovarianceRule(), {"clipnorm": 1e6}, True),
    ],
)
def test_an_sgd_step_is_projected_once_on_either_path(rng, rule, options, xla):
    x, y, changes = normal(rng, 8, 12), normal(rng, 8, 3), []
    for protect in (False, True):
        keras.utils.set_random_seed(0)
        model, optimizer = mlp(hidden=40), GPMOptimizer(O.SGD(0.5, **options), rule=rule)
        model.compile(optimizer, "mse", jit_compile=xla)
        if protect:
            optimizer.update_memory(model, normal(rng, 30, 12) * np.linspace(0.1, 2, 12), 1.0)
        before = matrix(model.layers[0])
        model.train_on_batch(x, y)
        changes.append(matrix(model.layers[0]) - before)
    expected = free_part(optimizer.memory, model.layers[0].kernel) @ changes[0]
    assert np.abs(expected).max() > 1e-3
    np.testing.assert_allclose(changes[1], expected, atol=1e-6)


@pytest.mark.parametrize(
    "make", [lambda: O.Adam(0.03), lambda: O.SGD(0.2, momentum=0.9, use_ema=True)]
)
def test_a_lower_alpha_protects_more_under_other_optimizers(rng, make):
    old, new, drifts = low_rank(rng, 4, 12, 3), normal(rng, 16, 12), []
    for alpha in (1e-4, 10):
        keras.utils.set_random_seed(0)
        model, optimizer = mlp(), GPMOptimizer(make(), rule=CovarianceRule(alpha))
        optimizer.update_memory(model, old)
        train(model, optimizer, new, steps=3)
        optimizer.finalize_variable_values(model.trainable_variables)
        drifts.append(max(optimizer.memory.drift().values()))
    assert drifts[0] < 0.05 * drifts[1]


def test_a_layer_that_hard_protection_fills_goes_on_learning(rng):
    old, moved = normal(rng, 99, 12), {}
    for rule in ("gpm", CovarianceRule()):
        model, optimizer = mlp(), GPMOptimizer(O.SGD(0.1), rule=rule)
        optimizer.update_memory(model, old, 1.0)
        before = matrix(model.layers[0])
        train(model, optimizer, old)
        moved[rule] = np.abs(matrix(model.layers[0]) - before).max()
    assert moved["gpm"] == 0 and moved[rule] > 1e-3
    assert "soft" in optimizer.memory.summary()


@pytest.mark.parametrize("route", ["keras", "export"])
def test_the_rule_and_the_importances_come_back(tmp_path, route):
    model, rule = saving.fresh(saving.functional), gpm_tf.ScaledRule([0.1, 0.2, 0.3])
    model.optimizer.memory.rule = rule
    model.optimizer.update_memory(model, saving.OLD)
    restored = saving.ROUTES[route](model, model.optimizer.memory, saving.functional, tmp_path)
    assert restored.optimizer.memory.rule == rule
    ours, theirs = (free_part(m.optimizer.memory, m.layers[1].kernel) for m in (model, restored))
    np.testing.assert_array_equal(ours, theirs)
    assert 0.01 < np.linalg.eigvalsh(ours)[1] < 0.99


def test_an_export_serves_the_importances_and_their_bytes_are_counted(tmp_path, rng):
    model = mlp()
    memory = gpm_tf.ProjectionMemory(keep_statistics=False, rule="sgp")
    GPMOptimizer("sgd", memory).update_memory(model, normal(rng, 5, 12), 1.0)
    gpm_tf.export(model, tmp_path / "export", memory=memory)
    served = tf.saved_model.load(str(tmp_path / "export"))
    found = served.gpm_importances()
    layer = model.layers[0]
    np.testing.assert_allclose(found[f"{layer.name}/kernel"], memory.importance(layer.kernel), 1e-6)
    assert memory.nbytes == 4 * 5 * (13 + 17) + 8 * 5 * 2


def test_another_alpha_can_be_tried_after_the_data_is_gone(rng):
    model, old = mlp(), normal(rng, 30, 12)
    direct = GPMOptimizer("sgd", rule=CovarianceRule(0.5))
    direct.update_memory(model, old)
    later = GPMOptimizer("sgd", gpm_tf.ProjectionMemory())
    later.update_memory(model, old)
    later.memory.rule = CovarianceRule(0.5)
    later.memory.set_threshold(1.0)
    kernel = model.layers[0].kernel
    np.testing.assert_allclose(
        free_part(later.memory, kernel), free_part(direct.memory, kernel), atol=1e-5
    )


def test_two_replicas_match_one_device(rng, mirrored):
    x, y, weights = normal(rng, 16, 12), normal(rng, 16, 3), []
    for strategy in (tf.distribute.get_strategy(), mirrored):
        keras.utils.set_random_seed(0)
        with strategy.scope():
            model = mlp()
            model.compile(GPMOptimizer(O.Adam(0.01), rule="sgp"), "mse")
        model.optimizer.update_memory(model, x[:5])
        model.fit(x, y, batch_size=8, shuffle=False, verbose=0)
        weights.append(matrix(model.layers[0]))
    np.testing.assert_allclose(*weights, atol=1e-5)


def test_a_memory_that_was_stored_under_the_covariance_rule_protects_as_it_did(rng, monkeypatch):
    monkeypatch.setattr(
        CovarianceRule, "get_config", lambda _: {"name": "covariance", "alpha": 0.1}
    )
    model, old = mlp(), gpm_tf.ProjectionMemory(rule=CovarianceRule())
    old.update(model, normal(rng, 30, 12))
    (new := gpm_tf.ProjectionMemory()).restore(old.to_bytes())
    new.attach(model)
    kernel = model.layers[0].kernel
    np.testing.assert_array_equal(free_part(new, kernel), free_part(old, kernel))
    assert new.rule == gpm_tf.ScaledRule()
