"""Collects the rules of a Lark grammar, and writes patterns as its expressions."""

import re
from collections.abc import Iterable

from qcandle.tasks.conversation import patterns
from qcandle.tasks.generation.grammar import literal
from qcandle.tasks.generation.marks import MARK, Marks

SPACE = "SPACE?"
_SLOTS = {
    patterns.ID: "/[A-Za-z0-9_-]{1,40}/",
    patterns.INDEX: "/[0-9]{1,3}/",
    patterns.TYPE: '("number" | "integer" | "boolean" | "object" | "array" | "null")',
    patterns.OPTIONAL: "(",
    patterns.END_OPTIONAL: ")?",
}


def one_of(expressions: Iterable[str]) -> str:
    return "(" + " | ".join(dict.fromkeys(expressions)) + ")"


class Rules:
    """A `loose` grammar takes any short white space where a pattern has some. Any other takes only the pattern's."""

    def __init__(self, marks: Marks, loose: bool) -> None:
        self.loose, self._marks = loose, marks
        self._lines, self._names = [r"SPACE: /[ \t\n]{1,16}/"], dict[tuple[str, str], str]()

    def grammar(self, start: str) -> str:
        """In a loose one the model also chooses how to split a fixed text into tokens."""
        return '%llguidance {"no_forcing": true}\n' * self.loose + "\n".join([f"start: {start}", *self._lines])

    def reserve(self) -> str:
        """A name for a rule that refers to itself."""
        self._lines.append("")
        return f"r{len(self._lines)}"

    def define(self, name: str, expression: str) -> str:
        self._lines.append(f"{name}: {expression}")
        return name

    def rule(self, expression: str, attribute: str = "") -> str:
        """Equal expressions share a rule."""
        if (expression, attribute) not in self._names:
            name = self._names[expression, attribute] = self.reserve()
            self.define(name + attribute, expression)
        return self._names[expression, attribute]

    def terminal(self, expression: str) -> str:
        """One lexeme, which alone may intersect and negate regexes."""
        if (expression, "terminal") not in self._names:
            self._names[expression, "terminal"] = self.define(self.reserve().upper(), expression)
        return self._names[expression, "terminal"]

    def pattern(self, pattern: str, name: str = "", loose: bool | None = None) -> str:
        """`name` fills its slot. An empty pattern gives an empty expression."""
        loose = self.loose if loose is None else loose
        expressions, text = [], ""
        for part in [*patterns.parts(pattern, loose), None]:
            if part is None or part in _SLOTS or re.match(MARK, part) or (loose and part.isspace()):
                expressions += [literal(text)] if text else []
                text = ""
                if part:
                    expressions.append(
                        SPACE if part.isspace() else _SLOTS.get(part) or f"<[{self._marks.token(part)}]>"
                    )
            else:
                text += name if part == patterns.NAME else part
        return " ".join(expressions)
