"""The arguments of `Model`'s methods to requests of the conversation layer."""

from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any

from qcandle.base.errors import SettingError
from qcandle.tasks.conversation.request import ChatRequest, TextRequest
from qcandle.tasks.generation.settings import SamplingSettings

Prompt = str | Sequence[int] | Sequence[Mapping[str, Any]]
"""Raw text, token ids, or chat messages."""

_CHAT = [field.name for field in fields(ChatRequest) if field.name not in ("messages", "settings")]
_TEXT = ["suffix", "prompt_logprobs"]


def is_chat(prompt: Any) -> bool:
    return isinstance(prompt, list | tuple) and bool(prompt) and isinstance(prompt[0], Mapping)


def settings_of(options: Mapping[str, Any], defaults: SamplingSettings) -> SamplingSettings:
    return defaults.updated({name: value for name, value in options.items() if name not in (*_CHAT, *_TEXT)})


def text_request(prompt: Any, options: Mapping[str, Any], settings: SamplingSettings) -> TextRequest:
    return TextRequest(prompt, settings, **_given(options, _TEXT, _CHAT, "a list of messages, not raw text"))


def chat_request(messages: Any, options: Mapping[str, Any], settings: SamplingSettings) -> ChatRequest:
    """`tool_choice` may also be a tool, or its name, or OpenAI's object that names it."""
    given: dict[str, Any] = {"truncate": True} | _given(options, _CHAT, _TEXT, "raw text, not messages")
    match given.get("tool_choice", "auto"):
        case "auto" | "none" | "required":
            name = None
        case str(name) | {"function": {"name": str(name)}}:
            pass
        case other:
            name = getattr(other, "__name__", None)
    if name:
        given |= {"tool_choice": "required", "allowed_tools": [name], "parallel_tool_calls": False}
    return ChatRequest(messages, settings, **given)


def _given(options: Mapping[str, Any], own: list[str], others: list[str], needed: str) -> dict[str, Any]:
    for name in others:
        if options.get(name) is not None:
            raise SettingError(name, f"needs {needed}.")
    return {name: options[name] for name in own if options.get(name) is not None}
