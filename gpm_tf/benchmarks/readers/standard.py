"""The two layouts that every public data set may have: `NAME.npz`, `NAME/{train,test}/CLASS/*`."""

from __future__ import annotations

import math
from pathlib import Path

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.names import loose_key
from gpm_tf.benchmarks.readers import arrays, cache, folders, images, listing
from gpm_tf.benchmarks.readers.catalog import Source
from gpm_tf.benchmarks.readers.npz import NpzFile


def homes(data_dir: Path | None, *names: str) -> list[Path]:
    """Returns the folders that may hold a data set's files: `DIR/NAME`, then `DIR`."""
    if data_dir is None:
        return []
    if not data_dir.is_dir():
        problem = "is a file" if data_dir.exists() else "does not exist"
        raise DataError(f"The data folder {data_dir} {problem}. Set `data_dir` to a folder.")
    found = [listing.find(data_dir, name) for name in names]
    return list(dict.fromkeys([*(path for path in found if path and path.is_dir()), data_dir]))


def layouts(name: str) -> list[str]:
    """Describes the two layouts, for `not_found`."""
    return [
        f"DIR/{name}.npz with x_train, y_train, x_test, y_test",
        f"DIR/{name}/train/CLASS/* and DIR/{name}/test/CLASS/*",
    ]


def not_found(name: str, data_dir: Path | None, accepted: list[str], advice: str) -> DataError:
    """Returns the error for a missing data set."""
    place = f"in {data_dir}" if data_dir else "(no --data_dir was given)"
    lines = "".join(f"  - {layout}\n" for layout in accepted)
    return DataError(
        f"The data set {name} was not found {place}. "
        f"With --data_dir=DIR, these layouts are accepted:\n{lines}{advice}"
    )


def read(source: Source, data_dir: Path | None) -> cache.Dataset | None:
    """Returns the data set if `data_dir` has it in either layout."""
    if data_dir is None:
        return None
    names = [name for name in (source.name, source.tfds_name) if name]
    candidates = homes(data_dir, *names)
    if path := listing.find(data_dir, *(f"{name}.npz" for name in names)):
        return read_npz(source, path)
    for home in candidates:
        # `data_dir` may be the data set's own folder, but then only its name can say so.
        named = loose_key(home.absolute().name) in map(loose_key, names)
        if named and (splits := folders.split_folders(home)):
            if not {"train", "test"} <= set(splits):
                raise DataError(f"{home} needs both train/CLASS/* and test/CLASS/*. Add the other.")
            files = folders.ImageFiles.from_folder(home)
            return _with_labels(source, home, files.load(source.name, source.size, source.channels))
    return None


def read_npz(source: Source, path: Path, resize: bool = False) -> cache.Dataset:
    """Reads `NAME.npz`, whose labels are the data set's own."""

    def convert(writer: cache.Writer) -> list[str]:
        file = NpzFile(path)
        if "test" not in file.labels:
            raise DataError(f"{path} has no x_test and y_test. Save them in it too.")
        for split in ("train", "test"):
            where = file.where(split)
            labels = checked_labels(source, where, file.labels[split])
            brightest = 255.0
            if file.dtypes[split] != np.uint8:
                brightest = max(x.max() for _, x in file.chunks(split))
            for rows, x in file.chunks(split):
                x = shaped(source, where, arrays.as_bytes(where, x, brightest), resize)
                writer.add(split, x, labels[rows])
        return label_names(source)

    stamp = listing.stamp(path.parent, [path])
    return cache.cached(source.name, str(path.resolve()), stamp, convert)


def label_names(source: Source) -> list[str]:
    """Returns a name for each label."""
    return list(source.class_names or map(str, range(source.classes)))


def checked_labels(source: Source, where: str, labels: np.ndarray) -> np.ndarray:
    """Returns `labels` if they are the data set's own numbers."""
    if labels.dtype.kind == "U" or not np.isin(labels, np.arange(source.classes)).all():
        values = np.unique(labels)
        raise DataError(
            f"{where}: the labels of {source.name} are the integers 0 to {source.classes - 1}, but "
            f"these run from {values[0]} to {values[-1]}. Renumber them, or check the file."
        )
    return labels


def shaped(source: Source, where: str, x: np.ndarray, resize: bool = False) -> np.ndarray:
    """Returns uint8 images in the data set's shape. Only with `resize` may their size differ."""
    shape = (source.size, source.size, source.channels)
    # A flat colour image could be planar or interleaved, so only grey ones may be flat.
    if source.channels == 1 and x.shape[1:] == (math.prod(shape),):
        return x.reshape(-1, *shape)
    batch = images.channels_last(x)
    if batch is None or not (resize or batch.shape[1:] == shape):
        raise DataError(
            f"{where}: images of {source.name} have shape {shape}, but these have {x.shape[1:]}. "
            "Reshape them, or check that this is the right data set."
        )
    return images.resize_batch(batch, source.size, source.channels)


def _with_labels(source: Source, home: Path, dataset: cache.Dataset) -> cache.Dataset:
    """Gives class folders the data set's labels: by name, by number, or else by their order."""
    names = label_names(source)
    known = {loose_key(name): label for label, name in enumerate(names)}
    keys = [loose_key(name) for name in dataset.classes]
    if all(key in known for key in keys):
        labels = [known[key] for key in keys]
    elif all(key.isdecimal() and int(key) < source.classes for key in keys):
        labels = [int(key) for key in keys]
    elif len(keys) == source.classes:
        labels = list(range(source.classes))
    else:
        raise DataError(
            f"{home} has {len(keys)} class folders, but {source.name} has {source.classes} "
            "classes. Check that it is complete, and that it is the right data set."
        )
    table = np.array(labels, np.int32)
    splits = {name: cache.Split(s.x, table[s.y]) for name, s in dataset.splits.items()}
    return cache.Dataset(splits, names, dataset.digest)
