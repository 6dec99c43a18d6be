"""Small models, data and an independent NumPy working of the paper, shared by the tests."""

import os
import pathlib
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

from gpm_tf import GPMOptimizer

ROOT = pathlib.Path(__file__).parent.parent


def skip_without_channels_first():
    try:
        keras.layers.Conv1D(1, 1, data_format="channels_first")(np.zeros((1, 2, 2)))
    except tf.errors.UnimplementedError:
        pytest.skip("this Keras has no channels-first convolutions on a CPU")


def low_rank(rng, count, dim, rank):
    return (rng.normal(size=(count, rank)) @ rng.normal(size=(rank, dim)) / rank**0.5).astype("f4")


def normal(rng, *shape):
    return rng.normal(size=shape).astype("f4")


def mlp(dim=12, hidden=16, out=3, **dense):
    return keras.Sequential(
        [
            keras.Input((dim,)),
            keras.layers.Dense(hidden, activation="tanh", **dense),
            keras.layers.Dense(out, **dense),
        ]
    )


def compiled(model, inner=None, memory=None, **options):
    optimizer = GPMOptimizer(inner or keras.optimizers.SGD(0.05), memory=memory)
    model.compile(optimizer=optimizer, loss="mse", **options)
    return optimizer


def train(model, optimizer, x, steps=4):
    """Eager steps towards random targets."""
    for step in range(steps):
        with tf.GradientTape() as tape:
            outputs = keras.tree.flatten(model(x, training=True))
            targets = [
                tf.random.stateless_normal(y.shape, (step, 1), dtype=y.dtype) for y in outputs
            ]
            loss = sum(tf.reduce_mean((y - t) ** 2) for y, t in zip(outputs, targets, strict=True))
        variables = model.trainable_variables
        optimizer.apply_gradients(zip(tape.gradient(loss, variables), variables, strict=True))


def matrix(layer):
    """The layer's kernel as [d, out], with the bias as the last row."""
    kernel = np.array(layer.kernel, "f8").reshape(-1, layer.kernel.shape[-1])
    return kernel if layer.bias is None else np.vstack([kernel, np.array(layer.bias)])


def leak(basis, change):
    assert np.linalg.norm(change) > 1e-4, "the weights did not move"
    return np.linalg.norm(np.array(basis, "f8").T @ change) / np.linalg.norm(change)


def projector(basis):
    basis = np.array(basis, "f8")
    return basis @ basis.T


def paper_rule(basis, rows, threshold):
    """Equations 8 and 9 of the paper, on the representation matrix itself."""
    r = np.asarray(rows, "f8").T
    u, s, _ = np.linalg.svd(r - basis @ (basis.T @ r), full_matrices=False)
    energy, k = np.sum((basis.T @ r) ** 2), 0
    while energy < threshold * np.sum(r**2):
        energy += s[k] ** 2
        k += 1
    return np.hstack([basis, u[:, :k]])


def python(*args, cwd=ROOT, env=None, check=True):
    """Runs Python in a new process."""
    done = subprocess.run(
        [sys.executable, *map(str, args)],
        cwd=cwd,
        env={**os.environ, "PYTHONPATH": str(ROOT), **(env or {})},
        capture_output=True,
        text=True,
        timeout=600,
        check=False,
    )
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done
