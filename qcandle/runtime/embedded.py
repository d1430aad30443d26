"""Tokens whose embeddings come from an image, and not from the model's table.

They travel in a prompt as ints, so penalties, drafters and token counts need know nothing of them. Each equals only the
same token of the same image, so the prefix cache tells images apart. An image is encoded when a step first reads it.
"""

import itertools
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

import numpy as np

from qcandle.program.node import check_equal


@dataclass(eq=False, repr=False)
class Embeddings:
    """Those of an image, or of one of its tiles: a token for each cell of a grid, row by row."""

    key: Hashable  # equal only if the embeddings are
    grid: tuple[int, int]
    encode: Callable[[], np.ndarray]
    reader: object  # the engine that they are for. Any other, such as a draft model's, reads the tokens' ids
    _rows: np.ndarray | None = field(default=None, init=False)

    def __len__(self) -> int:
        return self.grid[0] * self.grid[1]

    def rows(self) -> np.ndarray:
        """float32 [tokens, width]"""
        if self._rows is None:
            rows = self.encode()
            check_equal("the tokens of an image", len(self), len(rows))
            self._rows = rows
        return self._rows

    def tokens(self, id: int) -> list[int]:
        return [EmbeddedToken(id, self.key, index, self) for index in range(len(self))]


class EmbeddedToken(int):
    """Its value is a token id that stands in wherever one is needed."""

    key: Hashable
    index: int
    source: Embeddings | None

    def __new__(cls, id: int, key: Hashable, index: int, source: Embeddings | None = None) -> "EmbeddedToken":
        token = super().__new__(cls, id)
        token.key, token.index, token.source = key, index, source
        return token

    def __eq__(self, other: object) -> bool:
        return type(other) is EmbeddedToken and self.index == other.index and self.key == other.key

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((self.key, self.index))

    def __reduce__(self) -> tuple:
        return EmbeddedToken, (int(self), self.key, self.index)


def detached(tokens: list[int]) -> list[int]:
    """Equal tokens that keep no image in memory."""
    return [EmbeddedToken(t, t.key, t.index) if type(t) is EmbeddedToken else t for t in tokens]


@dataclass(eq=False, repr=False)
class Run:
    """Consecutive tokens of one `Embeddings`, which start at `place` in some list of tokens."""

    place: int
    source: Embeddings
    part: range  # of the source's tokens

    @property
    def unfinished(self) -> int:
        """How many more tokens the source has."""
        return len(self.source) - self.part.stop


def runs(tokens: list[int], reader: object) -> Iterator[Run]:
    if EmbeddedToken not in map(type, tokens):
        return
    own = (
        (place - token.index, token.source, place)
        for place, token in enumerate(tokens)
        if type(token) is EmbeddedToken and token.source and token.source.reader is reader
    )
    for (origin, source), group in itertools.groupby(own, lambda each: each[:2]):
        places = [place for *_, place in group]
        yield Run(places[0], source, range(places[0] - origin, places[-1] + 1 - origin))


def coordinates(start: int, count: int, found: list[Run], shifts: dict[int, int]) -> np.ndarray:
    """M-RoPE's (time, row, column) for `count` tokens from position `start` (Wang et al., "Qwen2-VL", 2024).

    An image counts for only as many positions as its longer side has tokens. `shifts` has, for the position after each
    image, what is added to positions from there on. The images that end here are added to it.
    """
    shift = shifts[max(earlier)] if (earlier := [end for end in shifts if end <= start]) else 0
    result = np.arange(start + shift, start + shift + count)[:, None].repeat(3, 1)
    for run in found:
        stop, origin = run.place + len(run.part), result[run.place, 0] - run.part.start
        rows, columns = np.divmod(run.part, run.source.grid[1])
        result[run.place : stop] = origin + np.stack([0 * rows, rows, columns], 1)
        if not run.unfinished:
            change = max(run.source.grid) - len(run.source)
            result[stop:] += change
            shift = shifts[start + stop] = shift + change
    return result
