"""Ollama's API, through its own client."""

import json

import ollama
import pytest

from tests.support.agent import ANSWER, CALLS, CITY, REMARK, THOUGHT
from tests.support.scripted import HELLO, random_model
from tests.support.serving import serving

TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks outside.", "parameters": CITY}}]
GREEDY = {"temperature": 0, "num_predict": 12}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with serving(random_model(tmp_path_factory.mktemp("ollama") / "random.gguf", context=256), "-t", 1) as server:
        yield server


@pytest.fixture(scope="module")
def client(server):
    with server.ollama() as client:
        yield client


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_loop_with_thinking(agent, stream):
    def ask(messages):
        with agent.ollama() as client:
            answer = client.chat("any", messages, tools=TOOLS, stream=stream)
            parts = list(answer) if stream else [answer]
        assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
        message = {key: "".join(part.message.get(key) or "" for part in parts) for key in ("content", "thinking")}
        calls = [call for part in parts for call in part.message.tool_calls or ()]
        return ollama.Message(role="assistant", tool_calls=calls, **message), parts[-1]

    message, end = ask(HELLO)
    assert (message.thinking, message.content, end.done_reason) == (THOUGHT, REMARK, "stop")
    assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
    answer, end = ask([*HELLO, message, *[{"role": "tool", "tool_name": "weather", "content": "Rain"}] * 2])
    assert answer.content == ANSWER
    calls = [{"id": "a", "type": "function", "function": {"name": name, "arguments": args}} for name, args in CALLS]
    turn = {"role": "assistant", "content": REMARK, "reasoning_content": THOUGHT, "tool_calls": calls}
    same = [*HELLO, turn, *[{"role": "tool", "tool_call_id": "a", "content": "Rain"}] * 2]
    assert end.prompt_eval_count == agent.post("/tokenize", messages=same, tools=TOOLS)[1]["count"]
    assert end.total_duration >= end.eval_duration > 0


def test_thinking_can_be_switched_off(agent):
    with agent.ollama() as client:
        assert client.generate("any", "Hi").thinking == THOUGHT
        assert client.generate("any", "Hi", think=False, options=GREEDY).thinking is None


def test_options_give_the_text_of_openais_settings(server, client):
    settings = {"temperature": 1.5, "top_k": 20, "seed": 3, "repeat_penalty": 1.3}
    theirs = server.post("/v1/chat/completions", messages=HELLO, max_tokens=12, **settings)[1]["choices"][0]["message"]
    options = settings | {"num_predict": 12, "num_ctx": 2048}
    reply = client.chat("any", HELLO, options=options, logprobs=True, top_logprobs=2)
    assert (reply.message.content, reply.done_reason, reply.eval_count) == (theirs["content"], "length", 12)
    assert [len(entry.top_logprobs) for entry in reply.logprobs] == [2] * 12
    assert (
        "".join(part.response for part in client.generate("any", "Hello", options=options, stream=True))
        == theirs["content"]
    )
    raw = server.post("/v1/completions", prompt="Hello", max_tokens=12, **settings)[1]["choices"][0]["text"]
    assert client.generate("any", "Hello", raw=True, options=options).response == raw != theirs["content"]


def test_format(client):
    schema = {"type": "object", "properties": {"a": {"enum": [1, 2]}}, "required": ["a"], "additionalProperties": False}
    assert json.loads(client.chat("any", HELLO, format=schema, options={"seed": 1}).message.content)["a"] in (1, 2)
    assert client.generate("any", "Hi", format="json", options=GREEDY).response.lstrip().startswith("{")


def test_context_continues_a_generation(client):
    first = client.generate("any", "Hi", options=GREEDY)
    second = client.generate("any", "Hi", context=first.context, options=GREEDY)
    assert second.context[: len(first.context)] == first.context
    assert second.prompt_eval_count == len(first.context) + first.prompt_eval_count


def test_a_long_chat_loses_its_oldest_turns(server, client):
    messages = [*HELLO, {"role": "assistant", "content": "x" * 300}, *HELLO]
    assert client.chat("any", messages, options=GREEDY).prompt_eval_count < 100
    assert server.post("/api/chat", messages=messages, truncate=False)[0] == 400


def test_a_request_streams_lines_by_default(server):
    _, text, headers = server.fetch("/api/generate", {"prompt": "Hi", "options": GREEDY})
    assert headers["content-type"] == "application/x-ndjson" and json.loads(text.splitlines()[-1])["done"]


def test_listings(server, client):
    (listed,), (running,), shown = client.list().models, client.ps().models, client.show("any")
    assert (listed.model, listed.details.family, listed.details.quantization_level) == ("random", "llama", "F32")
    assert (running.digest, running.context_length, running.expires_at.year) == (listed.digest, 256, 2100)
    assert (shown.capabilities, shown.modelinfo["llama.context_length"]) == (["completion", "tools"], 256)
    assert client.generate("any", keep_alive=0).done_reason == "load"  # a lone model stays
    assert json.loads(server.fetch("/api/version")[1])["version"].startswith("0.")


@pytest.mark.parametrize(
    ("ask", "status", "message"),
    [
        (lambda client: client.pull("a/b"), 403, "qcandle pull"),
        (lambda client: client.delete("random"), 403, "qcandle rm"),
        (lambda client: client.embed("any", "x"), 400, "use /api/chat"),
        (lambda client: client.chat("any", HELLO, keep_alive="soon"), 400, "keep_alive must be"),
        (lambda client: list(client.chat("any", HELLO, options={"top_p": 7}, stream=True)), 400, "options.top_p must"),
        (lambda client: client.generate("any", "x", template="{{ .Prompt }}"), 400, "template is not supported"),
        (lambda client: client.generate("any", "x", context=[10**6]), 400, "1000000"),
    ],
)
def test_errors(client, ask, status, message):
    with pytest.raises(ollama.ResponseError, match=message) as caught:
        ask(client)
    assert caught.value.status_code == status and isinstance(caught.value.error, str)
