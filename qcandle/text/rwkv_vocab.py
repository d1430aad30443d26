"""Reads RWKV World's vocabulary, whose tokens are Python literals."""

import ast

from qcandle.text.keys import GGML
from qcandle.text.rwkv import escape
from qcandle.text.source import Source, Token
from qcandle.text.vocabulary import Algorithm, TokenType


def read_rwkv_vocab(text: str) -> Source:
    """rwkv_vocab_v20230424.txt: each line has an id, a literal and its length in bytes."""
    tokens = {}
    for line in filter(str.strip, text.split("\n")):
        id, rest = line.strip().split(" ", 1)
        literal, length = rest.rsplit(" ", 1)
        tokens[int(id)] = _bytes(int(id), literal)
        if len(tokens[int(id)]) != int(length):
            raise ValueError(f"token {id} is not a literal of {length} bytes")
    return _source(tokens)


def read_rwkv_list(text: str) -> Source | None:
    """The vocab.txt of RWKV-5's checkpoints for transformers has a literal on each line. None for any other."""
    lines = text.rstrip().split("\n")
    if lines[1:2] != [r"b'\x00'"]:
        return None
    return _source({id: _bytes(id, line) for id, line in enumerate(lines) if id})


def _bytes(id: int, literal: str) -> bytes:
    try:
        value = ast.literal_eval(literal)
    except SyntaxError:
        value = None
    if not isinstance(value, str | bytes):
        raise ValueError(f"token {id} is not a literal")
    return value.encode() if isinstance(value, str) else value


def _source(tokens: dict[int, bytes]) -> Source:
    """Id 0 ends a document."""
    if not {bytes([byte]) for byte in range(256)} <= set(tokens.values()):
        raise ValueError("it lacks tokens for single bytes")
    spelled = {id: Token(escape(data)) for id, data in tokens.items()}
    return Source({0: Token("<s>", TokenType.CONTROL)} | spelled, {GGML + "model": Algorithm.RWKV.value})
