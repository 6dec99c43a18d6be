"""Each custom layer against stock operations, then in every setting that it has to work in."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gpm_tf.architectures.batch_norm import BatchNorm
from gpm_tf.architectures.dropout import ReluDropout
from gpm_tf.architectures.response_norm import ResponseNormPool

SHAPE = (4, 7, 6, 5)


@pytest.fixture
def x(rng):
    return tf.constant(rng.normal(0.5, 2, SHAPE), tf.float32)


def outputs_and_gradients(function, x, weights=()):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = function(x)
        loss = tf.reduce_sum(tf.sin(y + 1))
    return [y, *tape.gradient(loss, [x, *weights])]


def assert_close(actual, expected, tolerance=1e-4):
    for a, b in zip(actual, expected, strict=True):
        np.testing.assert_allclose(a, b, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize(
    ("shape", "options", "training"),
    [
        (SHAPE, {}, True),
        ((-1, 5), {}, True),
        (SHAPE, {}, False),
        (SHAPE, {"trainable": False}, True),
        (SHAPE, {"axis": 1, "scale": False}, True),
    ],
)
def test_batch_norm_equals_the_stock_layer(x, shape, options, training):
    x, results = tf.reshape(x, shape), []
    for kind in (BatchNorm, keras.layers.BatchNormalization):
        layer = kind(momentum=0.7, epsilon=0.1, **options)
        layer.build(x.shape)
        rng = np.random.default_rng(1)
        layer.set_weights([rng.uniform(0.5, 2, w.shape) for w in layer.weights])
        found = outputs_and_gradients(
            lambda x, layer=layer: layer(x, training=training), x, layer.trainable_weights
        )
        results.append(found + layer.get_weights())
    assert_close(*results)


def test_batch_norm_keeps_its_variance_beside_a_large_mean(x):
    layer = BatchNorm(momentum=0)
    layer(x + 3000, training=True)
    np.testing.assert_allclose(layer.moving_variance, x.numpy().var((0, 1, 2)), rtol=1e-3)


@pytest.mark.parametrize("training", [True, False])
def test_response_norm_equals_its_definition(x, training):
    def definition(x):
        x = tf.nn.relu(x)
        sums = [tf.reduce_sum(x[..., max(c - 2, 0) : c + 2] ** 2, -1) for c in range(5)]
        x = x / (1 + 0.8 * tf.stack(sums, -1) / 4) ** 0.75
        x = tf.pad(x, [[0, 0], [1, 1], [1, 1], [0, 0]], constant_values=-np.inf)
        return tf.nn.max_pool2d(x, 3, 2, "VALID")

    layer = ResponseNormPool(alpha=0.8)
    found = outputs_and_gradients(lambda x: layer(x, training=training), x)
    assert_close(found, outputs_and_gradients(definition, x))
    assert layer.compute_output_shape(SHAPE) == found[0].shape


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("pool", [True, False])
def test_dropout_equals_stock_operations_with_the_same_mask(x, pool, training):
    def run(x):
        return ReluDropout(0.25, pool, seed=3)(x, training=training)

    mask = run(tf.ones(SHAPE))
    if pool:  # With one corner of every window lit, the output is that corner's mask.
        mask = np.zeros(SHAPE, "float32")
        for row, column in np.ndindex(2, 2):
            lit = np.zeros(SHAPE, "float32")
            lit[:, row::2, column::2] = 1
            mask[:, row:6:2, column:6:2] = run(lit)
        assert training == (mask[:, :6] == 0).any()

    def stock(x):
        y = tf.nn.relu(x) * mask
        return tf.nn.max_pool2d(y, 2, 2, "VALID") if pool else y

    assert_close(outputs_and_gradients(run, x), outputs_and_gradients(stock, x))


def test_dropout_masks_have_the_rate_and_no_correlation():
    layer, ones = ReluDropout(0.25, seed=0), tf.ones((512, 512))
    first, second = (layer(ones, training=True).numpy() for _ in range(2))
    assert_close([np.unique(first)], [[0, 4 / 3]])
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.004)
    # The spectrum of the mask gives its correlation with itself at every shift.
    shifted = np.fft.irfft(np.abs(np.fft.rfft(first.ravel() - first.mean())) ** 2)
    assert np.abs(shifted[1:] / shifted[0]).max() < 6 / 512
    assert abs(np.corrcoef(first.ravel(), second.ravel())[0, 1]) < 4 / 512
    pooled = ReluDropout(0.5, pool=True, seed=0)(tf.ones((16, 32, 32, 32)), training=True)
    assert (pooled.numpy() == 0).mean() == pytest.approx(0.5**4, abs=0.004)


def test_dropout_resumes_from_the_seed_generator(x):
    layer, restored = ReluDropout(0.25, seed=0), ReluDropout(0.25, seed=1)
    layer(x, training=True)
    restored.seed_generator.state.assign(layer.seed_generator.state)
    np.testing.assert_array_equal(layer(x, training=True), restored(x, training=True))


def test_a_second_derivative_is_refused_rather_than_wrong(x):
    with tf.GradientTape() as tape:
        tape.watch(x)
        _, gradient = outputs_and_gradients(lambda x: BatchNorm()(x, training=True), x)
    with pytest.raises(LookupError, match="first derivative"):
        tape.gradient(gradient, x)


def all_layers():
    layers = [BatchNorm(), ReluDropout(0.25, pool=True, seed=1), ResponseNormPool(alpha=0.8)]
    return keras.Sequential([keras.Input(SHAPE[1:]), *layers, ReluDropout(0.25, seed=2)])


def train(model, x):
    def forward(x):
        return tf.cast(model(x, training=True), tf.float32)

    return outputs_and_gradients(forward, x, model.trainable_weights)


@pytest.mark.parametrize("jit_compile", [False, True])
def test_a_graph_loop_with_unknown_batch_size_equals_eager(x, jit_compile):
    model, eager = all_layers(), all_layers()

    @tf.function(input_signature=[tf.TensorSpec([None, *SHAPE[1:]])], jit_compile=jit_compile)
    def loop(x):
        total = tf.zeros_like(x)
        for _ in tf.range(2):
            total += train(model, x)[1]
        return total

    assert_close([loop(x)], [train(eager, x)[1] + train(eager, x)[1]])
    assert_close(model.variables, eager.variables)


@pytest.mark.parametrize("stateless", [False, True])
def test_each_mirrored_replica_equals_one_device(x, mirrored, stateless):
    strategy = mirrored
    with strategy.scope():
        model = all_layers()
    single = all_layers()

    def step(x):
        if not stateless:
            return train(model, x)
        with keras.StatelessScope():
            return train(model, x)

    replicas = strategy.experimental_local_results(tf.function(strategy.run)(step, (x,)))
    before, expected = [v.numpy() for v in single.variables], train(single, x)
    assert len(replicas) == 2
    for found in replicas:
        assert_close(found, expected)
    assert_close([v.numpy() for v in model.variables], before if stateless else single.variables)


def test_mixed_float16_stays_close_to_float32(x):
    x = tf.cast(tf.cast(x, tf.float16), tf.float32)
    expected = train(all_layers(), x)
    keras.config.set_dtype_policy("mixed_float16")
    model = all_layers()
    assert_close(train(model, x), expected, tolerance=0.02)
    assert model(x).dtype == model(x, training=True).dtype == tf.float16


def test_keras_file_round_trip(x, tmp_path):
    model = all_layers()
    model.save(tmp_path / "model.keras")
    assert_close(train(keras.saving.load_model(tmp_path / "model.keras"), x), train(model, x))
