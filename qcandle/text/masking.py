"""Keeps what a message says from becoming a control token.

The first character of anything that is, or could grow into, a control token is swapped for a random number. Digits
pass unchanged through `tojson`, `trim` and the like. They are swapped back once the template's own control tokens have
been cut out, so the rest of the prompt is tokenized as one text. A message that guessed a number would gain only that
character, as text.
"""

import bisect
import re
import secrets
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from qcandle.text.added import AddedTokens


class Masker:
    def __init__(self, control_tokens: Collection[str]) -> None:
        self._tokens = AddedTokens(dict.fromkeys(control_tokens, 0))
        # A word such as "role" must not count as the start of a token.
        self._sorted = sorted(token for token in control_tokens if not token[0].isalnum())
        self._longest = max(map(len, self._sorted), default=0)
        firsts = sorted({"<", *(token[0] for token in control_tokens)})
        self._first = re.compile("|".join(map(re.escape, firsts)))
        # Its one 9 keeps the mark from overlapping itself. It is short because a message may need millions.
        self._mark = f"9{secrets.randbits(39):013o}"
        self._numbers = {first: f"{self._mark}{n:0{len(str(len(firsts)))}}" for n, first in enumerate(firsts)}

    def mask(self, value: Any) -> Any:
        """A copy of JSON-like data with every string masked."""
        if isinstance(value, str):
            return self._mask_text(value)
        if isinstance(value, Mapping):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        return [self.mask(item) for item in value] if isinstance(value, list | tuple) else value

    def unmask(self, text: str) -> str:
        if self._mark in text:
            for character, number in self._numbers.items():
                text = text.replace(number, character)
        return text

    def _mask_text(self, text: str) -> str:
        if not self._first.search(text):
            return text
        for bar in "|｜":  # whatever follows, since a template may cut text out of it
            text = text.replace("<" + bar, self._numbers["<"] + bar)
        pieces: list[str] = []
        end = 0
        for start in sorted({*self._token_starts(text), *self._unfinished_starts(text)}):
            pieces += text[end:start], self._numbers[text[start]]
            end = start + 1
        return "".join((*pieces, text[end:]))

    def _token_starts(self, text: str) -> Iterator[int]:
        position = 0
        while found := self._tokens.find(text, position):
            yield found[0]
            position = found[0] + 1

    def _unfinished_starts(self, text: str) -> Iterator[int]:
        """Where a token starts that the next text might complete."""
        end = len(text.rstrip())
        for match in self._first.finditer(text, max(0, end - self._longest), end):
            tail = text[match.start() : end]
            index = bisect.bisect_right(self._sorted, tail)
            if index < len(self._sorted) and self._sorted[index].startswith(tail):
                yield match.start()
