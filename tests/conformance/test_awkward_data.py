"""Data and layers that are easy to get wrong: lengths, states, gaps and single columns."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

import gpm_tf
from gpm_tf import GPMOptimizer, ProtectionWarning
from tests.conformance.test_rehearsal import anchored, term_after
from tests.helpers import BACKEND, low_rank, normal, outputs, train

pytestmark = pytest.mark.filterwarnings("error::gpm_tf.ProtectionWarning")


def test_series_are_rehearsed_at_full_length_in_whatever_order_they_come(rng):
    """Only steps after the eighth have the second feature, so only they feel its weight."""
    short, long = normal(rng, 128, 8, 2) * [1, 0], normal(rng, 128, 20, 2)
    long[:, :8, 1] = 0
    terms = []
    for tasks in [[long, short]], [[short, long]], [[short], [long]]:
        model = keras.Sequential([keras.Input((None, 2)), L.Dense(1)])
        optimizer = anchored(model)
        for batches in tasks:
            optimizer.update_memory(model, batches)
        terms.append(term_after(model, np.array([[0], [1]], "f4"), normal(rng, 512, 4, 2)))
    assert terms == pytest.approx([0.3] * 3, rel=0.25)  # Half of the series, 12 of 20 steps.


def test_a_stateful_layer_is_held_over_the_whole_series(rng):
    lstm = L.LSTM(12, stateful=True)
    model = keras.Sequential([keras.Input((1, 6), batch_size=1), lstm, L.Dense(1)])
    model.compile(GPMOptimizer(keras.optimizers.Adam(0.05)), "mse")
    old, new = low_rank(rng, 6, 6, 2)[:, None], normal(rng, 8, 1, 6)

    def answers(x):
        lstm.reset_state()
        found = np.concatenate([outputs(model, step[None]) for step in x])
        lstm.reset_state()
        return found

    before = answers(old), answers(new)
    model.optimizer.update_memory(model, old, threshold=1.0)
    model.fit(new, normal(rng, 8, 1), batch_size=1, shuffle=False, verbose=0)
    np.testing.assert_allclose(answers(old), before[0], atol=1e-4)
    assert np.abs(answers(new) - before[1]).max() > 0.01


@pytest.mark.parametrize("count", [50, 255])
def test_one_input_column_is_rehearsed(rng, count):
    model, x = keras.Sequential([keras.Input((1,)), L.Dense(1)]), normal(rng, count, 1) + 3
    anchored(model).update_memory(model, x)
    assert term_after(model, np.ones((1, 1), "f4"), np.tile(x, (5, 1))) == pytest.approx(
        10, rel=0.2
    )


@pytest.mark.parametrize("missing", [1, 100])
def test_gaps_that_the_model_fills_are_rehearsed_as_often_as_they_come(rng, tmp_path, missing):
    x = normal(rng, 400, 3)
    x[:missing, 0] = np.nan
    inputs = keras.Input((3,))
    model = keras.Model(inputs, Filled()(inputs))
    anchored(model).update_memory(model, x)
    model.optimizer.memory.save(tmp_path / "m.gpm")
    gpm_tf.ProjectionMemory.load(tmp_path / "m.gpm", model).attach(model)
    anchored(model)
    term = term_after(model, np.array([[1], [0], [0]], "f4"), normal(rng, 2000, 3))
    assert term == pytest.approx(np.mean(np.nan_to_num(x[:, 0], nan=3) ** 2), rel=0.25)


class Filled(keras.Layer):
    def build(self, shape):
        self.dense = L.Dense(1)
        self.dense.build(shape)

    def call(self, x):
        return self.dense(ops.where(ops.isnan(x), 3.0, x))


@pytest.mark.parametrize("kind", [L.LSTM, L.GRU])
def test_a_layer_that_cudnn_would_run_is_recorded_without_it(rng, monkeypatch, kind):
    """Emulates a GPU, on which Keras' fused path skips the hooks and allows one backward pass."""
    layer = L.Bidirectional(kind(3))
    model = keras.Sequential([keras.Input((2, 8)), layer])
    call, fused = L.Bidirectional.call, []

    def on_gpu(self, sequences, initial_state=None, mask=None, training=None):
        fused.extend(one.use_cudnn for one in (self.forward_layer, self.backward_layer))
        return call(self, sequences, initial_state, mask, training)

    monkeypatch.setattr(L.Bidirectional, "call", on_gpu)
    report = GPMOptimizer("sgd").update_memory(model, normal(rng, 1, 2, 8), threshold=1.0)
    assert fused and not any(fused) and len(report.ranks) == 4
    assert layer.forward_layer.use_cudnn == layer.backward_layer.use_cudnn == "auto"


def test_a_model_with_optimizers_of_its_own_is_not_blamed_for_the_compiled_one(rng):
    class Own(keras.Sequential):
        def train_step(self, *arguments):
            return ({}, arguments[0]) if BACKEND == "jax" else {}

    model, x = Own([keras.Input((6,)), L.Dense(2)]), low_rank(rng, 64, 6, 2)
    (optimizer := GPMOptimizer("sgd")).update_memory(model, x)
    model.compile(run_eagerly=True)
    model.fit(x, verbose=0)
    train(model, optimizer, x, steps=1)
    with pytest.warns(ProtectionWarning, match="A plain SGD"):
        train(model, keras.optimizers.SGD(), x, steps=1)
