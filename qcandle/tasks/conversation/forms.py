"""The form of a tool call."""

import json
import re
from dataclasses import dataclass
from typing import Any

from qcandle.tasks.conversation.patterns import END_OPTIONAL, ID, INDEX, KEY, NAME, OPTIONAL, TYPE


@dataclass(frozen=True)
class Notation:
    """How values are written: JSON, or a relative of it."""

    quotes: tuple[str, ...] = ('"',)
    comma: str = ", "
    colon: str = ": "

    @property
    def strict_json(self) -> bool:
        """Any other takes True, False and None too."""
        return self.quotes == ('"',)

    @property
    def escapes(self) -> bool:
        """A notation with a marker for quotes, such as Gemma 4's, has no escapes, and no quotes around keys."""
        return '"' in self.quotes


PYTHON = Notation(('"', "'"))


@dataclass(frozen=True)
class Members:
    """Arguments that are written one by one, and not as a JSON object."""

    first: str  # before the first key
    next: str  # before each later key
    value: tuple[str, str]  # around a value, after its key
    raw: tuple[str, str] | None = None  # around a string, if strings have no quotes


@dataclass(frozen=True)
class CallForm:
    """Patterns. Calls are: head, arguments, (again, arguments)..., tail."""

    head: str
    tail: str
    again: str | None = None
    separator: str | None = None  # instead of `again`: between calls that each have a head and a tail
    members: Members | None = None
    notation: Notation = Notation()
    native: bool = True  # any other is understood, but never asked for

    def write(self, calls: list[tuple[str, Any]]) -> str:
        """Marked text for names and arguments."""
        between = self.again or self.tail + ("\n" if self.separator is None else self.separator) + self.head
        texts = [
            _filled(between if index else self.head, name, index) + self._arguments(arguments)
            for index, (name, arguments) in enumerate(calls)
        ]
        return "".join(texts) + _filled(self.tail, "", 0)

    def _arguments(self, arguments: Any) -> str:
        members, notation = self.members, self.notation
        if not members or not isinstance(arguments, dict):
            return json.dumps(arguments, ensure_ascii=False, default=str, separators=(notation.comma, notation.colon))
        text = ""
        for key, value in arguments.items():
            raw = members.raw if isinstance(value, str) else None
            open, close = (pattern.replace(KEY, key).replace(TYPE, "object") for pattern in raw or members.value)
            spelling = repr(value) if value is None or isinstance(value, bool) else None
            if isinstance(value, str) and not notation.escapes:
                spelling = notation.quotes[0] + value + notation.quotes[0]
            spelling = value if raw else spelling or json.dumps(value, ensure_ascii=False, default=str)
            text += (members.next if text else members.first) + key + open + spelling + close
        return text


def _filled(pattern: str, name: str, index: int) -> str:
    pattern = re.sub(f"{OPTIONAL}.*?{END_OPTIONAL}", "", pattern, flags=re.DOTALL)
    return pattern.replace(INDEX, str(index)).replace(ID, f"call{index:05}").replace(NAME, name)


def json_form(open: str, close: str, key: str = "arguments", listed: bool = False, native: bool = True) -> CallForm:
    """`{"name": ..., "arguments": ...}`, alone or in a list."""
    head = f'{{"name": "{NAME}", "{key}": '
    if listed:
        return CallForm(f"{open}[{head}", "}]" + close, again="}, " + head, native=native)
    return CallForm(open + head, "}" + close, separator="\n", native=native)
