"""The round trip of tool calls through every template that llama.cpp publishes and that has tools."""

import contextlib
import json
import os
import re
from pathlib import Path

import pytest

from qcandle.base.errors import QcandleError
from qcandle.text import sandbox
from qcandle.text.messages import prepare
from tests.support.oracles import llama_cpp_folder
from tests.support.puppet import published_source

PLACE = {"type": "object", "properties": {"floor": {"type": "integer"}, "open": {"type": "boolean"}}}
PROPERTIES = {
    "title": {"type": "string"},
    "code": {"type": "string"},
    "days": {"type": "integer"},
    "ratio": {"type": "number"},
    "urgent": {"type": "boolean"},
    "unit": {"type": "string", "enum": ["day", "week"]},
    "tags": {"type": "array", "items": {"type": "string"}},
    "place": PLACE | {"additionalProperties": False},
}
PARAMETERS = {
    "type": "object",
    "properties": {key: schema | {"description": "Any."} for key, schema in PROPERTIES.items()},
    "required": ["title"],
}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Does it.", "parameters": parameters}}
    for name, parameters in {"book": PARAMETERS, "book_all": {"type": "object", "properties": {}}}.items()
]
ARGUMENTS = {"days": 3, "title": "Tea, é {a}: [b]", "code": "007", "ratio": -0.5, "urgent": True, "unit": "week"}
ARGUMENTS |= {"tags": ["x", "y z"], "place": {"open": False, "floor": 2}}
QUESTION = [{"role": "user", "content": "Book it"}]

# These templates render no calls. This is what their models write.
_PYTHON = "<|tool_call_start|>[book({}), book_all()]<|tool_call_end|>"
_LIST = [{"name": "book", "arguments": ARGUMENTS}, {"name": "book_all", "arguments": {}}]
_HERMES = "\n".join(f"<tool_call>\n{json.dumps(call, ensure_ascii=False)}\n</tool_call>" for call in _LIST)
WRITTEN = {
    "LFM2-8B-A1B": _PYTHON.format(", ".join(f"{key}={value!r}".replace("'", '"') for key, value in ARGUMENTS.items())),
    "ibm-granite-granite-3.3-2B-Instruct": "<|tool_call|>" + json.dumps(_LIST, ensure_ascii=False),
    "HuggingFaceTB-SmolLM3-3B": _HERMES,
}
WRITTEN["LFM2.5-Instruct"] = WRITTEN["LFM2-8B-A1B"]
UNSUPPORTED = {
    "CohereForAI-c4ai-command-r-plus-tool_use",
    "MiniMax-M3",
    "fireworks-ai-llama-3-firefunction-v2",
}  # docs/tools.md names them


def _names():
    folder = Path(os.environ.get("LLAMA_CPP_DIR", "absent"), "models/templates")
    sources = {path.stem: path.read_text(encoding="utf-8") for path in sorted(folder.glob("*.jinja"))}
    names = [name for name, source in sources.items() if re.search(r"\btools\b|tool_calls", source)]
    return [name for name in names if "tts" not in name] + ["HuggingFaceTB-SmolLM3-3B"]


def rendered(source, messages, generate):
    """Straight through Jinja, in the first form that the template takes."""
    variables = {"tools": TOOLS, "add_generation_prompt": generate, "bos_token": "<s>", "eos_token": "</s>"}
    variables |= {"enable_thinking": True, "thinking": True}
    variants = [prepare(messages, source) for _ in range(3)]
    for call in variants[1][-1].get("tool_calls", ()):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"], ensure_ascii=False)
    variants[2][-1]["content"] = variants[2][-1]["content"] or ""
    for variant in variants[:2]:
        with contextlib.suppress(QcandleError):
            return sandbox.render(source, variables | {"messages": variant})
    return sandbox.render(source, variables | {"messages": variants[2]})


def written(source):
    """What the template shows a model writing after its prompt, and the calls in it."""
    calls = [{"id": f"abcdefgh{n}", "type": "function", "function": call} for n, call in enumerate(_LIST)]
    message = {"role": "assistant", "content": None, "reasoning_content": "So.", "thinking": "So."}
    try:
        whole = rendered(source, [*QUESTION, message | {"tool_calls": calls}], False)
    except QcandleError:
        whole = rendered(source, [*QUESTION, message | {"tool_calls": calls[:1]}], False)
    prompt, whole = (text.rpartition("Book it")[2] for text in (rendered(source, QUESTION, True), whole))
    shared = re.sub(r"<[^>]*$", "", os.path.commonprefix([prompt, whole]))  # noqa: RUF071
    text = whole[len(shared) :]
    if "</think" in prompt:
        text = re.split(r"</think[^>]*>", text)[-1]
    elif "<think>" in prompt and "</think>" not in text:
        text = "So.</think>" + text
    return text, _LIST[: 1 + ("book_all" in text)]


@pytest.mark.parametrize("name", dict.fromkeys(name for name in _names() if name not in UNSUPPORTED))
def test_a_call_makes_the_round_trip(published, name):
    text, calls = (WRITTEN[name], _LIST) if name in WRITTEN else written(published_source(name))
    actor = published(name, text)
    if actor.model.render(QUESTION, reasoning=True).rstrip().endswith("<think>") and "</think>" not in text:
        text = "So.</think>" + text
    options = {"tools": TOOLS, "reasoning": True, "max_tokens": 2000}

    *events, reply = actor.writing(text).events(QUESTION, **options)
    assert [{"name": call.name, "arguments": call.arguments} for call in reply.tool_calls] == calls
    assert (reply.content, reply.reasoning, reply.finish_reason) == ("", "So." * ("So." in text), "tool_calls")
    assert actor.model.tokenizer.encode(text, False)[: len(reply.tokens)] == reply.tokens  # nothing was overruled
    pieces = [event.text for event in events if event.type == "tool_call_arguments" and event.index == 0]
    assert json.loads("".join(pieces)) == ARGUMENTS
    assert len(pieces) > 30

    results = [call.message(f"Result {number}") for number, call in enumerate(reply.tool_calls)]
    prompt = actor.model.render([*QUESTION, reply.message, *results], **options)
    assert all(word in prompt for word in ("Does it.", "y z", *(result["content"] for result in results)))


def test_at_least_nine_in_ten_templates_are_covered():
    assert llama_cpp_folder()
    assert len(UNSUPPORTED) <= 0.1 * len(_names())
