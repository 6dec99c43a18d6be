"""A run that takes a second, with every source of state: dropout, batch norm, Adam, a plateau."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

from gpm_tf import architectures, benchmarks, methods, runner, training


class Blobs(benchmarks.Benchmark):
    name = "blobs"

    def __init__(self, tasks=3, seed=0, shared=False):
        super().__init__(seed=seed, tasks=tasks)
        self.shared = shared

    def specs(self):
        heads = ["shared" if self.shared else f"task_{i}" for i in range(self.tasks)]
        return [
            benchmarks.TaskSpec(i, f"blobs {i}", head, 3, (20,)) for i, head in enumerate(heads)
        ]

    def prepare(self):
        pass

    def examples(self, index, count):
        centres = np.random.RandomState([self.seed, index]).normal(size=(3, 20))
        y = np.arange(count) % 3
        x = centres[y] + np.random.RandomState([index, count]).normal(size=(count, 20))
        return benchmarks.ArrayExamples(x.astype("f4"), y)

    def load(self, index):
        # 65 examples leave a last batch of one, and so a replica with nothing to do.
        return benchmarks.Task(
            self.specs()[index], self.examples(index, 65), self.examples(index, 11)
        )

    def test_set(self, index):
        return self.examples(index, 60)


@contextlib.contextmanager
def eagerly(on=True):
    """A few steps take less time than tracing one."""
    tf.config.run_functions_eagerly(on)
    try:
        yield
    finally:
        tf.config.run_functions_eagerly(False)


def body(shape):
    layers = keras.layers
    block = [layers.Dense(16, name="dense"), layers.BatchNormalization(), layers.ReLU()]
    return keras.Sequential([keras.Input(shape), *block, layers.Dropout(0.3)], name="block")


def run(
    folder,
    tasks=3,
    method=None,
    shared=False,
    architecture=None,
    options=None,
    export=False,
    **trainer,
):
    trainer = {
        "epochs": 4,
        "batch_size": 16,
        "learning_rate": 0.05,
        "optimizer": keras.optimizers.Adam,
        "schedule": training.Plateau(patience=1),
        **trainer,
    }
    method = method or methods.GPM(threshold=0.5, examples=40)
    if not export:  # It takes longer than the training.
        method.export = lambda path: None
    results = runner.run(
        Blobs(tasks, shared=shared),
        architecture or architectures.Backbone(body),
        method,
        training.Trainer(**trainer),
        folder,
        progress=False,
        **(options or {}),
    )
    return results, method


def weights(method):
    """Everything that was learned: weights, statistics and bases."""
    arrays = keras.tree.flatten(method.get_state()["network"])
    return [*arrays, *(basis.numpy()[0] @ basis.numpy()[0].T for basis in method.memory.variables)]
