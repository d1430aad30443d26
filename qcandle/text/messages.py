"""OpenAI-style messages, checked and put in the form that a chat template expects."""

import contextlib
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from qcandle.base.errors import QcandleError
from qcandle.text.images import is_image

Message = Mapping[str, Any]


def prepare(messages: Sequence[Message], source: str) -> list[dict[str, Any]]:
    """Copies of `messages` for the template `source`."""
    if not isinstance(messages, list | tuple) or not messages:
        raise QcandleError('A chat needs a list of messages, such as [{"role": "user", "content": "Hello"}].')
    return [_prepare(message, f"Message {number}", source) for number, message in enumerate(messages, 1)]


def as_parts(messages: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Prepared messages, each with its content as a list of parts."""
    return [
        each if isinstance(each["content"], list) else each | {"content": [_text_part(each["content"] or "")]}
        for each in messages
    ]


def _text_part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def joined(separator: str, *contents: Any) -> Any:
    """Contents of prepared messages as one, without the empty ones. It is a string unless one has parts."""
    present = [content for content in contents if content]
    if all(isinstance(content, str) for content in present):
        return separator.join(present)
    pieces = [piece for content in present for piece in (separator, content)][1:]
    return [part for each in pieces for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)]


def _prepare(message: Message, name: str, source: str) -> dict[str, Any]:
    # Some templates build a control token from the role, so it has to be a plain word.
    if not isinstance(message, Mapping) or not re.fullmatch(r"[\w-]+", str(message.get("role") or "")):
        raise QcandleError(f"{name} needs a role, such as system, user, assistant or tool.")
    # Clients send every unused field as null, and templates test whether a field is there.
    result = {key: value for key, value in message.items() if value is not None and value != []}
    if result["role"] == "developer" and "developer" not in source:
        result["role"] = "system"
    if isinstance(parts := result.get("content"), list | tuple) and result["role"] == "assistant":
        message = _without_other_parts(message, parts)
        result |= {key: message[key] for key in message.keys() & {"reasoning_content"} if message[key]}
    elif "content" not in result and isinstance(result.get("refusal"), str):
        message = {**message, "content": result["refusal"]}
    if "tool_calls" in result:
        if not isinstance(result["tool_calls"], list | tuple):
            raise QcandleError(f"{name}: tool_calls must be a list.")
        result["tool_calls"] = [_tool_call(call, name) for call in result["tool_calls"]]
    if result["role"] == "tool" and isinstance(result.get("content"), Mapping):
        result["content"] = json.dumps(result["content"], ensure_ascii=False, default=str)
    elif isinstance(parts := message.get("content"), list | tuple) and any(map(is_image, parts)):
        result["content"] = [{"type": "image"} if is_image(p) else _text_part(_text([p], name)) for p in parts]
    elif message.get("content") is not None:
        result["content"] = _text(message["content"], name)
    elif result["role"] != "assistant":
        raise QcandleError(f"{name} has no content. Give it a string.")
    else:  # a template that does not test for none would print it or fail on it
        tested = "tool_calls" in result and _tests_for_none(source)
        result["content"] = None if tested else ""
    return result


@functools.lru_cache(maxsize=8)
def _tests_for_none(source: str) -> bool:
    return bool(re.search(r"\bcontent['\"]?\]? is (not )?none", source))


def _without_other_parts(message: Message, parts: Sequence[Any]) -> Message:
    """OpenAI's refusals are text, and Mistral's thinking parts are reasoning."""
    content, thoughts = [], []
    for part in parts:
        match part:
            case {"type": "refusal", "refusal": str(text)}:
                content.append({"type": "text", "text": text})
            case {"type": "thinking", "thinking": str(text)}:
                thoughts.append(text)
            case _:
                content.append(part)
    return {**message, "content": content} | ({"reasoning_content": "\n".join(thoughts)} if thoughts else {})


def _text(content: Any, name: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise QcandleError(
            f"{name}: the content must be a string or a list of text parts, not {type(content).__name__}."
        )
    for part in content:
        if not isinstance(part, Mapping) or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else type(part).__name__
            raise QcandleError(
                f'{name} has a part of type {kind}. Send only images, and parts like {{"type": "text", "text": "Hi"}}.'
            )
    return "\n".join(part["text"] for part in content)


def _tool_call(call: Any, name: str) -> dict[str, Any]:
    """OpenAI sends the arguments as JSON text, and templates expect the object."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise QcandleError(f'{name}: each tool call needs {{"function": {{"name": ..., "arguments": ...}}}}.')
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    function = {**function, "arguments": arguments}
    return {**call, "function": function} if "function" in call else function
