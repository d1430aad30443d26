"""Text that arrives in pieces, for parsers written as generators: each yields when it needs more."""

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

T = TypeVar("T")
Parsing = Generator[None, None, T]


class CutOffError(Exception):
    """The text ended in the middle of something."""


class TextStream:
    def __init__(self) -> None:
        self.text, self.ended = "", False  # what has not been taken

    def take(self, length: int) -> str:
        taken, self.text = self.text[:length], self.text[length:]
        return taken

    def more(self) -> Parsing[None]:
        if self.ended:
            raise CutOffError
        yield

    def expect(self, *regexes: re.Pattern[str]) -> Parsing[tuple[int, re.Match[str]]]:
        """Waits until one matches at the start, and takes the match. The first that does wins."""
        while True:
            for index, regex in enumerate(regexes):
                if match := regex.match(self.text):
                    self.take(match.end())
                    return index, match
            yield from self.more()

    def skip(self, prefix: str) -> Parsing[None]:
        """Takes `prefix` if it comes next."""
        while prefix.startswith(self.text) and self.text != prefix and not self.ended:
            yield
        self.text = self.text.removeprefix(prefix)

    def until(
        self, markers: Iterable[tuple[re.Pattern[str], re.Pattern[str]]], emit: Callable[[str], object]
    ) -> Parsing[tuple[int, re.Match[str]] | None]:
        """Emits the text before the first marker, which stays. Each is a regex, and one for its beginnings."""
        markers = list(markers)
        while True:
            found = [
                (m.start(), index, m) for index, (whole, _) in enumerate(markers) if (m := whole.search(self.text))
            ]
            if found:
                start, index, match = min(found, key=lambda each: each[:2])
                emit(self.take(start))
                return index, match
            starts = [m.start() for _, begun in markers if not self.ended and (m := begun.search(self.text))]
            emit(self.take(min(starts, default=len(self.text))))
            if self.ended:
                return None
            yield
