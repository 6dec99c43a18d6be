"""A pretrained ResNet18 learns CIFAR-100's classes, ten at a time: frozen, adapted or learning.

    pip install ".[hub]"
    python examples/learning_backbone.py [--data_dir DIR]

The images keep their 32 pixels. At that size the last of the network's four stages sees a single
pixel and does harm, so it is left out. The second and third stages can learn: on the first ten
classes alone ("adapted"), or on every task under a GPMOptimizer ("learning"). No way but joint
training sees an old image again, and none is told a test image's task.
"""

from __future__ import annotations

import argparse
import time

import keras
import numpy as np

import gpm_tf
from gpm_tf.benchmarks import Benchmark, CIFAR100Incremental, Examples
from gpm_tf.benchmarks.cifar import CIFAR_PIXELS

WAYS = ("nearest mean", "frozen", "adapted", "learning", "fine-tuning", "joint")
WIDTH, BATCH_SIZE, RATE, RECORDED_IMAGES = 2048, 32, 3e-4, 500
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

# Inputs and their labels.
Pair = tuple[np.ndarray, np.ndarray]


def pretrained() -> tuple[keras.Model, keras.Model]:
    """Returns the network's frozen start, and the backbone that follows it."""
    import keras_hub

    network = keras_hub.models.Backbone.from_preset(
        "hf://timm/resnet18.a1_in1k", image_shape=(32, 32, 3)
    )
    for layer in network.layers:
        layer.trainable = not isinstance(layer, keras.layers.BatchNormalization)
    middle, end = network.pyramid_outputs["P2"], network.pyramid_outputs["P4"]
    return keras.Model(network.input, middle), keras.Model(middle, keras.layers.Flatten()(end))


def read(examples: Examples, stem: keras.Model, count: int | None = None) -> Pair:
    x, y = examples.take(np.random.RandomState(0).permutation(len(examples))[:count])
    pixels = x * np.array(CIFAR_PIXELS.std) + CIFAR_PIXELS.mean
    scaled = (pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]  # As on ImageNet.
    return outputs(stem, scaled), y


def outputs(model: keras.Model, x: np.ndarray) -> np.ndarray:
    return model.predict(x, batch_size=250, verbose=0)


def joined(pairs: list[Pair]) -> Pair:
    return np.concatenate([x for x, _ in pairs]), np.concatenate([y for _, y in pairs])


def discriminant(features: np.ndarray, y: np.ndarray) -> list[np.ndarray]:
    """Returns a softmax head's first weights. Random ones would tear at the backbone."""
    means = np.stack([features[y == label].mean(axis=0) for label in range(y.max() + 1)])
    within, centre = np.cov((features - means[y]).T), means.mean(axis=0)
    within += 10 * within.diagonal().mean() * np.eye(len(within))
    kernel = np.linalg.solve(within, (means - centre).T)
    return [kernel, -np.einsum("kd,dk->k", (means + centre) / 2, kernel)]


def fit(
    model: keras.Model, pair: Pair, epochs: int, memory: gpm_tf.ProjectionMemory | None
) -> None:
    steps = epochs * -(-len(pair[1]) // BATCH_SIZE)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(RATE, steps))
    model.compile(gpm_tf.GPMOptimizer(optimizer, memory=memory) if memory else optimizer, LOSS)
    model.fit(*pair, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)


def with_softmax(backbone: keras.Model, weights: list[np.ndarray]) -> keras.Model:
    top = keras.layers.Dense(len(weights[1]))
    model = keras.Model(backbone.input, top(backbone.output))
    top.set_weights(weights)
    return model


def learning(backbone: keras.Model, tasks: list[Pair], epochs: int) -> keras.Model:
    """Trains the backbone on each task under a softmax of its own, and then adds its classes."""
    model = keras.Model(backbone.input, gpm_tf.IncrementalHead(WIDTH)(backbone.output))
    memory = gpm_tf.ProjectionMemory(rule=gpm_tf.AnchoredRule(strength=0.1))
    for number, (x, y) in enumerate(tasks, 1):
        own = y - y.min()
        trainer = with_softmax(backbone, discriminant(outputs(backbone, x), own))
        fit(trainer, (x, own), epochs, memory)
        gpm_tf.learn_classes(model, x, y, verbose=False)
        if number < len(tasks):
            memory.update(
                trainer,
                x[:RECORDED_IMAGES],
                include="trainable",
                exclude=[trainer.layers[-1]],
                verbose=False,
            )
    return model


def fine_tuning(backbone: keras.Model, tasks: list[Pair], epochs: int) -> keras.Model:
    """Trains the backbone with one softmax, which gains outputs for each task."""
    weights = [np.zeros((backbone.output.shape[-1], 0)), np.zeros(0)]
    for x, y in tasks:
        new = discriminant(outputs(backbone, x), y - y.min())
        model = with_softmax(backbone, [np.hstack(both) for both in zip(weights, new, strict=True)])
        fit(model, (x, y), epochs, None)
        weights = model.layers[-1].get_weights()
    return model


def compare(
    backbone: keras.Model, tasks: list[Pair], held_out: Pair, ways: list[str], epochs: int
) -> dict[str, float]:
    """Returns the final accuracy over all classes, for each way."""
    start, (x, y), results = backbone.get_weights(), joined(tasks), {}
    features, unseen = outputs(backbone, x), outputs(backbone, held_out[0])

    def in_one_call(features: np.ndarray, unseen: np.ndarray) -> np.ndarray:
        gpm_tf.learn_classes(head := gpm_tf.IncrementalHead(WIDTH), features, y, verbose=False)
        return head(unseen)

    for way in ways:
        began = time.process_time()
        backbone.set_weights(start)
        if way == "nearest mean":
            unit = features / np.linalg.norm(features, axis=1, keepdims=True)
            means = np.stack([unit[y == label].mean(axis=0) for label in range(y.max() + 1)])
            scores = unseen @ means.T / np.linalg.norm(means, axis=1)
        elif way == "frozen":  # One call gives what a call for each task would.
            scores = in_one_call(features, unseen)
        elif way in ("adapted", "joint"):  # They end with the same head, on a frozen backbone.
            seen = len(tasks[0][1]) if way == "adapted" else len(y)
            trainer = with_softmax(backbone, discriminant(features[:seen], y[:seen]))
            fit(trainer, (x[:seen], y[:seen]), epochs, None)
            scores = in_one_call(outputs(backbone, x), outputs(backbone, held_out[0]))
        else:
            model = (learning if way == "learning" else fine_tuning)(backbone, tasks, epochs)
            scores = outputs(model, held_out[0])
        results[way] = 100 * float(np.mean(np.argmax(scores, axis=1) == held_out[1]))
        print(f"{way}: {results[way]:.2f}%, {time.process_time() - began:.0f} CPU s", flush=True)
    return results


def load(
    benchmark: Benchmark, stem: keras.Model, images: int, split: str
) -> tuple[list[Pair], Pair]:
    """Returns each task's training pair, and one pair of all classes to score on."""
    tasks = [benchmark.load(spec.index) for spec in benchmark.specs()]
    scored = [benchmark.test_set(t.spec.index) if split == "test" else t.validation for t in tasks]
    return [read(t.train, stem, images) for t in tasks], joined([read(one, stem) for one in scored])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data_dir", help="where to look for CIFAR-100 before it is downloaded")
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--images", type=int, default=2500, help="training images a task")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--split", choices=("validation", "test"), default="test")
    options = parser.parse_args()
    keras.utils.set_random_seed(0)
    stem, backbone = pretrained()
    tasks, held_out = load(
        CIFAR100Incremental(options.data_dir), stem, options.images, options.split
    )
    compare(backbone, tasks, held_out, options.ways, options.epochs)


if __name__ == "__main__":
    main()
