import json
import threading
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import numpy as np
import pytest

import qcandle
from qcandle.tasks.generation import grammar_limits
from qcandle.tasks.generation.grammar import Vocabulary, json_rule
from tests.support.oracles import public_data

POINT = {"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"], "additionalProperties": False}
SCHEMAS = [
    POINT,
    {"type": "object"},
    {"enum": ["yes", "né", "🙂", 3, None]},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "minLength": 2, "maxLength": 6},
    {"type": "number", "minimum": -1.5, "exclusiveMaximum": 20},
    {"type": "array", "items": {"$ref": "#/$defs/point"}, "minItems": 1, "maxItems": 2, "$defs": {"point": POINT}},
    {"anyOf": [{"type": "boolean"}, {"type": "string", "format": "date"}, POINT]},
    {"type": "array", "prefixItems": [{"const": "a"}, {"type": ["null", "integer"]}], "items": False, "minItems": 2},
    {"type": "object", "properties": {"next": {"$ref": "#"}, "on": {"type": "boolean"}}, "additionalProperties": False},
]


@pytest.mark.parametrize("schema", SCHEMAS)
def test_every_sampled_answer_that_finishes_validates(model, schema):
    """A random model knows no JSON, so the grammar does all the work: 20 answers for each of 10 schemas."""
    closers = dict.fromkeys(b'"}]', 2)
    prompts = [f"Answer {number}" for number in range(20)]
    results = model.generate_batch(prompts, json_schema=schema, seed=0, max_tokens=60, min_p=0, logit_bias=closers)
    texts = [result.text for result in results if result.finish_reason == "stop"]
    assert len(texts) >= 12
    for text in texts:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())


def test_the_grammar_overrules_the_model_and_keeps_its_long_tokens(scripted):
    model = scripted(["[", "12", "34]", " and more"])
    result = model.generate("?", json_schema={"type": "array"})
    assert (result.text, len(result.tokens), result.finish_reason) == ("[1234]", 3, "stop")
    assert model.generate("?", json_schema={"const": "no"}).text == '"no"'


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2"])
def test_forced_text_is_spelled_exactly_in_real_vocabularies(name):
    tokenizer, value = qcandle.load_tokenizer(public_data() / f"vocab/ggml-vocab-{name}.gguf"), {"a key": "né </s> 🙂"}
    matcher, tokens = Vocabulary(tokenizer).matcher(f"start: {json_rule({'const': value})}"), []
    while not tokens or not matcher.take(tokens[-1]):
        logits = np.zeros(len(tokenizer), np.float32)
        matcher.forbid(logits)
        tokens.append(int(logits.argmax()))
    assert json.loads(tokenizer.decode(tokens)) == value
    assert len(tokens) < 18


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "text"}, "text"),
        ({"$ref": "#/$defs/absent"}, "absent"),
        ({"type": "integer", "minimum": 2, "maximum": 1}, "minimum"),
        ({"const": {1}}, "not JSON"),
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused(model, schema, cause):
    with pytest.raises(qcandle.QcandleError, match=cause):
        model.generate("x", json_schema=schema)


def test_a_keyword_that_cannot_be_enforced_is_a_warning_unless_strict(model, caplog):
    schema = {"type": "array", "uniqueItems": True, "maxItems": 0}
    assert model.generate("x", json_schema=schema).text == "[]"
    assert "uniqueItems" in caplog.text
    with pytest.raises(qcandle.QcandleError, match="uniqueItems"):
        model.generate("x", json_schema=schema, strict=True)


def chain(length, link):
    """Definitions that each refer to the next."""
    definitions = {f"d{index}": link({"$ref": f"#/$defs/d{index + 1}"}) for index in range(length)}
    return {"$ref": "#/$defs/d0", "$defs": definitions | {f"d{length}": {"const": 7}}}


def holder(schema):
    return {"type": "object", "properties": {"a": schema}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(("link", "start"), [(holder, '{"a": {"'), (lambda reference: reference, "7")])
def test_a_long_chain_of_references_works_whatever_the_callers_stack(model, link, start):
    usual = threading.stack_size(1 << 19)
    try:
        with ThreadPoolExecutor(1) as pool:
            result = pool.submit(model.generate, "x", json_schema=chain(1000, link), max_tokens=8).result()
    finally:
        assert threading.stack_size(usual) == 1 << 19
    assert result.text == start


@pytest.mark.parametrize("link", [holder, lambda reference: {"anyOf": [reference, {"type": "null"}]}])
def test_a_chain_that_would_overflow_the_stack_is_refused(model, link):
    with pytest.raises(qcandle.QcandleError, match="nested too deeply"):
        model.generate("x", json_schema=chain(9000, link))
    assert model.generate("x", json_schema={"const": 7}).text == "7"


@pytest.mark.parametrize(
    ("limit", "value", "cause"), [("MOST_SECONDS", 0.2, "0.2 seconds"), ("MOST_MEMORY", 1 << 20, "1 MiB of memory")]
)
def test_a_short_schema_of_exponential_cost_is_refused(model, monkeypatch, limit, value, cause):
    monkeypatch.setattr(grammar_limits, limit, value)
    with pytest.raises(qcandle.QcandleError, match=cause):
        model.generate("x", json_schema={"allOf": [{"type": "string", "pattern": f"a{n}"} for n in range(40)]})


LONG = "x" * 900_000


@pytest.mark.parametrize("schema", [{"const": LONG}, holder({"enum": [LONG]}), {"required": [LONG]}])
def test_a_huge_literal_is_refused_before_it_is_compiled(model, monkeypatch, schema):
    monkeypatch.delattr(Vocabulary, "matcher")
    with pytest.raises(qcandle.QcandleError, match=r"900,000 characters .* limit is 600,000"):
        model.generate("x", json_schema=schema)


def test_a_huge_description_costs_nothing_and_passes(model):
    assert model.generate("x", json_schema={"const": 7, "description": LONG}).text == "7"
