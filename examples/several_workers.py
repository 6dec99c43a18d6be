"""Two tasks on several workers. Keras' own `fit` fails there, so this is a custom loop.

TF_CONFIG='{"cluster": ..., "task": ...}' python examples/several_workers.py OUTPUT_DIR
"""

from __future__ import annotations

import pathlib
import sys

import keras
import numpy as np
import tensorflow as tf

from gpm_tf import GPMOptimizer

BATCH = 32  # Over all workers together.


def task(number: int) -> tf.data.Dataset:
    """Made-up data. Every worker makes the same, and the strategy gives each its shard."""
    rng = np.random.default_rng(number)
    x = (rng.normal(size=(640, 4)) @ rng.normal(size=(4, 20))).astype("float32") / 2
    return tf.data.Dataset.from_tensor_slices((x, np.sin(x[:, :1]))).batch(BATCH)


def main(strategy: tf.distribute.Strategy, folder: pathlib.Path | None) -> keras.Model:
    keras.utils.set_random_seed(0)
    with strategy.scope():
        hidden = keras.layers.Dense(32, activation="tanh")
        model = keras.Sequential([keras.Input((20,)), hidden, keras.layers.Dense(1)])
        optimizer = GPMOptimizer(keras.optimizers.SGD(0.05, momentum=0.9))
        optimizer.build(model.trainable_variables)

    def replica_step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(tf.square(model(x, training=True) - y)) / BATCH
        optimizer.apply(tape.gradient(loss, model.trainable_variables))

    step = tf.function(lambda batch: strategy.run(replica_step, batch))
    for number in range(2):
        shard = strategy.experimental_distribute_dataset(task(number))
        for batch in shard:
            step(batch)
        print(optimizer.update_memory(model, shard, threshold=0.9))  # Every worker calls this.
    if folder is not None:
        optimizer.memory.save(folder / "memory.gpm")
        model.save_weights(folder / "model.weights.h5")
    return model


if __name__ == "__main__":
    workers = tf.distribute.MultiWorkerMirroredStrategy()
    main(workers, pathlib.Path(sys.argv[1]) if workers.extended.should_checkpoint else None)
