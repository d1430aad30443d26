"""llama.cpp's vocabulary files, with the ids that their source tokenizers give."""

import unicodedata

import pytest

from qcandle.loaders.gguf import read_gguf
from qcandle.text.tokenizer import Tokenizer
from tests.support.oracles import llama_cpp_folder, public_data
from tests.support.vocabularies import llama_cpp_vocabulary, texts

SEPARATOR = "\n__ggml_vocab_test__\n"
PUBLIC = ("deepseek-coder", "falcon", "gpt-2", "llama-spm", "phi-3", "starcoder")
IN_LLAMA_CPP = ("llama-bpe", "qwen2", "qwen35", "deepseek-llm", "mpt", "refact", "gemma-4", "command-r")


def vocabulary_file(name):
    return (public_data() / "vocab" if name in PUBLIC else llama_cpp_folder() / "models") / f"ggml-vocab-{name}.gguf"


def expected_ids(path):
    inputs = path.with_suffix(".gguf.inp").read_bytes().decode()
    inputs = inputs.removesuffix(SEPARATOR).split(SEPARATOR)
    outputs = path.with_suffix(".gguf.out").read_text().splitlines()
    assert len(inputs) == len(outputs) > 40
    return [(text, [int(id) for id in line.split()]) for text, line in zip(inputs, outputs, strict=True)]


def test_expected_wordpiece_ids():
    path = vocabulary_file("bert-bge")
    tokenizer = Tokenizer(read_gguf(path).metadata)
    for text, ids in expected_ids(path):
        assert tokenizer.encode(text) == [101, *ids, 102], repr(text)


@pytest.mark.parametrize("name", PUBLIC + IN_LLAMA_CPP)
def test_expected_ids_and_round_trip(name):
    path = vocabulary_file(name)
    tokenizer = Tokenizer(read_gguf(path).metadata)
    for text, ids in expected_ids(path):
        assert tokenizer.encode(text, add_special=False) == ids, repr(text)
        assert tokenizer.decode(ids) == text

    # Some vocabularies lack a few bytes.
    alphabet = {tokenizer.token_bytes(id) for id in range(min(len(tokenizer), 33_000))}
    for text in (unicodedata.normalize("NFC", text) for text in texts(300)):
        if all(bytes([byte]) in alphabet for byte in text.encode()):
            assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.parametrize("name", ["llama-spm", "phi-3", "falcon"])
def test_generated_text_matches_llama_cpp(name, tmp_path):
    """Llama's runs of spaces all have the same score, and Phi-3's markers swallow whitespace."""
    metadata = read_gguf(vocabulary_file(name)).metadata
    metadata = {key: value for key, value in metadata.items() if key.startswith(("tokenizer.", "general.name"))}
    tokenizer = Tokenizer(metadata)
    runs = [f"a{mark * count}b" for mark in " -=." for count in range(70)]
    with llama_cpp_vocabulary(metadata, tmp_path) as (encode, _):
        for text in texts(300, ("<s>", "</s>", "<|end|>", "<|user|>"), wild=False) + runs:
            text = text.replace("\xa0", " ").replace("\u3000", " ")  # llama.cpp swallows only ASCII whitespace
            assert tokenizer.encode(text) == encode(text), repr(text)
