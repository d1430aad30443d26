import json
import re
from pathlib import Path
from typing import Literal

import pydantic
import pytest

import qcandle
from tests.support.scripted import HELLO


@pytest.mark.parametrize(
    ("setting", "pattern"),
    [
        ({"regex": r"\d{2}/[a-c]+\."}, r"[0-9]{2}/[a-c]+\."),
        ({"choices": ["yes", 'n"é']}, 'yes|n"é'),
        ({"grammar": 'root ::= item ("," item){2}\nitem ::= [x-z] | "(" item ")"'}, r"(\(*[x-z]\)*,?){3}"),
        ({"grammar": 'start: "a" B\nB: /[0-4]{3}/'}, "a[0-4]{3}"),
    ],
)
def test_each_constraint_binds_chats_and_raw_text(puppet, setting, pattern):
    model = puppet().babbling()
    for reply in model.generate_batch([HELLO, "Text"] * 3, **setting):
        assert re.fullmatch(pattern, reply.text)
        assert (reply.content, reply.finish_reason) == (reply.text, "stop")


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"regex": "("}, "The regex cannot"),
        ({"grammar": "root ::= ("}, "not valid GBNF"),
        ({"grammar": "start: absent"}, "The grammar cannot.*absent"),
        ({"choices": []}, "at least one"),
        ({"regex": "a", "choices": ["a"]}, "one constraint"),
        ({"regex": "a" * 300_000}, "limit is 200,000"),
        ({"allowed_token_ids": [97], "choices": ["b"]}, "leave no token"),
        ({"suffix": "x"}, "needs raw text"),
        ({"template_args": {"bos_token": ""}}, "bos_token"),
    ],
)
def test_a_bad_request_names_its_cause(puppet, settings, cause):
    with pytest.raises(qcandle.QcandleError, match=cause):
        puppet().writing("").chat(HELLO, **settings)


class Record(pydantic.BaseModel):
    tags: set[Literal[1, 2]] = pydantic.Field(max_length=2)
    path: Path
    id: pydantic.UUID4
    data: bytes
    counts: dict[Literal["a", "b"], bool]
    big: int = pydantic.Field(ge=-(2**63), le=2**63 - 1)


def test_a_pydantic_class_gives_an_instance(puppet):
    model = puppet().babbling()
    for reply in model.generate_batch([HELLO] * 3, json_schema=Record):
        assert isinstance(reply.parsed, Record)
        assert list(json.loads(reply.content)) == list(Record.model_fields)  # and no property that is not listed
    assert model.chat(HELLO, json_schema=Record, max_tokens=5).parsed is None
    assert model.chat(HELLO, json_schema=list[Literal[7]], stop="x", max_tokens=99).parsed in (
        [7] * n for n in range(33)
    )


def test_other_properties_come_only_if_the_schema_asks_for_them(puppet):
    model, listed = puppet().writing('{"a": 1, "b": 2}'), {"properties": {"a": {"const": 1}}, "type": "object"}
    assert model.chat(HELLO, json_schema=listed).parsed == {"a": 1}
    halves = {"allOf": [listed | {"required": ["a"]}, {"properties": {"b": {}}, "required": ["b"]}]}
    for schema in (listed | {"additionalProperties": True}, halves, {"oneOf": [{"type": "object"}, listed]}):
        assert model.chat(HELLO, json_schema=schema).parsed == {"a": 1, "b": 2}


def test_a_stop_string_may_be_or_hold_a_control_token(puppet):
    model = puppet().writing("a\n<|im_start|>user b")
    for stop, text in {"<|im_start|>": "a\n", "\n<|im_start|>user": "a", "<|im_start|>x": "a\nuser b"}.items():
        for reply in model.generate_batch([HELLO, "Text"], stop=stop):
            assert (reply.text, reply.stop) == (text, None if "b" in text else stop)


def test_the_peers_spellings_and_restrictions(puppet):
    model = puppet().writing("abc")
    assert model.generate("x", max_tokens=-1, top_k=-1, logit_bias=[]).text == "abc"
    assert "a" not in model.generate("x", logit_bias=[[97, False]], max_tokens=4).text
    assert model.generate("x", stop_token_ids=[98]).text == "a"
    assert model.generate("x", min_tokens=5).completion_tokens == 5
    assert model.generate("x", ignore_eos=True, max_tokens=9).finish_reason == "length"
    assert model.generate("x", allowed_token_ids=[120], max_tokens=2).text == "xx"
    assert "ab" not in model.generate("x", bad_words=["ab"], max_tokens=3).text
    assert model.generate("x", logprobs=0).end_logprob.token == 256


def test_refusals_are_text(puppet):
    model = puppet().model
    for refusal in ({"content": [{"type": "refusal", "refusal": "No."}]}, {"content": None, "refusal": "No."}):
        assert "assistant\nNo.<|im_end|>" in model.render([*HELLO, {"role": "assistant", **refusal}, *HELLO])


def test_a_suffix_is_filled_in_the_middle(puppet):
    model = puppet(control=["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|fim_pad|>"]).writing(
        "b<|fim_pad|>x"
    )
    reply = model._reply("a", {"suffix": "c"})
    assert (reply.prompt, reply.result().text) == ([258, 97, 259, 99, 260], "b")
    with pytest.raises(qcandle.QcandleError, match="fill-in-the-middle"):
        puppet().model.generate("a", suffix="c")
