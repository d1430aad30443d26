"""Renders small conversations through a chat template, to find out what it accepts and what it writes."""

import contextlib
from dataclasses import replace
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.tasks.conversation.accepted import REASONING_FIELDS, Accepted, Messages
from qcandle.tasks.generation.marks import Marks
from qcandle.text.template import ChatTemplate, Rendering

# Words that no template has, and that pass through its filters unchanged.
QUESTION, ANSWER, THOUGHT, RULE, RESULT = "qzquestion", "qzanswer", "qzthought", "qzrule", "qzresult"
NAMES, IDS, KEYS = ("qzfirst", "qzsecond"), ("qzcallone", "qzcalltwo"), ("qzkeya", "qzkeyb", "qzkeyc", "qzkeyd")
STRINGS, NUMBERS = ("qzvaluea", "qzvalueb"), (7391, 7392)

REASONING_SWITCHES = ("enable_thinking", "thinking")

_CALL_KINDS = ("objects", "text")
_TYPES = dict(zip(KEYS, ("string", "string", "integer", "integer"), strict=True))
_PARAMETERS = {
    "type": "object",
    "properties": {key: {"type": kind, "description": "An argument."} for key, kind in _TYPES.items()},
    "required": [],
}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "A tool.", "parameters": _PARAMETERS}}
    for name in NAMES
]
_USER, _SYSTEM = {"role": "user", "content": QUESTION}, {"role": "system", "content": RULE}


def assistant(content: str = "", *arguments: dict[str, Any], reasoning: str | None = None) -> dict[str, Any]:
    """A message with a call for each of `arguments`."""
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": each}}
        for id, name, each in zip(IDS, NAMES, arguments, strict=False)
    ]
    return {"role": "assistant", "content": content or None, "tool_calls": calls, "reasoning_content": reasoning}


class Prober:
    def __init__(self, template: ChatTemplate, marks: Marks, with_tools: bool) -> None:
        self._template, self.marks, self._tools = template, marks, _TOOLS if with_tools else None
        self.source, self.accepted = template.source_for(with_tools), Accepted()
        if with_tools and NAMES[0] not in self._render([_USER], generate=True):
            self.source, self.accepted, self._tools = template.source_for(False), Accepted(tools=False), None
        self._find_fields()
        self._find_roles()
        self._find_calls()
        self._find_reasoning()

    def prompt(self) -> str:
        """What asks for an answer: the marked text after the question."""
        return self._after_question(self._render([_USER], generate=True))

    def turn(self, message: dict[str, Any]) -> str:
        """The marked text after the question, or nothing if the template refuses this answer."""
        if message["tool_calls"] and not self.accepted.calls:
            return ""
        return self._after_question(self._render([_USER, message]))

    def until_end(self, text: str) -> str:
        """As much of a marked text as a generation would give."""
        ends = {mark for token, mark in self.marks.by_token.items() if token in self.marks.tokenizer.end_ids}
        return text[: next((index for index, character in enumerate(text) if character in ends), len(text))]

    def _after_question(self, text: str) -> str:
        return self.marks.marked(text.rpartition(QUESTION)[2]) if QUESTION in text else ""

    def _render(self, messages: Messages, generate: bool = False, **changes: Any) -> str:
        rewritten = replace(self.accepted, **changes).rewritten
        rendering = Rendering(dict.fromkeys(REASONING_SWITCHES, True), lambda each, tools: (rewritten(each), tools))
        with contextlib.suppress(QcandleError):
            return self._template.render(messages, self._tools, generate, rendering)
        return ""

    def _learn(self, **changes: Any) -> None:
        self.accepted = replace(self.accepted, **changes)

    def _find_fields(self) -> None:
        for fields in ((), ("content",), ("content", REASONING_FIELDS[0])):
            if any(self._render([_USER, assistant("", {})], not_null=fields, calls=kind) for kind in _CALL_KINDS):
                self._learn(not_null=fields)
                return

    def _find_roles(self) -> None:
        first, later = [_SYSTEM, _USER], [_USER, assistant(ANSWER), _SYSTEM, _USER]
        self._learn(system=RULE in self._render(first, True), later_system=RULE in self._render(later, True))
        self._learn(repeated_roles=bool(self._render([_USER, _USER], True)))

    def _find_calls(self) -> None:
        arguments = {KEYS[0]: STRINGS[0]}
        one, two = [_USER, assistant("", arguments)], [_USER, assistant("", arguments, {KEYS[0]: STRINGS[1]})]
        result = {"role": "tool", "tool_call_id": IDS[0], "content": RESULT}
        shown = {kind: self._render(one, calls=kind) for kind in _CALL_KINDS}
        kinds = [kind for kind, text in shown.items() if STRINGS[0] in text and repr(arguments) not in text]
        if kinds:
            long = assistant("", arguments)
            long["tool_calls"][0]["id"] = "call_with_a_long_id"
            self._learn(calls=kinds[0])
            self._learn(content_beside_calls=STRINGS[0] in self._render([_USER, assistant(ANSWER, arguments)]))
            self._learn(several_calls=STRINGS[1] in self._render(two), long_ids=bool(self._render([_USER, long])))
        shows_results = RESULT in self._render([_USER, one[1] if kinds else assistant(ANSWER), result], True)
        self._learn(calls=kinds[0] if kinds else None, results=shows_results and "tool" in self.source)
        self._learn(user_after_result=not kinds or bool(self._render([*one, result, _USER], True)))

    def _find_reasoning(self) -> None:
        """Gemma 4's template shows reasoning only before a call."""
        answers = [assistant(ANSWER, reasoning=THOUGHT)]
        answers += [assistant("", {}, reasoning=THOUGHT)] if self.accepted.calls else []
        for field in (*REASONING_FIELDS, "parts"):
            if field in self.source or (field == "parts" and "thinking" in self.source):
                texts = (self._render([_USER, answer], reasoning=field) for answer in answers)
                if any(THOUGHT in text and not any(f"{THOUGHT}{quote}" in text for quote in "'\"") for text in texts):
                    self._learn(reasoning=field)
                    break
        if self.accepted.reasoning and self.accepted.calls:
            self._learn(content_beside_reasoning=bool(self._render([_USER, assistant(ANSWER, {}, reasoning=THOUGHT)])))
