"""Times GPM's recording of a layer that is 4,096 wide, with 500 examples and with 5,000.

    python -m perf.wide_layer

The layer's inputs are random ReLU features of the quickstart's images.
"""

from __future__ import annotations

import importlib.resources
import time

import keras
import numpy as np

from gpm_tf import ProjectionMemory

WIDTH, COUNTS = 4096, (500, 5000)


def main() -> None:
    sample = importlib.resources.files("gpm_tf.benchmarks") / "sample/fashion_mnist_sample.npz"
    images = np.load(str(sample))["x_train"][: max(COUNTS)].reshape(max(COUNTS), -1) / 255
    mixture = np.random.default_rng(0).normal(size=(images.shape[1], WIDTH))
    features, first = np.maximum(images @ mixture, 0).astype("float32"), None
    print("| Examples | Rank | CPU seconds | Over the first |\n" + "|---" * 4 + "|")
    for count in COUNTS:
        model = keras.Sequential([keras.Input((WIDTH,)), keras.layers.Dense(WIDTH)])
        start = time.process_time()
        report = ProjectionMemory().update(model, features[:count], verbose=False)
        seconds, (rank,) = time.process_time() - start, report.ranks.values()
        first = first or seconds
        print(f"| {count:,} | {rank} | {seconds:.1f} | {seconds / first:.1f} |", flush=True)


if __name__ == "__main__":
    main()
