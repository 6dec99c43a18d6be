"""A regression model in a custom training loop learns a second range of inputs.

python examples/regression_loop.py
"""

from __future__ import annotations

import keras
import numpy as np
import tensorflow as tf

from gpm_tf import GPMOptimizer


def season(number: int) -> tuple[np.ndarray, np.ndarray]:
    """Made-up readings of 24 sensors that move along three patterns, different each season."""
    rng = np.random.default_rng(number)
    causes = rng.normal(size=(2000, 3))
    x = causes @ rng.normal(size=(3, 24)) / 2 + 0.01 * rng.normal(size=(2000, 24))
    y = np.sin(causes[:, :1]) + causes[:, 1:2] * rng.normal()
    return x.astype("float32"), y.astype("float32")


def learn_two_seasons(protect: bool) -> list[float]:
    """Returns the final error on each season's held-out readings."""
    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [keras.Input((24,)), keras.layers.Dense(128, activation="tanh"), keras.layers.Dense(1)]
    )
    optimizer = GPMOptimizer(keras.optimizers.Adam(0.003))

    @tf.function
    def step(x: tf.Tensor, y: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply_gradients(zip(gradients, model.trainable_variables, strict=True))

    seasons = [season(1), season(2)]
    for x, y in seasons:
        for batch in tf.data.Dataset.from_tensor_slices((x[:1500], y[:1500])).batch(50).repeat(20):
            step(*batch)
        if protect:
            optimizer.update_memory(model, x[:1500], threshold=0.999)  # No labels needed.
    if protect:
        print(optimizer.memory.summary())
        print("Drift of the old responses:", optimizer.memory.drift())
    return [float(np.mean(np.square(model(x[1500:]) - y[1500:]))) for x, y in seasons]


def main() -> dict[str, list[float]]:
    errors = {"Adam": learn_two_seasons(False), "Adam with GPM": learn_two_seasons(True)}
    for name, (first, second) in errors.items():
        print(f"{name}: squared error {first:.3f} on season 1, {second:.3f} on season 2")
    return errors


if __name__ == "__main__":
    main()
