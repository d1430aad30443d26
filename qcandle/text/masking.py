"""Keeps what a message says from becoming a control token.

The first character of anything that is, or could grow into, a control token is swapped for a number that no message
can guess. Digits pass unchanged through `tojson`, `trim` and the like. They are swapped back once the template's own
control tokens have been cut out, so the rest of the prompt is tokenized as one text.
"""

import bisect
import re
import secrets
from collections.abc import Collection, Mapping
from typing import Any

from qcandle.text.added import AddedTokens


class Masker:
    def __init__(self, control_tokens: Collection[str]) -> None:
        self._tokens = AddedTokens(dict.fromkeys(control_tokens, 0))
        # A word such as "role" must not count as the start of a token.
        self._sorted = sorted(token for token in control_tokens if not token[0].isalnum())
        self._longest = max(map(len, self._sorted), default=0)
        self._mark = f"9{secrets.randbits(96)}"

    def mask(self, value: Any) -> Any:
        """A copy of JSON-like data with every string masked."""
        if isinstance(value, Mapping):
            return {self.mask(key): self.mask(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self.mask(item) for item in value]
        if not isinstance(value, str):
            return value
        characters = list(value)
        for start in self._starts(value):
            characters[start] = f"{self._mark}{ord(value[start]):07}"
        return "".join(characters)

    def unmask(self, text: str) -> str:
        return re.sub(self._mark + "(0[0-9]{6}|10[0-9]{5})", lambda match: chr(int(match[1])), text)

    def _starts(self, text: str) -> set[int]:
        starts = {match.start() for match in re.finditer("<[|｜]", text)}  # a template may cut text out of the rest
        position = 0
        while found := self._tokens.find(text, position):
            starts.add(found[0])
            position = found[0] + 1
        end = len(text.rstrip())
        for start in range(max(0, end - self._longest), end):  # what follows the text might complete a token
            index = bisect.bisect_right(self._sorted, text[start:end])
            if index < len(self._sorted) and self._sorted[index].startswith(text[start:end]):
                starts.add(start)
        return starts
