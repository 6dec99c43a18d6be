import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from gpm_tf.benchmarks import DataError, OwnData
from gpm_tf.benchmarks.readers import images
from tests.benchmarks import fakes

GREY = Image.new("RGB", (30, 17), (100, 100, 100))
RED = Image.new("RGB", (30, 17), (200, 20, 40))


@pytest.mark.parametrize(
    ("name", "image", "colour"),
    [
        *[
            (f"a.{kind}", RED, (200, 20, 40))
            for kind in ("JPG", "png", "gif", "tif", "webp", "ppm")
        ],
        ("cmyk.jpg", RED.convert("CMYK"), (200, 20, 40)),
        ("palette.png", RED.quantize(), (200, 20, 40)),
        ("grey.png", GREY.convert("L"), 100),
        ("bits.png", Image.new("1", (5, 5), 1), 255),
        ("16.png", Image.fromarray(np.full((9, 9), 25700, np.uint16)), 100),
        ("16.tif", Image.fromarray(np.full((9, 9), 25700, ">u2")), 100),
        ("float.tif", Image.new("F", (9, 9), 0.4), 102),
        ("opaque.png", RED.convert("RGBA"), (200, 20, 40)),
        ("clear.png", Image.new("RGBA", (9, 9), (200, 20, 40, 0)), 255),
        ("half.png", Image.new("LA", (9, 9), (0, 128)), 127),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_formats_and_modes_keep_their_colour(tmp_path, name, image, colour):
    image.save(tmp_path / name)
    pixels = images.read_image(str(tmp_path / name), 8, 3)
    np.testing.assert_allclose(pixels.astype(int), np.broadcast_to(colour, (8, 8, 3)), atol=3)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif"])
def test_exif_rotation_is_applied(tmp_path, name):
    upright = np.zeros((16, 16), np.uint8)
    upright[:8, 8:] = 255
    exif = Image.Exif()
    exif[0x0112] = 6  # Turn clockwise to view.
    Image.fromarray(np.rot90(upright)).save(tmp_path / name, exif=exif)
    pixels = images.read_image(str(tmp_path / name), 16, 1)
    np.testing.assert_allclose(pixels[..., 0].astype(int), upright, atol=5)


@pytest.mark.parametrize("side", [9_000, 60_000])
def test_a_huge_image_is_refused_before_any_is_decoded(data, monkeypatch, side):
    path = fakes.write_own_data(data, [2]) / "task1" / "test" / "1" / "huge.png"
    GREY.save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", side, side)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)
    monkeypatch.setattr(images, "read_image", None)
    with pytest.raises(DataError, match=r"huge\.png is larger than the limit of 80 megapixels"):
        OwnData(data).prepare()
