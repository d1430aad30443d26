"""Request bodies to jobs. Whatever cannot be honoured is refused by name."""

import json
from dataclasses import dataclass, field, replace
from typing import Any

from qcandle.base.checks import checked_number
from qcandle.base.errors import SettingError
from qcandle.server import lengths
from qcandle.server.choices import ChatChoice, Choice, TextChoice
from qcandle.server.tools import CallFormat, CallParser
from qcandle.tasks.generation.generator import Generator
from qcandle.tasks.generation.job import Job
from qcandle.tasks.generation.settings import NUMBERS, SamplingSettings

Body = dict[str, Any]

MOST_CHOICES = 16
MOST_STOPS = 64
_ROLES = ("system", "developer", "user", "assistant", "tool")

# Fields of OpenAI's API that would change the answer, each with the values that ask for nothing.
_UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    "audio": (),
    "modalities": (["text"],),
    "functions": ([],),
    "function_call": ("none",),
    "web_search_options": (),
    "reasoning_effort": (),
    "verbosity": ("medium",),
    "suffix": ("",),
    "best_of": (1,),
}


@dataclass
class ParsedRequest:
    """What one request asks for."""

    chat: bool
    stream: bool
    stream_usage: bool
    copies: int  # choices for each prompt
    choices: list[Choice] = field(default_factory=list)

    @property
    def jobs(self) -> list[Job]:
        return [choice.job for choice in self.choices]


def parse_body(content: bytes) -> Body:
    try:
        body = json.loads(content)
        json.dumps(body, ensure_ascii=False, allow_nan=False).encode()  # finds NaN and halves of surrogate pairs
    except (ValueError, RecursionError) as error:
        raise SettingError("body", f"is not valid JSON: {str(error)[:200]}.") from None
    if not isinstance(body, dict):
        raise SettingError("body", "must be a JSON object.")
    return body


def parse_request(content: bytes, chat: bool, generator: Generator, defaults: SamplingSettings) -> ParsedRequest:
    body = parse_body(content)
    for name, harmless in _UNSUPPORTED.items():
        if body.get(name) not in (None, *harmless):
            raise SettingError(name, "is not supported by this server. Leave it out.")
    stream_usage = optional_field(optional_field(body, "stream_options", dict, {}), "include_usage", bool, False)
    copies = 1 if body.get("n") is None else checked_number("n", body["n"], int, 1, MOST_CHOICES)
    request = ParsedRequest(chat, optional_field(body, "stream", bool, False), stream_usage, copies)
    settings = _settings(body, chat, defaults)
    seeds = [None if settings.seed is None else settings.seed + copy for copy in range(copies)]
    make = _chat_choices if chat else _text_choices
    request.choices = make(body, generator, [replace(settings, seed=seed) for seed in seeds])
    return request


def optional_field(body: Body, name: str, kind: type, default: Any = None) -> Any:
    if body.get(name) is None:
        return default
    if not isinstance(body[name], kind):
        wanted = {bool: "true or false", dict: "an object", list: "a list", str: "a string"}[kind]
        raise SettingError(name, f"must be {wanted}, not {body[name]!r:.40}.")
    return body[name]


def _settings(body: Body, chat: bool, defaults: SamplingSettings) -> SamplingSettings:
    changes = {name: body.get(name) for name in (*NUMBERS, "stop")}
    if (limit := body.get("max_completion_tokens")) is not None:
        changes["max_tokens"] = checked_number("max_completion_tokens", limit, *NUMBERS["max_tokens"])
    if chat:
        top = checked_number("top_logprobs", body.get("top_logprobs") or 0, *NUMBERS["logprobs"])
        changes["logprobs"] = top if optional_field(body, "logprobs", bool) else None
        if top and not body.get("logprobs"):
            raise SettingError("top_logprobs", "needs logprobs to be true.")
    elif changes["max_tokens"] is None and defaults.max_tokens is None:
        changes["max_tokens"] = 16  # as at OpenAI
    biases = optional_field(body, "logit_bias", dict, {})
    changes["logit_bias"] = {int(key) if key.isdecimal() and len(key) < 12 else key: biases[key] for key in biases}
    changes["json_schema"] = _schema(optional_field(body, "response_format", dict, {"type": "text"}))
    settings = defaults.updated(changes)
    if len(settings.stop) > MOST_STOPS:
        raise SettingError("stop", f"may have at most {MOST_STOPS} strings, not {len(settings.stop)}.")
    return settings


def _schema(response_format: Body) -> Body | None:
    match response_format:
        case {"type": "text"}:
            return None
        case {"type": "json_object"}:
            return {"type": "object"}
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
    raise SettingError("response_format", "must be of type text, json_object, or json_schema with json_schema.schema.")


def _text_choices(body: Body, generator: Generator, copies: list[SamplingSettings]) -> list[Choice]:
    prompt, echo = body.get("prompt"), optional_field(body, "echo", bool, False)
    if not isinstance(prompt, str | list):
        raise SettingError("prompt", "must be a string, a list of token ids, or a list of either.")
    if echo and copies[0].logprobs is not None:
        raise SettingError("echo", "is not supported together with logprobs. Leave one out.")
    prompts = prompt if prompt and isinstance(prompt, list) and isinstance(prompt[0], str | list) else [prompt]
    if len(prompts) * len(copies) > MOST_CHOICES:
        raise SettingError("prompt", f"and n ask for {len(prompts) * len(copies)} choices; {MOST_CHOICES} is the most.")
    choices: list[Choice] = []
    for prompt in prompts:
        lengths.check_prompt(prompt, generator)
        ids = generator.encode(prompt)
        start = "" if not echo else prompt if isinstance(prompt, str) else generator.tokenizer.decode(ids)
        choices += [TextChoice(generator.job_from_ids(ids, each), generator.tokenizer, start) for each in copies]
    return choices


def _chat_choices(body: Body, generator: Generator, copies: list[SamplingSettings]) -> list[Choice]:
    messages, template, tokenizer = _messages(body), generator.template, generator.tokenizer
    tools, functions, forced = _tools(body)
    text = lengths.checked_render(messages, tools, generator)
    if tools and text == template.render(messages):
        raise SettingError("tools", "cannot be used: this model's chat template has no place for them.")
    if functions and not forced and copies[0].json_schema is not None:
        raise SettingError("response_format", "leaves no way to call tools. Set tool_choice to none or required.")
    ids = template.encode(messages, tools or None)
    parallel = optional_field(body, "parallel_tool_calls", bool, True) and not isinstance(body.get("tool_choice"), dict)
    grammar = CallFormat.of(template.source).grammar(functions, tokenizer, parallel) if forced else None
    return [
        ChatChoice(
            generator.job_from_ids(ids, settings, reply=True, grammar=grammar, special=bool(functions)),
            tokenizer,
            CallParser({function["name"] for function in functions}) if functions else None,
            parallel,
        )
        for settings in copies
    ]


def _messages(body: Body) -> list[Body]:
    """The template checks their content."""
    messages = optional_field(body, "messages", list)
    if not messages:
        raise SettingError("messages", 'must be a list such as [{"role": "user", "content": "Hello"}].')
    for index, message in enumerate(messages):
        if not isinstance(message, dict) or message.get("role") not in _ROLES:
            raise SettingError(f"messages[{index}]", f"must be an object whose role is one of: {', '.join(_ROLES)}.")
        for name in ("audio", "function_call"):
            if message.get(name):
                raise SettingError(f"messages[{index}].{name}", "is not supported by this server. Leave it out.")
    return messages


def _tools(body: Body) -> tuple[list[Body], list[Body], bool]:
    """The tools that the prompt shows, the functions that may be called, and whether one must be."""
    tools = optional_field(body, "tools", list, [])
    for index, tool in enumerate(tools):
        match tool:
            case {"type": "function", "function": {"name": str()} as function}:
                optional_field(function, "parameters", dict)
            case _:
                raise SettingError(f"tools[{index}]", 'must be {"type": "function", "function": {"name": ...}}.')
    functions = [tool["function"] for tool in tools]
    match body.get("tool_choice"):
        case None | "auto":
            return tools, functions, False
        case "none":
            return [], [], False
        case "required" if functions:
            return tools, functions, True
        case {"type": "function", "function": {"name": name}} if named := [f for f in functions if f["name"] == name]:
            return tools, named, True
    raise SettingError("tool_choice", "must be none, auto, required or a named function, with that tool in tools.")
