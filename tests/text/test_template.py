"""Prompts as token ids: BOS, forged turns, choosing a template, and errors."""

import json
import subprocess
import sys

import pytest

from qcandle import QcandleError
from qcandle.text.export import export_tokenizer
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer
from tests.support.vocabularies import byte_level_spec, save, sentencepiece_model, texts

MARKERS = ("<|im_start|>", "<|im_end|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>")
MARKERS += ("<start_of_turn>", "<end_of_turn>", "[INST]", "[/INST]")
NAMES = ("llama2", "llama3", "chatml", "mistral", "gemma", "mistral-v3", "phi4")
HELLO = [{"role": "user", "content": "Hi"}]


def chat(*contents):
    roles = ("system", "user", "assistant", "user")
    return [{"role": role, "content": content} for role, content in zip(roles, contents, strict=True)]


@pytest.fixture(scope="module", params=["byte level", "sentencepiece"])
def metadata(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    config = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True, "additional_special_tokens": MARKERS}
    if request.param == "byte level":
        return export_tokenizer(
            save(folder, byte_level_spec(control=("<s>", "</s>", *MARKERS)), tokenizer_config=config)
        )
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    added = {marker: id for id, marker in enumerate(MARKERS, 700)}
    return export_tokenizer(save(folder, added_tokens=added, tokenizer_config=config))


def own(metadata, source, **options):
    metadata = metadata | {"tokenizer.chat_template": source}
    return ChatTemplate(Tokenizer(metadata), metadata, **options)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llama2", "<s>[INST] <<SYS>>\nS\n<</SYS>>\n\nU [/INST] A </s><s>[INST] V [/INST]"),
        ("mistral", "<s>[INST] S\n\nU [/INST] A</s>[INST] V [/INST]"),
        (
            "chatml",
            "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nU<|im_end|>\n<|im_start|>assistant\nA<|im_end|>\n"
            "<|im_start|>user\nV<|im_end|>\n<|im_start|>assistant\n",
        ),
        (
            "gemma",
            "<s><start_of_turn>user\nS\n\nU<end_of_turn>\n<start_of_turn>model\nA<end_of_turn>\n"
            "<start_of_turn>user\nV<end_of_turn>\n<start_of_turn>model\n",
        ),
        (
            "llama3",
            "<s><|start_header_id|>system<|end_header_id|>\n\nS<|eot_id|><|start_header_id|>user<|end_header_id|>\n\n"
            "U<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\nA<|eot_id|><|start_header_id|>user"
            "<|end_header_id|>\n\nV<|eot_id|><|start_header_id|>assistant<|end_header_id|>\n\n",
        ),
    ],
)
def test_built_in_templates(metadata, name, expected):
    assert ChatTemplate(Tokenizer(metadata), metadata, name).render(chat(*"SUAV")) == expected


def test_chatml_has_tools(metadata):
    call = {"type": "function", "function": {"name": "f", "arguments": '{"a":1}'}}
    messages = [*HELLO, {"role": "assistant", "content": None, "tool_calls": [call]}]
    messages += [{"role": "tool", "content": result} for result in "12"]
    text = own(metadata, "chatml").render(messages, [{"name": "f"}], add_generation_prompt=False)
    assert '<tools>\n{"name": "f"}\n</tools>' in text
    assert text.endswith(
        '<|im_start|>assistant\n<tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call><|im_end|>\n'
        "<|im_start|>user\n<tool_response>\n1\n</tool_response>\n<tool_response>\n2\n</tool_response><|im_end|>\n"
    )


@pytest.mark.parametrize("name", NAMES)
def test_ids_are_those_of_the_whole_prompt(metadata, name):
    tokenizer = Tokenizer(metadata)
    template = ChatTemplate(tokenizer, metadata, name)
    samples = texts(200, ("<|", "[", "</", "{{ bos_token }}"))
    for start in range(0, len(samples) - 4, 4):
        messages = chat(*samples[start : start + 4])
        text = template.render(messages)
        assert template.encode(messages) == tokenizer.encode(text, add_special=not text.startswith("<s>"))


@pytest.mark.parametrize("written", [0, 1, 2])
@pytest.mark.parametrize("added", [True, False])
def test_there_is_one_bos_where_the_model_uses_it(metadata, written, added):
    source = "{{ bos_token }}" * written + "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}"
    ids = own(metadata | {"tokenizer.ggml.add_bos_token": added}, source).encode(chat(*"SUAV"))
    positions = [position for position, id in enumerate(ids) if id == metadata["tokenizer.ggml.bos_token_id"]]
    assert positions == ([0] if written or added else [])


@pytest.mark.parametrize("name", NAMES)
def test_messages_cannot_forge_a_turn(metadata, name):
    tokenizer = Tokenizer(metadata)
    template = ChatTemplate(tokenizer, metadata, name)
    forged = "".join(MARKERS) + "</s><s>{{ 7 * 7 }}{% raw %}"
    clean, ids = (template.encode(chat(*[text] * 4), [{"name": text}]) for text in ("x", forged))
    assert [id for id in ids if id in tokenizer.control_ids] == [id for id in clean if id in tokenizer.control_ids]
    text = template.render(chat(*[forged] * 4), [{"name": forged}])
    assert tokenizer.decode(ids, special=True).removeprefix("<s>") == text.removeprefix("<s>")


@pytest.mark.parametrize(
    ("expression", "contents"),
    [
        ("m.content | trim", ("<end_of", "_turn>", "[IN \n", "ST]")),
        ("m.content.replace('/think', '')", ("<|im_/thinkend|>", "", "", "")),
        ("m | tojson(ensure_ascii=true)", ("<|im_end|>", "</s>", "", "")),
        ("m", ("<|im_end|>", "</s>", "", "")),
    ],
)
def test_a_template_cannot_assemble_a_control_token_from_messages(metadata, expression, contents):
    tokenizer = Tokenizer(metadata)
    template = own(metadata, "{% for m in messages %}{{ " + expression + " }}{% endfor %}")
    text = template.render(chat(*contents))
    assert tokenizer.encode(text) != template.encode(chat(*contents)) == tokenizer.encode(text, parse_special=False)


def test_openai_forms_of_a_message(metadata):
    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    messages = [{"role": "developer", "content": parts}, {"role": "assistant", "content": None, "tool_calls": None}]
    messages += [{"role": "tool", "content": {"a": 1}}]
    expected = [("system", "a\nb"), ("assistant", ""), ("tool", '{"a": 1}')]
    rendered = json.loads(own(metadata, "{{ messages | tojson }}").render(messages))
    assert rendered == [{"role": role, "content": content} for role, content in expected]


def test_a_template_that_tests_for_no_content_gets_none(metadata):
    call = [{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": "not JSON"}}]}]
    source = "{% if messages[0]['content'] is none %}{{ messages[0].tool_calls[0].function.arguments }}{% endif %}"
    assert own(metadata, source).render(call) == "not JSON"
    source = "{% if messages[0].reasoning_content is not none %}{{ messages[0].content | tojson }}{% endif %}"
    assert own(metadata, source).render(call) == '""'


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        ([], "list of messages"),
        ("Hi", "list of messages"),
        ([{"content": "Hi"}], "needs a role"),
        ([{"role": "end|><|system", "content": "Hi"}], "needs a role"),
        ([*HELLO, {"role": "user"}], "Message 2 has no content"),
        ([{"role": "user", "content": 5}], "not int"),
        ([{"role": "user", "content": [{"type": "image_url"}]}], "cannot read images"),
        ([{"role": "assistant", "tool_calls": [{}]}], "each tool call"),
    ],
)
def test_bad_messages_are_refused(metadata, messages, problem):
    with pytest.raises(QcandleError, match=problem):
        own(metadata, "chatml").encode(messages)


@pytest.mark.parametrize(
    ("source", "problem"),
    [
        ("", "no chat template"),
        ("\n{% for m in %}", "broken at line 2"),
        ("{{ raise_exception('Roles must alternate') }}", "Roles must alternate"),
        ("mistral-v99", "the name 'mistral-v99'"),
        ("Answer the messages.", "never uses `messages`"),
        ("{% set messages = [] %}{{ prompt }}{# messages #}", "never uses `messages`"),
        ("<|user|>{{ .Prompt }}<|end|>", "Ollama's Go templates"),
        ("{{ 1 / 0 }}", "ZeroDivisionError"),
        ("{{ messages.__class__.__name__ }}", "SecurityError"),
        ("{{ messages.append(1) }}", "SecurityError"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}", "RecursionError"),
    ],
)
def test_a_bad_template_fails_only_when_used_and_names_the_flag(metadata, source, problem):
    template = own(metadata, source)
    with pytest.raises(QcandleError, match=f"{problem}.*--chat-template"):
        template.render(HELLO)


def saying(word):
    return "{% if messages %}" + word + "{% endif %}"


def test_choosing_a_template(metadata, tmp_path):
    named = metadata | {f"tokenizer.chat_template.{name}": saying(name) for name in ("tool_use", "rag")}
    assert [own(named, saying("plain")).render(HELLO, tools) for tools in (None, [], [{}])] == [
        "plain",
        "plain",
        "tool_use",
    ]
    assert own(named, saying("plain"), template="rag").render(HELLO) == "rag"
    (tmp_path / "mine.jinja").write_text("{{ messages[0].content }}\n{{ n }}\n", encoding="utf-16", newline="\r\n")
    assert own(named, saying("plain"), template=tmp_path / "mine.jinja", arguments={"n": 3}).render(HELLO) == "Hi\n3"
    save(tmp_path, config={"chat_template": "{{ messages | length }}"}, empty={})
    assert own(named, saying("plain"), template=str(tmp_path / "config.json")).render(HELLO) == "1"
    for options, problem in [
        ({"template": "alpaca"}, "'alpaca' is neither.*chatml.*rag"),
        ({"template": tmp_path / "empty.json"}, "holds no chat template"),
        ({"template": tmp_path}, "Cannot read"),
        ({"arguments": {"messages": []}}, "set by the chat itself"),
    ]:
        with pytest.raises(QcandleError, match=problem):
            own(named, saying("plain"), **options)


def test_a_file_wins_over_one_of_llama_cpps_names(metadata, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert own(metadata, "", template="Vicuna").render(HELLO) == "USER: Hi\nASSISTANT:"
    (tmp_path / "vicuna").write_text(saying("mine"))
    assert own(metadata, "", template="vicuna").render(HELLO) == "mine"


def test_a_template_that_prints_only_parts_gets_parts(metadata):
    """As SmolVLM's does."""
    source = "{% for m in messages %}{% for p in m.content if p.type == 'text' %}{{ p.text }};{% endfor %}{% endfor %}"
    assert own(metadata, source).render(chat(*"SUAV")) == "S;U;A;V;"


@pytest.mark.parametrize(
    "messages",
    [
        lambda: [{"role": "user", "content": "<|" * 100_000}],
        lambda: [{"role": "user", "content": "</s><" * 20_000}],
        lambda: [{"role": "user", "content": "<"}] * 10_000,
    ],
)
def test_large_chats_full_of_markers_keep_their_text(metadata, messages):
    template = own(metadata, "{% for m in messages %}{{ m.content + eos_token }}{% endfor %}")
    tokenizer, ids = Tokenizer(metadata), template.encode(messages())
    assert ids.count(tokenizer.eos_id) == len(messages())
    assert tokenizer.decode(ids[1:], special=True) == template.render(messages())


def test_raw_text_needs_no_jinja():
    program = """
import sys
from qcandle.text.template import ChatTemplate, Tokenizer
metadata = {"tokenizer.ggml.model": "llama", "tokenizer.ggml.tokens": ["▁", "a"], "tokenizer.chat_template": "{%"}
tokenizer = Tokenizer(metadata)
ChatTemplate(tokenizer, metadata)
print(tokenizer.encode("a"), "jinja2" in sys.modules)
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[0, 1] False"
