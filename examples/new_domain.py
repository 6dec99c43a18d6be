"""A pretrained ResNet18 learns PACS's four domains in turn, with one head and no old images.

    pip install ".[hub]"
    python examples/new_domain.py PACS_DIR

PACS_DIR has a folder for each domain, and in it a folder of images for each class. The network's
last two stages and the head learn. Batch norm stays as pretrained, in every way that is compared.
"""

from __future__ import annotations

import argparse
import dataclasses
import itertools
import pathlib
import time
import warnings

import keras
import numpy as np
from rivals import Pair, joined, with_replay

import gpm_tf

DOMAINS = ("photo", "art_painting", "cartoon", "sketch")
WAYS = (
    "fine-tuning",
    "head alone",
    "averaged weights",
    "replay 1%",
    "replay 5%",
    "gpm",
    "anchored",
    "joint",
)
SIZE, BATCH_SIZE, RATE, HEAD_RATE = 64, 32, 3e-4, 3e-3
VALIDATION_IMAGES, TEST_IMAGES = 300, 500


@dataclasses.dataclass(frozen=True)
class Domain:
    """The examples to learn from, and those to score on."""

    train: Pair
    held_out: Pair


@dataclasses.dataclass(frozen=True)
class Settings:
    """The epochs a domain, and each way's one dial.

    Attributes:
        strength: The anchored rule's.
        threshold: GPM's.
        replayed: How many old images replay mixes in for each new one.
        share: How much of each domain's change the averaged weights keep.
        max_rank: The most directions that the memory keeps in a matrix. 0 leaves it to the rule.
    """

    epochs: int = 4
    strength: float = gpm_tf.AnchoredRule().strength
    threshold: float = 0.97
    replayed: float = 0.25
    share: float = 0.75
    max_rank: int = 0


def pretrained(classes: int) -> tuple[keras.Model, keras.Model]:
    """Returns the frozen first half of the network, and the half that learns."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(
        "hf://timm/resnet18.a1_in1k", image_shape=(SIZE, SIZE, 3)
    )
    for layer in backbone.layers:
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.trainable = False
    middle = backbone.pyramid_outputs["P3"]
    pooled = keras.layers.GlobalAveragePooling2D()(backbone.output)
    logits = keras.layers.Dense(classes, kernel_initializer="zeros", name="head")(pooled)
    return keras.Model(backbone.input, middle), keras.Model(middle, logits)


def read(folder: pathlib.Path, stem: keras.Model, images: int, validation: bool) -> Domain:
    """Splits a domain's images the same way every time, and sends them through the frozen half."""
    classes = sorted(path for path in folder.iterdir() if path.is_dir())
    files = [(file, label) for label, one in enumerate(classes) for file in sorted(one.iterdir())]
    order = np.random.default_rng(0).permutation(len(files))
    held_out = order[TEST_IMAGES:][:VALIDATION_IMAGES] if validation else order[:TEST_IMAGES]

    def pair(chosen: np.ndarray) -> Pair:
        pixels = np.stack(
            [keras.utils.load_img(files[i][0]).resize((SIZE, SIZE)) for i in chosen], dtype="f4"
        )
        scaled = (pixels / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]  # As on ImageNet.
        return stem.predict(scaled, verbose=0), np.array([files[i][1] for i in chosen])

    return Domain(pair(order[TEST_IMAGES + VALIDATION_IMAGES :][:images]), pair(held_out))


def fit(model: keras.Model, pair: Pair, epochs: int, protect: bool = False) -> None:
    """Every way trains alike. Only the wrapper around the optimizer differs."""
    rate = RATE if len(model.trainable_weights) > 2 else HEAD_RATE
    steps = epochs * -(-len(pair[0]) // BATCH_SIZE)
    optimizer = keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(rate, steps))
    model.compile(
        gpm_tf.GPMOptimizer(optimizer) if protect else optimizer,
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
    )
    model.fit(*pair, batch_size=BATCH_SIZE, epochs=epochs, verbose=0)


def learn(
    model: keras.Model, domains: list[Domain], way: str, settings: Settings
) -> gpm_tf.ProjectionMemory | None:
    """Teaches the later domains to a model that has learned the first."""
    if way == "joint":
        fit(model, joined([domain.train for domain in domains]), settings.epochs)
        return None
    rules = {"gpm": "gpm", "anchored": gpm_tf.AnchoredRule(settings.strength)}
    memory = (
        gpm_tf.ProjectionMemory(keep_statistics=False, rule=rules[way]) if way in rules else None
    )
    for layer in model.layers[:-1] if way == "head alone" else []:
        layer.trainable = False
    for known, (old, new) in enumerate(itertools.pairwise(domains), 1):
        if memory is not None:
            limit = settings.max_rank or None
            memory.update(model, old.train[0], settings.threshold, max_rank=limit, outputs="logits")
        before, pair = model.get_weights(), new.train
        if way.startswith("replay"):
            earlier = [domain.train for domain in domains[:known]]
            pair = with_replay(pair, earlier, int(way[-2]) / 100, settings.replayed)
        fit(model, pair, settings.epochs, protect=memory is not None)
        if way == "averaged weights":
            pairs = zip(before, model.get_weights(), strict=True)
            model.set_weights([a + settings.share * (b - a) for a, b in pairs])
    return memory


def compare(
    model: keras.Model, domains: list[Domain], ways: list[str], settings: Settings
) -> dict[str, list[float]]:
    """Returns the final accuracy on each domain, for each way."""
    fit(model, domains[0].train, settings.epochs)
    weights, results = model.get_weights(), {}
    for way in ways:
        start, copy = time.perf_counter(), keras.models.clone_model(model)
        copy.set_weights(weights)
        memory = learn(copy, domains, way, settings)
        results[way] = [
            100 * float(np.mean(copy.predict(x, verbose=0).argmax(-1) == y))
            for x, y in (domain.held_out for domain in domains)
        ]
        size = f", memory {memory.nbytes / 1e6:.0f} MB" if memory else ""
        print(
            f"{way}: mean {np.mean(results[way]):.1f}, by domain {np.round(results[way], 1)}, "
            f"{time.perf_counter() - start:.0f} s{size}",
            flush=True,
        )
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--ways", nargs="+", choices=WAYS, default=list(WAYS))
    parser.add_argument("--images", type=int, default=800, help="training images a domain")
    for name, default in dataclasses.asdict(Settings()).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--validation", action="store_true", help="score the validation images")
    options = parser.parse_args()
    if missing := [name for name in DOMAINS if not (options.folder / name).is_dir()]:
        parser.error(f"'{options.folder}' has no folder for the domains {missing}.")
    warnings.filterwarnings("ignore", "The memory is saturated")
    keras.utils.set_random_seed(options.seed)
    stem, model = pretrained(classes=7)
    domains = [read(options.folder / n, stem, options.images, options.validation) for n in DOMAINS]
    settings = Settings(**{name: getattr(options, name) for name in dataclasses.asdict(Settings())})
    compare(model, domains, options.ways, settings)


if __name__ == "__main__":
    main()
