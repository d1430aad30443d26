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


def changed(name, **keys):
    """The file's tokenizer keys alone, as `load_tokenizer` sees them. None removes a key."""
    metadata = read_gguf(vocabulary_file(name)).metadata | {f"tokenizer.ggml.{k}": v for k, v in keys.items()}
    return {key: value for key, value in metadata.items() if key.startswith("tokenizer.") and value is not None}


def assert_expected_ids(tokenizer, name):
    for text, ids in expected_ids(vocabulary_file(name)):
        assert tokenizer.encode(text, add_special=False) == ids, repr(text)
        assert tokenizer.decode(ids) == text


@pytest.mark.parametrize("pre", ["granite-embed-multi-311m", "default"])
def test_gemma_that_is_called_gpt2_is_not_byte_level(pre):
    """llama.cpp's converter writes the first for a Gemma without tokenizer.model, and Ollama's the second."""
    tokenizer = Tokenizer(changed("gemma-4", model="gpt2", pre=pre, add_space_prefix=None, scores=None))
    assert tokenizer.encode("Hello world") == [2, 9259, 1902]
    assert_expected_ids(tokenizer, "gemma-4")


@pytest.mark.parametrize(
    ("name", "pre"), [("llama-bpe", None), ("qwen2", "default"), ("deepseek-llm", "default"), ("gpt-2", None)]
)
def test_a_known_vocabulary_needs_no_pre_tokenizer_name(name, pre, caplog):
    assert_expected_ids(Tokenizer(changed(name, pre=pre)), name)
    assert not caplog.text


def test_gpt_neox_names_no_pre_tokenizer_and_has_that_of_mpt():
    assert_expected_ids(Tokenizer(changed("gpt-neox")), "mpt")


def test_phi_3_is_known_by_its_tokens_and_not_by_its_name():
    text = "<|user|>\nHi<|end|>\n<|assistant|>\n"
    assert Tokenizer(changed("phi-3")).encode(text) == [1, 32010, 6324, 32007, 32001]
    other = Tokenizer(changed("llama-spm") | {"general.name": "Delphi3"})
    assert other.decode(other.encode("</s>\nHi")) == "\nHi"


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
