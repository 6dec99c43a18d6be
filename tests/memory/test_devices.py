"""What a GPU changes, emulated by a second logical CPU and by rounding."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from gpm_tf import AnchoredRule, ProjectionMemory
from gpm_tf.core.backend import backend
from tests.helpers import compiled, leak, low_rank, matrix, mlp, normal


@pytest.mark.parametrize("rule", ["gpm", AnchoredRule(1e6)], ids=["gpm", "anchored"])
def test_the_memory_lives_beside_its_weights_so_that_xla_can_read_it(rng, rule):
    old = normal(rng, 3, 12)
    with tf.device("CPU:1"):
        model, memory = mlp(), ProjectionMemory(rule=rule)
        compiled(model, memory=memory, jit_compile=True).build(model.trainable_variables)
    memory.update(model, old, 1.0)
    assert {variable.device[-5:] for variable in memory.variables} == {"CPU:1"}
    before = model(old)
    with tf.device("CPU:1"):
        model.train_on_batch(normal(rng, 8, 12), normal(rng, 8, 3))
    np.testing.assert_allclose(model(old), before, atol=1e-4)


def rounded(x):
    """Keeps 10 bits of a float32, as TF32 does, and lets the gradient through."""
    if x.dtype != tf.float32 or not tf.config.experimental.tensor_float_32_execution_enabled():
        return x
    bits = tf.bitwise.bitwise_and(tf.bitcast(tf.stop_gradient(x), tf.int32) + 0x1000, ~0x1FFF)
    return x + tf.stop_gradient(tf.bitcast(bits, tf.float32) - x)


def test_tf32_products_neither_raise_a_rank_nor_leak(rng, monkeypatch):
    matmul = tf.matmul
    monkeypatch.setattr(backend, "rounds", lambda: True)
    monkeypatch.setattr(tf, "matmul", lambda a, b, *r, **k: matmul(rounded(a), rounded(b), *r, **k))
    dense = keras.layers.Dense(64, use_bias=False)
    model = keras.Sequential([keras.Input((40,)), keras.layers.Lambda(rounded), dense])
    optimizer = compiled(model, keras.optimizers.SGD(5.0))
    assert optimizer.update_memory(model, low_rank(rng, 99, 40, 5), 1.0).matrices[0].rank == 5
    before = matrix(dense)
    model.train_on_batch(normal(rng, 8, 40), normal(rng, 8, 64))
    assert leak(optimizer.memory.basis(dense.kernel), matrix(dense) - before) < 2e-6


def test_a_projection_is_exact_where_products_have_eight_bits(rng, monkeypatch):
    """Emulates a TPU, which multiplies float32 as bfloat16."""
    matmul, a, b = tf.matmul, normal(rng, 50, 20), normal(rng, 50, 7)

    def coarse(*arguments):
        assert arguments[0].dtype == tf.float32
        short = (tf.cast(tf.cast(one, tf.bfloat16), tf.float32) for one in arguments[:2])
        return matmul(*short, *arguments[2:])

    monkeypatch.setattr(tf.config, "list_logical_devices", lambda kind: [kind] * (kind == "TPU"))
    monkeypatch.setattr(tf, "matmul", coarse)
    found = backend.matmul(tf.constant(a), tf.constant(b), ta=True)
    np.testing.assert_allclose(found, a.T.astype("f8") @ b, atol=1e-5)
