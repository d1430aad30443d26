"""The whole path on SmolLM2-135M: a repository's name in, text out."""

import json

import jsonschema
import pytest

import qcandle
from tests.support.oracles import SMOL


@pytest.fixture(scope="module")
def smol():
    with qcandle.load(SMOL, "cpu", lookup=True) as model:
        yield model


def test_a_conversation_makes_sense_and_reuses_its_cache(smol):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    first = smol.chat(messages, temperature=0, max_tokens=80)
    assert "Paris" in first.text
    assert first.finish_reason == "stop"
    messages += [
        {"role": "assistant", "content": first.text},
        {"role": "user", "content": "What is the capital of Italy?"},
    ]
    second = smol.chat(messages, temperature=0, max_tokens=20)
    assert "Rome" in second.text
    assert second.cached_tokens == first.prompt_tokens + first.completion_tokens


def test_a_schema_is_filled_in(smol):
    fields = {"name": {"type": "string", "maxLength": 30}, "age": {"type": "integer", "maximum": 120}}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    messages = [{"role": "user", "content": "Zoë is 31 years old. Give her name and age as JSON."}]
    person = json.loads(smol.chat(messages, temperature=0, json_schema=schema).text)
    jsonschema.validate(person, schema)
    assert person["age"] == 31
