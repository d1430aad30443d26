"""What coding agents send beyond the basics. The requests have the shapes of Codex CLI's and Claude Code's."""

import json

import anthropic
import openai
import pytest

from qcandle.server.protocols.messages import MessagesBody
from qcandle.server.protocols.responses import ResponseBody
from tests.support.agent import CITY, REMARK, agent_model
from tests.support.scripted import HELLO
from tests.support.serving import serving

CACHED = {"cache_control": {"type": "ephemeral"}}
WEATHER = {"name": "weather", "input_schema": CITY | {"$schema": "https://json-schema.org/draft/2020-12/schema"}}
PIXELS = "data:image/png;base64,AAAA"


def text(words):
    return {"type": "text", "text": words}


def claude_code(nonce):
    return {
        "model": "claude-sonnet",
        "max_tokens": 32000,
        "system": [
            text(f"x-anthropic-billing-header: cc_version=2.1.0.{nonce}; cc_entrypoint=cli; cch={nonce};"),
            text("You are a coding agent.") | CACHED,
        ],
        "messages": [
            {"role": "user", "content": [text("<system-reminder>Today</system-reminder>"), text("Hi") | CACHED]},
            {"role": "system", "content": "These skills are available."},
        ],
        "tools": [WEATHER | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}],
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "xhigh"},
        "metadata": {"user_id": "someone"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "betas": ["interleaved-thinking-2025-05-14"],
    }


def test_claude_codes_changing_header_does_not_defeat_the_cache(agent):
    for nonce in ("a5145", "ef01a"):
        with agent.anthropic().beta.messages.stream(**claude_code(nonce)) as events:
            message = events.get_final_message()
    assert [block.type for block in message.content] == ["thinking", "text", "tool_use", "tool_use"]
    assert message.usage.input_tokens == 1
    assert len(agent.logged("Ignoring the field 'context_management'")) == 1
    assert len(agent.logged("Ignoring the tool of type 'web_search_20250305'")) == 1


def test_anthropics_blocks_become_chat_messages():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {
        "type": "document",
        "title": "Notes",
        "source": {"type": "text", "media_type": "text/plain", "data": "x"},
    }
    call = {"type": "tool_use", "id": "a", "name": "read", "input": {"path": "x.png"}}
    thoughts = [{"type": "redacted_thinking", "data": "?"}, {"type": "thinking", "thinking": "So", "signature": "s"}]
    result = {"type": "tool_result", "tool_use_id": "a", "content": [text("Half"), image], "is_error": True}
    messages = [
        ("user", [document]),
        ("user", "Look"),
        ("assistant", [*thoughts, call]),
        ("user", [text("Go"), result]),
    ]
    body = MessagesBody.checked({"messages": [{"role": role, "content": content} for role, content in messages]})
    function = {"name": "read", "arguments": {"path": "x.png"}}
    parts = [text("Error:"), text("Half"), {"type": "image_url", "image_url": {"url": PIXELS}}]
    assert body._messages() == [
        {"role": "user", "content": [text("Notes\nx"), text("Look")]},
        {"role": "assistant", "content": None, "reasoning_content": "So"}
        | {"tool_calls": [{"id": "a", "type": "function", "function": function}]},
        {"role": "tool", "tool_call_id": "a", "content": parts},
        {"role": "user", "content": [text("Go")]},
    ]


def test_thinking_stops_and_limits_in_anthropics_terms(agent):
    def ask(messages=HELLO, **fields):
        return agent.anthropic().messages.create(model="any", messages=messages, **{"max_tokens": 99} | fields)

    assert [block.type for block in ask().content] == ["text"]  # it was not asked to think
    stopped = ask(stop_sequences=["never", " me"])
    assert (stopped.content[0].text, stopped.stop_reason, stopped.stop_sequence) == ("Let", "stop_sequence", " me")
    assert ask(max_tokens=1).stop_reason == "max_tokens"
    assert ask([*HELLO, {"role": "assistant", "content": "So @"}]).content[0].text == "It rains."  # a prefill
    one = ask(tools=[WEATHER], tool_choice={"type": "auto", "disable_parallel_tool_use": True})
    assert [block.type for block in one.content] == ["text", "tool_use"]
    assert ask(tools=[WEATHER], tool_choice={"type": "none"}).stop_reason == "end_turn"
    form = {"type": "json_schema", "schema": {"const": "dry"}}
    assert ask(output_config={"format": form}).content[0].text == '"dry"'


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": [{"role": "user", "content": "x" * 8000}]}, r"prompt is too long: 80\d\d tokens > 8000 maximum"),
        (
            {"messages": [{"role": "user", "content": [{"type": "text"}]}]},
            r"messages\[0\].content\[0\].text is required",
        ),
        ({"messages": [{"role": "user", "content": [{"type": "video"}]}]}, r"content\[0\] .*video"),
        ({"messages": [{"role": "user", "content": []}]}, "messages must have some content"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "does not run"),
        ({"tools": [WEATHER], "tool_choice": {"type": "tool", "name": "absent"}}, "tool_choice"),
    ],
)
def test_anthropics_errors(agent, fields, named):
    with pytest.raises(anthropic.BadRequestError, match=named) as caught:
        agent.anthropic().messages.create(**{"model": "any", "max_tokens": 1, "messages": HELLO} | fields)
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == ("error", "invalid_request_error")


def test_anthropics_client_lists_models_and_misses_routes(agent):
    client = agent.anthropic()
    (model,) = client.models.list()
    assert anthropic.types.ModelInfo.model_validate(model.to_dict()).id == client.models.retrieve("agent").id == "agent"
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        client.messages.batches.list()


PATCH = "*** Begin Patch\n*** End Patch"
CODEX = {
    "model": "gpt-5-codex",
    "instructions": "You are a coding agent.",
    "tools": [
        {"type": "function", "name": "shell", "strict": False, "parameters": CITY},
        {"type": "custom", "name": "apply_patch", "description": "Edits."}
        | {"format": {"type": "grammar", "syntax": "lark", "definition": "start: /.+/s"}},
        {"type": "namespace", "name": "mcp__sky__", "description": ""}
        | {"tools": [{"type": "function", "name": "weather", "parameters": CITY}]},
        {"type": "web_search", "external_web_access": False},
    ],
    "tool_choice": "auto",
    "reasoning": {"effort": "medium", "summary": "auto"},
    "store": False,
    "include": ["reasoning.encrypted_content"],
    "prompt_cache_key": "one",
    "text": {"verbosity": "low"},
}


def item(role, *texts):
    return {"type": "message", "role": role, "content": [{"type": "input_text", "text": each} for each in texts]}


def test_codex_calls_custom_and_namespaced_tools(tmp_path):
    calls = [("apply_patch", {"input": PATCH}), ("mcp__sky__weather", {"city": "Oslo"})]
    script = [f"\n<tool_call>\n{json.dumps({'name': name, 'arguments': given})}\n</tool_call>" for name, given in calls]
    items = [item("developer", "You may write files."), item("user", "<environment_context>"), item("user", "Fix it")]
    with serving(agent_model(tmp_path / "m.gguf", script), "-t", 1) as server:
        events = list(server.client().responses.create(input=items, stream=True, **CODEX))
        output = [event.item for event in events if event.type == "response.output_item.done"]
        _, message, patch, weather = output
        assert message.content[0].text == REMARK
        assert (patch.type, patch.name, patch.input) == ("custom_tool_call", "apply_patch", PATCH)
        assert (weather.namespace, weather.name, weather.arguments) == ("mcp__sky__", "weather", '{"city": "Oslo"}')
        items += [each.model_dump() for each in output]
        items.append({"type": "custom_tool_call_output", "call_id": patch.call_id, "output": "Done"})
        items.append(
            {"type": "function_call_output", "call_id": weather.call_id, "output": item("", "Rain")["content"]}
        )
        last = server.client().responses.create(input=items, **CODEX)
        assert last.output_text == "It rains."
        counted = server.client().responses.input_tokens.count(
            input=items, **{name: CODEX[name] for name in ("instructions", "tools")}
        )
        assert counted.input_tokens == last.usage.input_tokens
    system, user, reply, *results = ResponseBody.checked({"input": items} | CODEX)._messages()
    assert (len(system["content"]), len(user["content"]), len(results)) == (2, 2, 2)
    functions = [call["function"] for call in reply["tool_calls"]]
    assert [function["name"] for function in functions] == [name for name, _ in calls]
    assert functions[0]["arguments"] == {"input": PATCH}


def test_a_response_in_a_schema_and_one_that_is_cut_off(agent):
    create = agent.client().responses.create
    form = {"type": "json_schema", "name": "x", "schema": {"const": "dry"}, "strict": True}
    response = create(model="any", input="Hi", text={"format": form})
    assert (response.output[0].type, response.output_text) == ("reasoning", '"dry"')
    *_, last = create(model="any", input="Hi", max_output_tokens=2, stream=True)
    assert (last.type, last.response.incomplete_details.reason) == ("response.incomplete", "max_output_tokens")
    assert last.response.output[0].status == "incomplete"


@pytest.mark.parametrize(
    "fields",
    [
        {"previous_response_id": "resp_1"},
        {"conversation": "conv_1"},
        {"background": True},
        {"input": [{"type": "item_reference", "id": "msg_1"}]},
    ],
)
def test_nothing_is_stored(agent, fields):
    with pytest.raises(openai.BadRequestError, match="stores no responses"):
        agent.client().responses.create(**{"model": "any", "input": "Hi"} | fields)
    with pytest.raises(openai.NotFoundError, match="stores no responses"):
        agent.client().responses.retrieve("resp_1")
