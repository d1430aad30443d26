"""A text file of any size as equal chunks of tokens, cut as llama.cpp's tools cut it."""

import os
import re
from collections.abc import Iterator
from itertools import islice

from qcandle.base.errors import QcandleError
from qcandle.text.tokenizer import Tokenizer

LENGTH = 512

PathName = str | os.PathLike[str]

_PIECE = 1 << 16  # characters that are tokenized at a time
_LAST_BREAK = re.compile(r".*(?:\w(?= \w)|\S\n(?=\w))", re.DOTALL)  # between words or lines, where no token spans


def _pieces(path: PathName) -> Iterator[str]:
    """The text without its last line end."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig", newline="") as file:
            text = file.read(_PIECE)
            while more := file.read(_PIECE):
                cut = match.end() if (match := _LAST_BREAK.match(text)) else len(text)
                yield text[:cut]
                text = text[cut:] + more
            yield text.removesuffix("\n")
    except UnicodeError:
        raise QcandleError(f"{path} is not UTF-8 text. Convert it, or give another file.") from None
    except OSError as error:
        raise QcandleError(f"Cannot read {path}: {error.strerror}. Check the path and its rights.") from None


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
