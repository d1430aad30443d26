"""Patterns: the fixed text that a template writes around reasoning and calls.

A pattern is a string with marks for control tokens and one-character slots for what varies. Its white space is only
layout, so any other matches it. The same pattern gives the parser's regular expression and the grammar's rule.
"""

import functools
import re

from qcandle.tasks.generation.marks import LAST, MARK

NAME, ID, INDEX, KEY, TYPE, OPTIONAL, END_OPTIONAL = map(chr, range(LAST + 1, LAST + 8))
SLOT = f"[{NAME}-{END_OPTIONAL}]"

_TAG = r"<[^<>\s\ud800-\udfff]+>|\[/?[A-Z][A-Z_ ]+\]"
MARKER = re.compile(f"{MARK}|{_TAG}")
_ATOM = re.compile(rf"{_TAG}|</|\w+|.", re.DOTALL)
_JSON_GAPS = re.compile(
    rf'(?<=[{{\[:,])(?=["{{])|(?<=")(?=[:,}}])|(?<=\}})(?=[\]}}])|(?:(?<=[>\]])|(?<={MARK}))(?=[\[{{])'
)
_SPACE = r"\s{0,64}"
_SLOTS = {ID: r"[\w.:-]+", INDEX: r"\d+", KEY: r"[^\n\ud800-\udfff]+?", TYPE: "[a-z]+"}


def common_prefix(first: str, second: str) -> str:
    """It never ends inside a tag or a word."""
    prefix = ""
    for one, other in zip(_ATOM.findall(first), _ATOM.findall(second), strict=False):
        if one != other:
            break
        prefix += one
    return prefix


def squeezed(pattern: str) -> str:
    return "".join(pattern.split())


def parts(pattern: str, loose: bool) -> list[str]:
    """Marks, slots, runs of white space and runs of other text. `loose` adds white space where JSON allows it."""
    pattern = _JSON_GAPS.sub(" ", pattern) if loose else pattern
    return re.findall(r"[\ud800-\udfff]|\s+|[^\s\ud800-\udfff]+", pattern)


@functools.lru_cache(maxsize=512)
def regex(pattern: str, names: tuple[str, ...] = ()) -> re.Pattern[str]:
    """It takes the white space before the pattern and none after. The last slot of each kind is a named group."""
    choices = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    slots = _SLOTS | {NAME: rf"(?:{choices})(?=[^\w.-])"}
    groups, pieces = {NAME: "name", ID: "id", KEY: "key"}, []
    for part in reversed(parts(pattern.strip(), loose=True)):
        if part in slots:
            pieces.append(f"(?P<{groups.pop(part)}>{slots[part]})" if part in groups else slots[part])
        else:
            pieces.append(
                {OPTIONAL: "(?:", END_OPTIONAL: ")?"}.get(part, _SPACE if part.isspace() else re.escape(part))
            )
    return re.compile(_SPACE + "".join(reversed(pieces)))


@functools.lru_cache(maxsize=512)
def beginning(pattern: str) -> re.Pattern[str]:
    """Matches text that ends where the pattern could still go on."""
    pieces, slots = [_SPACE], _SLOTS | {NAME: r'[^\s"\ud800-\udfff]{1,128}'}
    for part in parts(pattern.strip(), loose=True):
        if part in (OPTIONAL, END_OPTIONAL) or part.isspace():
            pieces.append({OPTIONAL: "(?:", END_OPTIONAL: ")?"}.get(part, _SPACE))
        else:
            pieces += [rf"(?:{slots.get(character) or re.escape(character)}|\Z)" for character in part]
    return re.compile("".join(pieces) + r"\Z")
