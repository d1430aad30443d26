"""The official client against a running server."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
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
    assert client.models.retrieve("random") == client.models.retrieve("any/name") == client.models.list().data[0]
    card = client.models.retrieve("random")
    assert (card.task, card.loaded, card.input_modalities) == ("chat", True, ["text"])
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


def test_echo_scores_a_prompt_as_the_logits_do(client, model):
    ids = list(b"Hello there")
    logits = model.logits(ids).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    for max_tokens in (1, 0):  # the second time, the prompt is in the cache
        fields = {"echo": True, "logprobs": 1, "max_tokens": max_tokens, "temperature": 0}
        choice = client.completions.create(model="any", prompt=[ids, ids[:3]], **fields).choices[0]
        scores = choice.logprobs
        assert choice.text.startswith("Hello there") and scores.tokens[:11] == list("Hello there")
        assert (scores.token_logprobs[0], scores.top_logprobs[0]) == (None, None)
        assert scores.text_offset == list(range(11 + max_tokens))
        assert scores.token_logprobs[1:11] == pytest.approx(expected[range(10), ids[1:]], abs=1e-4)
        for position, top in enumerate(scores.top_logprobs[1:], 1):
            assert top[scores.tokens[position]] == scores.token_logprobs[position]
            assert max(top.values()) == pytest.approx(expected[position - 1].max(), abs=1e-4)


def test_echo_has_an_entry_for_the_end_token(agent):
    prompt = agent.post("/tokenize", content="x@")[1]["tokens"]
    (choice,) = agent.client().completions.create(model="any", prompt=prompt, echo=True, logprobs=0).choices
    assert (choice.text, choice.logprobs.tokens) == ("x@It rains.", ["x", "@", "It ", "rains.", "<|im_end|>"])


def test_a_suffix_is_filled_in_by_a_model_that_has_the_tokens(tmp_path, client):
    markers = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    with serving(scripted_model(tmp_path / "m.gguf", [*markers, "a + b"]), "-t", 1) as server:
        response = server.client().completions.create(model="any", prompt="f(", suffix=")")
    assert (response.choices[0].text, response.usage.prompt_tokens) == ("a + b", 6)
    with pytest.raises(openai.BadRequestError, match="fill-in-the-middle"):
        client.completions.create(model="any", prompt="f(", suffix=")")


def test_tokens_in_the_terms_of_both_peers(server, model):
    ids = model.tokenizer.encode("é<|im_end|>")
    for body in ({"content": "é<|im_end|>"}, {"prompt": "é<|im_end|>"}):
        assert server.post("/tokenize", **body)[1] == {"tokens": ids, "count": 3, "max_model_len": 2400}
    assert server.post("/tokenize", content="<|im_end|>", parse_special=False)[1]["count"] == 10
    pieces = server.post("/tokenize", content="aé", with_pieces=True)[1]["tokens"]
    assert pieces == [{"id": 97, "piece": "a"}, {"id": 195, "piece": [195]}, {"id": 169, "piece": [169]}]
    assert server.post("/detokenize", tokens=ids)[1] == dict.fromkeys(("content", "prompt"), "é<|im_end|>")
    assert server.post("/tokenize", messages=HELLO)[1]["count"] == 24
    assert json.loads(server.fetch("/tokenizer_info")[1])["eos_token"] == "<|im_end|>"
    assert [server.post("/detokenize", tokens=[999])[0], server.post("/tokenize")[0]] == [400, 400]


YES = {"const": "yes"}
TAG = {"type": "structural_tag", "structures": [{"begin": "ab=", "schema": YES, "end": ";"}], "triggers": ["a"]}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"grammar": 'root ::= "y" [0-9]'}, r"y\d"),
        ({"guided_grammar": 'start: "y" /[0-9]/'}, r"y\d"),
        ({"guided_regex": "y[0-9]"}, r"y\d"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_json": json.dumps(YES)}, '"yes"'),
        ({"json_schema": YES}, '"yes"'),
        ({"structured_outputs": {"json": YES}}, '"yes"'),
        ({"structured_outputs": {"choice": ["no"]}}, "no"),
        ({"structured_outputs": {"structural_tag": json.dumps(TAG)}, "logit_bias": {"a": 100}}, 'ab="yes";ab=.*'),
        ({"response_format": {"type": "json_object", "schema": YES}}, '"yes"'),
        ({"response_format": {"type": "json_schema", "schema": YES}}, '"yes"'),
        ({"allowed_token_ids": [97, 98]}, "[ab]{16}"),
        ({"allowed_token_ids": [97, 98], "bad_words": ["a"]}, "b{16}"),
        ({"logit_bias": [[97, 100]], "stop_token_ids": [97], "min_tokens": 2, "allowed_token_ids": [97, 98]}, "bb"),
        ({"logit_bias": {"258": 100}, "ignore_eos": True, "allowed_token_ids": [97, 258]}, "a{16}"),
        ({"logit_bias": [], "top_k": -1, "max_tokens": -1, "stop": "", "seed": -1, "guided_regex": "y"}, "y"),
    ],
)
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_the_peers_constraints_are_honoured(server, route, fields, pattern):
    status, answer = server.post(route, **{"prompt": "x", "messages": HELLO, "max_tokens": 16} | fields)
    assert status == 200, answer
    (choice,) = answer["choices"]
    assert re.fullmatch(pattern, choice["message"]["content"] if "chat" in route else choice["text"])


def test_fields_that_shape_the_prompt(agent):
    def ask(messages=HELLO, **fields):
        return agent.client().chat.completions.create(model="any", messages=messages, extra_body=fields)

    begun = [*HELLO, {"role": "assistant", "content": [{"type": "refusal", "refusal": "No @"}]}]
    assert ask(begun, continue_final_message=True).choices[0].message.content == "It rains."
    assert ask(add_generation_prompt=False).usage.prompt_tokens == ask().usage.prompt_tokens - 11
    assert ask(chat_template_kwargs={"greeting": "Hey"}).usage.prompt_tokens == ask().usage.prompt_tokens + 3
    assert ask(reasoning_effort="high").usage.completion_tokens_details.reasoning_tokens > 0
    for fields in ({"reasoning_effort": "none"}, {"thinking_budget_tokens": 0}):
        assert "reasoning_content" not in ask(**fields).choices[0].message.to_dict()


def test_allowed_tools_and_tools_beside_a_format(client):
    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    for choice in chat(
        client, tools=TOOLS, tool_choice=allowed, parallel_tool_calls=False, n=8, max_tokens=400
    ).choices:
        assert [call.function.name for call in choice.message.tool_calls] == ["time"]
    form = {"type": "json_schema", "json_schema": {"name": "x", "schema": {"const": 7}}}
    for bias, expected in (({ord("7"): 100}, "stop"), ({ord("7"): -100}, "tool_calls")):
        fields = {"response_format": form, "logit_bias": bias, "parallel_tool_calls": False, "max_tokens": 400}
        assert chat(client, tools=TOOLS[1:], **fields).choices[0].finish_reason == expected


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
        ({"tools": [{"type": "function", "function": {}}]}, r"tools\[0\].function.name is required"),
        ({"stop": 5}, "stop must be a string, or be a list, not 5"),
        ({"stop": ["a", 5]}, r"stop\[1\] must be a string"),
        ({"stop": ["a"] * 65}, "at most 64"),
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
