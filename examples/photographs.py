"""A network learns new classes or new domains of photographs in one softmax, under stock `fit`.

    python examples/photographs.py scratch CIFAR100_DIR
    python examples/photographs.py resnet CIFAR100_DIR       # The others need pip install ".[hub]".
    python examples/photographs.py transformer CIFAR100_DIR
    python examples/photographs.py domains PACS_DIR

`scratch` is a small convolutional network that learns every tenth class, in five pairs. A
pretrained ResNet18, or the vision transformer DINOv2, learns every fifth class, in four tasks of
five. In `domains` the ResNet18 learns PACS's four domains. No way is told a test image's task.

CIFAR100_DIR has the folders `train` and `test`, and PACS_DIR one for each domain. Each of those has
a folder of images for each class.
"""

from __future__ import annotations

import argparse
import pathlib
from collections.abc import Callable

import keras
import numpy as np
import rivals
from keras import layers
from rivals import Pair

DOMAINS = "photo", "art_painting", "cartoon", "sketch"
# For each job on CIFAR-100: its classes, its tasks, and the training images of a class.
SPLITS = {"scratch": (10, 5, 450), "resnet": (20, 4, 160), "transformer": (20, 4, 120)}
# The validation images of a class; a domain's test, validation and training images.
OF_CLASS, OF_DOMAIN = 50, (500, 300, 800)
SIZES = {"scratch": 32, "resnet": 64, "transformer": 70, "domains": 64}
SETTINGS = {
    job: rivals.Settings(epochs, batch_size=32, rate=rate, replayed=0.5, decay=True)
    for job, epochs, rate in zip(SIZES, (12, 4, 3, 4), (2e-3, 3e-4, 1e-4, 3e-4), strict=True)
}
# The new head of a pretrained network takes steps this many times as long as the other layers do.
HEAD_GAIN = 10
LOSS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)


def small(classes: int) -> keras.Model:
    model = keras.Sequential([keras.Input((32, 32, 3))])
    for filters in 16, 32, 64:
        model.add(layers.Conv2D(filters, 3, padding="same"))
        model.add(layers.MaxPooling2D())
        model.add(layers.ReLU())
    model.add(layers.Flatten())
    model.add(layers.Dense(classes))
    return model


def with_head(body: keras.Model, classes: int) -> keras.Model:
    """Returns a copy of a pretrained network's last layers, with a new head."""
    copy = keras.models.clone_model(body)
    copy.set_weights(body.get_weights())
    head = layers.Dense(classes, kernel_initializer="zeros", name="head")
    return keras.Model(copy.input, head(layers.Rescaling(HEAD_GAIN)(copy.output)))


def resnet(size: int) -> tuple[keras.Model, keras.Model]:
    """Returns ResNet18's first stage, which is frozen, and the next two, which learn."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(
        "hf://timm/resnet18.a1_in1k", image_shape=(size, size, 3)
    )
    for layer in backbone.layers:
        layer.trainable = not isinstance(layer, layers.BatchNormalization)
    middle, end = backbone.pyramid_outputs["P2"], backbone.pyramid_outputs["P4"]
    pooled = layers.GlobalAveragePooling2D()(end)
    return keras.Model(backbone.input, middle), keras.Model(middle, pooled)


def transformer(size: int) -> tuple[keras.Model, keras.Model]:
    """Returns DINOv2's first ten blocks, which are frozen, and the last two, which learn."""
    import keras_hub

    backbone = keras_hub.models.Backbone.from_preset(
        "hf://facebook/dinov2-small", image_shape=(size, size, 3)
    )
    images, blocks = keras.Input((size, size, 3)), backbone.encoder.layers
    middle = backbone.embeddings(images)
    for block in blocks[:-2]:
        middle = block(middle)
    tokens = keras.Input(middle.shape[1:])
    first = backbone.layernorm(blocks[-1](blocks[-2](tokens)))[:, 0]
    return keras.Model(images, middle), keras.Model(tokens, first)


def pixels(files: list[pathlib.Path], size: int) -> np.ndarray:
    """Reads images, and scales them as for ImageNet."""
    images = np.stack([keras.utils.load_img(file).resize((size, size)) for file in files])
    return ((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("float32")


def read(folder: pathlib.Path, classes: int, images: slice, size: int) -> Pair:
    """Returns some images of each of so many evenly spaced classes, in random order."""
    folders = sorted(path for path in folder.iterdir() if path.is_dir())
    chosen = folders[:: len(folders) // classes][:classes]
    files = [np.random.default_rng(0).permutation(sorted(x.iterdir()))[images] for x in chosen]
    labels = np.repeat(np.arange(classes), list(map(len, files)))
    order = np.random.default_rng(0).permutation(len(labels))
    return pixels(list(np.concatenate(files)[order]), size), labels[order]


def new_classes(folder: pathlib.Path, job: str, validation: bool) -> tuple[list[Pair], Pair]:
    """Returns the tasks, and the examples to score on."""
    (classes, count, images), size = SPLITS[job], SIZES[job]
    x, y = read(folder / "train", classes, slice(images), size)
    split, rows = ("train", slice(-OF_CLASS, None)) if validation else ("test", slice(None))
    tasks = [(x[y * count // classes == k], y[y * count // classes == k]) for k in range(count)]
    return tasks, read(folder / split, classes, rows, size)


def new_domains(folder: pathlib.Path, validation: bool) -> tuple[list[Pair], Pair]:
    """Likewise. Each domain is split in the same way every time."""
    pairs = []
    for domain in DOMAINS:
        classes = sorted(path for path in (folder / domain).iterdir() if path.is_dir())
        files = [(file, n) for n, one in enumerate(classes) for file in sorted(one.iterdir())]
        order = np.random.default_rng(0).permutation(len(files))
        test, valid, train, _ = np.split(order, np.cumsum(OF_DOMAIN))
        for rows in train, valid if validation else test:
            paths, labels = zip(*(files[row] for row in rows), strict=True)
            pairs.append((pixels(list(paths), SIZES["domains"]), np.array(labels)))
    return pairs[::2], rivals.joined(pairs[1::2])


def prepared(
    job: str, folder: pathlib.Path, validation: bool
) -> tuple[Callable[[], keras.Model], list[Pair], Pair]:
    """Returns what makes the layers that learn, and the data as it leaves the frozen ones."""
    if job == "domains":
        tasks, held_out = new_domains(folder, validation)
    else:
        tasks, held_out = new_classes(folder, job, validation)
    classes = int(held_out[1].max()) + 1
    if job == "scratch":
        return lambda: small(classes), tasks, held_out
    stem, body = (transformer if job == "transformer" else resnet)(SIZES[job])
    held_out, *tasks = ((stem.predict(x, verbose=0), y) for x, y in [held_out, *tasks])
    return lambda: with_head(body, classes), tasks, held_out


def main(arguments: list[str] | None = None) -> dict[str, dict[str, float]]:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    jobs = parser.add_subparsers(dest="job", required=True)
    for job, settings in SETTINGS.items():
        own = jobs.add_parser(job)
        own.add_argument("folder", type=pathlib.Path)
        rivals.add_arguments(own, settings)
        own.set_defaults(ways=["fine-tuning", "replay 5%", "anchored", "joint"])
    options = parser.parse_args(arguments)
    wanted = DOMAINS if options.job == "domains" else ("train", "test")
    if missing := [name for name in wanted if not (options.folder / name).is_dir()]:
        parser.error(f"'{options.folder}' lacks the folders {missing}.")
    network, tasks, (x, y) = prepared(options.job, options.folder, options.validation)

    def score(model: keras.Model) -> dict[str, float]:
        return {"accuracy": 100 * np.mean(model.predict(x, verbose=0).argmax(axis=1) == y)}

    return rivals.compare(network, LOSS, tasks, score, options)


if __name__ == "__main__":
    main()
