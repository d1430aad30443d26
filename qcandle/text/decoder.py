"""Token ids to text."""

import codecs
import operator
import re

from qcandle.base.errors import QcandleError
from qcandle.text import alphabet, rwkv
from qcandle.text.vocabulary import Algorithm, SpacePrefix, TokenType, Vocabulary

_CONTROL = (TokenType.CONTROL, TokenType.UNKNOWN)
_PREFIX_AFTER = {SpacePrefix.ALWAYS: (*_CONTROL, TokenType.USER_DEFINED), SpacePrefix.CONTROL: _CONTROL}


def token_bytes(vocabulary: Vocabulary, id: int, special: bool) -> bytes:
    if not hasattr(id, "__index__") or not 0 <= operator.index(id) < len(vocabulary.tokens):
        raise QcandleError(
            f"The token id {id} is out of range: ids are integers from 0 to {len(vocabulary.tokens) - 1}."
        )
    token, token_type = vocabulary.tokens[id], int(vocabulary.types[id])
    if token_type == TokenType.UNUSED or (token_type in _CONTROL and not special):
        return b""
    if token_type == TokenType.NORMAL and vocabulary.byte_level:
        return alphabet.unspell(token)
    if token_type == TokenType.NORMAL and vocabulary.algorithm == Algorithm.RWKV:
        return rwkv.unescape(token)
    if token_type == TokenType.BYTE and re.fullmatch("<0x[0-9A-Fa-f]{2}>", token):
        return bytes.fromhex(token[3:5])
    if token_type not in _CONTROL and not vocabulary.byte_level:
        token = token.replace(alphabet.SPACE, " ")
    return token.encode(errors="surrogateescape")


def every_token_bytes(vocabulary: Vocabulary) -> list[bytes]:
    """`token_bytes` of all ids, with the control tokens spelled. It skips that function's checks for most."""
    if vocabulary.algorithm == Algorithm.RWKV:
        spelled = rwkv.unescape
    else:
        spelled = alphabet.unspell if vocabulary.byte_level else _unescaped
    normal = (vocabulary.types == TokenType.NORMAL).tolist()
    tokens = enumerate(vocabulary.tokens)
    return [spelled(token) if normal[id] else token_bytes(vocabulary, id, special=True) for id, token in tokens]


def _unescaped(token: str) -> bytes:
    return token.replace(alphabet.SPACE, " ").encode(errors="surrogateescape")


class Decoder:
    """Decodes one token at a time, and holds back nothing but the bytes of an unfinished character."""

    def __init__(self, vocabulary: Vocabulary, special: bool) -> None:
        self._vocabulary, self._special = vocabulary, special
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        # Whether a space that comes next was added by `encode`, or only marks the first word.
        self._prefixed = vocabulary.prefix != SpacePrefix.NEVER or vocabulary.algorithm == Algorithm.WORDPIECE

    def feed(self, id: int) -> str:
        """The text that this token completes."""
        vocabulary = self._vocabulary
        data = token_bytes(vocabulary, id, self._special)
        if not data:
            return ""
        if self._prefixed and (
            vocabulary.types[id] != TokenType.USER_DEFINED or vocabulary.prefix == SpacePrefix.CONTROL
        ):
            data = data.removeprefix(b" ")
        self._prefixed = vocabulary.types[id] in _PREFIX_AFTER.get(vocabulary.prefix, ())
        return self._utf8.decode(data)

    def flush(self) -> str:
        """Ends the text: an unfinished character becomes U+FFFD."""
        return self._utf8.decode(b"", final=True)
