"""Finds added tokens, which are taken out of a text whole before BPE sees it."""

import re
from collections.abc import Collection, Iterator

# Unicode's White_Space. `str.strip()` would also take U+001C to U+001F, which `tokenizers` leaves.
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))


class AddedTokens:
    """Looks tokens up by their first three characters: one pattern for Gemma's thousands would be slow to compile."""

    def __init__(self, ids: dict[str, int], lstrip: Collection[int] = (), rstrip: Collection[int] = ()) -> None:
        self._ids, self._lstrip, self._rstrip = ids, lstrip, rstrip
        lengths: dict[str, set[int]] = {}
        for token in ids:
            lengths.setdefault(token[:3], set()).add(len(token))
        self._lengths = {start: sorted({*found, 1, 2}, reverse=True) for start, found in lengths.items()}
        self._starts = re.compile("|".join(map(re.escape, sorted(lengths, key=len, reverse=True))) or "(?!)")

    def find(self, text: str, position: int = 0) -> tuple[int, str] | None:
        """The first token at or after `position`, and of several there the longest, with where it starts."""
        while match := self._starts.search(text, position):
            start = match.start()
            for length in self._lengths[match[0]]:
                if (token := text[start : start + length]) in self._ids:
                    return start, token
            position = start + 1
        return None

    def split(self, text: str) -> Iterator[str | int]:
        """Token ids, and the non-empty texts between them."""
        position, rstrip = 0, False
        while True:
            start, token = self.find(text, position) or (len(text), "")
            id = self._ids.get(token)
            between = text[position:start].lstrip(_WHITESPACE) if rstrip else text[position:start]
            if between := between.rstrip(_WHITESPACE) if id in self._lstrip else between:
                yield between
            if id is None:
                return
            yield id
            position, rstrip = start + len(token), id in self._rstrip
