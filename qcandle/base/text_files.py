"""The one reader of text: UTF-8, or UTF-16 or UTF-32 as Windows writes them, with any line ends."""

import codecs
import io
import json
import os
from collections.abc import Iterator
from typing import Any, BinaryIO

from qcandle.base.errors import QcandleError
from qcandle.base.report import log

PathName = str | os.PathLike[str]

_BLOCK = 1 << 16  # bytes


def stream_pieces(stream: BinaryIO, name: object) -> Iterator[str]:
    """The text in pieces, with line feeds and with no byte-order mark. `name` is for messages."""
    data = stream.read(_BLOCK)
    encoding = json.detect_encoding(data)  # the rule by which `json.loads` tells the Unicode encodings apart
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(encoding)(), translate=True)
    line, all_ascii = 1, True
    try:
        while data:
            piece = decoder.decode(data)
            if 100 * piece.count("\0") > len(piece):  # a corpus may hold a stray one
                raise QcandleError(f"{name} is not text, or is UTF-16 with no byte-order mark. Convert it to UTF-8.")
            yield piece
            line, all_ascii, data = line + piece.count("\n"), all_ascii and piece.isascii(), stream.read(_BLOCK)
        yield decoder.decode(b"", final=True)
    except UnicodeDecodeError as error:
        if not data and not all_ascii:  # as `head -c` leaves it
            log.warning("%s ends in the middle of a character, which is left out.", name)
            return
        line += error.object[: error.start].count(b"\n")
        raise QcandleError(
            f"{name} is not {encoding.removesuffix('-sig').upper()} text: line {line} has the byte "
            f"0x{error.object[error.start]:02X}. If it is in Windows-1252 or another code page, convert it to UTF-8."
        ) from None


def file_pieces(path: PathName) -> Iterator[str]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            yield from stream_pieces(file, path)
    except FileNotFoundError:
        raise QcandleError(f"{path} does not exist. Check the path.") from None
    except OSError as error:
        raise QcandleError(f"Cannot read {path}: {error.strerror}. Check the path and its rights.") from None


def file_lines(path: PathName, longest: int) -> Iterator[str]:
    """For files of records, where one line must not spoil the others. Lines have no line ends.

    A byte that is not UTF-8 becomes a lone surrogate. A line is cut after `longest` + 1 characters.
    """
    with open(path, "rb") as file:
        text = io.TextIOWrapper(file, json.detect_encoding(file.peek(4)), "surrogateescape")
        try:
            while line := text.readline(longest + 1):
                yield line.removesuffix("\n")
                while line and not line.endswith("\n"):
                    line = text.readline(_BLOCK)
        except UnicodeDecodeError as error:
            raise QcandleError(
                f"{path} is not {error.encoding.upper()} text throughout. Convert it to UTF-8."
            ) from None


def read_stream(stream: BinaryIO, name: object) -> str:
    return "".join(stream_pieces(stream, name))


def read_text(path: PathName) -> str:
    return "".join(file_pieces(path))


def json_value(text: str, name: object, remedy: str = "Correct it.") -> Any:
    if not text.strip():
        raise QcandleError(f"{name} is empty, but should hold JSON. {remedy}")
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        found = text[error.pos : error.pos + 20].partition("\n")[0]
        cause = f"{error}, where it has {found!r}" if found else str(error)
        before = text[: error.pos].rstrip()
        if before.endswith(",") and found.startswith(("]", "}")):  # Python says so itself from 3.13
            line = before.count("\n") + 1
            cause = f"line {line} has a trailing comma"
    except (ValueError, RecursionError) as error:  # an integer of thousands of digits, or deep nesting
        cause = str(error)
    raise QcandleError(f"{name} is not valid JSON: {cause}. {remedy}")
