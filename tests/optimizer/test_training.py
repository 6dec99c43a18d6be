"""Protection holds in every kind of loop that TensorFlow has."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from gpm_tf import GPMOptimizer
from tests.helpers import compiled, matrix, mlp, normal, train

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


@pytest.mark.parametrize("inner", [keras.optimizers.SGD, keras.optimizers.AdamW])
def test_two_replicas_match_one_device_under_stock_fit(rng, mirrored, inner):
    tasks = [(normal(rng, 40, 12), normal(rng, 40, 40)) for _ in range(2)]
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
            assert optimizer.update_memory(model, data, 0.5).examples == 40
        results.append(model.get_weights())
    for one, two in zip(*results, strict=True):
        np.testing.assert_allclose(one, two, atol=1e-4)
