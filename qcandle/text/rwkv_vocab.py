"""Reads RWKV World's rwkv_vocab_v20230424.txt. Each line has an id, a Python literal and its length in bytes."""

import ast

from qcandle.text.keys import GGML
from qcandle.text.rwkv import escape
from qcandle.text.source import Source, Token
from qcandle.text.vocabulary import Algorithm, TokenType


def read_rwkv_vocab(text: str) -> Source:
    """The file leaves out id 0, which ends a document."""
    tokens = {0: Token("<s>", TokenType.CONTROL)}
    for line in filter(str.strip, text.split("\n")):
        id, rest = line.strip().split(" ", 1)
        literal, length = rest.rsplit(" ", 1)
        try:
            value = ast.literal_eval(literal)
        except SyntaxError:
            value = None
        data = value.encode() if isinstance(value, str) else value
        if not isinstance(data, bytes) or len(data) != int(length):
            raise ValueError(f"token {id} is not a literal of {length} bytes")
        tokens[int(id)] = Token(escape(data))
    if not {escape(bytes([byte])) for byte in range(256)} <= {token.text for token in tokens.values()}:
        raise ValueError("it lacks tokens for single bytes")
    return Source(tokens, {GGML + "model": Algorithm.RWKV.value})
