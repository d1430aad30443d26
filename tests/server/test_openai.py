"""The official client against a running server."""

import json
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import openai
import pytest

import qcandle
from tests.support.scripted import HELLO, random_model, scripted_model
from tests.support.serving import serving

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client, about /v1/completions

CITY = {"type": "object", "properties": {"city": {"enum": ["Oslo", "Lima"]}}, "required": ["city"]}
TOOLS = [
    {"type": "function", "function": {"name": "weather", "parameters": CITY}},
    {"type": "function", "function": {"name": "time"}},
]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("served") / "random.gguf", context=2400)


@pytest.fixture(scope="module")
def server(path):
    with serving(path, "-t", 1, "--device", "cpu") as server:
        yield server
        assert server.stop() == 0
        assert "Traceback" not in "".join(server.log)


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


@pytest.fixture(scope="module")
def model(path):
    with qcandle.load(path, "cpu", threads=1) as model:
        yield model


def chat(client, messages=HELLO, **fields):
    return client.chat.completions.create(model="any", messages=messages, **{"max_tokens": 16, "seed": 1} | fields)


def test_models_and_health(client, server):
    assert [model.id for model in client.models.list()] == ["random"]
    assert server.fetch("/health")[:2] == (200, '{"status":"ok"}')


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 0},
        {"temperature": 1.5, "top_p": 0.5},
        {"presence_penalty": -2, "frequency_penalty": -1},
        {"logit_bias": {65: 4}},
    ],
)
def test_chat_equals_the_python_api(client, model, settings):
    response, expected = chat(client, **settings), model.chat(HELLO, max_tokens=16, seed=1, **settings)
    assert (response.choices[0].message.content, response.choices[0].finish_reason) == (expected.text, "length")
    usage = response.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (24, 16, 40)
    assert (expected.text == model.chat(HELLO, max_tokens=16, seed=1).text) == (not settings)


def test_streams_of_several_choices_join_to_the_whole(client):
    fields = {"n": 3, "logprobs": True, "top_logprobs": 2}
    whole = chat(client, **fields)
    *chunks, last = chat(client, stream=True, stream_options={"include_usage": True}, **fields)
    assert (last.choices, last.usage.prompt_tokens, last.usage.completion_tokens) == ([], 24, 48)
    assert len({choice.message.content for choice in whole.choices}) == 3
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert "".join(part.delta.content for part in parts) == choice.message.content
        assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["length"]
        assert [entry for part in parts if part.logprobs for entry in part.logprobs.content] == choice.logprobs.content


def test_logprobs(client, model):
    entries = chat(client, logprobs=True, top_logprobs=2).choices[0].logprobs.content
    for entry, expected in zip(entries, model.chat(HELLO, max_tokens=16, seed=1, logprobs=2).logprobs, strict=True):
        assert (entry.bytes, entry.logprob) == ([expected.token], expected.logprob)
        assert {top.bytes[0]: top.logprob for top in entry.top_logprobs} == expected.top


def test_stop_limits_and_text_parts(client):
    text = chat(client, max_tokens=40).choices[0].message.content
    stop = next(character for character in text[5:] if character.isalpha() and character not in text[:5])
    choice = chat(client, max_tokens=40, stop=[stop]).choices[0]
    assert (choice.message.content, choice.finish_reason) == (text.split(stop)[0], "stop")
    assert chat(client, max_completion_tokens=3).usage.completion_tokens == 3
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}]
    assert chat(client, parts, max_tokens=40).choices[0].message.content == text


def test_completions(client, model):
    create = client.completions.create
    expected = [model.generate(prompt, seed=1, max_tokens=16, logprobs=1) for prompt in ("ab", "cde")]
    for prompts in (["ab", "cde"], [[97, 98], [99, 100, 101]]):
        response = create(model="any", prompt=prompts, seed=1, logprobs=1)
        assert [choice.text for choice in response.choices] == [result.text for result in expected]
        assert response.choices[1].logprobs.token_logprobs == [entry.logprob for entry in expected[1].logprobs]
        assert (response.usage.prompt_tokens, response.usage.completion_tokens) == (5, 32)
    stream = create(model="any", prompt="ab", seed=1, echo=True, stream=True)
    assert "".join(chunk.choices[0].text for chunk in stream) == "ab" + expected[0].text


def test_response_formats(client):
    schema = CITY | {"additionalProperties": False}
    choice = chat(
        client, max_tokens=40, response_format={"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}
    ).choices[0]
    jsonschema.validate(json.loads(choice.message.content), schema)
    assert choice.finish_reason == "stop"
    response = chat(client, response_format={"type": "json_object"}, logit_bias={ord("}"): 100})
    assert response.choices[0].message.content == "{}"


def test_a_required_or_named_tool_call_is_enforced(client):
    called = set()
    for choice in chat(
        client, tools=TOOLS, tool_choice="required", n=8, max_tokens=900, extra_body={"min_p": 0}
    ).choices:
        assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
        called |= {call.function.name for call in choice.message.tool_calls}
    assert called == {"weather", "time"}
    named = {"type": "function", "function": {"name": "weather"}}
    with client.chat.completions.stream(model="any", messages=HELLO, tools=TOOLS, tool_choice=named) as stream:
        message = stream.get_final_completion().choices[0].message
    (call,) = message.tool_calls
    assert call.function.name == "weather"
    jsonschema.validate(json.loads(call.function.arguments), CITY)
    answer = {"role": "tool", "tool_call_id": call.id, "content": "Rain"}
    assert chat(client, [*HELLO, message.model_dump(), answer], tools=TOOLS).usage.completion_tokens == 16


def test_thinking_and_a_call_that_the_model_chooses(tmp_path):
    pieces = ["<think>", "Hm.", "</think>\n\n", "Let me see.\n<tool", '_call>\n{"name": "weather", ', '"arguments": ']
    with serving(scripted_model(tmp_path / "m.gguf", [*pieces, '{"city": "Oslo"}}\n</tool_call>'], context=999)) as s:
        choice = chat(s.client(), tools=TOOLS).choices[0]
        assert (choice.message.reasoning_content, choice.message.content) == ("Hm.", "Let me see.")
        assert choice.message.tool_calls[0].function.to_dict() == {"name": "weather", "arguments": '{"city": "Oslo"}'}
        assert choice.finish_reason == "tool_calls"
        assert chat(s.client(), tools=TOOLS, tool_choice="none").choices[0].message.tool_calls is None


@pytest.mark.parametrize("settings", [{"temperature": 0}, {"temperature": 1}])
def test_concurrent_requests_get_the_texts_that_they_get_alone(client, model, settings):
    chats = [[{"role": "user", "content": f"Request {number}. " * (1 + 3 * number)}] for number in range(8)]
    with ThreadPoolExecutor(8) as pool:
        responses = list(pool.map(lambda messages: chat(client, messages, max_tokens=100, **settings), chats))
    for messages, response in zip(chats, responses, strict=True):
        assert response.choices[0].message.content == model.chat(messages, max_tokens=100, seed=1, **settings).text


def test_the_second_turn_processes_only_its_new_tokens(client, server):
    messages, before = [{"role": "user", "content": "Long. " * 333}], server.metrics()
    first = chat(client, messages, logit_bias={ord("a"): 100})
    chat(client)  # somebody else, in between
    second = chat(client, [*messages, first.choices[0].message, {"role": "user", "content": "More"}]).usage
    assert first.usage.prompt_tokens > 2000
    assert second.prompt_tokens_details.cached_tokens == first.usage.total_tokens - 1  # its last was never fed
    server.wait_for(generated_tokens_total=before["generated_tokens_total"] + 48)


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:image/png;base64,"}}]}]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": IMAGE}, "image"),
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "wizard", "content": "x"}]}, "role"),
        ({"messages": [{"role": "user", "content": "x" * 2400}], "stream": True}, r"2419 tokens.* 2400"),
        ({"modalities": ["text", "audio"]}, "modalities"),
        ({"temperature": -1}, "temperature"),
        ({"n": 0}, "n must"),
        ({"top_logprobs": 2}, "logprobs"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"response_format": {"type": "xml"}}, "response_format"),
        ({"response_format": {"type": "json_schema", "json_schema": {"schema": {"type": "word"}}}}, "word"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"tools": [{"type": "custom"}]}, r"tools\[0\]"),
    ],
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(client, fields, named):
    with pytest.raises(openai.BadRequestError, match=named):
        chat(client, **fields)


def test_other_routes_are_not_found(client):
    with pytest.raises(openai.NotFoundError, match="/v1/moderations"):
        client.moderations.create(model="any", input="x")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b"[" * 100_000, b'{"prompt": "\\ud800"}', b'{"n": NaN}'])
def test_a_body_that_is_not_a_json_object(server, body):
    status, text, _ = server.fetch("/v1/completions", body)
    assert (status, json.loads(text)["error"]["param"]) == (400, "body")


@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_no_field_of_the_wrong_type_causes_a_500(server, route):
    good = {"prompt": "x", "messages": HELLO, "max_tokens": 1, "tools": TOOLS[1:], "tool_choice": "required"}
    names = [
        "n",
        "stop",
        "seed",
        "stream",
        "stream_options",
        "logprobs",
        "top_logprobs",
        "logit_bias",
        "response_format",
        "echo",
        "top_p",
    ]
    values = [None, True, -1, 10**400, 0.5, "", "x", [], [[]], [None], [{}], {}, {"type": []}, [{"role": []}]]
    for name in (*good, *names):
        for value in values:
            if name != "max_tokens" or value not in (None, 10**400):
                assert server.fetch(route, good | {name: value})[0] in (200, 400), (name, value)
