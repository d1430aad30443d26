"""Control tokens inside a string.

A mark is one character that stands for a control token. Marks are lone surrogates, which no decoded text contains, so
a model that spells a control token in ordinary tokens cannot be taken to have written it.
"""

import re
import weakref

from qcandle.text.decoder import every_token_bytes
from qcandle.text.tokenizer import Tokenizer

FIRST, LAST = 0xD800, 0xDFEF  # the last surrogates are left for the slots of patterns
MARK = f"[{chr(FIRST)}-{chr(LAST)}]"

_single_bytes: "weakref.WeakKeyDictionary[Tokenizer, dict[int, int]]" = weakref.WeakKeyDictionary()


class Marks:
    def __init__(self, tokenizer: Tokenizer, by_token: dict[int, str] | None = None) -> None:
        self.tokenizer, self.by_token = tokenizer, dict(by_token or {})

    def marked(self, text: str) -> str:
        """`text` with a mark for each control token that it spells."""
        pieces = self.tokenizer._control.split(text)
        return "".join(piece if isinstance(piece, str) else self._mark(piece) for piece in pieces)

    def spelled(self, text: str) -> str:
        return re.sub(MARK, lambda match: self.tokenizer.decode([self.token(match[0])], special=True), text)

    def token(self, mark: str) -> int:
        return next(token for token, other in self.by_token.items() if other == mark)

    def tokens(self, text: str) -> list[int]:
        """Ids that spell a marked text exactly."""
        runs = enumerate(re.split(f"({MARK})", text))
        return [id for index, run in runs for id in ([self.token(run)] if index % 2 else spell(self.tokenizer, run))]

    def _mark(self, token: int) -> str:
        if token not in self.by_token:
            code = max(map(ord, self.by_token.values()), default=FIRST - 1) + 1
            if code > LAST:
                return self.tokenizer.decode([token], special=True)
            self.by_token[token] = chr(code)
        return self.by_token[token]


def spell(tokenizer: Tokenizer, text: str) -> list[int]:
    """Ordinary tokens for exactly this text, if the vocabulary allows, with no space added before it."""
    lead, ids = (tokenizer.encode("\x02" + each, False, False) for each in ("", text))
    data = text.encode(errors="replace")
    if b"".join(map(tokenizer.token_bytes, ids[len(lead) :])) == data:
        return ids[len(lead) :]
    if tokenizer not in _single_bytes:  # the tokenizer normalizes this text
        pieces = enumerate(every_token_bytes(tokenizer._vocabulary))
        _single_bytes[tokenizer] = {piece[0]: token for token, piece in pieces if len(piece) == 1}
    singles = _single_bytes[tokenizer]
    return [singles[byte] for byte in data] if singles.keys() >= set(data) else tokenizer.encode(text, False, False)
