"""Protection holds in `fit`, and through whatever is done to the model later."""

import keras
import numpy as np
import pytest
from keras import layers as L

from gpm_tf import AnchoredRule, GPMOptimizer, ProjectionMemory, UpdateMemory
from gpm_tf.core.backend import backend
from tests.helpers import (
    BACKEND,
    compiled,
    groups_of,
    leak,
    matrix,
    mlp,
    normal,
    outputs,
    projector,
    stateless_step,
    train,
)

pytestmark = pytest.mark.filterwarnings("ignore:The memory is saturated")


def with_norm():
    return keras.Sequential(
        [keras.Input((12,)), L.Dense(16), L.BatchNormalization(momentum=0.5), L.Dense(3)]
    )


def test_a_snapshot_is_not_changed_by_a_later_assignment():
    variable = keras.Variable(np.zeros(3, "f4"))
    snapshot = backend.snapshot(variable)
    variable.assign_add(np.ones(3, "f4"))
    assert not backend.to_numpy(snapshot).any()


@pytest.mark.parametrize("rule", ["gpm", AnchoredRule(1e7)], ids=["gpm", "anchored"])
def test_a_step_that_was_traced_before_an_update_sees_it(rng, rule):
    """The anchored memory keeps its shapes from task to task, so only its values tell."""
    model, kept, norm = with_norm(), [], None
    options = {"jit_compile": BACKEND != "torch"}
    model.compile(GPMOptimizer(keras.optimizers.AdamW(0.02), rule=rule), "mse", **options)
    for _ in range(3):
        x = normal(rng, 4, 12)
        before = outputs(model, x)
        model.fit(x, normal(rng, 4, 3), batch_size=2, epochs=2, verbose=0)
        assert np.abs(outputs(model, x) - before).max() > 0.02
        for old, y in kept:
            np.testing.assert_allclose(outputs(model, old), y, atol=2e-5 if rule == "gpm" else 5e-3)
        norm = norm or model.layers[1].get_weights()[2:]
        np.testing.assert_array_equal(model.layers[1].get_weights()[2:], norm)
        model.optimizer.update_memory(model, x[:2], 1.0)
        kept.append((x[:2], outputs(model, x[:2])))


@pytest.mark.skipif(BACKEND != "jax", reason="the other backends' steps read the variables")
def test_values_that_were_read_before_an_update_are_refused(rng):
    model, x, optimizer = mlp(), normal(rng, 4, 12), GPMOptimizer("sgd", rule="anchored")
    optimizer.update_memory(model, x, outputs="regression")
    step = stateless_step(model, optimizer)
    state = tuple([v.value for v in group] for group in groups_of(model, optimizer))
    state = step(state, x)
    optimizer.update_memory(model, -x, outputs="regression")
    with pytest.raises(ValueError, match="read those again"):
        step(state, x)


def test_the_pull_reads_weights_that_do_not_train_as_they_are_now(rng):
    """A step under JAX is not given them, and would keep the values that it was traced with."""
    model, x = mlp(lora_rank=2), normal(rng, 8, 12)
    model.compile(GPMOptimizer(keras.optimizers.SGD(0.01), rule=AnchoredRule(1e6, 2)), "mse")
    model.optimizer.update_memory(model, x[:1], 1.0)
    kept, y = outputs(model, x[:1]), normal(rng, 8, 3)
    model.fit(x, y, batch_size=2, verbose=0)
    kernel = next(weight for weight in model.layers[1].weights if weight.name == "kernel")
    kernel.assign_add(0.1 * normal(rng, 16, 3))
    assert np.abs(outputs(model, x[:1]) - kept).max() > 0.1
    model.fit(x, y, batch_size=2, epochs=2, verbose=0)
    np.testing.assert_allclose(outputs(model, x[:1]), kept, atol=0.01)


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_an_output_that_is_sure_is_anchored_by_its_logits(rng, activation):
    x, found = 100 * normal(rng, 16, 6), []
    for own, kind in (activation, None), (None, activation == "sigmoid" and "sigmoid_logits"):
        keras.utils.set_random_seed(0)
        model, memory = (
            keras.Sequential([keras.Input((6,)), L.Dense(3, own)]),
            ProjectionMemory(rule="anchored"),
        )
        memory.update(model, x, outputs=None if own else kind or "logits")
        (bound,) = memory.live.layers.values()
        found.append(bound.memory.matrices["kernel"].curvature.outputs.values)
    np.testing.assert_allclose(*found, rtol=1e-3, atol=1e-3 * found[1].max())


def test_the_memory_can_be_read_and_its_bases_are_variables_that_do_not_train(rng):
    model, memory = mlp(), ProjectionMemory(rule="sgp")
    memory.update(model, normal(rng, 3, 12), 1.0)
    kernel = model.layers[0].kernel
    assert tuple(memory.basis(kernel).shape) == (13, 3) and len(memory.importance(kernel)) == 3
    assert [variable.trainable for variable in memory.variables] == [False, False]
    assert set(memory.drift().values()) == {0} and "projected (3 of 13)" in memory.summary()
    assert len(memory.plot().axes) == 3 and memory.set_threshold(0.3).matrices[0].rank == 1


@pytest.mark.skipif(BACKEND != "torch", reason="needs PyTorch")
def test_a_data_loader_is_recorded_whole(rng):
    from torch import tensor
    from torch.utils.data import DataLoader, TensorDataset

    data = DataLoader(TensorDataset(tensor(normal(rng, 5, 12)), tensor(np.zeros(5))), batch_size=2)
    report = ProjectionMemory().update(mlp(), data, 1.0)
    assert (report.examples, report.matrices[0].rank) == (5, 5)


def test_protection_outlasts_changes_to_trainable_and_recompiles(rng):
    model, old = with_norm(), normal(rng, 4, 12)
    model.layers[0].trainable = model.layers[1].trainable = False
    optimizer = compiled(model)
    optimizer.update_memory(model, old, 1.0)
    kept, before = outputs(model, old), matrix(model.layers[0])
    model.layers[0].trainable = model.layers[1].trainable = True
    compiled(model, keras.optimizers.AdamW(0.05), optimizer.memory)
    model.fit(normal(rng, 16, 12), normal(rng, 16, 3), epochs=2, verbose=0)
    np.testing.assert_allclose(outputs(model, old), kept, atol=2e-5)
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
    kept, before = outputs(model, old), matrix(model.layers[0])
    train(model, optimizer, normal(rng, 16, 12))
    np.testing.assert_allclose(outputs(model, old), kept, atol=1e-5)
    assert np.array_equal(matrix(model.layers[0]), before) == (fixed == "kernel")


@pytest.mark.parametrize("inner", ["sgd", "adam"])
def test_lora_enabled_after_the_update_is_protected_and_learns(rng, inner):
    inputs = keras.Input((2,), dtype="int32")
    layers = [L.Embedding(20, 8), L.Dense(8)]
    model = keras.Model(inputs, layers[1](layers[0](inputs)))
    first, old, new = compiled(model), np.array([[1, 2], [3, 1]]), rng.integers(0, 20, (32, 2))
    first.update_memory(model, old, 1.0)
    before = outputs(model, old), outputs(model, new)
    for layer in layers:
        layer.enable_lora(2)
    compiled(model, keras.optimizers.get(inner), first.memory).learning_rate = 0.1
    model.fit(new, normal(rng, 32, 2, 8) + 3, epochs=3, verbose=0)
    np.testing.assert_allclose(outputs(model, old), before[0], atol=1e-5)
    assert not np.allclose(outputs(model, new), before[1], atol=1e-3)
    assert first.memory.summary().count("projected") == 7


def test_a_memory_from_another_model_is_refused(rng):
    model, other, x = mlp(), mlp(), normal(rng, 4, 12)
    optimizer = compiled(model)
    optimizer.update_memory(model, x)
    compiled(other, memory=optimizer.memory)
    for _ in range(2):
        with pytest.raises(ValueError, match="another model"):
            other.fit(x, normal(rng, 4, 3), verbose=0)


@pytest.mark.parametrize(
    ("options", "shortcut"),
    [
        ({}, True),
        ({"use_bias": False}, True),
        ({"bias_regularizer": "l2"}, True),
        ({"kernel_regularizer": "l2"}, False),
    ],
)
def test_projecting_inputs_gives_the_same_weights_or_steps_aside(
    rng, monkeypatch, options, shortcut
):
    old, x, y, results = normal(rng, 5, 150), normal(rng, 8, 150), normal(rng, 8, 40), []
    found, original = [], backend.factors

    def watched(layer, kernel):
        factors = original(layer, kernel)
        return lambda gradient: found.append(factors(gradient)) or found[-1]

    for factors in lambda *_: lambda gradient: None, watched:
        monkeypatch.setattr(backend, "factors", factors)
        keras.utils.set_random_seed(1)
        model = mlp(150, 48, 40, **options)
        compiled(model, keras.optimizers.SGD(0.5)).update_memory(model, old, 1.0)
        model.fit(x, y, epochs=3, shuffle=False, verbose=0)
        results.append(model.get_weights())
    assert {factors is not None for factors in found[-2:]} == {shortcut}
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
        hidden = np.c_[outputs(model.layers[0], x), np.ones(3)]
        inside = hidden @ projector(optimizer.memory.basis(model.layers[1].kernel))
        np.testing.assert_allclose(inside, hidden, atol=1e-5)


@pytest.mark.parametrize(("inner", "threshold"), [("sgd", 0.9), (GPMOptimizer, 2.0)])
def test_the_callback_refuses_before_any_training(rng, inner, threshold):
    model, x = mlp(), normal(rng, 3, 12)
    model.compile(inner if inner == "sgd" else inner("sgd"), "mse")
    with pytest.raises(ValueError, match=r"GPMOptimizer|threshold"):
        model.fit(x, normal(rng, 3, 3), callbacks=[UpdateMemory(x, threshold)], verbose=0)
    assert int(model.optimizer.iterations) == 0


def test_a_wide_layer_is_recorded_again_after_protected_steps(rng):
    """Its steps watch its inputs, which must not look like another use of its weights."""
    model = keras.Sequential([keras.Input((16,)), keras.layers.Dense(32, name="wide")])
    model.compile(GPMOptimizer("sgd"), "mse")
    for x in np.eye(16, dtype="float32").reshape(4, 4, 16)[:2]:
        model.fit(x, rng.normal(size=(4, 32)), verbose=0)
        model.optimizer.update_memory(model, x, 1.0)
    assert model.optimizer.memory.ranks() == {"wide/kernel": 8}


def test_the_last_pull_of_each_fit_goes_to_the_latest_anchor(rng):
    model, x = mlp(), normal(rng, 60, 12)
    rule = AnchoredRule(1e6, interval=50, rehearse=False)
    model.compile(GPMOptimizer(keras.optimizers.SGD(0.01), rule=rule), "mse")
    for _ in range(3):
        model.layers[0].kernel.assign_add(normal(rng, *model.layers[0].kernel.shape) / 4)
        model.optimizer.update_memory(model, x, 1.0)
        before = outputs(model, x)
        model.fit(x, before + 3, batch_size=3, verbose=0)  # Its last two steps wait for a pull.
        np.testing.assert_allclose(outputs(model, x), before, atol=2e-3)
