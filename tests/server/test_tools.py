import json

import pytest

import qcandle
from qcandle.server.tools import CallFormat, CallParser
from qcandle.tasks.generation.settings import SamplingSettings
from tests.support.scripted import random_model

CALL = '{"name": "f", "arguments": {"x": "é"}}'


def parsed(reply, step=1):
    parser = CallParser({"f"})
    content = "".join(parser.feed(reply[start : start + step]) for start in range(0, len(reply), step))
    content += parser.feed("", final=True)
    return content, [json.loads(call["function"]["arguments"]) for call in parser.calls]


@pytest.mark.parametrize("step", [1, 5, 999])
@pytest.mark.parametrize(
    ("reply", "content", "count"),
    [
        (f"So.\n<tool_call>\n{CALL}\n</tool_call>\n<tool_call>\n{CALL}\n</tool_call>", "So.", 2),
        (f"<tool_call>[{CALL}]</tool_call>", "", 1),
        (f"[TOOL_CALLS] [{CALL}, {CALL}]", "", 2),
        ("<|python_tag|>" + CALL.replace("arguments", "parameters"), "", 1),
        (f" {CALL}", "", 1),
    ],
)
def test_calls_are_found(reply, content, count, step):
    assert parsed(reply, step) == (content, [{"x": "é"}] * count)


@pytest.mark.parametrize(
    "reply", ["a <tool b \n", '{"x": 1}', "[1] See", "[]", CALL.replace('"f"', '"g"'), f"So <tool_call>{CALL[:-4]}"]
)
def test_anything_else_stays_content(reply):
    assert parsed(reply) == (reply, [])


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("<tool_call>", '<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>'),
        ("[TOOL_CALLS]", '[TOOL_CALLS][{"name": "f", "arguments": {}}]'),
        ('"parameters": ', '{"name": "f", "parameters": {}}'),
    ],
)
def test_a_forced_call_has_the_form_that_the_template_teaches(tmp_path, template, expected):
    with qcandle.load(random_model(tmp_path / "random.gguf"), threads=1) as model:
        tokens = model._loaded.metadata["tokenizer.ggml.tokens"]
        model._loaded.metadata["tokenizer.ggml.tokens"] = [
            *tokens[:256],
            "[TOOL_CALLS]",
            *tokens[257:],
        ]  # a control token
        generator = model._loaded.generator
        grammar = CallFormat.of(template).grammar([{"name": "f"}], model.tokenizer, parallel=False)
        (result,) = generator.complete([generator.job_from_ids([1], SamplingSettings(), grammar=grammar, special=True)])
    assert result.text == expected
    assert (256 in result.tokens) == (template == "[TOOL_CALLS]")
    assert parsed(result.text) == ("", [{}])
