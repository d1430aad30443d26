"""Each name that llama.cpp's source knows is followed, or is listed in the docs as one that is not."""

import ctypes
import re
from pathlib import Path

import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.text.pretokenizers import GEMMA, NAMED, OVER_CHARACTERS
from qcandle.text.template import ChatTemplate
from qcandle.text.template_files import BUILT_IN
from qcandle.text.tokenizer import Tokenizer
from qcandle.text.vocabulary import Algorithm
from tests.support.oracles import llama_cpp_folder, llama_cpp_module
from tests.support.vocabularies import (
    byte_level_spec,
    exported,
    library_encoder,
    llama_cpp_vocabulary,
    sentencepiece_spec,
    texts,
    with_added,
)

GGML = "tokenizer.ggml."


def names_in(file, pattern):
    names = set(re.findall(pattern, (llama_cpp_folder() / file).read_text(encoding="utf-8")))
    assert len(names) > 5
    return names


def documented(row):
    """The names in the rows of the docs' tables that start with `row`."""
    page = (Path(__file__).parents[2] / "docs/tokenizers.md").read_text(encoding="utf-8")
    return set(re.findall("`([^`]+)`", "".join(re.findall(rf"(?m)^\| {row}.*", page))))


@pytest.fixture(scope="module")
def metadata(tmp_path_factory):
    return foreign(exported(tmp_path_factory.mktemp("tokenizer"), byte_level_spec())[1])


def foreign(metadata):
    return {key: value for key, value in metadata.items() if ".qcandle." not in key}


def test_kinds(metadata):
    refused = names_in("src/llama-vocab.cpp", r'tokenizer_model == "(.+?)"') - {
        *Algorithm,
        "gemma4",
        "none",
        "no_vocab",
    }
    assert refused == documented("Kinds that are refused")
    for name in refused:
        with pytest.raises(QcandleError, match=f"'{name}' is not supported"):
            Tokenizer(metadata | {GGML + "model": name})


def test_pre_tokenizers(metadata, caplog):
    theirs, ours = names_in("src/llama-vocab.cpp", r'tokenizer_pre == "(.+?)"'), {*NAMED, *OVER_CHARACTERS}
    assert ours == documented("Like ") and ours <= theirs
    assert theirs - ours == documented("Pre-tokenizers that get a warning")
    for name in theirs - ours:
        Tokenizer(metadata | {GGML + "pre": name})
        assert f"'{name}' is unknown" in caplog.text


def test_keys():
    pattern = r'"(tokenizer\.[\w.]+)"'
    theirs = names_in("src/llama-arch.cpp", pattern) | names_in("gguf-py/gguf/constants.py", pattern)
    theirs = {key.removeprefix("tokenizer.").removeprefix("ggml.") for key in theirs}
    assert theirs <= documented("Keys that are ")


def test_end_tokens(tmp_path):
    """Every token that llama.cpp's vocabulary code names, except those of infill, ends a text here as there."""
    names = names_in("src/llama-vocab.cpp", r't\.first == "(.+?)"')
    names = {name for name in names if not re.search("(?i)fim|pad|repo|file_sep", name)}
    # Beside <|call|>, <|end|> does not end a text. Beside <|tool_response>, llama.cpp takes </s> for Gemma's HTML tag.
    for left_out in ({"</s>"}, {"<|call|>", "<|calls|>", "<|tool_response>"}):
        tokenizer, metadata = exported(tmp_path, byte_level_spec(control=sorted(names - left_out)))
        with llama_cpp_vocabulary(metadata, tmp_path) as (_, is_end):
            assert tokenizer.end_ids == set(filter(is_end, tokenizer.control_ids))


def test_keys_of_ollama(metadata):
    tokens, types = [*metadata[GGML + "tokens"], "[PAD0]"], np.append(metadata[GGML + "token_type"], 4)
    keys = {"eos_token_ids": np.int32([7, 8]), "add_padding_token": True, "tokens": tokens, "token_type": types}
    tokenizer = Tokenizer(metadata | {GGML + name: value for name, value in keys.items()})
    assert tokenizer.end_ids == {7, 8} | Tokenizer(metadata).end_ids
    assert len(tokens) - 1 not in tokenizer.encode("[PAD0]") and tokenizer.decode([len(tokens) - 1]) == ""


def metaspace(scheme, *control):
    step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    return with_added(sentencepiece_spec(pre_tokenizer=step), *control)


@pytest.mark.parametrize("scheme", ["first", "always", "never"])
@pytest.mark.parametrize("model", ["llama", "gpt2"])
def test_prepend_schemes(scheme, model, tmp_path):
    metadata = foreign(exported(tmp_path, metaspace(scheme, "<m>"))[1]) | {GGML + "model": model}
    del metadata[GGML + "add_space_prefix"]
    tokenizer, expected = Tokenizer(metadata), library_encoder(tmp_path / "tokenizer.json")
    for text in texts(100, ("<m>", "<m> the")):
        assert tokenizer.encode(text) == expected(text), repr(text)


def test_mistral_files_from_before_the_prepend_scheme_key(tmp_path):
    metadata = foreign(exported(tmp_path, metaspace("first", "[INST]"))[1])
    del metadata[GGML + "metaspace.prepend_scheme"]
    assert Tokenizer(metadata).encode("[INST] the") == library_encoder(tmp_path / "tokenizer.json")("[INST] the")


@pytest.mark.parametrize("pre", OVER_CHARACTERS)
def test_gpt2_vocabularies_over_characters(pre, tmp_path):
    metadata = foreign(exported(tmp_path, metaspace("never"))[1])
    metadata |= {GGML + "model": "gpt2", GGML + "pre": pre, GGML + "add_bos_token": False}
    del metadata[GGML + "add_space_prefix"], metadata[GGML + "metaspace.prepend_scheme"]
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("") == [1] * (pre in GEMMA)
    with llama_cpp_vocabulary(metadata, tmp_path) as (encode, _):
        for text in texts(60):
            text = text.replace("\n", " ")  # llama.cpp never merges a line feed with another character
            assert tokenizer.encode(text) == encode(text), repr(text)


def template(metadata, name):
    return ChatTemplate(Tokenizer(metadata), metadata | {"tokenizer.chat_template": name})


def test_template_names(metadata):
    theirs = names_in("src/llama-chat.cpp", r'\{ "(.+?)", +LLM_CHAT_TEMPLATE')
    assert set(BUILT_IN) == documented("Built in")
    assert theirs - set(BUILT_IN) == documented("Template names that are refused")
    for name in theirs - set(BUILT_IN):
        with pytest.raises(QcandleError, match=f"the name '{name}'"):
            template(metadata, name).render([{"role": "user", "content": "Hi"}])


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"llama2", "mistral", "gemma4"}))  # the publishers' own
def test_a_named_template_renders_as_in_llama_cpp(metadata, name):
    llama_cpp = llama_cpp_module()
    turns = [("system", "Be\nbrief."), ("user", " Hé {} "), ("assistant", " Yes. "), ("user", "And?")]
    for chat in (turns, turns[1:], turns[1:2]):
        array = (llama_cpp.llama_chat_message * len(chat))(*[(role.encode(), text.encode()) for role, text in chat])
        buffer = ctypes.create_string_buffer(1000)
        size = llama_cpp.llama_chat_apply_template(name.encode(), array, len(chat), True, buffer, len(buffer))
        messages = [{"role": role, "content": text} for role, text in chat]
        assert template(metadata, name).render(messages) == buffer.raw[:size].decode()
