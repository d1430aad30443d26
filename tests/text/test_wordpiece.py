"""WordPiece gives the ids of transformers, from tokenizer.json and from vocab.txt, here and in llama.cpp."""

import functools
import json
import shutil
from pathlib import Path

import pytest

from qcandle import QcandleError
from qcandle.loaders.gguf import read_gguf
from qcandle.text.export import export_tokenizer
from qcandle.text.keys import EMBEDDED
from qcandle.text.tokenizer import Tokenizer
from tests.support.oracles import llama_cpp_folder
from tests.support.vocabularies import (
    exported,
    library_encoder,
    llama_cpp_vocabulary,
    save,
    texts,
    transformers_tokenizer,
    with_added,
)

UNCASED, CASED = "sentence-transformers/all-MiniLM-L6-v2", "google-bert/bert-base-cased"
HARD = (
    *("[CLS]", "[SEP]", "[MASK]", "[UNK]", "[unused1]", "##ing", "#", "▁", "a▁b", "İstanbul", "ẞ", "ﬁ", "ΟΔΟΣ"),
    *("a\0b", "a\x07b\x7f", "\ufffd", "a\u200bb", "a\xadb", "\u2028", "𠀀", "a" * 100, "a" * 101, "unaffable"),
)


@functools.cache
def checkpoint(repository):
    from huggingface_hub import snapshot_download

    return Path(snapshot_download(repository, allow_patterns=["config.json", "token*.json", "vocab.txt"]))


def minilm_spec():
    spec = json.loads((checkpoint(UNCASED) / "tokenizer.json").read_text(encoding="utf-8"))
    return spec | {"padding": None, "truncation": None}


@pytest.mark.parametrize("file", ["tokenizer.json", "vocab.txt"])
@pytest.mark.parametrize("repository", [UNCASED, CASED])
def test_ids_are_those_of_transformers(repository, file, caplog):
    metadata = export_tokenizer(checkpoint(repository) / file)
    assert EMBEDDED not in metadata and not caplog.text
    tokenizer, source = Tokenizer(metadata), transformers_tokenizer(checkpoint(repository))
    for text in texts(1000, HARD):
        assert tokenizer.encode(text) == source.encode(text), repr(text)


@pytest.mark.parametrize("repository", [UNCASED, CASED])
def test_llama_cpp_gives_the_same_ids_from_our_file(repository, tmp_path):
    metadata = export_tokenizer(checkpoint(repository))
    tokenizer = Tokenizer(metadata)
    with llama_cpp_vocabulary(metadata, tmp_path) as (encode, _):
        for text in texts(300, ("[SEP]", "[MASK]", "unaffable"), wild=False):
            # With the accents, llama.cpp also strips the vowels of these scripts, and BERT does not.
            text = text.replace("한국어", "").replace("हिन्दी", "")
            assert encode(text) == tokenizer.encode(text), repr(text)


def test_the_keys_are_those_that_llama_cpp_writes():
    """BGE has MiniLM's vocabulary. Its file is from when the converter did not mark [unused0] as a word."""
    ours = export_tokenizer(checkpoint(UNCASED))
    theirs = read_gguf(llama_cpp_folder() / "models/ggml-vocab-bert-bge.gguf").metadata
    tokens = [token.replace("▁[unused", "[unused") for token in ours["tokenizer.ggml.tokens"]]
    assert tokens == list(theirs["tokenizer.ggml.tokens"])
    assert ours["tokenizer.ggml.token_type"].tolist() == theirs["tokenizer.ggml.token_type"].tolist()
    for name in ("model", "token_type_count", *(f"{r}_token_id" for r in ("unknown", "seperator", "padding", "mask"))):
        assert ours[f"tokenizer.ggml.{name}"] == theirs[f"tokenizer.ggml.{name}"]
    assert ours["tokenizer.ggml.bos_token_id"] == theirs["tokenizer.ggml.cls_token_id"]


def test_text_and_control_tokens():
    tokenizer = Tokenizer(export_tokenizer(checkpoint(CASED)))
    assert tokenizer.decode(tokenizer.encode("An  unaffable\ncafé")) == "An unaffable café"
    assert tokenizer.encode("") == [tokenizer.bos_id, tokenizer.eos_id] == [101, 102]
    assert 102 not in tokenizer.encode("a [SEP]", add_special=False, parse_special=False)


def test_the_config_decides_on_case(tmp_path):
    shutil.copytree(checkpoint(UNCASED), tmp_path, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.safetensors"))
    save(tmp_path, tokenizer_config={"do_lower_case": False, "strip_accents": True})
    text = "Hello café"
    assert Tokenizer(export_tokenizer(tmp_path)).encode(text) == transformers_tokenizer(tmp_path).encode(text)


@pytest.mark.parametrize(
    ("change", "embedded"),
    [
        (lambda spec: with_added(spec, "COVID-19", special=False, normalized=True), False),
        (lambda spec: with_added(spec, "COVID-19", special=False), True),
        (lambda spec: spec | {"normalizer": spec["normalizer"] | {"handle_chinese_chars": False}}, True),
        (lambda spec: spec | {"normalizer": {"type": "Lowercase"}}, True),
    ],
)
def test_other_options_keep_the_ids(change, embedded, tmp_path):
    tokenizer, metadata = exported(tmp_path, change(minilm_spec()))
    assert (EMBEDDED in metadata) == embedded
    expected = library_encoder(tmp_path / "tokenizer.json")
    for text in texts(100, ("COVID-19", "covid-19", "[SEP]")):
        assert tokenizer.encode(text) == expected(text), repr(text)


def test_a_word_list_that_needs_another_word_splitter_is_refused(tmp_path):
    shutil.copy(checkpoint(CASED) / "vocab.txt", tmp_path)
    with pytest.raises(QcandleError, match="does not find words as BERT does"):
        exported(tmp_path, tokenizer_config={"tokenizer_class": "BertJapaneseTokenizer"})
