"""A converted tokenizer.model gives the ids of the `sentencepiece` package."""

import pytest
import sentencepiece

from qcandle import QcandleError
from qcandle.text import merges
from qcandle.text.export import export_tokenizer
from qcandle.text.tokenizer import Tokenizer
from tests.support.vocabularies import exported, llama_cpp_vocabulary, sentencepiece_model, texts

SYMBOLS = ("<tag>", "\n\n", "▁▁▁")
STYLES = {
    "llama": {},
    "gemma": {"add_dummy_prefix": False, "user_defined_symbols": SYMBOLS, "split_by_whitespace": False},
    "symbols": {"user_defined_symbols": SYMBOLS},
    "no fallback": {"byte_fallback": False, "vocab_size": 400},
    "normalizing": {"normalization_rule_name": "nmt_nfkc", "remove_extra_whitespaces": True, "vocab_size": 600},
}


def convert(folder, style="llama", **files):
    model = sentencepiece_model(**STYLES[style])
    (folder / "tokenizer.model").write_bytes(model)
    return *exported(folder, **files), sentencepiece.SentencePieceProcessor(model_proto=model)


@pytest.mark.parametrize("style", STYLES)
def test_ids_and_text_match_sentencepiece(style, tmp_path, caplog):
    tokenizer, metadata, source = convert(tmp_path, style)
    assert ("other tools" in caplog.text) == (style == "normalizing")
    for number, text in enumerate(texts(500, ("<tag>", "▁", "ﬁ①", "<0x41>"))):
        ids = source.encode(text, add_bos=True)
        assert (Tokenizer(metadata) if number < 40 else tokenizer).encode(text) == ids, repr(text)
        if source.unk_id() not in ids:
            assert tokenizer.decode(ids) == source.decode(ids)


@pytest.mark.parametrize("style", ["llama", "gemma"])
def test_llama_cpp_gives_the_same_ids_from_our_file(style, tmp_path):
    _, metadata, source = convert(tmp_path, style)
    with llama_cpp_vocabulary(metadata, tmp_path) as (encode, _):
        for text in texts(300, ("<tag>",)):
            assert encode(text) == source.encode(text, add_bos=True), repr(text)


def test_added_tokens_come_from_the_configs(tmp_path):
    decoder = {"701": {"content": "<|im_end|>", "special": False}}
    config = {"added_tokens_decoder": decoder, "eos_token": {"content": "<|im_end|>"}, "add_bos_token": False}
    tokenizer, _, _ = convert(tmp_path, added_tokens={"<tag>": 700}, tokenizer_config=config)
    assert tokenizer.encode("<|im_end|><s>") == [701, 1]
    assert tokenizer.encode("x<tag>")[-1] == 700 and tokenizer.decode([700, 701]) == "<tag>"
    assert (tokenizer.eos_id, tokenizer.end_ids) == (701, {2, 701})


def test_merges_are_derived_once(tmp_path, monkeypatch):
    monkeypatch.setenv("QCANDLE_CACHE", str(tmp_path / "cache"))
    tokenizer, metadata, _ = convert(tmp_path)
    ids = tokenizer.encode("the quick")
    monkeypatch.delattr(merges, "derive_merges")
    assert Tokenizer(metadata).encode("the quick") == ids


def test_a_vocabulary_of_only_tokens_works(tmp_path):
    """The first GGML files have no scores, token types or special ids."""
    _, metadata, source = convert(tmp_path)
    bare = Tokenizer({key: metadata[key] for key in ("tokenizer.ggml.model", "tokenizer.ggml.tokens")})
    assert bare.end_ids == {2}
    for text in texts(50):
        assert bare.encode(text) == source.encode(text, add_bos=True)
        assert bare.decode(bare.encode(text)) == text


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (lambda: sentencepiece_model(model_type="unigram", vocab_size=420, hard_vocab_limit=False), "Unigram"),
        (lambda: sentencepiece_model()[:5000], "not a valid tokenizer file"),
        (lambda: b"", "not a valid tokenizer file"),
        (lambda: b"<!DOCTYPE html><html></html>", "not a valid tokenizer file"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda: b"IQ== 0\nIg== 1\n", "tiktoken"),
    ],
)
def test_other_files_are_named(content, message, tmp_path):
    (tmp_path / "tokenizer.model").write_bytes(content())
    with pytest.raises(QcandleError, match=message):
        export_tokenizer(tmp_path)
