"""Downloads the data sets that TFDS does not have."""

from __future__ import annotations

import dataclasses
import http.client
import itertools
import os
import shutil
import sys
import threading
import urllib.request
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import cache
from gpm_tf.benchmarks.readers.progress import ProgressBar

PROBE_SECONDS = 5.0
SILENCE_SECONDS = 30.0
RETRIES = 2
_OFFLINE = "GPM_TF_OFFLINE is set"


class DownloadError(DataError):
    """A download could not start, broke off, or brought another file than the expected one."""


@dataclasses.dataclass(frozen=True)
class Download:
    """The files of a data set on a server.

    Attributes:
        url: The folder that holds the files. The variable `GPM_TF_MIRROR` takes its place.
        terms: Who made the data and how it may be used; shown before the download starts.
        listed: The size in bytes and the MD5 sum that others list for a file. They are not
            verified, so a file that differs is judged by its content.
    """

    name: str
    url: str
    files: tuple[str, ...]
    terms: str
    listed: Mapping[str, tuple[int, str]] = dataclasses.field(default_factory=dict)

    def address(self, file: str) -> str:
        return f"{(os.environ.get('GPM_TF_MIRROR') or self.url).rstrip('/')}/{file}"


def read(
    download: Download, convert: Callable[[cache.Writer, Path], Sequence[str]]
) -> cache.Dataset:
    """Returns a data set from the cache, downloading and converting it first if need be.

    Files that arrived whole are kept for the next try, until the conversion has succeeded.

    Args:
        download: What to fetch.
        convert: Adds one file's examples to the writer, and returns the class names so far. It
            raises a `DataError` if the content is not what the file should hold.
    """
    folder = cache.cache_dir() / "downloads" / download.name

    def fetch_and_convert(writer: cache.Writer) -> Sequence[str]:
        for leftover in folder.glob("tmp*"):  # From a killed process: this one holds the lock.
            leftover.unlink()
        if missing := [file for file in download.files if not (folder / file).exists()]:
            if _is_offline():
                raise DownloadError(f"It cannot be downloaded: {_OFFLINE}.")
            size = sum(download.listed[file][0] for file in missing if file in download.listed)
            what = f"{download.name} ({size / 1e9:.1f} GB)" if size else download.name
            print(f"Downloading {what} to {folder}\n{download.terms}", file=sys.stderr, flush=True)
        names: Sequence[str] = []
        for file in download.files:
            address, path = download.address(file), folder / file
            if file in missing:
                _fetch(address, path)
            difference = _difference(path, download.listed.get(file))
            try:
                names = convert(writer, path)
            except DataError as error:
                path.unlink()
                raise DownloadError(
                    f"{address} sent another file than the expected one. {difference}{error}\nThe "
                    "file was deleted. Run the same command to try again; if it fails again, check "
                    "for a proxy or a login page, or set GPM_TF_MIRROR to a server that has the "
                    "files."
                ) from error
            if difference:
                warnings.warn(
                    f"{address} may not be the usual copy. {difference}It is used, since its "
                    "content has the expected form.",
                    stacklevel=2,
                )
        return names

    dataset = cache.cached(download.name, "download", "", fetch_and_convert)
    shutil.rmtree(folder, ignore_errors=True)
    return dataset


def obstacle(url: str) -> str | None:
    """Says within seconds why a download would fail, where TFDS may wait for minutes."""
    if _is_offline():
        return _OFFLINE
    outcome: list[str | None] = [f"{url} did not answer within {PROBE_SECONDS:g} seconds"]

    def probe() -> None:
        try:
            urllib.request.urlopen(url, timeout=2 * PROBE_SECONDS).close()
            outcome.append(None)
        except (OSError, ValueError, http.client.HTTPException) as error:
            # The downloaders have certificates of their own, which may do where Python has none.
            outcome.append(None if "CERTIFICATE_VERIFY" in str(error) else f"{url} gave {error}")

    # In a thread, because no timeout applies to looking up a host's name.
    thread = threading.Thread(target=probe, daemon=True)
    thread.start()
    thread.join(PROBE_SECONDS)
    return outcome[-1]


def _is_offline() -> bool:
    return os.environ.get("GPM_TF_OFFLINE", "0") not in ("", "0")


def _difference(path: Path, listed: tuple[int, str] | None) -> str:
    """Returns a sentence on how a file differs from what is listed for it, or nothing."""
    import pooch

    if listed is not None and (size := path.stat().st_size) != listed[0]:
        return f"It has {size:,} bytes, where {listed[0]:,} are listed. "
    if listed is not None and (md5 := pooch.file_hash(str(path), "md5")) != listed[1]:
        return f"Its MD5 sum is {md5}, where {listed[1]} is listed. "
    return ""


def _fetch(address: str, path: Path) -> None:
    """Pooch writes to a temporary file, gives it its name once it is whole, and tries again."""
    import pooch
    import requests

    def attempt(url: str, temporary: str, owner: pooch.Pooch) -> None:
        try:
            with _Bar(desc=path.name, total=1, unit="B", unit_scale=True, delay=0.1) as bar:
                timeout = PROBE_SECONDS, SILENCE_SECONDS
                pooch.HTTPDownloader(bar, chunk_size=2**16, timeout=timeout)(url, temporary, owner)
                announced = bar.total or 0
            if (size := os.path.getsize(temporary)) < announced:  # Before urllib3 2, no error.
                raise requests.ConnectionError(f"only {size:,} of {announced:,} bytes arrived")
        except requests.RequestException as error:
            if next(attempts) <= RETRIES:
                print(f"{path.name}: {type(error).__name__}; trying again.", file=sys.stderr)
            raise

    attempts = itertools.count(1)
    pooch.get_logger().setLevel("WARNING")
    source = pooch.Pooch(
        path.parent, "", {path.name: None}, {path.name: address}, retry_if_failed=RETRIES
    )
    try:
        source.fetch(path.name, downloader=attempt)
    except requests.RequestException as error:
        raise DownloadError(
            f"The download of {address} failed {RETRIES + 1} times: {error}\nCheck the network, "
            "and run the same command to try again; the files that arrived whole are kept."
        ) from error


class _Bar(ProgressBar):
    def reset(self, total: float | None = None) -> None:
        """Pooch empties and refills the bar at the end. Keep the clock, and so the true speed."""
        self.n = 0
