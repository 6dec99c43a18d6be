"""Downloads the data sets that TFDS does not have."""

from __future__ import annotations

import dataclasses
import http.client
import os
import shutil
import sys
import threading
import urllib.request
from collections.abc import Callable, Sequence
from pathlib import Path

from gpm_tf.benchmarks.base import DataError
from gpm_tf.benchmarks.readers import cache
from gpm_tf.benchmarks.readers.progress import ProgressBar

PROBE_SECONDS = 5.0
SILENCE_SECONDS = 30.0


class DownloadError(DataError):
    """A download could not start, broke off, or brought another file than the expected one."""


@dataclasses.dataclass(frozen=True)
class Download:
    """The files of a data set on a server.

    Attributes:
        url: The folder that holds the files. The variable `GPM_TF_MIRROR` takes its place.
        terms: Who made the data and how it may be used; shown before the download starts.
    """

    name: str
    url: str
    files: tuple[str, ...]
    terms: str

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
            if reason := obstacle(download.address(missing[0])):
                raise DownloadError(f"It cannot be downloaded: {reason}.")
            print(f"Downloading {download.name} to {folder}\n{download.terms}", file=sys.stderr)
        names: Sequence[str] = []
        for file in download.files:
            address = download.address(file)
            if file in missing:
                _fetch(address, folder / file)
            try:
                names = convert(writer, folder / file)
            except DataError as error:
                (folder / file).unlink()
                raise DownloadError(
                    f"{address} sent another file than the expected one. {error}\nThe file was "
                    "deleted. Run the same command to try again; if it fails again, check for a "
                    "proxy or a login page, or set GPM_TF_MIRROR to a server that has the files."
                ) from error
        return names

    dataset = cache.cached(download.name, "download", "", fetch_and_convert)
    shutil.rmtree(folder, ignore_errors=True)
    return dataset


def obstacle(url: str) -> str | None:
    """Says within seconds why a download would fail, where a downloader may wait for minutes."""
    if os.environ.get("GPM_TF_OFFLINE", "0") not in ("", "0"):
        return "GPM_TF_OFFLINE is set"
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


def _fetch(address: str, path: Path) -> None:
    """Pooch writes to a temporary file, and gives it its name once it is whole."""
    import pooch
    import requests

    pooch.get_logger().setLevel("WARNING")
    try:
        with _Bar(desc=path.name, total=1, unit="B", unit_scale=True, delay=0.1) as bar:
            downloader = pooch.HTTPDownloader(bar, chunk_size=2**16, timeout=SILENCE_SECONDS)
            pooch.retrieve(address, None, path.name, path.parent, downloader=downloader)
    except requests.RequestException as error:
        raise DownloadError(
            f"The download of {address} broke off: {error}\nRun the same command to try again; "
            "the files that arrived whole are kept."
        ) from error


class _Bar(ProgressBar):
    def reset(self, total: float | None = None) -> None:
        """Pooch empties and refills the bar at the end. Keep the clock, and so the true speed."""
        self.n = 0
