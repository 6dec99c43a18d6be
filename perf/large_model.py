"""Measures `update_memory` on MobileNetV2 with random 224x224 images.

python -m perf.large_model [IMAGES]
"""

from __future__ import annotations

import sys
import time
import warnings
from collections.abc import Iterator

import keras
import numpy as np

from examples.two_styles import peak_gigabytes
from gpm_tf import GPMOptimizer

BATCH = 8


def main(count: int) -> None:
    warnings.simplefilter("ignore")
    model, optimizer = keras.applications.MobileNetV2(weights=None), GPMOptimizer("sgd")
    rng, start = np.random.default_rng(0), time.perf_counter()

    def peak() -> str:
        return f"peak RAM {peak_gigabytes():.2f} GB"

    def batches() -> Iterator[np.ndarray]:
        for done in range(0, count, BATCH):
            if done and done % 1000 == 0:
                print(f"{done} images read: {peak()}", flush=True)
            yield rng.random((min(BATCH, count - done), 224, 224, 3), np.float32)

    report = optimizer.update_memory(model, batches())
    print(
        f"{report.examples} images: {time.perf_counter() - start:.0f} s, {peak()}, "
        f"memory {optimizer.memory.nbytes / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 1000)
