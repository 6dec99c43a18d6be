"""Finds miniImageNet in any of the forms in which it is passed around."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import name_key
from gpm_tf.benchmarks.readers import (
    arrays,
    cache,
    download,
    folders,
    images,
    listing,
    split_files,
    standard,
)
from gpm_tf.benchmarks.readers.catalog import Source
from gpm_tf.benchmarks.readers.pickles import read_pickle

SOURCE = Source("miniimagenet", size=84, channels=3, classes=100)
_PARTS = ("train", "val", "test")
DOWNLOAD = download.Download(
    SOURCE.name,
    url="https://zenodo.org/record/7978538/files",
    files=tuple(f"mini-imagenet-cache-{part}.pkl" for part in ("train", "validation", "test")),
    terms=(
        "miniImageNet (Vinyals et al., 2016) is part of ImageNet, whose terms of access apply: use "
        "it for non-commercial research and education only. See https://image-net.org/download.php"
    ),
    listed={
        "mini-imagenet-cache-train.pkl": (1145461190, "ee4e80dc7b716f3ceec891d199b5277a"),
        "mini-imagenet-cache-validation.pkl": (292661258, "c1145a80890b88d54a67d6e0022d53a5"),
        "mini-imagenet-cache-test.pkl": (353647539, "389b6c59d348b2e1ae9610f00a5e6724"),
    },
)
_DOWNLOADED_CLASSES = dict(zip(DOWNLOAD.files, (64, 16, 20), strict=True))
_IMAGES_PER_CLASS = 600
_ACCEPTED = [
    "images/ with train.csv, val.csv and test.csv (columns filename,label)",
    "those three files with ImageNet's training set in imagenet/ (or MiniImageNet.imagenet_dir)",
    "a folder per class, perhaps under train/, val/ and test/",
    "mini-imagenet-cache-train.pkl, mini-imagenet-cache-val.pkl (or -validation.pkl) and "
    "mini-imagenet-cache-test.pkl",
    "train.pkl and test.pkl, with images and labels",
    "miniimagenet.npz with x_train, y_train, x_test, y_test",
]
_ADVICE = (
    "Each may lie in DIR or in DIR/miniimagenet/. On another machine, you can fetch the three "
    "pickles from https://zenodo.org/record/7978538. Or get ImageNet from https://image-net.org "
    "and the split files from "
    "https://github.com/twitter-research/meta-learning-lstm/tree/master/data/miniImagenet"
)


def read(data_dir: Path | None, imagenet_dir: Path | None) -> cache.Dataset:
    """Returns the images, with classes in natural order. Pooled forms have no test split."""
    homes = standard.homes(data_dir, SOURCE.name)
    for home in reversed(homes):
        if path := listing.find(home, "miniimagenet.npz"):
            return standard.read_npz(SOURCE, path, resize=True)
    for home in homes:
        dataset = (
            _from_pickle_pair(home)
            or _from_cache_pickles(home)
            or _from_split_files(home, homes, imagenet_dir)
            or _from_class_folders(home)
        )
        if dataset:
            return dataset
    if imagenet_dir is not None:  # Its owner means to build from it, and lacks the split files.
        raise standard.not_found("miniImageNet", data_dir, _ACCEPTED, _ADVICE)
    try:
        return _downloaded()
    except download.DownloadError as error:
        advice = f"{_ADVICE}\n{error}"
        raise standard.not_found("miniImageNet", data_dir, _ACCEPTED, advice) from error


def _downloaded() -> cache.Dataset:
    """The listed checksums are not verified, so the content of each file is checked."""
    names: list[str] = []

    def convert(writer: cache.Writer, path: Path) -> list[str]:
        before, counts = len(names), _add_cache_pickle(writer, path, names)
        if not len(names) - before == len(counts) == _DOWNLOADED_CLASSES[path.name]:
            raise DataError(
                f"It should hold {_DOWNLOADED_CLASSES[path.name]} classes that no other part has, "
                f"but holds {len(counts)} classes, of which {len(names) - before} are new."
            )
        if set(counts) != {_IMAGES_PER_CLASS}:
            writer.warn(
                f"The downloaded {path.name} does not have {_IMAGES_PER_CLASS} images in each "
                "class, so results cannot be compared with published ones."
            )
        return names

    return _in_natural_order(download.read(DOWNLOAD, convert))


def _file_set(home: Path, names: Iterable[str]) -> list[Path]:
    """Returns all of the files or none, and refuses a part of them."""
    found = {name: listing.find(home, name) for name in names}
    present = [path for path in found.values() if path]
    if present and (absent := [name for name, path in found.items() if not path]):
        raise DataError(
            f"{home} has {present[0].name} but not {' or '.join(absent)}. miniImageNet needs all "
            f"of {', '.join(found)}."
        )
    return present


def _from_split_files(
    home: Path, homes: list[Path], imagenet_dir: Path | None
) -> cache.Dataset | None:
    if not listing.find(home, *(f"{part}.csv" for part in _PARTS)):
        return None
    places = [listing.find(home, "images")]
    places += [listing.find(folder, "imagenet", "ILSVRC2012", "ILSVRC") for folder in homes]
    root = imagenet_dir or next((place for place in places if place), None)
    if root is None and (pooled := _from_class_folders(home)):
        return pooled
    paths = _file_set(home, (f"{part}.csv" for part in _PARTS))
    root = root or home
    for inner in ("ILSVRC", "Data", "CLS-LOC", "train", "ILSVRC2012_img_train"):
        if (root / inner).is_dir():
            root /= inner
    parts = {part: split_files.locate(path, root) for part, path in zip(_PARTS, paths, strict=True)}
    return _from_files(home, parts)


def _from_class_folders(home: Path) -> cache.Dataset | None:
    parts = folders.split_folders(home) or {"train": listing.find(home, "images") or home}
    if "train" not in parts:
        return None
    # Look before listing every file: this may be a folder of other data sets, or all of ImageNet.
    found = [listing.subfolders(part) for part in parts.values()]
    count = len({name_key(path.name) for paths in found for path in paths})
    if not 5 <= count <= SOURCE.classes or not any(map(_holds_images, found[0][:5])):
        return None
    return _from_files(home, {part: folders.class_files(path) for part, path in parts.items()})


def _holds_images(folder: Path) -> bool:
    return any(map(images.has_image_suffix, listing.children(folder)))


def _from_files(home: Path, parts: dict[str, folders.ClassFiles]) -> cache.Dataset:
    """Pools parts whose classes are disjoint. Parts with the same classes are already a split."""
    test = parts.pop("test") if set(parts.get("test", ())) & set(parts["train"]) else None
    pooled: folders.ClassFiles = {}
    for part in parts.values():
        for name, files in part.items():
            pooled.setdefault(name, []).extend(files)
    # The order of the rows in a split file must not decide which images are tested.
    for files in pooled.values():
        files.sort(key=lambda file: listing.natural_key(os.path.basename(file)))
    splits = {"train": pooled, "test": test} if test else {"train": pooled}
    return folders.ImageFiles(home, splits).load(SOURCE.name, SOURCE.size, SOURCE.channels)


def _from_cache_pickles(home: Path) -> cache.Dataset | None:
    short = [f"mini-imagenet-cache-{part}.pkl" for part in _PARTS]
    paths = _file_set(home, DOWNLOAD.files if listing.find(home, DOWNLOAD.files[1]) else short)
    if not paths:
        return None

    def convert(writer: cache.Writer) -> list[str]:
        names: list[str] = []
        for path in paths:
            _add_cache_pickle(writer, path, names)
        return names

    stamp = listing.stamp(home, paths)
    return _in_natural_order(cache.cached(SOURCE.name, str(paths[0].resolve()), stamp, convert))


def _add_cache_pickle(writer: cache.Writer, path: Path, names: list[str]) -> Sequence[int]:
    """Adds a part's images, and its new classes to `names`. Returns the size of each class."""
    pictures, class_dict = read_pickle(path, "image_data", "class_dict")
    try:
        groups = {str(name): [pictures[i] for i in at] for name, at in class_dict.items()}
    except (AttributeError, LookupError, TypeError) as error:
        raise DataError(
            f"{path}: class_dict must map each class to positions in image_data ({error}). "
            "Download it again."
        ) from error
    for name, group in groups.items():
        if name not in names:
            names.append(name)
        _add(writer, path, "train", group, [names.index(name)] * len(group))
    return [len(group) for group in groups.values()]


def _in_natural_order(dataset: cache.Dataset) -> cache.Dataset:
    names = sorted(dataset.classes, key=listing.natural_key)
    table = np.array([names.index(name) for name in dataset.classes], np.int32)
    splits = {name: cache.Split(s.x, table[s.y]) for name, s in dataset.splits.items()}
    return cache.Dataset(splits, names, dataset.digest)


def _from_pickle_pair(home: Path) -> cache.Dataset | None:
    paths = _file_set(home, ("train.pkl", "test.pkl"))
    if not paths:
        return None

    def convert(writer: cache.Writer) -> list[str]:
        pictures, labels = {}, {}
        for split, path in zip(("train", "test"), paths, strict=True):
            pictures[split], values = read_pickle(path, "images", "labels")
            labels[split] = arrays.flat_labels(str(path), arrays.as_array(str(path), values))
        names, codes = arrays.encode_labels(str(home), labels)
        for split, path in zip(("train", "test"), paths, strict=True):
            _add(writer, path, split, pictures[split], codes[split].tolist())
        return names

    return cache.cached(SOURCE.name, str(paths[0].resolve()), listing.stamp(home, paths), convert)


def _add(writer: cache.Writer, path: Path, split: str, pictures: Any, labels: list[int]) -> None:
    """Adds images one by one, since those in a list may differ in size."""
    where = str(path)
    if not isinstance(pictures, list | np.ndarray) or not labels or len(pictures) != len(labels):
        raise DataError(f"{where} must list images, and one label for each. Download it again.")
    batches = [arrays.as_array(where, picture)[None] for picture in pictures]
    for x in batches:
        arrays.check_inputs(where, x.shape, x.dtype, 1)
    brightest = max(255 if x.dtype == np.uint8 else x.max() for x in batches)
    for x, label in zip(batches, labels, strict=True):
        x = standard.shaped(SOURCE, where, arrays.as_bytes(where, x, brightest), resize=True)
        writer.add(split, x, [label])
