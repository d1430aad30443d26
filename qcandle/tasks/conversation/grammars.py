"""The grammars of a reply: one that binds it from its start, or one that takes over when a call begins."""

import copy
import functools
from collections.abc import Iterator

from qcandle.base.errors import QcandleError
from qcandle.base.report import log
from qcandle.tasks.conversation.forms import CallForm, Members, Notation
from qcandle.tasks.conversation.layout import ReasoningStyle
from qcandle.tasks.conversation.parser import Expected
from qcandle.tasks.conversation.patterns import NAME
from qcandle.tasks.conversation.rules import SPACE, Rules, one_of
from qcandle.tasks.conversation.values import Values
from qcandle.tasks.generation import grammar, schemas
from qcandle.tasks.generation.grammar import Attempt, Matcher, Vocabulary
from qcandle.tasks.generation.marks import Marks
from qcandle.tasks.generation.settings import SamplingSettings

_SUBJECT = "A tool's schema"


class ReplyGrammars:
    """`strict` names the functions whose schemas must be enforced in full."""

    def __init__(self, vocabulary: Vocabulary, marks: Marks, expected: Expected, strict: set[str]) -> None:
        self._vocabulary, self._marks, self._expected, self._strict = vocabulary, marks, expected, strict

    def once_begun(self) -> Matcher:
        """A call that the model chose to make, and the rest of the token in which it ends."""

        def attempts() -> Iterator[Attempt]:
            for functions, left_out in self._function_attempts():
                rules = Rules(self._marks, loose=True)
                yield rules.grammar(f"{self._calls(rules, self._expected.forms, functions)} /(?s:.+)/?"), left_out

        return self._vocabulary.first(attempts(), _SUBJECT)

    def from_start(self, settings: SamplingSettings | None, answer_opener: str) -> Matcher:
        """An answer within the constraint of `settings`, or calls. Reasoning, whose text it never sees, may lead."""
        expected = self._expected

        def attempts() -> Iterator[Attempt]:
            for functions, left_out in self._function_attempts():
                for answer, unenforced in grammar.constraint_rules(settings) if settings else [("", "")]:
                    rules = Rules(
                        self._marks, loose=bool(settings and functions)
                    )  # a call that is forced has the template's layout
                    bodies = [f"{rules.pattern(answer_opener)} {rules.rule(answer)}"] if answer else []
                    if functions:
                        bodies.append(self._calls(rules, expected.forms, functions, repeated=True))
                    spans = [_empty_reasoning(rules, style) for style in expected.layout.styles]
                    yield rules.grammar(f"{one_of(spans)}? " * bool(spans) + one_of(bodies)), left_out or unenforced

        return self._vocabulary.first(attempts(), grammar.subject(settings) if settings else _SUBJECT)

    def _function_attempts(self) -> Iterator[tuple[dict[str, schemas.Schema], str]]:
        """A tool whose schema is beyond llguidance can still be called, unless it is strict."""
        functions = self._expected.functions
        yield functions, ""
        loose = {name: copy.deepcopy(each) for name, each in functions.items() if name not in self._strict}
        if sum(map(schemas.drop_patterns, loose.values())):
            yield functions | loose, "the patterns of tools that are not strict"
        if loose:
            yield functions | {name: {"type": "object"} for name in loose}, "the schemas of tools that are not strict"

    def _calls(
        self, rules: Rules, forms: list[CallForm], functions: dict[str, schemas.Schema], repeated: bool = False
    ) -> str:
        known: dict[tuple[str, bool], str] = {}  # functions with equal schemas share the first one's rules
        first = {name: known.setdefault((repr(each), name in self._strict), name) for name, each in functions.items()}

        @functools.cache
        def arguments(name: str, members: Members | None, notation: Notation) -> str:
            values = Values(rules, notation, functions[name], name in self._strict)
            try:
                expression = values.members(members) if members else values.value(functions[name])
            except RecursionError:
                raise QcandleError(f"The schema of the tool {name} is nested too deeply. Simplify it.") from None
            if values.ignored:
                _report(name, ", ".join(sorted(values.ignored)), name in self._strict)
            return expression

        def through_arguments(head: str, form: CallForm) -> str:
            """Forms that differ only before the name share the rule for the rest."""
            before, slot, after = head.partition(NAME)
            choices = (
                f"{rules.pattern(slot + after, name)} {space} {arguments(first[name], form.members, form.notation)}"
                for name in functions
            )
            return f"{rules.pattern(before)} {rules.rule(one_of(choices))}"

        space, choices = SPACE * rules.loose, []
        for form in forms:
            later = (
                f"({space} {through_arguments(form.again, form)})*" if form.again and self._expected.parallel else ""
            )
            call = rules.rule(f"{through_arguments(form.head, form)} {later} {space} {rules.pattern(form.tail)}")
            several = repeated and self._expected.parallel and form.separator is not None
            choices.append(f"{call} ({rules.pattern(form.separator or '')} {call})*" if several else call)
        return one_of(choices)


def _empty_reasoning(rules: Rules, style: ReasoningStyle) -> str:
    open, close = (rules.pattern(marker.strip(), loose=False) for marker in (style.open, style.close))
    return f"{SPACE * style.open[0].isspace()} {open} {SPACE} {close} {SPACE}"


@functools.lru_cache(maxsize=256)  # an agent sends the same tools in every turn, and is told once
def _report(name: str, keywords: str, strict: bool) -> None:
    problem = f"The schema of the tool {name} has {keywords}, which cannot be enforced in this model's form of calls."
    if strict:
        raise QcandleError(f"{problem} Simplify it, or leave out strict.")
    log.warning("%s", problem)
