"""Gets a data set through TensorFlow Datasets, which is imported only if it has work to do."""

from __future__ import annotations

import gzip
import hashlib
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import cache, download, standard
from gpm_tf.benchmarks.readers.catalog import Source


def read(source: Source, data_dir: Path | None) -> cache.Dataset:
    """Returns the data set from our cache, TFDS's folder, the original files or a download."""

    def convert(writer: cache.Writer) -> list[str]:
        originals = None
        if not _is_prepared(source):
            originals, url = _originals(source, data_dir), source.url + next(iter(source.originals))
            if originals is None and (obstacle := download.obstacle(url)):
                raise _missing(source, data_dir, f"TFDS cannot download it: {obstacle}")
        for split, x, y in _batches(source, data_dir, originals):
            writer.add(split, x, y)
        return standard.label_names(source)

    # The files are checked against checksums, so the result is the same wherever they came from.
    return cache.cached(source.name, "tfds", "", convert)


def _tfds_dir() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def _is_prepared(source: Source) -> bool:
    """Whether TFDS has the version that it would read. It downloads again in place of any other."""
    versions = _tfds_dir().glob(f"{source.tfds_name}/*/dataset_info.json")
    if not (found := {path.parent.name for path in versions}):
        return False
    import tensorflow_datasets as tfds

    return str(tfds.builder_cls(source.tfds_name).VERSION) in found


def _originals(source: Source, data_dir: Path | None) -> Path | None:
    """Returns the folder with the original files."""
    for home in standard.homes(data_dir, source.name, source.tfds_name):
        if all(_is_original(source, home / name) for name in source.originals):
            return home
    return None


def _is_original(source: Source, path: Path) -> bool:
    """Names are not enough: MNIST's and Fashion-MNIST's files have the same ones."""
    try:
        if not source.unpacked:
            return path.stat().st_size == source.originals[path.name]
        with gzip.open(path) as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except (OSError, EOFError, zlib.error):
        return False
    return digest.startswith(source.unpacked[list(source.originals).index(path.name)])


def _builder(source: Source, originals: Path | None) -> Any:
    import tensorflow_datasets as tfds

    builder_class = tfds.builder_cls(source.tfds_name)
    if originals and source.unpacked:
        # Debian and others compress the files anew, which TFDS's checksums would refuse. Their
        # content has been checked, so TFDS is given the checksums of these copies.
        checksum = tfds.core.download.checksums.compute_url_info
        infos = {source.url + name: checksum(originals / name) for name in source.originals}
        members = {"url_infos": infos, "__module__": builder_class.__module__}
        with tfds.core.registered.skip_registration():
            builder_class = type(builder_class.__name__, (builder_class,), members)
    return builder_class(data_dir=str(_tfds_dir()))


def _batches(
    source: Source, data_dir: Path | None, originals: Path | None
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    try:
        import tensorflow_datasets as tfds

        builder = _builder(source, originals)
        config = tfds.download.DownloadConfig(manual_dir=originals, try_download_gcs=False)
        builder.download_and_prepare(download_config=config)
        for split in ("train", "test"):
            dataset = builder.as_dataset(split=split, as_supervised=True, shuffle_files=False)
            for x, y in dataset.batch(1024).as_numpy_iterator():
                yield split, x, y
    except Exception as error:  # TFDS lets through the errors of requests, TensorFlow and others.
        cause = " ".join(str(error).split())[:300]
        reason = f"TFDS failed in {_tfds_dir()} with {type(error).__name__}: {cause}"
        raise _missing(source, data_dir, reason) from error


def _missing(source: Source, data_dir: Path | None, reason: str) -> DataError:
    originals = f"the original files in DIR/{source.name}/ or DIR: {', '.join(source.originals)}"
    advice = f"{reason}.\nThe original files are under {source.url}"
    for home in standard.homes(data_dir, source.name, source.tfds_name):
        for path in (home / name for name in source.originals):
            if path.exists() and not _is_original(source, path):
                advice += f"\n{path} is damaged, or belongs to another data set."
    accepted = [*standard.layouts(source.name), originals]
    return standard.not_found(source.name, data_dir, accepted, advice)
