"""An image as people have it, to upright RGB pixels. Pillow does the work."""

import contextlib
import hashlib
import io
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np

from qcandle.base.errors import QcandleError

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_PIXELS = 64_000_000
LONGEST_SIDE = 65_535  # JPEG's limit. Scaling takes 48 bytes for each pixel of a side
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF")  # Pillow knows more, some of which run other programs


def _pillow() -> Any:
    try:
        import PIL.Image
        import PIL.ImageOps
    except ImportError:
        raise QcandleError('Images need Pillow. In a checkout of qcandle, run `pip install ".[vision]"`.') from None
    return PIL


class Picture:
    """An image whose header has been read. It stays compressed until its pixels are asked for."""

    def __init__(self, source: Any, name: str) -> None:
        """`source` is the bytes of a file or a Pillow image, which is copied."""
        self.name, self._pillow = name, _pillow()
        if not isinstance(source, bytes | self._pillow.Image.Image):
            raise QcandleError(f"{name} is a {type(source).__name__}. Give a path, a file's bytes or a Pillow image.")
        self._source = source
        width, height = self._opened().size
        self.pixels = width * height
        if not 0 < self.pixels <= MOST_PIXELS or max(width, height) > LONGEST_SIDE:
            raise QcandleError(
                f"{name} is {width} x {height}, but an image may have 1 to {MOST_PIXELS:,} pixels, "
                f"and {LONGEST_SIDE:,} along a side. Scale it down."
            )
        if not isinstance(source, bytes):
            image = self._source = self._upright_rgb(source)
            source = b"%d %d " % image.size + image.tobytes()
        self.digest = hashlib.sha256(source).digest() + bytes([source is self._source])

    def rgb(self) -> "Image":
        return self._upright_rgb(self._opened()) if isinstance(self._source, bytes) else self._source

    def _opened(self) -> "Image":
        if not isinstance(self._source, bytes):
            return self._source
        self._pillow.Image.init()
        with self._explained():
            formats = [name for name in _FORMATS if name in self._pillow.Image.OPEN]
            return self._pillow.Image.open(io.BytesIO(self._source), formats=formats)

    def _upright_rgb(self, image: "Image") -> "Image":
        """As in transformers, what is transparent is white. Of an animation, the first frame."""
        module = self._pillow.Image
        with self._explained():
            image = self._pillow.ImageOps.exif_transpose(image)
            if image.mode.startswith("I;16"):  # which Pillow would clip, and not scale
                image = module.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            if image.has_transparency_data:
                image = module.alpha_composite(module.new("RGBA", image.size, "white"), image.convert("RGBA"))
            return image if image.mode == "RGB" else image.convert("RGB")

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._pillow.UnidentifiedImageError:
            known = ", ".join(_FORMATS)
            raise QcandleError(f"{self.name} is not in a known image format. Save it as one of {known}.") from None
        except (self._pillow.Image.DecompressionBombError, self._pillow.Image.DecompressionBombWarning):
            raise QcandleError(f"{self.name} has more than {MOST_PIXELS:,} pixels. Scale it down.") from None
        except Exception as error:  # Pillow's decoders raise many kinds
            raise QcandleError(f"{self.name} is damaged or cut short ({error}). Save it again.") from None
