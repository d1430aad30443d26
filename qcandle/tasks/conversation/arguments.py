"""Reads a call's arguments in the model's form, and emits them as JSON while they arrive.

The grammar has already held the text to that form, so nothing here checks it again.
"""

import ast
import contextlib
import functools
import json
import re
from collections.abc import Callable
from typing import Any

from qcandle.tasks.conversation import patterns
from qcandle.tasks.conversation.forms import CallForm, Members, Notation
from qcandle.tasks.conversation.text_stream import CutOffError, Parsing, TextStream
from qcandle.tasks.generation import schemas

Emit = Callable[[str], object]

_NEXT = re.compile(r"\s*(?=\S)")
_BARE_KEY, _SCALAR = re.compile("[^:]+(?=:)"), re.compile(r"[\w.+-]+(?=[^\w.+-])")
_ESCAPED = re.compile(r"""\\x..|\\[^x]|["\x00-\x1f]""", re.DOTALL)
_CONSTANTS = {"True": "true", "False": "false", "None": "null"}


def read_arguments(
    stream: TextStream, form: CallForm, schema: schemas.Schema, ends: list[re.Pattern[str]], emit: Emit
) -> Parsing[tuple[int, re.Match[str]]]:
    """Also takes the one of `ends` that follows them."""
    members = form.members
    if not members:
        yield from _value(stream, form.notation, emit)
        return (yield from stream.expect(*ends))
    emit("{")
    openers = [members.value[0], *members.raw[:1]] if members.raw else [members.value[0]]
    count = 0
    while True:
        keys = [patterns.regex((members.next if count else members.first) + patterns.KEY + each) for each in openers]
        index, match = yield from stream.expect(*ends, *keys[::-1])
        if index < len(ends):
            emit("}")
            return index, match
        emit((", " if count else "") + _quoted(match["key"].strip()) + ": ")
        types = schemas.types(schema, schemas.member(schema, match["key"].strip()))
        if members.raw and members.raw[0] != members.value[0]:  # the model says whether it is a string
            types = {"string"} if index == len(ends) else {"object"}
        yield from _member(stream, members, form.notation, types, emit)
        count += 1


def _member(stream: TextStream, members: Members, notation: Notation, types: set[str], emit: Emit) -> Parsing[None]:
    if not (members.raw and "string" in types):
        yield from _value(stream, notation, emit)
        yield from stream.expect(patterns.regex(members.value[1]))
        return
    open, close = members.raw
    yield from stream.skip(open[len(open.rstrip()) :])
    if types == {"string"}:
        yield from _raw_string(stream, close, emit)
    else:
        pieces: list[str] = []
        yield from _raw_string(stream, close, pieces.append)
        emit(json.dumps(_typed(json.loads("".join(pieces)), types), ensure_ascii=False))


def _typed(text: str, types: set[str]) -> Any:
    """A value that could be a string is another type only if it reads as one that the schema allows."""
    for parse in (json.loads, ast.literal_eval):
        with contextlib.suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            value = json.loads(json.dumps(parse(text.strip()), allow_nan=False, ensure_ascii=False).encode())
            if not isinstance(value, str) and schemas.type_names(value) & types:
                return value
    return text


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@functools.lru_cache(maxsize=32)
def _closer(close: str) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Only the white space that the template puts before it is no part of the string."""
    space = f"(?:{re.escape(close.removesuffix(close.lstrip()))})?"
    begun = "".join(rf"(?:{re.escape(character)}|\Z)" for character in close.lstrip())
    return re.compile(space + re.escape(close.lstrip())), re.compile(rf"{space}{begun}\Z")


def _raw_string(stream: TextStream, close: str, emit: Emit) -> Parsing[None]:
    emit('"')
    if not (found := (yield from stream.until([_closer(close)], lambda text: emit(_quoted(text)[1:-1])))):
        raise CutOffError
    stream.take(len(found[1][0]))
    emit('"')


def _escaped_string(stream: TextStream, quote: str, emit: Emit) -> Parsing[None]:
    emit('"')
    whole = re.compile(rf"(?:[^\\{quote}]|\\x..|\\[^x])*", re.DOTALL)
    while True:
        emit(_ESCAPED.sub(_json_escape, stream.take(len(whole.findall(stream.text)[0]))))
        if stream.text.startswith(quote):
            stream.take(1)
            emit('"')
            return
        yield from stream.more()


def _json_escape(match: re.Match[str]) -> str:
    text = match[0]
    return _quoted(text)[1:-1] if len(text) == 1 else "'" if text == "\\'" else text.replace("\\x", "\\u00")


def _value(stream: TextStream, notation: Notation, emit: Emit) -> Parsing[None]:
    open: list[str] = []
    at_key = False
    while True:
        yield from stream.expect(_NEXT)
        while any(quote.startswith(stream.text) and quote != stream.text for quote in notation.quotes):
            yield from stream.more()
        character = stream.text[0]
        if quote := next((quote for quote in notation.quotes if stream.text.startswith(quote)), None):
            stream.take(len(quote))
            yield from (_escaped_string if notation.escapes else _raw_string)(stream, quote, emit)
        elif character in "{}[],:":
            emit(stream.take(1) + " " * (character in ",:"))
            open = [*open, character] if character in "{[" else open[:-1] if character in "}]" else open
            at_key = character in "{," and open[-1:] == ["{"]
        else:
            word = (yield from stream.expect(_BARE_KEY if at_key else _SCALAR))[1][0]
            emit(_quoted(word.strip()) if at_key else _CONSTANTS.get(word, word))
        if not open:
            return
