"""A chat request's prompt, and the guide of its reply."""

import functools
import json
from collections.abc import Callable
from dataclasses import astuple, replace
from typing import TYPE_CHECKING

from qcandle.base import forking
from qcandle.tasks.conversation.fitting import fitted
from qcandle.tasks.conversation.guide import ChatGuide
from qcandle.tasks.conversation.layout import Layout
from qcandle.tasks.conversation.parser import Expected
from qcandle.tasks.conversation.prompts import Prompt, Prompter
from qcandle.tasks.conversation.request import ChatRequest
from qcandle.tasks.conversation.syntax import Syntax
from qcandle.tasks.conversation.tools import Tool, tools_of
from qcandle.tasks.generation.generator import Generator
from qcandle.tasks.generation.marks import Marks
from qcandle.tasks.generation.schemas import Schema

if TYPE_CHECKING:
    from qcandle.tasks.generation.grammar import Matcher


class Chat:
    def __init__(self, generator: Generator) -> None:
        self._generator = generator
        self._syntax = functools.cache(functools.partial(Syntax, generator.template))
        self._latest: dict[str, Matcher] = {}  # an agent sends the same tools in every turn

    def prompt(self, request: ChatRequest, context: int | None) -> Prompt:
        """With a `context`, a chat that is too long loses its oldest turns if it may, or is refused early."""
        tools, _ = tools_of(request)
        checked = None if request.truncate else context
        encode = Prompter(self._generator.template, self._syntax(bool(tools)), request, tools, checked).prompt
        if request.truncate and context:
            return fitted(request.messages, encode, context, request.settings.max_tokens)
        return encode(request.messages)

    @forking.postpones
    def guides(self, request: ChatRequest, prompt: Prompt) -> Callable[[], ChatGuide]:
        """Compiles the grammars once, and returns what makes a guide for each reply."""
        (shown, tools), settings = tools_of(request), request.settings
        syntax, forced = self._syntax(bool(shown)), request.tool_choice == "required"
        bound = forced or bool(settings.constraint)
        expected = Expected(
            self._bound_layout(syntax, request, prompt) if bound else syntax.layout,
            [form for form in syntax.forms if tools and (form.native or not bound)],
            {tool["function"]["name"]: _parameters(tool) for tool in tools},
            parallel=request.parallel_tool_calls and syntax.accepted.several_calls,
            calls_in_text=not bound,
            continued=request.continue_final_message,
        )
        expected = replace(expected, opened=prompt.opened if prompt.opened in expected.layout.styles else None)
        marks, whole, call = _marks(syntax.marks, expected), None, None
        if bound or tools:
            from qcandle.tasks.conversation.grammars import ReplyGrammars

            strict = {tool["function"]["name"] for tool in tools if tool["function"].get("strict") is True}
            grammars = ReplyGrammars(self._generator.vocabulary, marks, expected, strict)
            if bound:
                opener = "".join(expected.layout.answers[:1])
                begun = prompt.text.endswith(marks.spelled(opener)) or (expected.continued and not expected.opened)
                whole = grammars.from_start(None if forced else settings, "" if begun else opener)
            else:
                key = json.dumps([expected.functions, sorted(strict), expected.parallel])
                call = self._latest.get(key) or grammars.once_begun()
                self._latest = dict([*self._latest.items(), (key, call)][-4:])
        budget = 0 if request.reasons is False else request.reasoning_budget
        return lambda: ChatGuide(marks, expected, whole, call, None if budget == -1 else budget)

    @staticmethod
    def _bound_layout(syntax: Syntax, request: ChatRequest, prompt: Prompt) -> Layout:
        """Only a model that is known to reason may do so before a constrained answer.

        A grammar that spells out the reasoning binds it too.
        """
        own = request.settings.grammar or request.settings.regex or ""
        free = request.reasons is not False and not request.continue_final_message
        styles = [style for style in syntax.layout.styles if style == prompt.opened or (style.known and free)]
        styles = [style for style in styles if syntax.marks.spelled(style.close).strip() not in own]
        return replace(syntax.layout, styles=tuple(styles))


def _parameters(tool: Tool) -> Schema:
    """A function takes no arguments but those that it declares."""
    from qcandle.tasks.generation.grammar import prepared

    schema = prepared(tool["function"].get("parameters") or {"properties": {}})
    if schema.get("properties") == {}:
        schema.setdefault("additionalProperties", False)
    return schema if "$ref" in schema else schema | {"type": "object"}


def _marks(marks: Marks, expected: Expected) -> Marks:
    """Only the control tokens that the parser looks for reach the text."""
    text = _strings([astuple(expected.layout), *map(astuple, expected.forms)])
    return Marks(marks.tokenizer, {token: mark for token, mark in marks.by_token.items() if mark in text})


def _strings(value: object) -> str:
    return "".join(map(_strings, value)) if isinstance(value, list | tuple) else value if isinstance(value, str) else ""
