"""The official clients through a whole tool loop, streamed and not."""

import json

import anthropic
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.support.agent import ANSWER, CALLS, CITY, REMARK, THOUGHT

FUNCTION = {"name": "weather", "description": "Looks outside.", "parameters": CITY}
QUESTION = {"role": "user", "content": "Will I get wet?"}
streamed_and_not = pytest.mark.parametrize("stream", [False, True])


def second_prompt(agent, ids):
    """How many tokens the second turn has, when it is written out as chat messages."""
    calls = [
        {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}
        for id, (name, arguments) in zip(ids, CALLS, strict=True)
    ]
    reply = {"role": "assistant", "content": REMARK, "reasoning_content": THOUGHT, "tool_calls": calls}
    messages = [QUESTION, reply, *({"role": "tool", "tool_call_id": id, "content": "Rain"} for id in ids)]
    return agent.post("/tokenize", messages=messages, tools=[{"type": "function", "function": FUNCTION}])[1]["count"]


@streamed_and_not
def test_chat_completions(agent, stream):
    def ask(messages):
        fields = {"model": "any", "messages": messages, "tools": [{"type": "function", "function": FUNCTION}]}
        if not stream:
            return ChatCompletion.model_validate(client.chat.completions.create(**fields).to_dict())
        with client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    client = agent.client()
    (choice,) = ask([QUESTION]).choices
    message = choice.message
    assert (message.reasoning_content, message.content, choice.finish_reason) == (THOUGHT, REMARK, "tool_calls")
    assert [(call.function.name, json.loads(call.function.arguments)) for call in message.tool_calls] == CALLS
    ids = [call.id for call in message.tool_calls]
    assert len(set(ids)) == 2
    results = [{"role": "tool", "tool_call_id": id, "content": "Rain"} for id in ids]
    last = ask([QUESTION, message.model_dump(), *results])
    assert (last.choices[0].message.content, last.choices[0].finish_reason) == (ANSWER, "stop")
    assert last.usage.prompt_tokens == second_prompt(agent, ids)


@streamed_and_not
def test_responses(agent, stream):
    def ask(items):
        fields = {"model": "any", "input": items, "tools": [{"type": "function"} | FUNCTION]}
        if not stream:
            return Response.model_validate(client.responses.create(**fields).to_dict())
        with client.responses.stream(**fields) as events:
            return events.get_final_response()

    client = agent.client()
    first = ask([QUESTION])
    reasoning, _, *calls = first.output
    assert (reasoning.content[0].text, first.output_text, first.status) == (THOUGHT, REMARK, "completed")
    assert [(call.name, json.loads(call.arguments)) for call in calls] == CALLS
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < first.usage.output_tokens
    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    last = ask([QUESTION, *(item.model_dump() for item in first.output), *results])
    assert ([item.type for item in last.output], last.output_text) == (["message"], ANSWER)
    assert last.usage.input_tokens == second_prompt(agent, [call.call_id for call in calls])


def test_the_events_of_a_response_add_up_to_it(agent):
    stream = agent.client().responses.create(
        model="any", input="Hi", tools=[{"type": "function"} | FUNCTION], stream=True
    )
    declared = TypeAdapter(ResponseStreamEvent)
    events = [declared.validate_python(event.to_dict()) for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (events[0].type, events[0].response.output, events[-1].type) == (
        "response.created",
        [],
        "response.completed",
    )
    output = events[-1].response.output
    assert [event.item for event in events if event.type == "response.output_item.done"] == output
    for index, item in enumerate(output):
        own = [event for event in events if getattr(event, "output_index", None) == index]
        assert (own[0].type, own[0].item.id, own[0].item.status) == (
            "response.output_item.added",
            item.id,
            "in_progress",
        )
        deltas = [event.delta for event in own if event.type.endswith(".delta")]
        assert "".join(deltas) == (item.arguments if item.type == "function_call" else item.content[0].text)
        assert len(deltas) > 1 or index != 2  # the first call's arguments are written in several tokens


@streamed_and_not
def test_messages(agent, stream):
    def ask(messages):
        if not stream:
            return anthropic.types.Message.model_validate(
                client.messages.create(messages=messages, max_tokens=2000, **fields).to_dict()
            )
        with client.messages.stream(messages=messages, max_tokens=2000, **fields) as events:
            return events.get_final_message()

    client, tool = agent.anthropic(), {"name": "weather", "description": "Looks outside.", "input_schema": CITY}
    fields = {"model": "any", "tools": [tool], "thinking": {"type": "enabled", "budget_tokens": 1024}}
    first = ask([QUESTION])
    thinking, text, *calls = first.content
    assert (thinking.thinking, text.text, first.stop_reason) == (THOUGHT, REMARK, "tool_use")
    assert thinking.signature and [(call.name, call.input) for call in calls] == CALLS
    results = [{"type": "tool_result", "tool_use_id": call.id, "content": "Rain"} for call in calls]
    messages = [QUESTION, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    last = ask(messages)
    assert ([block.text for block in last.content], last.stop_reason) == ([ANSWER], "end_turn")
    assert last.usage.cache_read_input_tokens > 0 and last.usage.output_tokens == 2
    total = last.usage.input_tokens + last.usage.cache_read_input_tokens
    assert total == second_prompt(agent, [call.id for call in calls])
    assert total == client.messages.count_tokens(messages=messages, **fields).input_tokens
