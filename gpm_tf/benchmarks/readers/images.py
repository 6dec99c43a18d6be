"""Brings any image file or array of pixels to uint8 `[size, size, channels]`."""

from __future__ import annotations

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from gpm_tf.benchmarks.base import DataError

MAX_FILE_PIXELS = 80_000_000
MAX_IMAGE_SIZE = 1024

# Only formats that Pillow decodes by itself: for EPS, say, it would run Ghostscript.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_SUFFIXES = (".bmp", ".gif", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp")
_SIDECARS = (".aae", ".csv", ".db", ".ini", ".json", ".md", ".txt", ".xml", ".xmp", ".yaml", ".yml")


def may_be_image(path: str) -> bool:
    """False for the notes and annotations kept beside images. Content decides for the rest."""
    return not path.lower().endswith(_SIDECARS)


def has_image_suffix(path: Path) -> bool:
    """True for a file that is named like an image."""
    return path.suffix.lower() in _SUFFIXES and path.is_file()


def check_size(path: str) -> None:
    """Raises a `DataError` for an image past the limit. Reads only the header."""
    try:
        with _opened(path):
            pass
    except DataError:
        raise
    except Exception:
        pass  # `read_image` reports unreadable files.


def read_image(path: str, size: int, channels: int, bit_depth: int = 16) -> np.ndarray | None:
    """Returns the image upright and resized, or `None` if it cannot be read.

    `bit_depth` says how many of the bits of a 16-bit grey image are in use.
    """
    try:
        with _opened(path) as image:
            image.draft(None, (4 * size, 4 * size))  # Large JPEGs decode faster at a lower scale.
            image.load()
            with contextlib.suppress(Exception):  # Broken EXIF data does not spoil the pixels.
                ImageOps.exif_transpose(image, in_place=True)
            if bit_depth < 16 and image.mode.startswith("I"):
                _check_depth(path, int(np.asarray(image).max()), bit_depth)
            return _standardise(image, size, channels, bit_depth)
    except (DataError, MemoryError):
        raise
    except Exception:  # Pillow's decoders raise many kinds on damaged files.
        return None


def channels_last(x: np.ndarray) -> np.ndarray | None:
    """Returns a batch as `[n, h, w, c]`, or `None` if it does not have the shape of images."""
    if x.ndim == 3:
        return x[..., None]
    if x.ndim == 4 and x.shape[3] in (1, 3, 4):
        return x
    if x.ndim == 4 and x.shape[1] in (1, 3, 4):
        return x.transpose(0, 2, 3, 1)
    return None


def resize_batch(x: np.ndarray, size: int, channels: int) -> np.ndarray:
    """Resizes uint8 images `[n, h, w, c]` exactly as `read_image` would their files."""
    if x.shape[1:] == (size, size, channels):
        return x
    out = np.empty((len(x), size, size, channels), np.uint8)
    for i, pixels in enumerate(x[..., 0] if x.shape[3] == 1 else x):
        out[i] = _standardise(Image.fromarray(pixels), size, channels)
    return out


@functools.cache
def _formats() -> list[str]:
    Image.init()
    return [name for name in _FORMATS if name in Image.OPEN]


@contextlib.contextmanager
def _opened(path: str) -> Iterator[Image.Image]:
    if not os.path.isfile(path):  # Opening a named pipe would wait for ever.
        raise FileNotFoundError(path)
    with warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=_formats()) as image:
                if image.width * image.height > MAX_FILE_PIXELS:
                    raise Image.DecompressionBombError
                yield image
        except Image.DecompressionBombError:
            raise DataError(
                f"{path} is larger than the limit of {MAX_FILE_PIXELS // 10**6} megapixels. "
                "Shrink it or remove it."
            ) from None


def _check_depth(path: str, brightest: int, bit_depth: int) -> None:
    if brightest.bit_length() > bit_depth:
        raise DataError(
            f"{path} holds the value {brightest}, which {bit_depth} bits cannot. Raise "
            f"`bit_depth` to at least {brightest.bit_length()}."
        )


def _standardise(image: Image.Image, size: int, channels: int, bit_depth: int = 16) -> np.ndarray:
    if image.mode.startswith(("I", "F")):
        # Pillow's own conversion clips at 255, which turns a 16-bit image white.
        values = np.nan_to_num(np.asarray(image, np.float32))
        white = 2**bit_depth - 1
        if image.mode == "F":
            white = 1 if values.max() <= 1 else max(255, values.max())
        image = Image.fromarray(np.rint(values.clip(0, white) * (255 / white)).astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    mode = "L" if channels == 1 else "RGB"
    if image.mode != mode:
        image = image.convert(mode)
    if image.size != (size, size):
        image = image.resize((size, size), Image.Resampling.BILINEAR)
    return np.asarray(image).reshape(size, size, channels)
