"""The tokenizer's interface, on good and on damaged metadata."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.text.export import export_tokenizer
from qcandle.text.tokenizer import Tokenizer
from tests.support.vocabularies import byte_level_spec, save, sentencepiece_model, texts, with_added


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    spec = with_added(byte_level_spec(), "<think>", special=False)
    return export_tokenizer(save(tmp_path_factory.mktemp("bpe"), spec, tokenizer_config={"eos_token": "<|im_end|>"}))


@pytest.fixture(scope="module")
def sentencepiece(tmp_path_factory):
    folder = save(tmp_path_factory.mktemp("spm"), added_tokens={"<|im_end|>": 700, "<think>": 701})
    (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    return export_tokenizer(folder)


@pytest.fixture(params=["byte_level", "sentencepiece"])
def metadata(request):
    return request.getfixturevalue(request.param)


def test_control_tokens_are_parsed_and_shown_only_on_request(metadata):
    tokenizer, text = Tokenizer(metadata), "a<|im_end|>b<think> c"
    end, think = map(metadata["tokenizer.ggml.tokens"].index, ("<|im_end|>", "<think>"))
    ids = tokenizer.encode(text, add_special=False)
    assert {end, think} <= set(ids) and end in tokenizer.control_ids and think not in tokenizer.control_ids
    assert tokenizer.decode(ids, special=True) == text
    assert (tokenizer.token_bytes(end), tokenizer.token_bytes(end, special=True)) == (b"", b"<|im_end|>")
    plain = tokenizer.encode(text, parse_special=False)
    assert end not in plain and think in plain and tokenizer.decode(plain) == text


def test_merges_cannot_spell_a_control_token():
    metadata = {"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "llama-bpe", "tokenizer.ggml.merges": ["a b"]}
    tokenizer = Tokenizer(
        metadata | {"tokenizer.ggml.tokens": ["a", "b", "ab"], "tokenizer.ggml.token_type": [1, 1, 3]}
    )
    assert (tokenizer.encode("ab"), tokenizer.encode("ab", parse_special=False)) == ([2], [0, 1])


def test_bos_and_eos_are_added_on_request(sentencepiece):
    tokenizer = Tokenizer(sentencepiece | {"tokenizer.ggml.add_eos_token": True})
    assert tokenizer.encode("x") == [1, *tokenizer.encode("x", add_special=False), 2]
    assert (tokenizer.encode(""), tokenizer.encode("", add_special=False)) == ([1, 2], [])


def test_a_stream_holds_back_only_unfinished_characters(metadata):
    tokenizer = Tokenizer(metadata)
    for text in texts(100):
        decoder = tokenizer.decoder()
        assert "".join(map(decoder.feed, tokenizer.encode(text))) == text and decoder.flush() == ""
    first, *rest = ids = tokenizer.encode("x𝄞.", add_special=False)
    assert list(map(tokenizer.decoder(after=[first]).feed, rest)) == ["", "", "", "𝄞", "."]
    assert tokenizer.decode(ids[:3]) == "x\ufffd"


def test_a_continuation_keeps_its_leading_space(sentencepiece):
    tokenizer = Tokenizer(sentencepiece)
    *prompt, last = tokenizer.encode("the quick")
    assert (tokenizer.decoder(after=prompt).feed(last), tokenizer.decoder().feed(last)) == (" quick", "quick")


def test_any_ids_decode_and_others_are_refused(metadata):
    tokenizer = Tokenizer(metadata)
    ids = np.random.default_rng(0).integers(len(tokenizer), size=500)
    expected = b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace")
    assert tokenizer.decode(ids).lstrip(" ") == expected.lstrip(" ")
    for id in (-1, len(tokenizer), 1.5, "a"):
        with pytest.raises(QcandleError, match="out of range"):
            tokenizer.decode([id])


def test_undecodable_input_is_replaced_and_bytes_are_refused(metadata):
    tokenizer = Tokenizer(metadata)
    assert tokenizer.decode(tokenizer.encode("a\udcffb\0")) == "a\ufffdb\0"
    with pytest.raises(QcandleError, match="not bytes"):
        tokenizer.encode(b"a")


@pytest.mark.parametrize("unit", ["the quick ", "thequick", " ", "<|im_"])
def test_long_texts_round_trip(metadata, unit):
    tokenizer, text = Tokenizer(metadata), unit * (50_000 // len(unit))
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_threads_share_a_tokenizer(metadata):
    samples = texts(200, ("<|im_end|>",))
    alone, shared = Tokenizer(metadata), Tokenizer(metadata)
    expected = [alone.encode(text, True, number % 2) for number, text in enumerate(samples)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda n: shared.encode(samples[n], True, n % 2), range(len(samples)))) == expected


@pytest.mark.parametrize(("name", "warning"), [("made-up", "'made-up' is unknown"), ("", "names no pre-tokenizer")])
def test_an_unknown_pre_tokenizer_is_named(byte_level, name, warning, caplog):
    metadata = {key: value for key, value in (byte_level | {"tokenizer.ggml.pre": name}).items() if len(str(value))}
    tokenizer = Tokenizer(metadata)
    assert warning in caplog.text and tokenizer.decode(tokenizer.encode("the 12345")) == "the 12345"


def test_turn_markers_that_a_file_calls_text_still_end_a_turn(byte_level):
    kinds = np.ones_like(byte_level["tokenizer.ggml.token_type"])
    bare = {key: byte_level[key] for key in byte_level if "token_id" not in key} | {"tokenizer.ggml.token_type": kinds}
    assert Tokenizer(bare).end_ids == {byte_level["tokenizer.ggml.eos_token_id"]}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "none"}, "no tokenizer. Pass --tokenizer"),
        ({"tokens": []}, "no tokenizer. Pass --tokenizer"),
        ({"model": "plamo2"}, "'plamo2' is not supported"),
        ({"tokens": np.arange(5)}, "not a list of strings"),
        ({"token_type": np.ones(3, np.int32)}, "has 3 entries"),
        ({"eos_token_id": "2"}, "wrong type"),
        ({"merges": ["the"]}, "damaged"),
    ],
)
def test_bad_metadata_is_refused(byte_level, change, message):
    with pytest.raises(QcandleError, match=message):
        Tokenizer(byte_level | {f"tokenizer.ggml.{key}": value for key, value in change.items()}).encode("the")


def test_fuzzed_metadata_works_or_is_refused(metadata):
    rng = random.Random(0)
    keys = [*metadata, "tokenizer.huggingface.json", "tokenizer.ggml.precompiled_charsmap", "tokenizer.ggml.merges"]
    values = ["", "llama", "{}", "[", True, -1, 2**40, 1.5, [], ["a"], ["", "\udcff", " "], [["a"]], np.zeros(0)]
    values += [np.full(4000, np.nan), np.full(4000, 6), np.full(4000, 4), np.uint8([4, 0, 0, 0, 9, 9, 9, 9])]
    refused = 0
    for _ in range(150):
        try:
            tokenizer = Tokenizer(metadata | {rng.choice(keys): rng.choice(values) for _ in range(rng.randint(1, 2))})
            tokenizer.decode([*tokenizer.encode("a the\n你好<|im_end|>"), 0], special=True)
        except QcandleError:
            refused += 1
    assert 0 < refused < 150
