"""Protection holds under every Keras optimizer and each of their options."""

import inspect

import keras
import numpy as np
import pytest
from keras import optimizers as O

from gpm_tf import AnchoredRule, GPMOptimizer
from tests.helpers import compiled, leak, low_rank, matrix, mlp, normal, outputs, train

PLAIN = [
    name
    for name, kind in vars(O).items()
    if inspect.isclass(kind)
    and issubclass(kind, O.Optimizer)
    and name not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]
OPTIONS = [
    {"momentum": 0.9},
    {"momentum": 0.9, "nesterov": True},
    {"weight_decay": 0.5},
    {"clipnorm": 0.05},
    {"clipvalue": 0.01},
    {"global_clipnorm": 0.05},
    {"use_ema": True, "ema_momentum": 0.8},
    {"use_ema": True, "momentum": 0.9, "ema_overwrite_frequency": 2},
    {"gradient_accumulation_steps": 3},
    {"loss_scale_factor": 0.5},
]


def two_tasks(rng, inner, model=None):
    """Leaves the first task's momentum in place, and checks the second task's steps."""
    model, optimizer = model or mlp(), GPMOptimizer(inner)
    old = low_rank(rng, 4, 12, 3)
    train(model, optimizer, old)
    optimizer.update_memory(model, old, 1.0)
    kept, before = outputs(model, old), [matrix(layer) for layer in model.layers]
    train(model, optimizer, normal(rng, 16, 12), steps=6)
    optimizer.finalize_variable_values(model.trainable_variables)
    for layer, start in zip(model.layers, before, strict=True):
        assert leak(optimizer.memory.basis(layer.kernel), matrix(layer) - start) < 1e-4
    np.testing.assert_allclose(outputs(model, old), kept, atol=1e-5)
    assert int(optimizer.iterations) == int(inner.iterations) > 0


@pytest.mark.parametrize("name", PLAIN)
def test_every_optimizer(rng, name):
    two_tasks(rng, getattr(O, name)(5.0 if name == "Adadelta" else 0.03))


@pytest.mark.parametrize("options", OPTIONS, ids=str)
def test_every_option(rng, options):
    two_tasks(rng, O.SGD(0.2, **options))


@pytest.mark.parametrize(
    "make",
    [lambda n=n: getattr(O, n)(0.03) for n in ("Adam", "Adafactor", "Lion", "RMSprop")]
    + [lambda o=o: O.SGD(0.2, **o) for o in OPTIONS[1:3] + OPTIONS[5:]],
    ids=["Adam", "Adafactor", "Lion", "RMSprop", *map(str, OPTIONS[1:3] + OPTIONS[5:])],
)
def test_every_kind_of_optimizer_is_pulled_back_and_still_learns(rng, make):
    old, new = low_rank(rng, 4, 12, 3), normal(rng, 16, 12)
    model, optimizer = mlp(), GPMOptimizer(make(), rule=AnchoredRule(1e5))
    optimizer.update_memory(model, old, 1.0, outputs="regression")
    before = outputs(model, old), outputs(model, new)
    train(model, optimizer, new, steps=3)
    optimizer.finalize_variable_values(model.trainable_variables)
    kept = np.linalg.norm(outputs(model, old) - before[0])
    assert kept < 0.02 * np.linalg.norm(outputs(model, new) - before[1])


@pytest.mark.skipif(not hasattr(O, "MultiOptimizer"), reason="not in this version of Keras")
def test_a_multi_optimizer_with_frozen_weights(rng):
    model = keras.Sequential(
        [keras.Input((12,)), keras.layers.Dense(8), keras.layers.LayerNormalization()]
    )
    adam, sgd = O.AdamW(0.03, use_ema=True), O.SGD(0.1, weight_decay=0.5)
    optimizer = compiled(model, O.MultiOptimizer(lambda v: adam if v.name == "kernel" else sgd))
    old = normal(rng, 3, 12)
    optimizer.update_memory(model, old, 1.0)
    kept, before = outputs(model, old), matrix(model.layers[0])
    model.fit(normal(rng, 16, 12), normal(rng, 16, 8), batch_size=4, verbose=0)
    assert leak(optimizer.memory.basis(model.weights[0]), matrix(model.layers[0]) - before) < 1e-4
    np.testing.assert_allclose(outputs(model, old), kept, atol=1e-5)


@pytest.mark.parametrize("make", [O.SGD, lambda: O.AdamW(0.01, clipnorm=0.1, use_ema=True)])
def test_with_an_empty_memory_it_is_the_inner_optimizer(rng, make):
    x, y, results = normal(rng, 32, 12), normal(rng, 32, 3), []
    for optimizer in (make(), GPMOptimizer(make())):
        keras.utils.set_random_seed(1)
        model = mlp()
        model.compile(optimizer, "mse")
        model.fit(x, y, batch_size=8, epochs=2, shuffle=False, verbose=0)
        results.append(model.get_weights())
    for plain, wrapped in zip(*results, strict=True):
        np.testing.assert_array_equal(plain, wrapped)


def test_adam_reaches_the_constrained_optimum(rng):
    layer = keras.layers.Dense(2, use_bias=False)
    model = keras.Sequential([keras.Input((8,)), layer])
    optimizer = compiled(model, O.Adam(O.schedules.CosineDecay(0.1, 400)), steps_per_execution=400)
    x, y = normal(rng, 64, 8) * np.arange(1, 9, dtype="f4"), normal(rng, 64, 2)
    optimizer.update_memory(model, normal(rng, 3, 8), 1.0)
    free = np.linalg.svd(keras.ops.convert_to_numpy(optimizer.memory.basis(layer.kernel))).U[:, 3:]
    best = matrix(layer) + free @ np.linalg.lstsq(x @ free, y - x @ matrix(layer))[0]
    model.fit(np.tile(x, (400, 1)), np.tile(y, (400, 1)), batch_size=64, shuffle=False, verbose=0)
    np.testing.assert_allclose(matrix(layer), best, atol=2e-3)


def test_swapped_in_averages_are_protected_too(rng):
    model, old = mlp(), normal(rng, 3, 12)
    optimizer = compiled(model, O.AdamW(0.05, use_ema=True, ema_momentum=0.9))
    model.fit(old, normal(rng, 3, 3), epochs=3, verbose=0)
    optimizer.update_memory(model, old, 1.0)
    data, swap = (normal(rng, 16, 12), normal(rng, 16, 3)), keras.callbacks.SwapEMAWeights()
    history = model.fit(
        *data, validation_data=(old, outputs(model, old)), epochs=2, callbacks=[swap], verbose=0
    )
    assert max(history.history["val_loss"]) < 1e-10


def test_mixed_precision_keeps_protection_and_skips_an_overflow(rng):
    keras.config.set_dtype_policy("mixed_float16")
    model = mlp()
    optimizer = compiled(model, O.Adam(0.02))
    assert isinstance(model.optimizer, O.LossScaleOptimizer)
    optimizer.update_memory(model, normal(rng, 3, 12), 1.0)
    layer, x = model.layers[0], normal(rng, 64, 12)
    before = matrix(layer)
    model.fit(x, normal(rng, 64, 3), batch_size=8, verbose=0)
    assert leak(optimizer.memory.basis(layer.kernel), matrix(layer) - before) < 1e-4
    before = matrix(layer)
    model.train_on_batch(x[:8], np.full((8, 3), 1e4))
    np.testing.assert_array_equal(matrix(layer), before)


def test_settings_reach_the_inner_optimizer(rng):
    model, inner = mlp(), O.AdamW(0.1)
    optimizer = compiled(model, inner)
    optimizer.weight_decay = 0.3
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    plateau = keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=1, min_delta=1e9)
    model.fit(normal(rng, 4, 12), normal(rng, 4, 3), epochs=3, callbacks=[plateau], verbose=0)
    assert float(inner.learning_rate) == float(optimizer.learning_rate) < 0.051
    assert inner.weight_decay == 0.3 and not inner._use_weight_decay(model.layers[0].bias)
    optimizer.set_weights([np.zeros(v.shape) for v in optimizer.variables])
    assert int(inner.iterations) == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: [O.LossScaleOptimizer(O.SGD())], "outside"),
        (lambda: [GPMOptimizer("sgd")], "already"),
        (lambda: [O.SGD], "must be a Keras optimizer"),
        (lambda: ["sgd", "memory.gpm"], "ProjectionMemory.load"),
    ],
)
def test_unsafe_or_wrong_arguments_are_refused(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        GPMOptimizer(*arguments())
