"""What the memory says and allows once the old data is gone."""

import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import GPMOptimizer, ProjectionMemory, ProtectionWarning
from tests.helpers import compiled, leak, low_rank, matrix, mlp, normal, projector, train


@pytest.mark.parametrize("threshold", [0.3, 0.6, 0.9])
def test_drift_is_the_true_change_of_each_layers_response(rng, threshold):
    model, x = mlp(), normal(rng, 50, 12)
    optimizer = GPMOptimizer(keras.optimizers.Adam(0.03))
    optimizer.update_memory(model, x, threshold)
    assert set(optimizer.memory.drift().values()) == {0.0}
    inputs = [np.c_[rows, np.ones(50)] for rows in (x, model.layers[0](x))]
    before = [matrix(layer) for layer in model.layers]
    train(model, optimizer, normal(rng, 20, 12))
    true = [
        np.linalg.norm(rows @ (matrix(layer) - old)) / np.linalg.norm(rows @ old)
        for rows, layer, old in zip(inputs, model.layers, before, strict=True)
    ]
    assert min(true) > 1e-3
    np.testing.assert_allclose(list(optimizer.memory.drift().values()), true, rtol=1e-4)


@pytest.mark.parametrize("later", [0.3, 0.9])
def test_another_threshold_afterwards_equals_recording_with_it(rng, later):
    model, x = mlp(), normal(rng, 50, 12)
    optimizer, direct = compiled(model), ProjectionMemory()
    optimizer.update_memory(model, x, 0.6)
    model.fit(x, normal(rng, 50, 3), verbose=0)  # A trace with the first threshold now exists.
    optimizer.memory.set_threshold(later)
    with pytest.warns(ProtectionWarning, match="another memory"):
        direct.update(model, x, later)
    layer = model.layers[0]
    basis = optimizer.memory.basis(layer.kernel)
    np.testing.assert_allclose(projector(basis), projector(direct.basis(layer.kernel)), atol=1e-5)
    before = matrix(layer)
    train(model, optimizer, x)
    assert leak(basis, matrix(layer) - before) < 1e-4


def test_statistics_can_be_turned_off_and_cost_what_the_docs_say(rng):
    model, x, sizes = (
        keras.Sequential([keras.Input((12,)), L.Dense(3)]),
        low_rank(rng, 50, 12, 4),
        [],
    )
    for keep in (True, False):
        optimizer = GPMOptimizer("sgd", ProjectionMemory(keep_statistics=keep))
        optimizer.update_memory(model, x, 1.0)
        sizes.append(optimizer.memory.nbytes)
    assert sizes == [4 * 13 * 5 + 8 * 13**2 + 8 * 13 * 3, 4 * 13 * 5]
    for question in (optimizer.memory.drift, lambda: optimizer.memory.set_threshold(0.5)):
        with pytest.raises(ValueError, match="keep_statistics"):
            question()


def test_a_full_layer_warns_stops_learning_and_can_be_released(rng):
    layer = L.Dense(2, name="forecast")
    model, x = keras.Sequential([keras.Input((3,)), layer]), normal(rng, 40, 3)
    optimizer = compiled(model, keras.optimizers.AdamW())
    with pytest.warns(ProtectionWarning, match=r"saturated.*forecast/kernel \(4 of 4\)"):
        optimizer.update_memory(model, x, 1.0)
    assert "projected (4 of 4)  100% full, saturated" in optimizer.memory.summary()
    before = matrix(layer)
    model.fit(x, normal(rng, 40, 2), verbose=0)
    np.testing.assert_array_equal(matrix(layer), before)
    assert int(optimizer.iterations) == 2
    optimizer.memory.release("forecast")
    model.fit(x, normal(rng, 40, 2), verbose=0)
    assert np.abs(matrix(layer) - before).min() > 0
    assert "released" in optimizer.memory.summary()


def test_the_summary_lists_every_weight(rng):
    inputs = keras.Input((12,))
    features = L.BatchNormalization(name="norm")(L.Dense(8, name="body")(inputs))
    model = keras.Model(inputs, L.Dense(2, name="old")(features))
    optimizer = compiled(model)
    optimizer.update_memory(model, normal(rng, 3, 12), 1.0, exclude=["old"])
    second = keras.Model(inputs, L.Dense(2, name="new")(features))
    compiled(second, memory=optimizer.memory).build(second.trainable_variables)
    rows = {
        line.split()[0]: " ".join(line.split()[1:])
        for line in optimizer.memory.summary().splitlines()
    }
    assert rows["body/kernel"] == rows["body/bias"] == "projected (3 of 13) 23% full"
    assert rows["norm/gamma"] == rows["norm/moving_mean"] == "frozen normalisation"
    assert rows["old/kernel"] == "free excluded"
    assert rows["new/bias"] == "free new since the last update"
    with pytest.raises(ValueError, match="no basis"):
        optimizer.memory.basis(second.layers[-1].kernel)
