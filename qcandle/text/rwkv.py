"""RWKV World: from left to right, the longest token that the text's bytes start with.

GGUF spells a token as Python writes its bytes, with `\\n` and `\\xff`.
"""

import functools
import re

from qcandle.text.keys import damaged
from qcandle.text.vocabulary import TokenType, Vocabulary

_ESCAPE = re.compile(rb"\\(?:x([0-9a-fA-F]{2})|(.))", re.DOTALL)
_NAMED_ESCAPES = {b"t": b"\t", b"n": b"\n", b"r": b"\r"}


def escape(data: bytes) -> str:
    return repr(data)[2:-1]


def unescape(token: str) -> bytes:
    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 16)]) if match[1] else _NAMED_ESCAPES.get(match[2], match[2])

    return _ESCAPE.sub(byte, token.encode(errors="surrogateescape"))


class LongestMatch:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary

    def encode(self, texts: list[str], first: bool) -> list[list[int]]:
        return [self._encode(text.encode()) for text in texts]

    @functools.cached_property
    def _trie(self) -> dict[bytes, int | None]:
        """Every prefix of a token, with its id if it is a token itself."""
        ids = {unescape(token): id for token, id in self._vocabulary.of_type(TokenType.NORMAL).items()}
        return {token[:end]: ids.get(token[:end]) for token in ids for end in range(1, len(token) + 1)}

    def _encode(self, data: bytes) -> list[int]:
        trie, ids, start = self._trie, [], 0
        while start < len(data):
            longest, end = None, start + 1
            while end <= len(data) and (prefix := data[start:end]) in trie:
                if (id := trie[prefix]) is not None:
                    longest = id, end
                end += 1
            if longest is None:
                raise damaged(f"it has no token for the byte 0x{data[start]:02X}")
            ids.append(longest[0])
            start = longest[1]
        return ids
