"""Gives a prompt the tokens of its images, and runs the vision tower when a step first reads them."""

import functools
import threading
from collections.abc import Callable, Hashable, Mapping
from typing import TYPE_CHECKING

import numpy as np

from qcandle.base import system
from qcandle.base.errors import QcandleError
from qcandle.models.vision.tower import MOST_PATCHES, Tower
from qcandle.program.program import Program
from qcandle.quant.tensor import Tensor
from qcandle.runtime.embedded import Embeddings
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from qcandle.tasks.images.decoding import Picture
from qcandle.text.images import ImagePart, Piece
from qcandle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from PIL.Image import Image

MOST_IMAGES, MOST_PIXELS = 256, 1_000_000_000  # in one chat, since each must be decoded to be checked
_KEPT_BYTES = 64 << 20  # of recent embeddings, for an image that comes again after another prefix


def _id(tokenizer: Tokenizer, token: str) -> int | None:
    ids = tokenizer.encode(token, add_special=False)
    return ids[-1] if ids and tokenizer.token_bytes(ids[-1], special=True) == token.encode() else None


def mismatch(tower: Tower, architecture: str, reader: Engine, tokenizer: Tokenizer) -> str | None:
    """Why a text model cannot read what this tower makes."""
    if architecture not in tower.readers:
        return f"it is for the architecture {tower.readers[0]}, not {architecture}"
    if tower.text_width != (width := reader.program.token_embeds[0].table.columns):
        return f"its embeddings have {tower.text_width} values, not {width}"
    if lacking := [t for t in tower.markers if _id(tokenizer, t) is None]:
        return f"the model has no token {lacking[0]}"
    if 0 < reader.program.lookahead < tower.most_tokens:
        return (
            f"it makes {tower.most_tokens} tokens of an image, but the model reads at most {reader.program.lookahead}"
        )
    return None


class ImageEncoder:
    """Thread-safe. `reader` runs the text model, and `start` loads a program for a number of rows."""

    def __init__(
        self, tower: Tower, tensors: Mapping[str, Tensor], reader: Engine, tokenizer: Tokenizer,
        start: Callable[[Program, int], Engine],
    ) -> None:  # fmt: skip
        self._tower, self._reader, self._start, self.placeholder = tower, reader, start, tower.placeholder
        self._patches, self._stand_in = tower.most_tokens * tower.merged**2, _id(tokenizer, tower.stand_in) or 0
        if self._patches > MOST_PATCHES:
            raise tower.settings.error(f"a tile has {self._patches} patches, which is more than {MOST_PATCHES}")
        self._weights, self._programs = tower.build(tensors)
        self._engines: list[Engine] = []
        self._size = functools.lru_cache(4 * MOST_IMAGES)(lambda digest: list[int]())  # filled in on first sight
        self._recent: dict[Hashable, np.ndarray] = {}  # the most recently used is last
        self._lock = threading.RLock()
        system.renew_lock_after_fork(self, threading.RLock)

    def pieces(self, parts: list[ImagePart]) -> list[list[Piece]]:
        """For each image, the texts and the tokens that take the place of its placeholder."""
        if len(parts) > MOST_IMAGES:
            raise QcandleError(f"The chat has {len(parts)} images, but may have {MOST_IMAGES}. Send fewer.")
        pictures = [Picture(part.image, part.name) for part in parts]
        if sum(picture.pixels for picture in pictures) > MOST_PIXELS:
            raise QcandleError(
                f"The chat's images have over {MOST_PIXELS:,} pixels in all. Send fewer or smaller ones."
            )
        return [self._pieces(picture, part.small) for picture, part in zip(pictures, parts, strict=True)]

    def close(self) -> None:
        with self._lock:
            for engine in self._engines:
                engine.close()
            self._programs, self._engines, self._recent = [], [], {}
            vars(self._weights).clear()  # they hold the file open

    def _pieces(self, picture: Picture, small: bool) -> list[Piece]:
        if not (size := self._size(picture.digest)):
            size[:] = picture.rgb().size  # so a damaged image is refused now, and not in the middle of a step
        layout = self._tower.layout(size[0], size[1], small)
        tiles = functools.cache(lambda: self._tower.tiles(picture.rgb(), small))
        pieces: list[Piece] = [layout.texts[0]]
        for index, (grid, text) in enumerate(zip(layout.grids, layout.texts[1:], strict=True)):
            key = (picture.digest, small, index)
            encode = functools.partial(self._embeddings, key, tiles, index)
            pieces += [Embeddings(key, grid, encode, self._reader).tokens(self._stand_in), text]
        return pieces

    def _embeddings(self, key: Hashable, tiles: "Callable[[], list[Image]]", index: int) -> np.ndarray:
        with self._lock:
            rows = self._recent.pop(key) if key in self._recent else self.encode(tiles()[index])
            self._recent[key] = rows
            while sum(kept.nbytes for kept in self._recent.values()) > _KEPT_BYTES:
                del self._recent[next(iter(self._recent))]
            return rows

    def encode(self, tile: "Image") -> np.ndarray:
        """float32 [tokens, the text model's width]"""
        with self._lock:
            if not self._programs:
                raise QcandleError("The model is closed. Load it again.")
            self._engines = self._engines or [self._start(program, self._patches) for program in self._programs]
            vision, projector = self._engines
            hidden = _run(vision, self._tower.inputs(self._weights, tile))
            return _run(projector, {"merged": self._tower.merge(hidden)})


def _run(engine: Engine, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
    rows = len(next(iter(inputs.values())))
    return engine.step([Feed(Sequence(), [0] * rows, rows, inputs=inputs)])[0]
