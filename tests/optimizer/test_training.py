"""Protection holds in every kind of loop, and through whatever is done to the model later."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from gpm_tf import GPMOptimizer, ProtectionWarning, UpdateMemory
from gpm_tf.memory import plan
from tests.helpers import compiled, leak, matrix, mlp, normal, projector, train

pytestmark = pytest.mark.filterwarnings("ignore:The memory is saturated")


def with_norm():
    return keras.Sequential(
        [keras.Input((12,)), L.Dense(16), L.BatchNormalization(momentum=0.5), L.Dense(3)]
    )


def step_of(model, optimizer, forward=None):
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(((forward or model)(x, training=True) - y) ** 2) + sum(
                model.losses
            )
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))

    return step


LOOPS = {
    "eager": lambda model, optimizer: step_of(model, optimizer),
    "graph": lambda model, optimizer: tf.function(step_of(model, optimizer)),
    "xla": lambda model, optimizer: tf.function(step_of(model, optimizer), jit_compile=True),
    "nested": lambda model, optimizer: tf.function(
        lambda x, y, inner=tf.function(step_of(model, optimizer, tf.function(model))): inner(x, y)  # noqa: B008
    ),
    "fit": lambda model, optimizer: (
        model.compile(optimizer, "mse") or (lambda x, y: model.fit(x, y, verbose=0))
    ),
    "fit with xla": lambda model, optimizer: (
        model.compile(optimizer, "mse", jit_compile=True, steps_per_execution=2)
        or (lambda x, y: model.fit(x, y, batch_size=2, verbose=0))
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_loop_made_before_the_memory_sees_each_update(rng, loop):
    model, optimizer = with_norm(), GPMOptimizer(keras.optimizers.AdamW(0.02))
    step, kept, norm = LOOPS[loop](model, optimizer), [], None
    for _ in range(3):
        x = normal(rng, 4, 12)
        before = model(x)
        for _ in range(2):
            step(x, normal(rng, 4, 3))
        assert not np.allclose(model(x), before, atol=1e-3)
        for old, outputs in kept:
            np.testing.assert_allclose(model(old), outputs, atol=2e-5)
        norm = norm or model.layers[1].get_weights()
        np.testing.assert_array_equal(model.layers[1].get_weights(), norm)
        optimizer.update_memory(model, x, 1.0)
        kept.append((x, model(x)))


@pytest.mark.parametrize("xla", [False, True])
def test_a_concrete_function_that_cannot_see_the_update_refuses_to_run(rng, xla):
    model, optimizer = mlp(), GPMOptimizer("sgd")
    x, y = tf.constant(normal(rng, 4, 12)), tf.constant(normal(rng, 4, 3))
    concrete = tf.function(step_of(model, optimizer), jit_compile=xla).get_concrete_function(x, y)
    concrete(x, y)
    optimizer.update_memory(model, x)
    with pytest.raises(tf.errors.OpError, match="trace_it_again"):
        concrete(x, y)


def test_protection_outlasts_changes_to_trainable_and_recompiles(rng):
    model, old = with_norm(), normal(rng, 4, 12)
    model.layers[0].trainable = model.layers[1].trainable = False
    optimizer = compiled(model)
    optimizer.update_memory(model, old, 1.0)
    outputs, before = model(old), matrix(model.layers[0])
    model.layers[0].trainable = model.layers[1].trainable = True
    compiled(model, keras.optimizers.AdamW(0.05), optimizer.memory)
    model.fit(normal(rng, 16, 12), normal(rng, 16, 3), epochs=2, verbose=0)
    np.testing.assert_allclose(model(old), outputs, atol=2e-5)
    assert leak(optimizer.memory.basis(model.weights[0]), matrix(model.layers[0]) - before) < 1e-4


def test_a_released_norm_layer_trains_again(rng):
    model, x = with_norm(), normal(rng, 8, 12)
    optimizer = compiled(model)
    optimizer.update_memory(model, x[:2], 1.0)
    model.fit(x, normal(rng, 8, 3), verbose=0)
    assert not np.any(model.layers[1].moving_mean.numpy())
    optimizer.memory.release(model.layers[1])
    model.fit(x, normal(rng, 8, 3), verbose=0)
    assert np.all(model.layers[1].moving_mean.numpy())


@pytest.mark.parametrize("fixed", ["bias", "kernel"])
def test_a_kernel_and_its_bias_can_be_frozen_apart(rng, fixed):
    model, optimizer, old = mlp(), GPMOptimizer(keras.optimizers.Adam(0.05)), normal(rng, 3, 12)
    optimizer.update_memory(model, old, 1.0)
    getattr(model.layers[0], fixed).trainable = False
    outputs, before = model(old), matrix(model.layers[0])
    train(model, optimizer, normal(rng, 16, 12))
    np.testing.assert_allclose(model(old), outputs, atol=1e-5)
    assert np.array_equal(matrix(model.layers[0]), before) == (fixed == "kernel")


@pytest.mark.parametrize("inner", ["sgd", "adam"])
def test_lora_enabled_after_the_update_is_protected_and_learns(rng, inner):
    inputs = keras.Input((2,), dtype="int32")
    layers = [L.Embedding(20, 8), L.Dense(8)]
    model = keras.Model(inputs, layers[1](layers[0](inputs)))
    first, old, new = compiled(model), np.array([[1, 2], [3, 1]]), rng.integers(0, 20, (32, 2))
    first.update_memory(model, old, 1.0)
    before = model(old), model(new)
    for layer in layers:
        layer.enable_lora(2)
    compiled(model, keras.optimizers.get(inner), first.memory).learning_rate = 0.1
    model.fit(new, normal(rng, 32, 2, 8) + 3, epochs=3, verbose=0)
    np.testing.assert_allclose(model(old), before[0], atol=1e-5)
    assert not np.allclose(model(new), before[1], atol=1e-3)
    assert first.memory.summary().count("projected") == 7


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_training_one_head_leaves_the_other_bit_identical(rng):
    inputs = keras.Input((12,))
    features, heads = L.Dense(8)(inputs), [L.Dense(3), L.Dense(3)]
    one, two = (keras.Model(inputs, head(features)) for head in heads)
    variables = [*one.trainable_variables, *heads[1].trainable_variables]
    optimizer = GPMOptimizer(keras.optimizers.AdamW(0.05, weight_decay=0.5))
    optimizer.build(variables)
    train(one, optimizer, normal(rng, 4, 12))
    optimizer.update_memory(one, normal(rng, 4, 12), 1.0)
    before = [matrix(head) for head in heads]
    with tf.GradientTape() as tape:
        loss = tf.reduce_sum(two(normal(rng, 4, 12)) ** 2)
    optimizer.apply(tape.gradient(loss, variables))
    np.testing.assert_array_equal(matrix(heads[0]), before[0])
    assert np.abs(matrix(heads[1]) - before[1]).min() > 0


def test_an_optimizer_without_the_models_memory_warns(rng):
    model, x = mlp(), normal(rng, 4, 12)
    compiled(model).update_memory(model, x)
    compiled(model)
    with pytest.warns(ProtectionWarning, match="memory=old_optimizer.memory"):
        model.fit(x, normal(rng, 4, 3), verbose=0)


def test_a_memory_from_another_model_is_refused(rng):
    model, other, x = mlp(), mlp(), normal(rng, 4, 12)
    optimizer = compiled(model)
    optimizer.update_memory(model, x)
    compiled(other, memory=optimizer.memory)
    for _ in range(2):
        with pytest.raises(ValueError, match="another model"):
            other.fit(x, normal(rng, 4, 3), verbose=0)


@pytest.mark.parametrize(
    ("options", "shortcuts"),
    [
        ({}, 2),
        ({"use_bias": False}, 2),
        ({"bias_regularizer": "l2"}, 2),
        ({"kernel_regularizer": "l2"}, 0),
    ],
)
def test_projecting_inputs_gives_the_same_weights_or_steps_aside(
    rng, monkeypatch, options, shortcuts
):
    old, x, y, results = normal(rng, 5, 150), normal(rng, 8, 150), normal(rng, 8, 40), []
    found, original = [], plan.outer_factors
    monkeypatch.setattr(plan, "outer_factors", lambda g: found.append(original(g)) or found[-1])
    for eager in (True, False):
        keras.utils.set_random_seed(1)
        model = mlp(150, 48, 40, **options)
        compiled(model, keras.optimizers.SGD(0.5), run_eagerly=eager).update_memory(model, old, 1.0)
        model.fit(x, y, epochs=3, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert sum(factors is not None for factors in found) == shortcuts
    for general, fast in zip(*results, strict=True):
        np.testing.assert_allclose(fast, general, atol=1e-6)


def test_a_layer_used_twice_takes_the_general_path(rng):
    layer, inputs = L.Dense(40, activation="tanh"), keras.Input((40,))
    model, old = keras.Model(inputs, layer(layer(inputs))), normal(rng, 3, 40)
    optimizer = compiled(model, keras.optimizers.SGD(1.0))
    optimizer.update_memory(model, old, 1.0)
    before = matrix(layer)
    model.fit(normal(rng, 8, 40), normal(rng, 8, 40), verbose=0)
    assert leak(optimizer.memory.basis(layer.kernel), matrix(layer) - before) < 1e-4


def test_the_callback_records_the_weights_that_early_stopping_restores(rng):
    model, x = mlp(), normal(rng, 3, 12)
    optimizer = compiled(model, keras.optimizers.Adam(0.1))
    callback = UpdateMemory(x, threshold=1.0)
    stop = keras.callbacks.EarlyStopping("loss", mode="max", patience=9, restore_best_weights=True)
    for tasks in (1, 2):
        model.fit(x, normal(rng, 3, 3), epochs=4, callbacks=[callback, stop], verbose=0)
        assert optimizer.memory.tasks == tasks and callback.report.examples == 3
        hidden = np.c_[model.layers[0](x), np.ones(3)]
        inside = hidden @ projector(optimizer.memory.basis(model.layers[1].kernel))
        np.testing.assert_allclose(inside, hidden, atol=1e-5)


@pytest.mark.parametrize(("inner", "threshold"), [("sgd", 0.9), (GPMOptimizer, 2.0)])
def test_the_callback_refuses_before_any_training(rng, inner, threshold):
    model, x = mlp(), normal(rng, 3, 12)
    model.compile(inner if inner == "sgd" else inner("sgd"), "mse")
    with pytest.raises(ValueError, match=r"GPMOptimizer|threshold"):
        model.fit(x, normal(rng, 3, 3), callbacks=[UpdateMemory(x, threshold)], verbose=0)
    assert int(model.optimizer.iterations) == 0


@pytest.mark.parametrize("inner", [keras.optimizers.SGD, keras.optimizers.AdamW])
def test_two_replicas_match_one_device_under_stock_fit(rng, mirrored, inner):
    tasks = [(normal(rng, 200, 12), normal(rng, 200, 40)) for _ in range(2)]
    results = []
    for strategy in (
        tf.distribute.get_strategy(),
        mirrored,
    ):
        keras.utils.set_random_seed(1)
        with strategy.scope():
            model = mlp(12, 48, 40)
            optimizer = compiled(model, inner(0.003))
        for x, y in tasks:
            model.fit(x, y, batch_size=2, shuffle=False, verbose=0)
            data = strategy.experimental_distribute_dataset(
                tf.data.Dataset.from_tensor_slices(x).batch(33)
            )
            assert optimizer.update_memory(model, data, 0.5).examples == 200
        results.append(model.get_weights())
    for one, two in zip(*results, strict=True):
        np.testing.assert_allclose(one, two, atol=1e-4)
