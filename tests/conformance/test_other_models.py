"""Models that are more than a score: likelihoods, random layers, own gradients and masks."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import gpm_tf
from tests.helpers import BACKEND, normal, outputs

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")


def optimizer_for(way, rate):
    adam = keras.optimizers.Adam(rate)
    return gpm_tf.GPMOptimizer(adam, rule="anchored") if way == "anchored" else adam


def learn(model, way, tasks, epochs, batch_size=64):
    """Learns the tasks in turn, or jointly."""
    if way == "joint":
        tasks = [tuple(map(np.concatenate, zip(*tasks, strict=True)))]
    for number, (x, y) in enumerate(tasks):
        falling = keras.callbacks.LearningRateScheduler(
            lambda epoch: 0.01 * min(1.0, 2.1 - 2 * epoch / epochs)
        )
        model.fit(x, y, batch_size=batch_size, epochs=epochs, callbacks=[falling], verbose=0)
        if way == "anchored" and number < len(tasks) - 1:
            model.optimizer.update_memory(model, x)


def likelihood(y, found):
    deviation = ops.softplus(found[:, 1:]) + 1e-3
    return ops.log(deviation) + ops.square((y - found[:, :1]) / deviation) / 2


def coverage_of_likelihood(y, found):
    return np.mean(np.abs(y[:, 0] - found[:, 0]) < 1.2816 * (np.logaddexp(0, found[:, 1]) + 1e-3))


def pinball(y, found):
    levels = ops.convert_to_tensor([0.1, 0.9])
    return ops.mean(ops.maximum(levels * (y - found), (levels - 1) * (y - found)), axis=1)


def coverage_of_quantiles(y, found):
    return np.mean((found[:, 0] < y[:, 0]) & (y[:, 0] < found[:, 1]))


def series(rng, count, period, noise):
    waves = np.sin(rng.uniform(0, 7, (count, 1)) + 2 * np.pi * np.arange(13) / period)
    waves = (waves + noise * rng.normal(size=waves.shape)).astype("f4")
    return waves[:, :-1], waves[:, -1:]


@pytest.mark.parametrize(
    ("loss", "coverage"), [(likelihood, coverage_of_likelihood), (pinball, coverage_of_quantiles)]
)
def test_a_forecasters_old_interval_covers_as_under_joint_training(rng, loss, coverage):
    tasks = [series(rng, 2048, 12, 0.05), series(rng, 2048, 4, 0.3)]
    x, y = series(rng, 2000, 12, 0.05)
    covered = {}
    for way in "anchored", "joint":
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((12,)), L.Dense(32, "tanh"), L.Dense(2)])
        model.compile(optimizer_for(way, 0.01), loss)
        learn(model, way, tasks, epochs=12)
        covered[way] = coverage(y, outputs(model, x))
    assert covered["joint"] - 0.05 < covered["anchored"] < 0.85  # It should be 80%.


def frameworks_noise(like):
    if BACKEND == "torch":
        return pytest.importorskip("torch").randn_like(like)
    tf = pytest.importorskip("tensorflow")
    return tf.random.normal(tf.shape(like))


class Sampling(L.Layer):
    def __init__(self, uses_keras):
        super().__init__()
        self.generator = keras.random.SeedGenerator(1) if uses_keras else None

    def call(self, x):
        mean, log_variance = ops.split(x, 2, axis=1)
        divergence = (ops.square(mean) + ops.exp(log_variance) - 1 - log_variance) / 2
        self.add_loss(ops.mean(ops.sum(divergence, axis=1)))
        if self.generator is None:
            noise = frameworks_noise(mean)
        else:
            noise = keras.random.normal(ops.shape(mean), seed=self.generator)
        return mean + ops.exp(log_variance / 2) * noise

    def compute_output_shape(self, shape):
        return shape[0], shape[1] // 2


@pytest.mark.parametrize("uses_keras", [True] if BACKEND == "jax" else [True, False])
def test_a_vaes_old_bound_stays_near_that_of_joint_training(rng, uses_keras):
    def task(offset):
        x = normal(rng, 2048, 2) @ normal(rng, 2, 16) / 2 + offset + normal(rng, 2048, 16) / 10
        return x, x

    tasks = [task(normal(rng, 16)), task(normal(rng, 16))]
    bounds = {}
    for way in "anchored", "joint":
        keras.utils.set_random_seed(0)
        encoder = [L.Dense(32, "relu"), L.Dense(8), Sampling(uses_keras)]
        model = keras.Sequential([keras.Input((16,)), *encoder, L.Dense(32, "relu"), L.Dense(16)])
        model.compile(optimizer_for(way, 0.01), lambda y, z: 8 * ops.sum((y - z) ** 2, axis=1))
        learn(model, way, tasks, epochs=12)
        bounds[way] = [model.evaluate(*pair, batch_size=512, verbose=0) for pair in tasks]
    assert bounds["anchored"][0] < 1.15 * bounds["joint"][0]
    assert bounds["anchored"][1] < 1.3 * bounds["joint"][1]


class Force(L.Layer):
    """The gradient of a learned energy."""

    def __init__(self):
        super().__init__()
        self.energy = keras.Sequential([keras.Input((2,)), L.Dense(16, "tanh"), L.Dense(1)])

    def call(self, x):
        tf = pytest.importorskip("tensorflow")
        with tf.GradientTape() as tape:
            tape.watch(x)
            energy = self.energy(x)
        return -tape.gradient(energy, x)

    def compute_output_shape(self, shape):
        return shape


@pytest.mark.skipif(BACKEND != "tensorflow", reason="tapes are TensorFlow's")
@pytest.mark.filterwarnings("ignore:Gradients do not")
def test_a_layer_that_takes_a_gradient_is_rehearsed(rng):
    x = normal(rng, 2, 512, 2) / 2 + np.float32([-2, 2])[:, None, None]
    tasks = [(x[0], -2 - x[0]), (x[1], 2 - x[1])]
    model = keras.Sequential([keras.Input((2,)), Force()])
    model.compile(optimizer_for("anchored", 0.01), "mse")
    learn(model, "anchored", tasks, epochs=30)
    assert max(model.evaluate(*pair, verbose=0) for pair in tasks) < 0.05


@pytest.mark.parametrize("by", ["constraint", "callback"])
def test_pruned_weights_stay_at_zero_and_their_layer_learns(rng, by):
    mask = (rng.random((8, 16)) < 0.3).astype("f4")
    constraint = (lambda kernel: kernel * ops.array(mask)) if by == "constraint" else None
    hidden = L.Dense(16, "tanh", kernel_constraint=constraint)
    model = keras.Sequential([keras.Input((8,)), hidden, L.Dense(1)])
    model.compile(optimizer_for("anchored", 0.01), "mse")

    class Prune(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            kernel = self.model.layers[0].kernel
            kernel.assign(ops.convert_to_numpy(kernel) * mask)

    kernels = []
    for x in normal(rng, 2, 200, 8) + np.float32([-2, 2])[:, None, None]:
        model.fit(x, x[:, :1], epochs=3, callbacks=[Prune()] * (by == "callback"), verbose=0)
        model.optimizer.update_memory(model, x)
        kernels.append(ops.convert_to_numpy(hidden.kernel).copy())
    assert not kernels[1][mask == 0].any()
    assert np.abs(kernels[1] - kernels[0]).max() > 0.01
    gpm_tf.ProjectionMemory().attach(model)
    with pytest.warns(gpm_tf.ProtectionWarning, match='rule="anchored" keeps'):
        model.optimizer.update_memory(model, x)


def test_padding_that_the_loss_ignores_is_no_background_class(rng):
    model = keras.Sequential([keras.Input((6,), dtype="int32"), L.Embedding(9, 8), L.Dense(9)])
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=0)
    model.compile(optimizer_for("anchored", 0.01), loss)
    words = [rng.integers(first, first + 4, (256, 6)) * (np.arange(6) < 3) for first in (1, 5)]
    learn(model, "anchored", [(x, x) for x in words], epochs=8)
    for x in words:
        assert np.mean(outputs(model, x).argmax(axis=-1)[:, :3] == x[:, :3]) > 0.95


def test_a_trainer_is_told_to_record_its_network(rng):
    class Trainer(keras.Model):
        def __init__(self):
            super().__init__()
            self.network = keras.Sequential([keras.Input((2,)), L.Dense(2)], name="denoiser")

    with pytest.raises(ValueError, match=r"denoiser. Pass that network"):
        gpm_tf.ProjectionMemory(rule="anchored").update(Trainer(), normal(rng, 64, 2))
