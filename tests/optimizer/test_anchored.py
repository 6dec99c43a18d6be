"""The anchored rule has every layer, optimizer, loop and stored form that hard protection has."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import optimizers as O

import gpm_tf
from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory, ProtectionWarning
from gpm_tf.core.subspace import curvature
from tests.helpers import matrix, mlp, normal, train
from tests.memory import test_saving as saving

pytestmark = pytest.mark.filterwarnings(
    "ignore::gpm_tf.ProtectionWarning", "ignore:Skipping variable loading"
)


@pytest.mark.parametrize(
    ("inner", "interval", "error"),
    [
        (lambda: O.SGD(0.1), 1, 0.06),
        (lambda: O.SGD(0.02), 4, 0.06),
        (lambda: O.SGD(0.01, momentum=0.9), 1, 0.06),
    ],
    ids=["sgd", "every fourth step", "momentum"],
)
def test_a_linear_model_ends_where_training_on_both_tasks_would(
    rng, monkeypatch, inner, interval, error
):
    """Its loss is quadratic, and one task counts twice, so half the strength is exact."""
    monkeypatch.setattr(curvature, "BLEND", 0.0)
    old, new = normal(rng, 2, 1000, 4) * np.float32([[[2, 1, 0.5, 0.1]], [[0.3, 1, 1, 1]]])
    model = keras.Sequential([keras.Input((4,)), L.Dense(2)])
    model.compile(
        GPMOptimizer(inner(), rule=AnchoredRule(0.5, interval, False)),
        "mse",
        steps_per_execution=200,
    )
    model.optimizer.update_memory(model, old, batch_size=4)
    x, y = np.vstack([old, new]), np.vstack([model(old), new @ normal(rng, 4, 2) + 1])
    start, joint = matrix(model.layers[0]), np.linalg.lstsq(np.c_[x, np.ones(2000)], y)[0]
    model.fit(tf.data.Dataset.from_tensors((new, y[1000:])).repeat(400), shuffle=False, verbose=0)
    assert np.linalg.norm(matrix(model.layers[0]) - joint) < error * np.linalg.norm(joint - start)


def trained(rng, scope=None, **options):
    keras.utils.set_random_seed(0)
    x, y = normal(np.random.default_rng(0), 2, 32, 12)
    with (scope or tf.distribute.get_strategy()).scope():
        model = mlp(out=12)
        model.compile(GPMOptimizer(O.SGD(0.3), rule=AnchoredRule(30, 3)), "mse", **options)
    model.fit(x, y, batch_size=8, shuffle=False, verbose=0, callbacks=[gpm_tf.UpdateMemory(x[:5])])
    model.fit(-x, y, batch_size=8, shuffle=False, verbose=0)
    return matrix(model.layers[0])


def test_eager_xla_two_replicas_and_mixed_precision_give_the_same_weights(rng, mirrored):
    expected = trained(rng, run_eagerly=True)
    np.testing.assert_allclose(trained(rng, jit_compile=True), expected, atol=1e-4)
    np.testing.assert_allclose(trained(rng, mirrored), expected, atol=1e-4)
    keras.config.set_dtype_policy("mixed_float16")
    np.testing.assert_allclose(trained(rng), expected, atol=2e-3)


@pytest.mark.parametrize("route", ["keras", "export"])
def test_the_anchor_and_the_curvature_come_back(tmp_path, route):
    model = saving.fresh(saving.functional)
    model.optimizer.memory.rule = AnchoredRule(20)
    model.optimizer.update_memory(model, saving.OLD)
    restored = saving.ROUTES[route](model, model.optimizer.memory, saving.functional, tmp_path)
    for one in model, restored:
        train(one, GPMOptimizer(O.SGD(0.1), one.optimizer.memory), saving.NEW[0], steps=2)
    np.testing.assert_allclose(restored(saving.NEW[0]), model(saving.NEW[0]), atol=1e-6)
    assert restored.optimizer.memory.rule == AnchoredRule(20)


def test_a_matrix_counts_once_for_each_matrix_that_is_recorded_with_it(rng):
    model, x, traces = mlp(), normal(rng, 64, mlp().input_shape[1]), []
    for layers in model.layers[:1], model.layers:
        memory = ProjectionMemory(rule="anchored")
        memory.update(model, x, include=layers, outputs="logits")
        first = memory.live.layers[id(model.layers[0])].memory.matrices["kernel"]
        traces.append(first.curvature.outputs.trace())
    np.testing.assert_allclose(traces[1] / traces[0], len(model.layers), rtol=1e-4)


def test_frozen_matrices_do_not_count(rng):
    model, x, traces = mlp(), normal(rng, 32, 12), []
    model.layers[1].trainable = False
    for include in None, "trainable":
        memory = ProjectionMemory(rule="anchored")
        memory.update(model, x, include=include, outputs="logits")
        first = memory.live.layers[id(model.layers[0])].memory.matrices["kernel"]
        traces.append(first.curvature.outputs.trace())
    np.testing.assert_allclose(*traces, rtol=1e-4)


def curvatures(activation=None, loss=None, **options):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((6,)), L.Dense(3, activation)])
    if loss:
        model.compile("sgd", loss)
    memory = ProjectionMemory(rule="anchored")
    memory.update(model, 3 * normal(np.random.default_rng(0), 40, 6), **options)
    (bound,) = memory.live.layers.values()
    return bound.memory.matrices["kernel"].curvature.outputs.values


@pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")
def test_the_kind_of_output_comes_from_the_loss_or_the_activation():
    logits, sigmoid, linear = (
        curvatures(outputs=kind) for kind in ("logits", "sigmoid_logits", "regression")
    )
    assert not np.allclose(logits, sigmoid, rtol=0.1) and not np.allclose(sigmoid, linear, rtol=0.1)
    for found, expected in [
        (curvatures(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True)), logits),
        (curvatures("softmax", "categorical_crossentropy"), logits),
        (curvatures("softmax"), logits),
        (curvatures(loss=keras.losses.BinaryCrossentropy(from_logits=True)), sigmoid),
        (curvatures("sigmoid"), sigmoid),
        (curvatures(loss="mae"), linear),
    ]:
        np.testing.assert_allclose(found, expected, rtol=1e-3, atol=1e-6)
    with pytest.warns(ProtectionWarning, match="protected as a regression.*`outputs=`"):
        curvatures()
    with pytest.raises(ValueError, match="from_logits=True"):
        curvatures(loss="categorical_crossentropy")
    with pytest.raises(ValueError, match="`outputs` must be one of"):
        curvatures(outputs="softmax")


def test_several_outputs_and_a_norms_scale_are_all_anchored(rng):
    inputs = keras.Input((12,))
    hidden = L.LayerNormalization(name="norm")(L.Dense(16, "tanh")(inputs))
    heads = {"kind": L.Dense(3, "softmax")(hidden), "size": L.Dense(1)(hidden)}
    old, new, found = normal(rng, 3, 12), normal(rng, 16, 12), []
    model = keras.Model(inputs, heads)
    losses = {"kind": "sparse_categorical_crossentropy", "size": "mse"}
    model.compile(GPMOptimizer(O.Adam(0.01), rule=AnchoredRule(1e-6)), losses)
    model.optimizer.update_memory(model, old)
    start, before = model.get_weights(), model(old)
    for strength in 1e-6, 100:
        model.set_weights(start)
        model.optimizer.memory.rule = AnchoredRule(strength)
        train(model, model.optimizer, new, steps=6)
        found.append([np.linalg.norm(model(old)[name] - before[name]) for name in heads])
        assert np.abs(model.get_layer("norm").gamma - 1).max() > 1e-4
    assert np.all(np.less(found[1], 0.2 * np.array(found[0])))


def test_nine_equal_tasks_pull_three_times_as_hard_as_one(rng, tmp_path):
    x, gains = normal(rng, 32, 4), {}
    model = keras.Sequential([keras.Input((4,)), L.Dense(1, use_bias=False)])
    memory = ProjectionMemory(rule="anchored")
    for tasks in range(1, 10):
        model.set_weights(start := [normal(rng, 4, 1)])
        for _ in range(4 if tasks == 1 else 1):  # With no training between, they are one task.
            memory.update(model, x, outputs="regression")
        memory.save(tmp_path / "memory")
        memory = ProjectionMemory.load(tmp_path / "memory", model)
        if tasks in (1, 9):  # A constant push comes to rest where the pull equals it.
            optimizer, push = GPMOptimizer(O.SGD(0.5), memory), [tf.ones((4, 1))]
            for _ in range(30):
                optimizer.apply(push, model.trainable_variables)
            gains[tasks] = model.get_weights()[0] - start[0]
            model.set_weights(start)
    np.testing.assert_allclose(gains[1], 3 * gains[9], rtol=1e-3)


def test_the_memory_does_not_grow_with_the_tasks(rng):
    model, memory, sizes = mlp(), ProjectionMemory(rule="anchored"), set()
    for _ in range(4):
        memory.update(model, normal(rng, 5, 12), outputs="logits")
        sizes.add(memory.nbytes)
    assert len(sizes) == 1
    with pytest.raises(ValueError, match="no threshold"):
        memory.set_threshold(0.9)


def rehearsed(scope=None, **options):
    """Returns how far the old outputs move, against the way to the new task's labels."""
    keras.utils.set_random_seed(0)
    x = normal(np.random.default_rng(0), 256, 4)
    with (scope or tf.distribute.get_strategy()).scope():
        model = keras.Sequential([keras.Input((4,)), L.Dense(2)])
        model.compile(optimizer := GPMOptimizer(O.SGD(0.1), rule="anchored"), "mse", **options)
    optimizer.update_memory(model, x)
    before = np.array(model(x), "f4")
    model.fit(x, -before, batch_size=64, epochs=8, verbose=0)
    return np.linalg.norm(np.array(model(x), "f4") - before) / np.linalg.norm(2 * before)


def test_rehearsal_meets_a_rival_task_halfway_on_replicas_and_in_mixed_precision(mirrored):
    assert rehearsed(mirrored) == pytest.approx(0.5, abs=0.06)
    keras.config.set_dtype_policy("mixed_float16")
    assert rehearsed() == pytest.approx(0.5, abs=0.06)


def test_an_export_leaves_out_the_inputs_unless_it_is_asked(rng, tmp_path):
    model = mlp()
    model.compile(GPMOptimizer("sgd", rule="anchored"), "mse")
    model.optimizer.update_memory(model, normal(rng, 50, 12), keep=5)
    for options in {}, {"include_inputs": True}:
        gpm_tf.export(model, tmp_path / "export", **options)
        summary = ProjectionMemory.load(tmp_path / "export", model).summary()
        assert summary.count("Rehearses") == 2 * len(options)
