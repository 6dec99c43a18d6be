"""Times protected steps beside plain ones in stock `fit`, on whichever backend Keras is using.

The networks are the paper's, in Keras' stock layers: the launcher's own need TensorFlow.
"""

from __future__ import annotations

from typing import Any

import keras
import numpy as np
from keras import layers

from gpm_tf import GPMOptimizer, ProjectionMemory
from perf.timing import RANKS, ROUNDS, enough, fit_timer, race

STEPS = 8


def mlp(x: Any) -> Any:
    for _ in range(2):
        x = layers.Dense(100, "relu", use_bias=False)(x)
    return layers.Dense(10, use_bias=False)(x)


def alexnet(x: Any) -> Any:
    def block(x: Any, layer: keras.Layer, rate: float) -> Any:
        return layers.Dropout(rate)(layers.ReLU()(layers.BatchNormalization()(layer(x))))

    for width, size, rate in (64, 4, 0.2), (128, 3, 0.2), (256, 2, 0.5):
        x = layers.MaxPooling2D()(block(x, layers.Conv2D(width, size, use_bias=False), rate))
    x = layers.Flatten()(x)
    for _ in range(2):
        x = block(x, layers.Dense(2048, use_bias=False), 0.5)
    return x


def lenet(x: Any) -> Any:
    """Without its local response normalisation, which Keras lacks."""
    for width in 20, 50:
        x = layers.Conv2D(width, 5, padding="same", activation="relu", use_bias=False)(x)
        x = layers.MaxPooling2D(3, 2, padding="same")(x)
    x = layers.Flatten()(x)
    for width in 800, 500:
        x = layers.Dense(width, "relu", use_bias=False)(x)
    return x


def resnet18(x: Any) -> Any:
    def conv(x: Any, width: int, size: int = 3, stride: int = 1) -> Any:
        x = layers.Conv2D(width, size, stride, "same", use_bias=False)(x)
        return layers.BatchNormalization()(x)

    x = layers.ReLU()(conv(x, 20))
    for stage, width in enumerate((20, 40, 80, 160)):
        for stride in (2 if stage else 1), 1:
            y = conv(layers.ReLU()(conv(x, width, 3, stride)), width)
            x = layers.ReLU()(y + (conv(x, width, 1, 2) if stride == 2 else x))
    return layers.Flatten()(layers.AveragePooling2D(2)(x))


def measure(network: str) -> dict[str, float]:
    shape, size = ((784,), 10) if network == "mlp" else ((32, 32, 3), 64)
    steps = 512 if network == "mlp" else STEPS
    rng = np.random.default_rng(0)
    x = rng.normal(size=(max(1024, steps * size), *shape)).astype("float32")
    y = rng.integers(0, 10, steps * size)
    timers = {}
    for way in "plain", "protected":
        inputs = keras.Input(shape)
        body = keras.Model(inputs, globals()[network](inputs))
        model = body if network == "mlp" else keras.Sequential([inputs, body, layers.Dense(10)])
        optimizer: Any = keras.optimizers.SGD(1e-4)
        if way == "protected":  # Batch norm goes on training, so both ways do the same work.
            norms = [one for one in body.layers if isinstance(one, layers.BatchNormalization)]
            options = {"max_rank": RANKS[network], "first_examples": enough(network)}
            ProjectionMemory(keep_statistics=False).update(
                body, x[: enough(network)[0]], 1.0, exclude=norms, verbose=False, **options
            )
            optimizer = GPMOptimizer(optimizer)
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        timers[way] = fit_timer(model, x[: len(y)], y, size)
    return race(timers, ROUNDS)


def main(networks: list[str]) -> None:
    print(
        f"| Network, on {keras.config.backend()} | Plain step | Protected / plain |\n|---|---|---|"
    )
    for network in networks:
        t = measure(network)
        print(
            f"| {network} | {1e3 * t['plain']:.3g} ms | {t['protected'] / t['plain']:.2f} |",
            flush=True,
        )
