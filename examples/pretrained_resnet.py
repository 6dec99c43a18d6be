"""A pretrained ResNet18 learns CIFAR-100 tasks in turn: GPM, fine-tuning, and heads alone.

    pip install ".[hub]"
    python examples/pretrained_resnet.py [DATA_DIR]

Batch norm stays as pretrained in all three, so that they differ in the kernels' updates alone.
"""

from __future__ import annotations

import sys
from collections.abc import Callable

import keras
import numpy as np

from gpm_tf import GPMOptimizer, ProjectionMemory
from gpm_tf.benchmarks import Benchmark, SplitCIFAR100
from gpm_tf.results import average_accuracy, backward_transfer

WAYS = ("heads only", "fine-tuning", "GPM")


def resnet18() -> keras.Model:
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    images = keras.Input((32, 32, 3))
    features = backbone(keras.layers.Resizing(64, 64)(images))
    for layer in backbone.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    return keras.Model(images, keras.layers.GlobalAveragePooling2D()(features))


def learn(body: keras.Model, benchmark: Benchmark, way: str, examples: int) -> list[list[float]]:
    """Returns the test accuracy on each task after each task."""
    if way == "heads only":
        body.trainable = False
    memory = ProjectionMemory(keep_statistics=False)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    heads, matrix = [], []
    for spec in benchmark.specs():
        train = benchmark.load(spec.index).train
        x, y = train.take(np.random.default_rng(0).permutation(len(train))[:examples])
        # Fit the new head first: a random one would send large, useless gradients into the body.
        features = body.predict(x, verbose=0)
        heads.append(keras.Sequential([keras.layers.Dense(spec.classes)]))
        heads[-1].compile(keras.optimizers.Adam(0.002), loss)
        heads[-1].fit(features, y, epochs=20, verbose=0)
        if way != "heads only":
            model = keras.Model(body.input, heads[-1](body.output))
            rate = keras.optimizers.schedules.CosineDecay(
                0.0, max(1, len(x) // 50 - 3), warmup_target=1e-4, warmup_steps=3
            )
            model.compile(GPMOptimizer(keras.optimizers.Adam(rate)), loss)
            model.fit(x, y, batch_size=50, verbose=0)
            if way == "GPM":
                memory.update(body, x[:200], threshold=0.97)  # The body carries it from here on.
        matrix.append([accuracy(body, head, benchmark, index) for index, head in enumerate(heads)])
    return matrix


def accuracy(body: keras.Model, head: keras.Model, benchmark: Benchmark, index: int) -> float:
    test = benchmark.test_set(index)
    x, y = test.take(np.arange(len(test)))
    return 100 * float(np.mean(np.argmax(head(body.predict(x, verbose=0)), axis=1) == y))


def main(
    benchmark: Benchmark, new_body: Callable[[], keras.Model] = resnet18, examples: int = 1000
) -> dict[str, list[list[float]]]:
    benchmark.prepare()
    matrices = {}
    for way in WAYS:
        keras.utils.set_random_seed(0)
        matrix = matrices[way] = learn(new_body(), benchmark, way, examples)
        acc, bwt = average_accuracy(matrix), backward_transfer(matrix)
        print(f"{way}: ACC {acc:.1f}, BWT {bwt:+.1f}", flush=True)
    return matrices


if __name__ == "__main__":
    main(SplitCIFAR100(data_dir=sys.argv[1] if len(sys.argv) > 1 else None, tasks=3))
