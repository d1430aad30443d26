"""Reads SentencePiece's tokenizer.model, a protocol buffer of which a dozen fields matter."""

import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.text.source import Source, Token
from qcandle.text.vocabulary import GGML, OURS, SUPPORTED, SpacePrefix, TokenType

# Field numbers of sentencepiece_model.proto, by message.
_PIECES, _TRAINER, _NORMALIZER = 1, 2, 3
_TEXT, _SCORE, _KIND = 1, 2, 3
_ALGORITHM, _SPACE_AS_SUFFIX = 3, 24
_CHARSMAP, _ADD_PREFIX, _SQUEEZE_SPACES, _ESCAPE_SPACES = 2, 3, 4, 5
_ROLES = {"unknown": (40, 0), "bos": (41, 1), "eos": (42, 2), "padding": (43, -1)}  # field and default
_ALGORITHMS = {1: "Unigram", 2: "BPE", 3: "word", 4: "character"}


def read_model(data: bytes, path: Path) -> Source:
    fields = list(_fields(data))
    pieces = [dict(_fields(value)) for number, value in fields if number == _PIECES]
    trainer, normalizer = (dict(_fields(dict(fields)[number])) for number in (_TRAINER, _NORMALIZER))
    algorithm = _ALGORITHMS[trainer.get(_ALGORITHM, 1)]
    if algorithm != "BPE" or trainer.get(_SPACE_AS_SUFFIX) or not normalizer.get(_ESCAPE_SPACES, True):
        raise QcandleError(
            f"{path} is a SentencePiece {algorithm} model{' with unusual spaces' if algorithm == 'BPE' else ''}. "
            + SUPPORTED
        )
    tokens = {
        id: Token(
            piece[_TEXT].decode(), TokenType(piece.get(_KIND, 1)), *struct.unpack("<f", piece.get(_SCORE, bytes(4)))
        )
        for id, piece in enumerate(pieces)
    }
    prefixed = bool(normalizer.get(_ADD_PREFIX, True))
    metadata: dict[str, Any] = {
        GGML + "model": "llama",
        GGML + "pre": "default",
        GGML + "add_space_prefix": prefixed,
        OURS + "space_prefix": (SpacePrefix.CONTROL if prefixed else SpacePrefix.NEVER).value,
    }
    rules: dict[str, Any] = {}
    if normalizer.get(_CHARSMAP):
        rules[GGML + "precompiled_charsmap"] = np.frombuffer(normalizer[_CHARSMAP], np.uint8)
    if normalizer.get(_SQUEEZE_SPACES, True):
        rules[GGML + "remove_extra_whitespaces"] = True
    if rules:
        log.warning("%s normalizes text. qcandle does so too, but other tools may split text differently.", path)
    roles = {role: id for role, field in _ROLES.items() if (id := trainer.get(*field)) in tokens}
    return Source(tokens, metadata | rules, roles)


def _fields(data: bytes) -> Iterator[tuple[int, Any]]:
    """A message's field numbers, each with an int or with bytes."""
    position = 0
    while position < len(data):
        key, position = _varint(data, position)
        if key & 7 == 0:
            value, position = _varint(data, position)
            yield key >> 3, value
            continue
        size, position = _varint(data, position) if key & 7 == 2 else ({1: 8, 5: 4}[key & 7], position)
        if position + size > len(data):
            raise ValueError("it is cut off")
        yield key >> 3, data[position : position + size]
        position += size


def _varint(data: bytes, position: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("it is cut off")
