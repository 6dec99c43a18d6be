"""New domains and new classes of photographs, for pretrained networks and for a small one."""

from __future__ import annotations

import dataclasses
import functools
import pathlib
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
from keras import layers

import gpm_tf
from perf.jobs.base import Data, Job, Pair, Settings, by_class, classes_of, shuffled

DOMAINS = "photo", "art_painting", "cartoon", "sketch"
# A domain's test, validation and training images.
OF_A_DOMAIN = 500, 300, 800
# The validation images of a class, and for traffic signs its test images too.
HELD_OUT_OF_A_CLASS = 50
NOT_IN_IMAGENET = "giraffe", "horse", "house", "person"
# A new head takes steps this many times as long as the pretrained layers do.
HEAD_GAIN = 10

# The frozen first layers of a pretrained network, and the layers that learn.
Parts = tuple[keras.Model, keras.Model]


@functools.cache
def resnet(size: int) -> Parts:
    """ResNet18's first stage is frozen, and the next two learn, with fixed batch norm."""
    import keras_hub

    shape = size, size, 3
    backbone = keras_hub.models.Backbone.from_preset(
        "hf://timm/resnet18.a1_in1k", image_shape=shape
    )
    for layer in backbone.layers:
        layer.trainable = not isinstance(layer, layers.BatchNormalization)
    middle = backbone.pyramid_outputs["P2"]
    pooled = layers.GlobalAveragePooling2D()(backbone.pyramid_outputs["P4"])
    return keras.Model(backbone.input, middle), keras.Model(middle, pooled)


@functools.cache
def dinov2(size: int) -> Parts:
    """DINOv2's first ten blocks are frozen, and the last two learn."""
    import keras_hub

    shape = size, size, 3
    backbone = keras_hub.models.Backbone.from_preset(
        "hf://facebook/dinov2-small", image_shape=shape
    )
    blocks = backbone.encoder.layers
    images = keras.Input(shape)
    middle = backbone.embeddings(images)
    for block in blocks[:-2]:
        middle = block(middle)
    tokens = keras.Input(middle.shape[1:])
    first = backbone.layernorm(blocks[-1](blocks[-2](tokens)))[:, 0]
    return keras.Model(images, middle), keras.Model(tokens, first)


def copy_of(model: keras.Model) -> keras.Model:
    copy = keras.models.clone_model(model)
    copy.set_weights(model.get_weights())
    return copy


def with_head(inputs: Any, features: Any, classes: int) -> keras.Model:
    head = layers.Dense(classes, kernel_initializer="zeros", name="head")
    return keras.Model(inputs, head(layers.Rescaling(HEAD_GAIN)(features)))


def class_folders(folder: pathlib.Path) -> list[pathlib.Path]:
    return sorted(path for path in folder.iterdir() if path.is_dir())


def mixed(files: Sequence[pathlib.Path]) -> np.ndarray:
    return np.random.default_rng(0).permutation(np.array(sorted(files)))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Photographs(Job):
    """The images go through the frozen layers once, and the job's model starts after those.

    Attributes:
        parts: Gives the pretrained network for a size of image. Without, a small one starts afresh.
    """

    parts: Callable[[int], Parts] | None = resnet
    size: int = 64
    settings: Settings = Settings(3e-4, 4)
    epochs: tuple[int, ...] = (2, 4)
    batch_size: int = 32
    replayed: float = 0.5
    decays: bool = True
    pretrained: bool = True
    holds_backbone: bool = True

    def pixels(self, files: Sequence[pathlib.Path]) -> np.ndarray:
        """Reads images, and scales them as for ImageNet."""
        size = self.size, self.size
        images = np.stack([keras.utils.load_img(file).resize(size) for file in files])
        return ((images / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).astype("float32")

    def examples(self, files: Sequence[pathlib.Path]) -> np.ndarray:
        if self.parts is None:
            return self.pixels(files)
        return self.parts(self.size)[0].predict(self.pixels(files), verbose=0)

    def labelled(self, files_by_class: Sequence[Sequence[pathlib.Path]]) -> Pair:
        labels = np.repeat(np.arange(len(files_by_class)), list(map(len, files_by_class)))
        files, labels = shuffled(np.concatenate(files_by_class), labels)
        return self.examples(list(files)), labels

    def network(self, data: Data) -> keras.Model:
        if self.parts is not None:
            body = copy_of(self.parts(self.size)[1])
            return with_head(body.input, body.output, classes_of(data))
        model = keras.Sequential([keras.Input((self.size, self.size, 3))])
        for filters in 16, 32, 64:
            model.add(layers.Conv2D(filters, 3, padding="same"))
            model.add(layers.MaxPooling2D())
            model.add(layers.ReLU())
        model.add(layers.Flatten())
        model.add(layers.Dense(classes_of(data)))
        return model


@dataclasses.dataclass(frozen=True, kw_only=True)
class Domains(Photographs):
    """PACS's four domains, with the same seven classes."""

    files: tuple[str, ...] = ("pacs",)

    def read(self, folder: pathlib.Path) -> Data:
        data = Data([], [], [])
        for domain in DOMAINS:
            classes = class_folders(folder / "pacs" / domain)
            files = [(file, n) for n, path in enumerate(classes) for file in sorted(path.iterdir())]
            order = np.random.default_rng(0).permutation(len(files))
            parts = np.split(order, np.cumsum(OF_A_DOMAIN))
            for split, rows in zip((data.test, data.validation, data.train), parts, strict=False):
                paths, labels = zip(*(files[row] for row in rows), strict=True)
                split.append((self.examples(paths), np.array(labels)))
        return data


@dataclasses.dataclass(frozen=True, kw_only=True)
class NewClasses(Photographs):
    """Evenly spaced classes of CIFAR-100, with so many training `images` each."""

    files: tuple[str, ...] = ("cifar100",)
    classes: int = 20
    tasks: int = 4
    images: int = 160

    def read(self, folder: pathlib.Path) -> Data:
        def files(split: str, rows: slice) -> list[np.ndarray]:
            folders = class_folders(folder / "cifar100" / split)
            chosen = folders[:: len(folders) // self.classes][: self.classes]
            return [mixed(list(path.iterdir()))[rows] for path in chosen]

        train = files("train", slice(self.images))
        validation = files("train", slice(-HELD_OUT_OF_A_CLASS, None))
        pairs = map(self.labelled, (train, validation, files("test", slice(None))))
        return Data(*(by_class(pair, self.classes, self.tasks) for pair in pairs))


@dataclasses.dataclass(frozen=True, kw_only=True)
class Signs(Photographs):
    """GTSRB's first 40 classes, every fourth in a task, with 80 training images each.

    A track's frames are near copies, so the splits are by track. Those whose number divides by 3
    are held out, in turn for testing and for validation.
    """

    files: tuple[str, ...] = ("gtsrb",)

    def read(self, folder: pathlib.Path) -> Data:
        folders = class_folders(folder / "gtsrb")[:40]
        ordered = [path for task in range(4) for path in folders[task::4]]

        def files(remainders: set[int], count: int) -> list[np.ndarray]:
            return [
                mixed([f for f in path.glob("*_*.ppm") if int(f.name[:5]) % 6 in remainders])[
                    :count
                ]
                for path in ordered
            ]

        train = files({1, 2, 4, 5}, 80)
        validation = files({3}, HELD_OUT_OF_A_CLASS // 2)
        test = files({0}, HELD_OUT_OF_A_CLASS)
        pairs = map(self.labelled, (train, validation, test))
        return Data(*(by_class(pair, len(ordered), 4) for pair in pairs))


@dataclasses.dataclass(frozen=True, kw_only=True)
class AsUsersWriteIt(NewClasses):
    """A nested backbone behind augmentation, `tf.data`, one rate, and a softmax that is widened."""

    def examples(self, files: Sequence[pathlib.Path]) -> np.ndarray:
        return self.pixels(files)

    def network(self, data: Data) -> keras.Model:
        stem, body = map(copy_of, resnet(self.size))
        stem.trainable = False
        images = keras.Input((self.size, self.size, 3))
        features = body(stem(layers.RandomFlip("horizontal")(images)))
        head = layers.Dense(self.classes // self.tasks, "softmax", name="head")
        return keras.Model(images, head(features))

    def loss(self) -> Any:
        return "sparse_categorical_crossentropy"

    def grown(self, model: keras.Model, task: Pair) -> keras.Model:
        classes = 1 + int(task[1].max())
        if classes > model.output_shape[-1]:
            return gpm_tf.widen(model, "head", classes)
        return model

    def fit(
        self, model: keras.Model, task: Pair, weights: np.ndarray | None, settings: Settings
    ) -> None:
        import tensorflow as tf

        examples = tf.data.Dataset.from_tensor_slices(task if weights is None else (*task, weights))
        batches = examples.shuffle(len(task[1])).batch(self.batch_size)
        model.fit(batches, epochs=settings.epochs, shuffle=False, verbose=0)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Downloaded(Photographs):
    """ResNet18 as it is downloaded gains four classes of PACS's photographs, in its last stage.

    The first task is ImageNet, as miniImageNet's images show it. The rule sees none of them, unless
    it is to keep so many `real_images`.
    """

    files: tuple[str, ...] = ("miniimagenet", "pacs")
    size: int = 96
    settings: Settings = Settings(1e-3, 10)
    epochs: tuple[int, ...] = (10,)
    holds_backbone: bool = False
    most_seeds: int | None = 1
    real_images: int = 0

    known_tasks = 1
    can_be_checked = False

    def examples(self, files: Sequence[pathlib.Path]) -> np.ndarray:
        size = self.size, self.size
        return np.stack([keras.utils.load_img(file).resize(size) for file in files])

    def read(self, folder: pathlib.Path) -> Data:
        from keras_hub.src.utils.imagenet.imagenet_utils import IMAGENET_NAMES

        numbers = {wordnet_id: int(number) for number, (wordnet_id, _) in IMAGENET_NAMES.items()}

        def old(split: str, rows: slice) -> Pair:
            folders = class_folders(folder / "miniimagenet" / split)
            x, y = self.labelled([sorted(path.iterdir())[rows] for path in folders])
            return x, np.array([numbers[path.name] for path in folders])[y]

        def new(rows: slice) -> Pair:
            folders = (folder / "pacs" / "photo" / name for name in NOT_IN_IMAGENET)
            x, y = self.labelled([mixed(list(path.iterdir()))[rows] for path in folders])
            return x, y + len(numbers)

        return Data(
            [old("train", slice(8)), new(slice(100, 180))],
            [old("val", slice(20)), new(slice(40))],
            [old("val", slice(20, 50)), new(slice(40, 100))],
        )

    def network(self, data: Data) -> keras.Model:
        import keras_hub

        model = keras_hub.models.ImageClassifier.from_preset("hf://timm/resnet18.a1_in1k")
        model.preprocessor.image_size = self.size, self.size
        for layer in model.backbone.layers:
            is_norm = isinstance(layer, layers.BatchNormalization)
            layer.trainable = layer.name.startswith("stack3") and not is_norm
        return model

    def grown(self, model: keras.Model, task: Pair) -> keras.Model:
        return gpm_tf.widen(model, model.layers[-1], 1000 + len(NOT_IN_IMAGENET))

    def record(self, model: keras.Model, task: Pair, validation: Pair | None = None) -> None:
        images = task[0][: self.real_images] if self.real_images else None
        keep = self.real_images or None
        model.optimizer.update_memory(model, images, keep=keep, include="trainable", verbose=False)

    def scores(self, outputs: Sequence[np.ndarray], held_out: Sequence[Pair]) -> dict[str, float]:
        old, new = (
            100 * float(np.mean(scores.argmax(axis=1) == y))
            for scores, (_, y) in zip(outputs, held_out, strict=True)
        )
        return {"mean accuracy, %": (old + new) / 2, "ImageNet's": old, "the new classes'": new}


JOBS = [
    Domains(name="domains", title="A: new domains, ResNet18"),
    NewClasses(name="classes", title="B: new classes, ResNet18"),
    NewClasses(
        name="scratch",
        title="C: new classes, from scratch",
        parts=None,
        pretrained=False,
        holds_backbone=False,
        size=32,
        classes=10,
        tasks=5,
        images=450,
        settings=Settings(2e-3, 12),
        epochs=(6, 12),
    ),
    NewClasses(
        name="dinov2",
        title="D: new classes, DINOv2",
        parts=dinov2,
        size=70,
        images=120,
        settings=Settings(1e-4, 3),
        epochs=(1, 3),
    ),
    NewClasses(name="ten-tasks", title="B in ten tasks", tasks=10, joint_like="classes"),
    AsUsersWriteIt(
        name="ten-images",
        title="B with ten images a class",
        images=10,
        settings=Settings(1e-3, 10),
        epochs=(5, 10),
        batch_size=16,
    ),
    Signs(name="signs", title="Traffic signs, ResNet18"),
    Downloaded(name="downloaded", title="A downloaded ResNet18, without its data"),
    Downloaded(
        name="downloaded-kept",
        title="The same, with 256 of ImageNet's images",
        real_images=256,
        joint_like="downloaded",
    ),
]
