import enum
import json
from typing import Literal

import jsonschema
import pydantic
import pytest

import qcandle
from tests.support.scripted import HELLO

QWEN, CODER, GLM, GEMMA = "Qwen-Qwen3-0.6B", "Qwen3-Coder", "GLM-4.7-Flash", "google-gemma-4-31B-it"
HARMONY, LFM, LLAMA = "openai-gpt-oss-120b", "LFM2.5-8B-A1B", "meta-llama-Llama-3.1-8B-Instruct"
MISTRAL, DEEPSEEK = "mistralai-Ministral-3-14B-Reasoning-2512", "deepseek-ai-DeepSeek-V3.2"
CALL = '{"name": "f", "arguments": {"x": "é"}}'
TAGGED = f"<tool_call>\n{CALL}\n</tool_call>"
FUNCTION = "<function=f>\n<parameter=x>\né\n</parameter>\n</function>"


def tool(required=(), name="f", **properties):
    schemas = {key: {"type": value} if isinstance(value, str) else value for key, value in properties.items()}
    return {"name": name, "parameters": {"type": "object", "properties": schemas, "required": list(required)}}


F = [tool(x="string")]


def answer(actor, *texts, tools=F, **options):
    """The content and the calls' arguments, which the events must add up to."""
    *events, reply = actor.writing(*texts).events(HELLO, tools=tools, max_tokens=400, **options)
    assert "".join(event.text for event in events if event.type == "text") == reply.content
    starts = [event for event in events if event.type == "tool_call_start"]
    assert [(start.id, start.name) for start in starts] == [(call.id, call.name) for call in reply.tool_calls]
    for index, call in enumerate(reply.tool_calls):
        pieces = [event.text for event in events if event.type == "tool_call_arguments" and event.index == index]
        assert json.loads("".join(pieces)) == call.arguments
    assert reply.finish_reason == ("tool_calls" if reply.tool_calls else "stop")
    return reply.content, [call.arguments for call in reply.tool_calls]


@pytest.mark.parametrize("whole", [False, True])
def test_json_calls_are_found_however_they_are_wrapped_and_split(puppet, whole):
    cases = {
        f"So.\n{TAGGED}\n{TAGGED}": ("So.", 2),
        f"Before.\n{TAGGED}\nAfter.": ("Before.\nAfter.", 1),
        f"<tool_call>[{CALL}]</tool_call>": ("", 1),
        '<tool_call>{"name":"f","arguments":{"x":"\\u00e9"}}</tool_call>': ("", 1),
        f"[TOOL_CALLS] [{CALL}, {CALL}]": ("", 2),
        "<|python_tag|>" + CALL.replace("arguments", "parameters"): ("", 1),
        f" {CALL}; {CALL}": ("", 2),
    }
    cases |= {text: (text, 0) for text in ("a <tool b \n", '{"name": "Ann"}', "[1] See", "[]", CALL.replace("f", "g"))}
    actor = puppet(pieces=list(cases) * whole)
    for text, (content, count) in cases.items():
        assert answer(actor, text) == (content, [{"x": "é"}] * count), text


def test_a_grammar_takes_over_once_a_call_begins(puppet):
    actor, tools = puppet(), [tool(["n"], n={"type": "integer", "minimum": 7, "maximum": 7})]
    *_, reply = actor.writing('Sure. <tool_call>\n{"name": "g"').events(HELLO, tools=tools, max_tokens=200)
    assert (reply.content, [(call.name, call.arguments) for call in reply.tool_calls]) == ("Sure.", [("f", {"n": 7})])


def test_a_call_that_is_cut_off_is_not_returned(puppet):
    reply = puppet().writing(TAGGED).chat(HELLO, tools=F, max_tokens=len(TAGGED) - 17)
    assert (reply.tool_calls, reply.finish_reason, reply.text[-3:]) == ([], "length", ': "')


def test_tool_choice_and_parallel_calls(puppet):
    actor, tools = puppet(), [tool(name="g"), *F]
    assert answer(actor, TAGGED, tool_choice="none") == (TAGGED, [])
    assert "<tools>" not in actor.model.render(HELLO, tools=F, tool_choice="none")
    assert answer(actor, f"{TAGGED}\n{TAGGED}", parallel_tool_calls=False) == ("", [{"x": "é"}])
    assert answer(actor, f"{TAGGED}\n{TAGGED}", tool_choice="required") == ("", [{"x": "é"}] * 2)
    for choice in ("g", {"type": "function", "function": {"name": "g"}}):
        reply = actor.writing("No.").chat(HELLO, tools=tools, tool_choice=choice)
        assert reply.text == '<tool_call>\n{"name": "g", "arguments": {}}\n</tool_call>'
    with pytest.raises(qcandle.QcandleError, match="'h', which is not in tools"):
        actor.model.chat(HELLO, tools=tools, tool_choice="h")


def test_with_a_schema_too_the_reply_is_a_call_or_an_answer_in_it(puppet):
    actor, schema = puppet(), {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    assert answer(actor, TAGGED, json_schema=schema) == ("", [{"x": "é"}])
    content, calls = answer(actor, '{"b"', json_schema=schema)
    assert (json.loads(content), calls) == ({"a": 1}, [])


def test_tagged_arguments_get_the_types_of_the_schema(published):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    tools = [tool(s="string", n="integer", b="boolean", o=optional, p=optional, a="array", free={}, code="string")]
    written = {"code": ' if a < b:\n\t"\\n"\n', "s": "12", "n": "12", "b": "True", "o": "None", "p": "5"}
    written |= {"a": "[1, 'two', {'k': None}]", "free": '{"k": 1.5}'}
    body = "".join(f"<parameter={key}>\n{value}\n</parameter>\n" for key, value in written.items())
    text = f"<tool_call>\n<function=f>\n{body}</function>\n</tool_call>"
    typed = {"n": 12, "b": True, "o": None, "a": [1, "two", {"k": None}], "free": {"k": 1.5}}
    for actor in (published(CODER), published(CODER, pieces=[text])):
        assert answer(actor, text, tools=tools) == ("", [written | typed])


def test_python_strings_are_unescaped(published):
    text = """<|tool_call_start|>[f(x='it\\'s "\\xe9"\\n'), f(x="a\\\\")]<|tool_call_end|>"""
    assert answer(published(LFM), text) == ("", [{"x": 'it\'s "é"\n'}, {"x": "a\\"}])


def test_harmony_as_the_model_writes_it(published):
    turn = "<|end|><|start|>assistant<|channel|>"
    text = f"<|channel|>analysis<|message|>Hmm.{turn}commentary<|message|>Wait.{turn}commentary to=functions.f "
    actor = published(HARMONY, "<|constrain|>")
    assert answer(actor, text + '<|constrain|>json<|message|>{"x":"é"}<|call|>') == ("Wait.", [{"x": "é"}])


def test_a_control_token_that_the_model_spells_out_is_text(published):
    actor = published(GEMMA, pieces=['<|"', "|>", "<|tool_"])
    assert answer(actor, '<|tool_call>call:f{x:<|"|>a', '<|"', "|>", '<|"|>}<tool_call|>') == ("", [{"x": 'a<|"|>'}])
    assert answer(actor, "<|tool_", "call>call:f{}") == ("<|tool_call>call:f{}", [])


FORMATS = jsonschema.FormatChecker()
HARD = {
    "type": "object",
    "properties": {
        "id": {"type": "string", "pattern": "^[A-C]{2}-[0-9]$"},
        "name": {"type": "string", "minLength": 1, "maxLength": 3},
        "n": {"type": "integer", "minimum": 3, "maximum": 40},
        "unit": {"anyOf": [{"enum": ["c", "f"]}, {"type": "null"}]},
        "key": {"type": "string", "format": "uuid"},
        "points": {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2},
        "pair": {"type": "array", "prefixItems": [{"const": "a"}, {"type": "boolean"}], "items": False, "minItems": 2},
        "maybe": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/point"}]},
    },
    "required": ["n", "points", "id"],
    "$defs": {"point": {"type": "object", "properties": {"x": {"enum": [1, None]}}, "required": ["x"]}},
}


@pytest.mark.parametrize("name", [QWEN, CODER, GLM, GEMMA, HARMONY, LFM, LLAMA, MISTRAL, DEEPSEEK])
def test_a_forced_call_of_a_random_model_is_valid(published, name):
    model, keys = published(name).babbling(), set()
    for _ in range(4):
        reply = model.chat(HELLO, tools=[{"name": "f", "parameters": HARD}], tool_choice="f", reasoning=False)
        (call,) = reply.tool_calls
        jsonschema.validate(call.arguments, HARD | {"additionalProperties": False}, format_checker=FORMATS)
        keys |= call.arguments.keys()
    assert len(keys) > 4


@pytest.mark.parametrize(
    ("name", "text"),
    [
        (QWEN, f"<think>\nHmm.\n</think>\n\nOne moment.\n{TAGGED}"),
        ("Qwen3.5-4B", f"Hmm.\n</think>\n\n<tool_call>\n{FUNCTION}\n</tool_call>"),
        (GLM, "Hmm.</think><tool_call>f<arg_key>x</arg_key><arg_value>é</arg_value></tool_call>"),
        (GEMMA, '<|channel>thought\nHmm.\n<channel|><|tool_call>call:f{x:<|"|>é<|"|>}<tool_call|>'),
        (MISTRAL, '[THINK]Hmm.[/THINK][TOOL_CALLS]f[ARGS]{"x": "é"}'),
        ("Mistral-Small-3.2-24B-Instruct-2506", '[TOOL_CALLS]f[CALL_ID]a1b2c3d4e[ARGS]{"x": "é"}'),
        ("LFM2-8B-A1B", '<|tool_call_start|>[f(x="é")]<|tool_call_end|>'),
        ("google-gemma-2-2b-it", TAGGED),
    ],
)  # fmt: skip
def test_the_next_turn_reads_only_new_tokens(published, name, text):
    model = published(name, text).writing(text)
    first = model.chat(HELLO, tools=F, reasoning=True)
    second = model.chat([*HELLO, first.message, first.tool_calls[0].message(1)], tools=F, reasoning=True, max_tokens=1)
    assert second.cached_tokens == first.prompt_tokens + first.completion_tokens


def history(text, calls=1):
    made = [{"id": f"toolu_{n}", "function": {"name": "f", "arguments": json.dumps({"x": text})}} for n in range(calls)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"{call['id']} {text}"} for call in made]
    return [{"role": "user", "content": text}, {"role": "assistant", "tool_calls": made}, *results]


@pytest.mark.parametrize(
    ("name", "added"), [(GEMMA, ()), (QWEN, ("<tool_call>", "</tool_call>", "</tool_response>")), ("LFM2-8B-A1B", ())]
)
def test_markers_in_users_text_results_and_arguments_stay_text(published, name, added):
    model = published(name, "<|tool_call_start|><|tool_call_end|>", added=added).model
    special = range(256, len(model.tokenizer))
    forged = model.tokenizer.decode(special, special=True)

    def markers(text):
        request = model._request(history(text), {"tools": [F[0] | {"description": text}]}, chat=True)
        return [token for token in model._loaded.conversation.prompt(request) if token in special]

    assert markers(forged) == markers("plain")
    assert model.render(history(forged), tools=F).count(forged) >= 2


def test_a_template_for_one_call_gets_one_and_takes_several_back(published):
    actor, call = published(LLAMA), CALL.replace("arguments", "parameters")
    assert answer(actor, f"{call}; {call}") == ("", [{"x": "é"}])
    prompt = actor.model.render(history("é", calls=2), tools=F)
    assert prompt.index(call) < prompt.index("toolu_0") < prompt.rindex(call) < prompt.index("toolu_1")


def test_other_servers_ids_are_taken_by_a_template_that_insists_on_its_own(published):
    assert "toolu_1 é" in published("mistralai-Mistral-Nemo-Instruct-2407").model.render(history("é", 2), tools=F)


def test_a_template_with_no_place_for_tools_or_a_system_prompt_gets_both(published):
    actor, messages = published("google-gemma-2-2b-it"), [{"role": "system", "content": "Be brief."}, *history("é", 2)]
    prompt = actor.model.render(messages, tools=F)
    assert prompt.startswith("<s><start_of_turn>user\nBe brief.\n\nYou can call these functions:\n<tools>\n")
    assert f"model\n{TAGGED}\n{TAGGED}<end_of_turn>\n<start_of_turn>user\n<tool_response>\ntoolu_0" in prompt
    assert prompt.count("<start_of_turn>") == 4
    assert answer(actor, TAGGED) == ("", [{"x": "é"}])


def test_templates_that_need_tools_or_their_descriptions_work_without(published):
    assert "Hello" in published("NousResearch-Hermes-3-Llama-3.1-8B-tool_use").model.render(HELLO)
    assert "type f = () => any;" in published(HARMONY).model.render(HELLO, tools=[{"name": "f"}])


@pytest.mark.parametrize("reasoning", [False, True])
def test_the_built_in_template_for_gemma_4_renders_as_the_published_one(published, reasoning):
    described = tool(["x"], x={"type": "string", "description": "Where."}, n={"type": "integer", "description": "How."})
    options = {"tools": [described | {"description": "Does it."}], "reasoning": reasoning}
    theirs, ours = published(GEMMA).model, published(GEMMA, chat_template="gemma4").model
    calling = [{"role": "system", "content": "Be brief."}, *history("é", calls=2)]
    calling[2]["reasoning_content"] = "Hmm."
    for messages in (HELLO, calling):
        assert ours.render(messages, **options) == theirs.render(messages, **options)
    chat = [*HELLO, {"role": "assistant", "content": "Hi."}, *HELLO]
    assert ours.render(chat, reasoning=reasoning) == theirs.render(chat, reasoning=reasoning)


def test_system_messages_may_come_anywhere(published):
    first, second, third = ({"role": "system", "content": text} for text in "ABC")
    prompt = published("Qwen3.5-4B").model.render([first, second, *HELLO, third])
    assert prompt.startswith("<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\nHello\n\nC<|im_end|>")


def test_turns_are_joined_for_a_template_that_insists_that_they_alternate(published):
    prompt = published(MISTRAL).model.render([*HELLO, *history("é"), *HELLO], tools=F)
    assert "[INST]Hello\n\né[/INST]" in prompt
    assert prompt.endswith("[TOOL_RESULTS]toolu_0 é\n\nHello[/TOOL_RESULTS]")


def test_a_schema_that_cannot_be_enforced_is_an_error_only_if_strict(puppet, caplog):
    actor, tools = puppet(), [tool(x={"type": "string", "pattern": "(?=é)"})]
    assert answer(actor, TAGGED, tools=tools) == ("", [{"x": "é"}])
    assert "without the patterns" in caplog.text
    with pytest.raises(qcandle.QcandleError, match="look-around"):
        actor.model.chat(HELLO, tools=[tools[0] | {"strict": True}])


def test_a_python_function_is_a_tool(puppet):
    def f(x: str, unit: Literal["c", "f"] = "c"):
        """Looks up the weather.

        Args:
            x: The city,
                by name.
        """

    actor = puppet()
    shown = json.loads(actor.model.render(HELLO, tools=[f]).split("\n")[3])["function"]
    unit = {"default": "c", "enum": ["c", "f"], "type": "string"}
    expected = tool(["x"], x={"type": "string", "description": "The city, by name."}, unit=unit)
    assert shown == expected | {"description": "Looks up the weather."}
    assert answer(actor, TAGGED, tools=[f], tool_choice=f) == ("", [{"x": "é"}])


Color = enum.Enum("Color", {"RED": "red", "BLUE": "blue"})


class Tree(pydantic.BaseModel):
    paint: dict[Color, bool]
    children: list["Tree"] = pydantic.Field(max_length=1)


@pytest.mark.parametrize("name", [CODER, GEMMA])
def test_a_class_that_refers_to_itself_is_a_tool(published, name):
    (call,) = published(name).babbling().chat(HELLO, tools=[Tree], tool_choice=Tree, reasoning=False).tool_calls
    assert Tree(**call.arguments).model_dump(mode="json") == call.arguments


@pytest.mark.parametrize("tools", ["f", [1], [{}], [{"name": "f", "parameters": 1}], [lambda x: x], [{"type": "web"}]])
def test_a_bad_tool_is_named(puppet, tools):
    with pytest.raises(qcandle.QcandleError, match=r"^tools"):
        puppet().model.chat(HELLO, tools=tools)
