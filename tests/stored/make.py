"""Writes one small file of each stored format: `python -m tests.stored.make FOLDER`.

Run it once for each new format version, into a new folder. Older folders are never rewritten:
they stand for the files that users have.
"""

import contextlib
import pathlib
import shutil
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import gpm_tf
from gpm_tf.runner import checkpoints
from tests.conformance import test_stored
from tests.helpers import train
from tests.runner import tiny


def build():
    model = test_stored.build()
    model.compile(gpm_tf.GPMOptimizer(keras.optimizers.SGD(0.1)), "mse")
    model.optimizer.build(model.trainable_variables)
    return model


def write_library_files(folder):
    keras.utils.set_random_seed(0)
    model, first, x = build(), np.array([[1, 2, 3, 4], [4, 4, 1, 0]]), np.array([[5, 1, 2, 2]])
    model.optimizer.memory.rule = gpm_tf.ScaledRule(1000)
    model.optimizer.update_memory(model, first, 0.5)
    model.fit(x, np.ones((1, 2)), epochs=3, verbose=0)
    model.optimizer.update_memory(model, x, 1.0)
    memory = model.optimizer.memory
    model.save(folder / "model.keras")
    model.save_weights(folder / "model.weights.h5")
    tf.train.Checkpoint(model=model).write(str(folder / "checkpoint"))
    memory.save(folder / "memory.gpm")
    gpm_tf.export(model, folder / "export", include_inputs=True)
    bases = {
        layer.name: memory.basis(layer.weights[0]) for layer in model.layers[:2] + model.layers[-1:]
    }
    bases["importance"] = memory.importance(model.layers[-1].kernel)
    np.savez(folder / "expected.npz", x=x, y=model(x), drift=list(memory.drift().values()), **bases)


def trained_on(model):
    """Returns the weights after a few steps, which depend on all that the memory holds."""
    train(model, model.optimizer, np.arange(20).reshape(5, 4) % 9, steps=8)
    return np.concatenate([np.ravel(weight) for weight in model.get_weights()])


def write_anchored(folder):
    keras.utils.set_random_seed(0)
    model = build()
    model.optimizer.memory.rule = gpm_tf.AnchoredRule(strength=30)
    model.optimizer.update_memory(model, np.array([[1, 2, 3, 4], [4, 4, 1, 0]]))
    model.save(folder / "anchored.keras")
    np.save(folder / "anchored.npy", trained_on(model))


def write_rehearsing(folder):
    """Writes a model with stand-ins for two tasks, and where the next task takes its weights."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2, name="out")])
    model.compile(gpm_tf.GPMOptimizer(keras.optimizers.Adam(0.02), rule="anchored"), "mse")
    for task, keep in enumerate([None, 20]):
        x = test_stored.learn_task(model, task)
        model.optimizer.update_memory(model, x, keep=keep)
    model.save(folder / "rehearsing.keras")
    test_stored.learn_task(model, 2)
    np.save(folder / "rehearsing.npy", np.vstack(model.get_weights()))


def write_run(folder):
    """Writes a run that was interrupted in its second task."""

    def write(path, state, original=checkpoints.write):
        original(path, state)
        if path.name == "task-0002-fit-000-epoch-0002.npz":
            raise KeyboardInterrupt

    with mock.patch.object(checkpoints, "write", write), contextlib.suppress(KeyboardInterrupt):
        tiny.run(folder)
    shutil.rmtree(folder / "tensorboard")
    (folder / ".lock").unlink(missing_ok=True)


if __name__ == "__main__":
    target = pathlib.Path(sys.argv[1])
    target.mkdir()
    write_library_files(target)
    write_anchored(target)
    write_rehearsing(target)
    write_run(target / "run")
