"""Finds MNIST, Fashion-MNIST, CIFAR, SVHN and notMNIST."""

from __future__ import annotations

import tempfile
import zipfile
import zlib
from pathlib import Path

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import (
    arrays,
    cache,
    catalog,
    download,
    folders,
    listing,
    standard,
    tfds,
)
from gpm_tf.benchmarks.readers.pickles import read_pickle

NOTMNIST = catalog.Source("notmnist", size=32, channels=1, classes=10)
NOTMNIST_DOWNLOAD = download.Download(
    NOTMNIST.name,
    url="https://raw.githubusercontent.com/nkundiushuti/notmnist_convert/"
    "669f614cd2bb2fca61bb4683b03f44294a126bb4",
    files=("notmnist.zip",),
    terms=(
        "notMNIST was made by Yaroslav Bulatov from publicly available fonts. This copy is from "
        "https://github.com/nkundiushuti/notmnist_convert; see there for its terms."
    ),
)


def read(source: catalog.Source, data_dir: Path | None) -> cache.Dataset:
    """Returns a data set from the first place that has it. Only notMNIST may lack a test split."""
    if source is NOTMNIST:
        return _notmnist(data_dir)
    dataset = standard.read(source, data_dir)
    if dataset is None and source is catalog.SVHN:
        dataset = _svhn(data_dir)
    return dataset or tfds.read(source, data_dir)


def _svhn(data_dir: Path | None) -> cache.Dataset | None:
    """Reads the two original files. TFDS would insist on a third, of 1.3 GB, that is not used."""
    source = catalog.SVHN
    for home in standard.homes(data_dir, source.name, source.tfds_name):
        train, test = (listing.find(home, name) for name in source.originals)
        if train and test:
            return _from_pair(source, train, test)
    return None


def _notmnist(data_dir: Path | None) -> cache.Dataset:
    homes = standard.homes(data_dir, "notmnist", "notMNIST_small")
    if data_dir and (path := listing.find(data_dir, "notmnist.npz")):
        return standard.read_npz(NOTMNIST, path, resize=True)
    if dataset := standard.read(NOTMNIST, data_dir):
        return dataset
    for home in homes:
        train, test = (listing.find(home, f"notmnist_{split}.pkl") for split in ("train", "test"))
        if train and test:
            return _from_pair(NOTMNIST, train, test)
    for home in homes:
        letters = listing.find(home, "notMNIST_small") or home
        if all(listing.find(letters, letter) for letter in "ABCDEFGHIJ"):
            files = {c: paths for c, paths in folders.class_files(letters).items() if len(c) == 1}
            train_files = {letter: files.get(letter, []) for letter in "abcdefghij"}
            return folders.ImageFiles(letters, {"train": train_files}).load("notmnist", 32, 1)
    for home in homes:
        if archive := listing.find(home, "notmnist.zip"):
            return _from_archive(archive)
    try:
        return download.read(NOTMNIST_DOWNLOAD, _add_archive)
    except download.DownloadError as error:
        accepted = [
            "DIR/notMNIST_small/A/*.png to DIR/notMNIST_small/J/*.png",
            "DIR/notmnist_train.pkl and DIR/notmnist_test.pkl, with features and labels",
            "DIR/notmnist.zip, from https://github.com/nkundiushuti/notmnist_convert",
            *standard.layouts("notmnist"),
        ]
        advice = f"To run without it, leave it out of `FiveDatasets.datasets`.\n{error}"
        raise standard.not_found("notMNIST", data_dir, accepted, advice) from error


def _from_archive(path: Path) -> cache.Dataset:
    stamp = listing.stamp(path.parent, [path])
    return cache.cached("notmnist", str(path.resolve()), stamp, lambda w: _add_archive(w, path))


def _add_archive(writer: cache.Writer, path: Path) -> list[str]:
    """Converts `notmnist.zip`, whose own checksums expose damage."""
    with tempfile.TemporaryDirectory() as folder:
        pair = [Path(folder, f"notmnist_{split}.pkl") for split in ("train", "test")]
        try:
            with zipfile.ZipFile(path) as archive:
                members = {Path(member).name: member for member in archive.namelist()}
                for file in pair:
                    file.write_bytes(archive.read(members[file.name]))
        except (zipfile.BadZipFile, zlib.error, EOFError, KeyError) as error:
            raise DataError(
                f"{path} is not a whole zip file with {pair[0].name} and {pair[1].name} ({error}). "
                "Download it again."
            ) from error
        return _add_pair(writer, NOTMNIST, *pair)


def _from_pair(source: catalog.Source, train: Path, test: Path) -> cache.Dataset:
    stamp = listing.stamp(train.parent, [train, test])
    return cache.cached(
        source.name, str(train.resolve()), stamp, lambda w: _add_pair(w, source, train, test)
    )


def _add_pair(writer: cache.Writer, source: catalog.Source, train: Path, test: Path) -> list[str]:
    for split, path in (("train", train), ("test", test)):
        where = str(path)
        x, y = _read_mat(path) if source is catalog.SVHN else _read_features(path)
        y = arrays.flat_labels(where, y)
        arrays.check_inputs(where, x.shape, x.dtype, len(y))
        x = standard.shaped(source, where, arrays.as_bytes(where, x, x.max()), resize=True)
        writer.add(split, x, standard.checked_labels(source, where, y))
    return standard.label_names(source)


def _read_features(path: Path) -> tuple[np.ndarray, np.ndarray]:
    features, labels = read_pickle(path, "features", "labels")
    return arrays.as_array(str(path), features), arrays.as_array(str(path), labels)


def _read_mat(path: Path) -> tuple[np.ndarray, np.ndarray]:
    import scipy.io

    try:
        content = scipy.io.loadmat(str(path))
        # Examples lie along the last axis, and the digit 0 has the label 10.
        return np.moveaxis(content["X"], -1, 0), np.where(content["y"] == 10, 0, content["y"])
    except Exception as error:  # SciPy raises many kinds on damaged files.
        raise DataError(
            f"Cannot read the arrays X and y from {path}: {error}. Download it again from "
            f"{catalog.SVHN.url}"
        ) from error
