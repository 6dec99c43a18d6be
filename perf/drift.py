"""Compares `memory.drift()` with the true change on old test inputs, which it never saw.

python -m perf.drift
"""

from __future__ import annotations

import warnings
from typing import Any

from launch import console


def main() -> None:
    console.import_tensorflow(verbose=False)
    warnings.simplefilter("ignore")
    import keras
    import numpy as np

    from gpm_tf import GPMOptimizer
    from gpm_tf.benchmarks import Examples, Quickstart

    def whole(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        return examples.take(np.arange(len(examples)))

    tasks = Quickstart(tasks=2)
    first, second = (whole(tasks.load(index).train) for index in range(2))
    x_old, y_old = whole(tasks.test_set(0))

    def responses(model: keras.Model) -> list[np.ndarray]:
        found, x = [], x_old
        for layer in model.layers:
            found.append(x @ np.array(layer.kernel) + np.array(layer.bias))
            x = np.maximum(found[-1], 0)
        return found

    def accuracy(logits: np.ndarray) -> Any:
        return 100 * np.mean(logits.argmax(axis=1) == y_old)

    print("| Threshold | Layer 1 | Layer 2 | Logits | Old accuracy, points |\n" + "|---" * 5 + "|")
    for threshold in (0.5, 0.8, 0.9, 0.97, 0.995):
        keras.utils.set_random_seed(0)
        hidden = [keras.layers.Dense(100, activation="relu") for _ in range(2)]
        model = keras.Sequential([keras.Input((784,)), *hidden, keras.layers.Dense(10)])
        optimizer = GPMOptimizer(keras.optimizers.Adam())
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        model.fit(*first, batch_size=64, epochs=3, verbose=0)
        optimizer.update_memory(model, first, threshold)
        before = responses(model)
        model.fit(*second, batch_size=64, epochs=3, verbose=0)
        after = responses(model)
        cells = [
            f"{estimate:.3f} / {np.linalg.norm(new - old) / np.linalg.norm(old):.3f}"
            for estimate, old, new in zip(
                optimizer.memory.drift().values(), before, after, strict=True
            )
        ]
        change = accuracy(after[-1]) - accuracy(before[-1])
        print(f"| {threshold} | {' | '.join(cells)} | {change:+.1f} |", flush=True)


if __name__ == "__main__":
    main()
