"""Images as people have them give the pixels that transformers' processor starts from, or an error with the cause."""

import base64
import io
import struct
import sys
import zlib

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.tasks.images.decoding import Picture
from qcandle.text.images import image_parts, with_paths
from tests.support.towers import as_file, picture, user

Image = pytest.importorskip("PIL.Image")


def pixels(source):
    return np.asarray(Picture(source, "It").rgb())


def translucent(mode):
    image = picture(30, 20).convert(mode[:-1])
    image.putalpha(picture(30, 20, 1).convert("L"))
    return image


FILES = {
    "grey": lambda: as_file(picture(30, 20).convert("L"), "JPEG"),
    "one bit": lambda: as_file(picture(30, 20).convert("1"), "BMP"),
    "CMYK": lambda: as_file(picture(30, 20).convert("CMYK"), "JPEG"),
    "alpha": lambda: as_file(translucent("RGBA")),
    "grey with alpha": lambda: as_file(translucent("LA")),
    "transparent palette": lambda: as_file(picture(30, 20).quantize(8), transparency=3),
    "animation": lambda: as_file(picture(30, 20), "GIF", save_all=True, append_images=[picture(30, 20, 1)]),
    "WebP": lambda: as_file(translucent("RGBA"), "WEBP"),
    "TIFF": lambda: as_file(picture(30, 20), "TIFF"),
}


@pytest.mark.parametrize("kind", FILES)
def test_colours_are_those_of_transformers(kind):
    processor = pytest.importorskip("transformers").Gemma3ImageProcessorPil(
        do_resize=False, do_rescale=False, do_normalize=False
    )
    data = FILES[kind]()
    expected = processor(Image.open(io.BytesIO(data)))["pixel_values"][0].transpose(1, 2, 0)
    for source in (data, Image.open(io.BytesIO(data))):
        np.testing.assert_array_equal(pixels(source), expected)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", [2, 3, 6, 8])
def test_exif_rotation_is_that_of_transformers(format, orientation):
    exif = Image.Exif()
    exif[0x112] = orientation
    data = as_file(picture(30, 20), format, exif=exif)
    expected = pytest.importorskip("transformers.image_utils").load_image(Image.open(io.BytesIO(data)))
    assert expected.size == ((20, 30) if orientation > 4 else (30, 20))
    np.testing.assert_array_equal(pixels(data), expected)


def test_sixteen_bits_are_scaled():
    grey = np.asarray(picture(30, 20).convert("L"))
    np.testing.assert_array_equal(pixels(as_file(Image.fromarray(grey.astype(np.uint16) * 257)))[..., 1], grey)


def test_a_pillow_image_is_copied():
    image = picture(30, 20)
    first = Picture(image, "It")
    image.putpixel((3, 3), (1, 2, 3))
    assert first.digest != Picture(image, "It").digest and first.rgb().getpixel((3, 3)) != (1, 2, 3)


def claiming(width, height):
    """A PNG whose header gives another size."""
    data = as_file(picture(8, 8))
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("source", "problem"),
    [
        (lambda: b"", "known image format"),
        (lambda: b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "known image format"),
        (lambda: as_file(picture(300, 200), "JPEG")[:2000], "cut short"),
        (lambda: claiming(9000, 9000), "64,000,000 pixels"),
        (lambda: claiming(12000, 12000), "64,000,000 pixels"),
        (lambda: claiming(10**6, 10**6), "64,000,000 pixels"),
        (lambda: claiming(10**7, 1), "along a side"),
        (lambda: Image.new("RGB", (0, 5)), "0 x 5"),
        (lambda: np.zeros((4, 4, 3)), "ndarray"),
    ],
)
def test_refusals(source, problem):
    with pytest.raises(QcandleError, match=problem):
        pixels(source())


def test_a_missing_pillow_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "PIL.Image", None)
    with pytest.raises(QcandleError, match=r"\[vision\]"):
        Picture(b"", "It")


def test_spellings_of_a_part(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := as_file(picture(31, 20)))
    head = "data:image/png;base64,"
    texts = [base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")]
    parts = [{"type": "image_url", "image_url": {"url": head + text.decode()}} for text in texts]
    parts += [{"type": kind, "image_url": head + texts[0].decode()} for kind in ("image_url", "input_image")]
    parts += [{"type": "image", "image": source} for source in (path, str(path), data, bytearray(data))]
    parts += [{"type": "image", "path": str(path)}]
    assert [part.image for part in image_parts(with_paths([{"role": "user", "content": parts}]))] == [data] * len(parts)


def test_only_python_callers_open_paths_and_nobody_fetches(tmp_path):
    (path := tmp_path / "a.png").write_bytes(as_file(picture(9, 9)))
    by_url = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": str(path)}}]}
    for messages in ([user() | {"content": [{"type": "image", "image": str(path)}]}], with_paths([by_url])):
        with pytest.raises(QcandleError, match="data: URL"):
            list(image_parts(messages))
    with pytest.raises(QcandleError, match="data: URL"):
        list(image_parts(with_paths([{"role": "user", "content": [{"type": "image", "url": path.as_uri()}]}])))
    with pytest.raises(QcandleError, match=r"Cannot read the image .*absent"):
        list(image_parts([user(tmp_path / "absent.png")]))
