"""A text file of any size as equal chunks of tokens, cut as llama.cpp's tools cut it."""

import re
from collections.abc import Iterator
from itertools import islice

from qcandle.base.errors import QcandleError
from qcandle.base.text_files import PathName, file_pieces
from qcandle.text.tokenizer import Tokenizer

LENGTH = 512

_LAST_BREAK = re.compile(r".*(?:\w(?= \w)|\S\n(?=\w))", re.DOTALL)  # between words or lines, where no token spans


def _pieces(path: PathName) -> Iterator[str]:
    """The text without its last line end."""
    pieces = filter(None, file_pieces(path))
    text = next(pieces, "")
    for more in pieces:
        cut = match.end() if (match := _LAST_BREAK.match(text)) else len(text)
        yield text[:cut]
        text = text[cut:] + more
    yield text.removesuffix("\n")


def read_tokens(path: PathName, tokenizer: Tokenizer, parse_special: bool = False) -> Iterator[int]:
    """The ids of the whole text, after a BOS where the model uses one."""
    yield from _bos(tokenizer)
    before = ""
    for piece in _pieces(path):
        # Tokenized after the end of the last piece, so that it does not get the space that may start a text.
        known, ids = (tokenizer.encode(text, False, parse_special) for text in (before, before + piece))
        yield from ids[len(known) :] if ids[: len(known)] == known else tokenizer.encode(piece, False, parse_special)
        before = piece[-2:]


def _bos(tokenizer: Tokenizer) -> list[int]:
    return [tokenizer.bos_id] if tokenizer._vocabulary.add_bos and tokenizer.bos_id is not None else []


def cut(tokens: Iterator[int], tokenizer: Tokenizer, length: int, source: object) -> Iterator[list[int]]:
    """Whole chunks only. Where the model uses a BOS, it replaces each chunk's first token."""
    bos, chunk = _bos(tokenizer), list(islice(tokens, length))
    if len(chunk) < length:
        raise QcandleError(f"{source} has {len(chunk)} tokens, but a chunk takes {length}. Give a longer text.")
    while len(chunk) == length:
        yield bos + chunk[len(bos) :]
        chunk = list(islice(tokens, length))
