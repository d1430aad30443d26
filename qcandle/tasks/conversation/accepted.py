"""What a chat template accepts, and messages rewritten into that."""

import hashlib
import json
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Literal

from qcandle.text.messages import joined

Messages = list[dict[str, Any]]

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
_SYSTEM = ("system", "developer")


@dataclass(frozen=True)
class Accepted:
    """With the defaults, messages stay as they are."""

    system: bool = True  # as the first message
    later_system: bool = True
    repeated_roles: bool = True  # two messages of the user in a row
    user_after_result: bool = True
    tools: bool = True  # it lists them in the prompt
    calls: Literal["objects", "text"] | None = "objects"  # how it takes their arguments, if it renders calls at all
    content_beside_calls: bool = True  # else it shows calls only if the content is null
    several_calls: bool = True
    long_ids: bool = True  # Mistral's insist on nine letters or digits
    results: bool = True
    not_null: tuple[str, ...] = ()  # the fields of an assistant's message that must be strings, if only empty ones
    reasoning: str | None = None  # one of `REASONING_FIELDS`, or "parts"
    content_beside_reasoning: bool = True  # in a message with calls

    def rewritten(self, messages: Messages, write_calls: Callable[[list[Any]], str] | None = None) -> Messages:
        """Takes and returns prepared messages. `write_calls` is for a template that renders no calls."""
        messages = list(_named_results(messages))
        if not self.several_calls:
            messages = list(_one_call_each(messages))
        messages = [self._with_ids(self._with_reasoning(self._with_fields(message))) for message in messages]
        messages = [self._with_calls(message, write_calls) for message in messages]
        return self._with_known_roles(messages)

    def _with_fields(self, message: dict[str, Any]) -> dict[str, Any]:
        missing = [key for key in self.not_null if message["role"] == "assistant" and message.get(key) is None]
        return message | dict.fromkeys(missing, "")

    def _with_reasoning(self, message: dict[str, Any]) -> dict[str, Any]:
        text = next((message[key] for key in REASONING_FIELDS if message.get(key)), None)
        if not (self.reasoning and isinstance(text, str) and message["role"] == "assistant"):
            return message
        content = message["content"]
        if self.reasoning == "parts":
            rest = [{"type": "text", "text": content}] if content and isinstance(content, str) else content or []
            return message | {"content": [{"type": "thinking", "thinking": text}, *rest]}
        if content and "tool_calls" in message and not self.content_beside_reasoning:
            return message | {self.reasoning: joined("\n\n", text, content), "content": ""}
        return message | {self.reasoning: text}

    def _with_ids(self, message: dict[str, Any]) -> dict[str, Any]:
        if self.long_ids:
            return message
        if "tool_calls" in message:
            return message | {"tool_calls": [call | {"id": _short(call.get("id"))} for call in message["tool_calls"]]}
        return message | {"tool_call_id": _short(message.get("tool_call_id"))} if message["role"] == "tool" else message

    def _with_calls(self, message: dict[str, Any], write: Callable[[list[Any]], str] | None) -> dict[str, Any]:
        if "tool_calls" in message and not self.content_beside_calls:
            message = message | {"content": None}
        if "tool_calls" not in message or self.calls == "objects":
            return message
        calls = message["tool_calls"]
        if self.calls == "text":
            return message | {"tool_calls": [call | {"function": _as_text(call["function"])} for call in calls]}
        assert write
        pairs = [(call["function"]["name"], call["function"]["arguments"]) for call in calls]
        rest = {key: value for key, value in message.items() if key != "tool_calls"}
        return rest | {"content": joined("\n", message["content"], write(pairs))}

    def _with_known_roles(self, messages: Messages) -> Messages:
        """What has no role of its own goes into a user's turn, since many templates insist that turns alternate."""
        result: Messages = []
        moved = False  # the last message was one of those
        for message in messages:
            if move := self._has_no_role(message["role"], result):
                tagged = joined("\n", "<tool_response>", message["content"], "</tool_response>")
                message = {"role": "user", "content": tagged if message["role"] == "tool" else message["content"]}
            if result and self._joins(result[-1], message, move or moved):
                content = joined("\n\n", result[-1]["content"], message["content"])
                result[-1] = message | result[-1] | {"content": content}
            else:
                result.append(message)
            moved = move
        return result

    def _has_no_role(self, role: str, before: Messages) -> bool:
        if role not in _SYSTEM:
            return role == "tool" and not self.results
        leading = len(before) <= 1 and all(message["role"] in _SYSTEM for message in before)
        return not (self.system if leading else self.later_system)

    def _joins(self, last: dict[str, Any], message: dict[str, Any], moved: bool) -> bool:
        match last["role"], message["role"]:
            case "system" | "developer", "system" | "developer":
                return not self.later_system
            case "user", "user":
                return moved or not self.repeated_roles
            case "assistant", "assistant":
                return not self.repeated_roles and "tool_calls" not in last
            case "tool", "user":
                return not self.user_after_result
        return False


def _short(id: Any) -> str:
    fits = isinstance(id, str) and len(id) == 9 and id.isalnum()
    return id if fits else hashlib.sha256(ascii(id).encode()).hexdigest()[:9]


def _as_text(function: dict[str, Any]) -> dict[str, Any]:
    arguments = function["arguments"]
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False, default=str)
    return function | {"arguments": text}


def _named_results(messages: Messages) -> Iterator[dict[str, Any]]:
    """OpenAI's results have only their call's id, and some templates print its name. Calls get their long form."""
    names: dict[str, str] = {}
    for message in messages:
        if "tool_calls" in message:
            calls = [c if "function" in c else c | {"type": "function", "function": c} for c in message["tool_calls"]]
            names |= {str(call.get("id")): call["function"]["name"] for call in calls}
            message = message | {"tool_calls": calls}
        name = names.get(str(message.get("tool_call_id"))) if message["role"] == "tool" else None
        yield {"name": name} | message if name else message


def _one_call_each(messages: Messages) -> Iterator[dict[str, Any]]:
    """A message with several calls becomes one for each, followed by that call's result."""
    pending: list[Any] = []
    for message in messages:
        if message["role"] == "tool" and pending:
            ids = [each["tool_calls"][0].get("id") for each in pending]
            yield pending.pop(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0)
        else:
            yield from pending
            pending = []
        if len(calls := message.get("tool_calls", ())) > 1:
            pending = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]
            pending[0] = message | {"tool_calls": calls[:1]}
        else:
            yield message
    yield from pending
