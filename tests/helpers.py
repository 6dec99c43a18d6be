"""Small models, data and an independent NumPy working of the paper, shared by the tests."""

import functools
import os
import pathlib
import subprocess
import sys
import warnings

import keras
import numpy as np
import pytest
from keras import ops

from gpm_tf import GPMOptimizer

BACKEND = keras.config.backend()
ROOT = pathlib.Path(__file__).parent.parent


def skip_without_channels_first():
    try:
        keras.layers.Conv1D(1, 1, data_format="channels_first")(np.zeros((1, 2, 2)))
    except Exception:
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


def outputs(model, x):
    """The model's outputs in NumPy; several are flattened into one array."""
    found = [ops.convert_to_numpy(y) for y in keras.tree.flatten(model(x))]
    return np.concatenate(list(map(np.ravel, found))) if found[1:] else found[0]


def loss_of(found, step):
    total = 0
    for y in keras.tree.flatten(found):
        if BACKEND == "tensorflow":  # The stored expectations were trained towards these.
            import tensorflow as tf

            target = tf.random.stateless_normal(y.shape, (step, 1), dtype=y.dtype)
        else:
            target = ops.cast(np.random.default_rng(0).normal(size=y.shape), y.dtype)
        total = total + ops.mean((y - target) ** 2)
    return total


def stateless_step(model, optimizer):
    """A step under JAX, as Keras' guide to custom loops writes it."""
    import jax

    def loss(trainable, fixed, x):
        found, fixed = model.stateless_call(trainable, fixed, x, training=True)
        return loss_of(found, 0), fixed

    @jax.jit
    def step(state, x):
        gradients, fixed = jax.grad(loss, has_aux=True)(*state[:2], x)
        trainable, own = optimizer.stateless_apply(state[2], gradients, state[0])
        return trainable, fixed, own

    optimizer.build(model.trainable_variables) if not optimizer.built else None
    return step


def groups_of(model, optimizer):
    return model.trainable_variables, model.non_trainable_variables, optimizer.variables


def train(model, optimizer, x, steps=4):
    """A custom loop towards random targets."""
    if BACKEND == "jax":
        step, groups = stateless_step(model, optimizer), groups_of(model, optimizer)
        state = tuple([variable.value for variable in group] for group in groups)
        for _ in range(steps):
            state = step(state, x)
        for variable, value in zip(*map(keras.tree.flatten, (groups, state)), strict=True):
            variable.assign(value)
        return
    for step in range(steps):
        variables = model.trainable_variables
        if BACKEND == "torch":
            model.zero_grad()
            loss_of(model(x, training=True), step).backward()
            gradients = [variable.value.grad for variable in variables]
        else:
            import tensorflow as tf

            with tf.GradientTape() as tape:
                loss = loss_of(model(x, training=True), step)
            gradients = tape.gradient(loss, variables)
        optimizer.apply_gradients(zip(gradients, variables, strict=True))


def matrix(layer):
    """The layer's kernel as [d, out], with the bias as the last row."""
    kernel = ops.convert_to_numpy(layer.kernel).astype("f8").reshape(-1, layer.kernel.shape[-1])
    return kernel if layer.bias is None else np.vstack([kernel, np.array(layer.bias)])


def leak(basis, change):
    assert np.linalg.norm(change) > 1e-4, "the weights did not move"
    return np.linalg.norm(ops.convert_to_numpy(basis).astype("f8").T @ change) / np.linalg.norm(
        change
    )


def projector(basis):
    basis = ops.convert_to_numpy(basis).astype("f8")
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


def pull_alone(test):
    """Marks a test whose tasks have too few examples to be rehearsed.

    A mark of pytest's would not do, as a module's filter overrides that of a test.
    """

    @functools.wraps(test)
    def run(*args, **kwargs):
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "No inputs of this task are|Task .* is not rehearsed")
            test(*args, **kwargs)

    return run


def spikes(rng, count, channels, width=4):
    """Sparse events in the channel of each series' class, whose features no Gaussian has."""
    y = rng.permutation(np.resize(channels, count))
    events = 4 * (rng.random((count, 64, 1)) < 0.1) * rng.choice([-1, 1], (count, 64, 1))
    noise = normal(rng, count, 64, width) / 10
    return (events * np.eye(width)[y][:, None] + noise).astype("f4"), y
