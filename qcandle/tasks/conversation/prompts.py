"""A chat request to the tokens of its prompt."""

import functools
import itertools
import json
import re
import secrets
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from qcandle.base.errors import ContextError, QcandleError, SettingError
from qcandle.tasks.conversation import lengths
from qcandle.tasks.conversation.accepted import REASONING_FIELDS, Messages
from qcandle.tasks.conversation.layout import ReasoningStyle
from qcandle.tasks.conversation.probes import REASONING_SWITCHES
from qcandle.tasks.conversation.request import ChatRequest
from qcandle.tasks.conversation.syntax import Syntax
from qcandle.tasks.conversation.tools import Tool, filled
from qcandle.tasks.generation.marks import MARK
from qcandle.text.messages import Message, joined
from qcandle.text.template import ChatTemplate, Rendering, Tools

_LISTING = "You can call these functions:\n<tools>\n{}\n</tools>"
_INSTRUCTION = "To call one, answer with:\n{}\nOnce you have its result, or if you need none, answer in plain text."
_EFFORTS = {"none": "low", "minimal": "low", "xhigh": "high", "max": "high"}  # to those that most templates know


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str
    opened: ReasoningStyle | None  # it ends inside reasoning of this style


class Prompter:
    """For one request. With a `context`, a chat that is far too long for it is refused before the costly work."""

    def __init__(
        self, template: ChatTemplate, syntax: Syntax, request: ChatRequest, tools: list[Tool], context: int | None
    ) -> None:
        self._template, self._syntax, self._request, self._context = template, syntax, request, context
        self._tools, self._end = tools, f"8{secrets.randbits(60):020o}"  # where a continued message is cut
        self._last = Prompt([], "", None)

    def prompt(self, messages: Sequence[Message]) -> Prompt:
        """If the template fails on the tools or the effort as they are, it gets simpler ones."""
        tools, listed, errors = self._tools, bool(self._tools and self._syntax.accepted.tools), []
        listings = [(tools, True), (list(map(filled, tools)), True)] * listed + [(tools, False)]
        for (tools, listed), effort in itertools.product(listings, dict.fromkeys([self._effort(), None])):
            try:
                tokens = self._encode(messages, tools, listed, effort)
            except (ContextError, SettingError):
                raise
            except QcandleError as error:
                errors.append(error)
            else:
                return replace(self._last, tokens=tokens)
        raise errors[0]

    def _effort(self) -> str | None:
        """In a word that the template has, if it has one."""
        effort = "none" if self._request.reasons is False else self._request.reasoning_effort
        if effort is None or not re.fullmatch(r"\w{1,20}", effort):
            return None
        spellings = ("no_think", "none") if effort == "none" else (effort,)
        known = (word for word in spellings if re.search(f"[\"']{word}[\"']", self._syntax.source))
        return next(known, _EFFORTS.get(effort, effort))

    def _encode(self, messages: Sequence[Message], tools: list[Tool], listed: bool, effort: str | None) -> list[int]:
        request, template = self._request, self._template
        arguments: dict[str, Any] = (
            {} if request.reasons is None else dict.fromkeys(REASONING_SWITCHES, request.reasons)
        )
        arguments |= {"reasoning_effort": effort} if effort else {}
        arguments |= {"thinking_budget": request.reasoning_budget} if (request.reasoning_budget or 0) > 0 else {}
        generate = request.add_generation_prompt and not request.continue_final_message
        rendering = Rendering(arguments | dict(request.template_args), functools.partial(self._rewritten, listed))
        if self._context and isinstance(messages, list | tuple):
            render = functools.partial(
                template.render, tools=tools, add_generation_prompt=generate, rendering=rendering
            )
            lengths.check_chat(messages, tools, render, template.tokenizer, self._context)
        return template.encode(messages, tools, generate, replace(rendering, finish=self._finished))

    def _rewritten(self, listed: bool, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
        """What the template has no place for goes into the system prompt."""
        syntax, added = self._syntax, []
        if tools and not listed:
            added.append(
                _LISTING.format("\n".join(json.dumps(tool, ensure_ascii=False, default=str) for tool in tools))
            )
        if tools and not (listed and syntax.teaches_calls):
            added.append(_INSTRUCTION.format(self._written([("function_name", {"argument_name": "value"})])))
        if added:
            has_system = messages[0]["role"] in ("system", "developer")
            first = messages[0] if has_system else {"role": "system", "content": ""}
            messages = [first | {"content": joined("\n\n", first["content"], *added)}, *messages[has_system:]]
        if self._request.continue_final_message:
            messages = [*map(self._split, messages[:-1]), self._unfinished(messages[-1])]
        else:
            messages = list(map(self._split, messages))
        return syntax.accepted.rewritten(messages, self._written), tools if listed else None

    def _split(self, message: dict[str, Any]) -> dict[str, Any]:
        """A reply's whole text, sent back, spells its control tokens. As content they would reach the model as text."""
        content = message["content"]
        if message["role"] != "assistant" or not isinstance(content, str):
            return message
        layout, reasoning = self._syntax.layout, {}

        def masked(pattern: str) -> str:
            return (
                self._template.masked(self._syntax.marks.spelled(pattern.strip())) if re.search(MARK, pattern) else ""
            )

        for style in layout.styles:
            if (close := masked(style.close)) and close in content:
                thought, _, content = content.partition(close)
                reasoning = {REASONING_FIELDS[0]: thought.strip().removeprefix(masked(style.open)).strip()}
        content = content.removeprefix(masked("".join(layout.answers[:1]))).removesuffix(masked(layout.ending))
        return reasoning | message | {"content": content.lstrip() if reasoning else content}

    def _written(self, calls: list[tuple[str, Any]]) -> str:
        return self._syntax.marks.spelled(self._syntax.forms[0].write(calls))

    def _unfinished(self, message: dict[str, Any]) -> dict[str, Any]:
        if "tool_calls" in message:
            raise SettingError("continue_final_message", "cannot continue a message that has tool calls.")
        field = next((field for field in REASONING_FIELDS if message.get(field)), None)
        field = field if field and self._syntax.accepted.reasoning and not message["content"] else "content"
        return message | {field: joined("", message[field], self._end)}

    def _finished(self, text: str) -> str:
        """Cuts a continued message, and closes reasoning that the template opens against the request."""
        ending, spelled = text.rstrip(), self._syntax.marks.spelled
        if self._request.continue_final_message:
            text, found, _ = text.rpartition(self._end)
            if not found:
                raise SettingError("continue_final_message", "needs a template that shows the final message.")
            ending = text[self._turn_start(text) :]
        opened = None
        for style in self._syntax.layout.styles:
            open, close = spelled(style.open).strip(), spelled(style.close).strip()
            inside = ending.rfind(open) > ending.rfind(close)
            if inside and (self._request.continue_final_message or ending.endswith(open)):
                opened = opened or style
        if opened and self._request.reasons is False:
            text, opened = text + spelled(opened.close), None
        self._last = Prompt([], self._template.unmasked(text), opened)
        return text

    def _turn_start(self, text: str) -> int:
        """An earlier message may mention a marker. This is where the final one begins, or a little before."""
        final = self._request.messages[-1]
        parts = (final.get(field) for field in ("content", *REASONING_FIELDS))
        return max(0, len(text) - sum(len(part) for part in parts if isinstance(part, str)) - 40)
