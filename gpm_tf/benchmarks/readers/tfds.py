"""Gets a data set through TensorFlow Datasets, which is imported only if it has work to do."""

from __future__ import annotations

import http.client
import os
import threading
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import cache, standard
from gpm_tf.benchmarks.readers.catalog import Source

_PROBE_SECONDS = 5.0


def read(source: Source, data_dir: Path | None) -> cache.Dataset:
    """Returns the data set from our cache, TFDS's folder, the original files or a download."""

    def convert(writer: cache.Writer) -> list[str]:
        originals = None
        if not any(_tfds_dir().glob(f"{source.tfds_name}/[0-9]*/dataset_info.json")):
            originals = _originals(source, data_dir)
            if originals is None and (obstacle := _download_obstacle(source)):
                raise _missing(source, data_dir, f"TFDS cannot download it: {obstacle}")
        for split, x, y in _batches(source, data_dir, originals):
            writer.add(split, x, y)
        return standard.label_names(source)

    # TFDS checks its files against checksums, so the result is the same wherever they came from.
    return cache.cached(source.name, "tfds", "", convert)


def _tfds_dir() -> Path:
    return Path(os.environ.get("TFDS_DATA_DIR") or "~/tensorflow_datasets").expanduser()


def _originals(source: Source, data_dir: Path | None) -> Path | None:
    """Returns the folder with the original files. Sizes tell MNIST's from Fashion-MNIST's."""
    for home in standard.homes(data_dir, source.name, source.tfds_name):
        if all(
            (home / name).is_file() and (home / name).stat().st_size == size
            for name, size in source.originals.items()
        ):
            return home
    return None


def _download_obstacle(source: Source) -> str | None:
    """Says why a download would fail. TFDS itself retries for minutes, and has no timeout."""
    if os.environ.get("GPM_TF_OFFLINE", "0") not in ("", "0"):
        return "GPM_TF_OFFLINE is set"
    url = source.url + next(iter(source.originals))
    outcome: list[str | None] = [f"{url} did not answer within {_PROBE_SECONDS:g} seconds"]

    def probe() -> None:
        try:
            urllib.request.urlopen(url, timeout=2 * _PROBE_SECONDS).close()
            outcome.append(None)
        except (OSError, http.client.HTTPException) as error:
            # TFDS has certificates of its own, which may do where Python's are missing.
            outcome.append(None if "CERTIFICATE_VERIFY" in str(error) else f"{url} gave {error}")

    # In a thread, because no timeout applies to looking up a host's name.
    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(_PROBE_SECONDS)
    return outcome[-1]


def _batches(
    source: Source, data_dir: Path | None, originals: Path | None
) -> Iterator[tuple[str, np.ndarray, np.ndarray]]:
    try:
        import tensorflow_datasets as tfds

        builder = tfds.builder(source.tfds_name, data_dir=str(_tfds_dir()))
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
        for name, size in source.originals.items():
            if (home / name).is_file() and (found := (home / name).stat().st_size) != size:
                advice += (
                    f"\n{home / name} has {found:,} bytes, not {size:,}: it is incomplete, or "
                    "belongs to another data set."
                )
    accepted = [*standard.layouts(source.name), originals]
    return standard.not_found(source.name, data_dir, accepted, advice)
