"""RWKV World's vocabulary file, here and in llama.cpp."""

import pytest

from qcandle import QcandleError
from qcandle.text.export import export_tokenizer
from qcandle.text.template import ChatTemplate
from qcandle.text.tokenizer import Tokenizer
from tests.support.vocabularies import WORDS, llama_cpp_vocabulary, save, texts

HARD = ("\n\n", "\\n", "\\x41", "'\"", " a b ", "abc", "abcde", "\x85\u2028")
TOKENS = [*(bytes([byte]) for byte in range(256)), b"\xe4\xbd", *HARD, *(word for word in WORDS if len(word) > 1)]
FILE = "rwkv_vocab_v20230424.txt"


@pytest.fixture
def folder(tmp_path):
    sizes = [len(token if isinstance(token, bytes) else token.encode()) for token in TOKENS]
    lines = [f"{id} {token!r} {size}\n" for id, (token, size) in enumerate(zip(TOKENS, sizes, strict=True), 1)]
    (tmp_path / FILE).write_text("".join(lines), encoding="utf-8", newline="\r\n")  # as it is published
    return tmp_path


def id_of(token):
    return TOKENS.index(token) + 1


def test_the_longest_token_wins(folder):
    tokenizer = Tokenizer(export_tokenizer(folder, rows=400))
    assert tokenizer.encode("abcdabcde") == [id_of("abc"), id_of(b"d"), id_of("abcde")]
    for text in texts(200, HARD):
        assert tokenizer.decode([*tokenizer.encode(text), 399]) == text


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_the_list_that_version_5_has_for_transformers(folder, newline):
    literals = (f"{token if isinstance(token, bytes) else token.encode()!r}\n" for token in ("<s>", *TOKENS))
    (folder / "vocab.txt").write_text("".join(literals), newline=newline)
    listed, numbered = (export_tokenizer(folder / name) for name in ("vocab.txt", FILE))
    assert all(listed[key] == numbered[key] for key in ("tokenizer.ggml.tokens", "tokenizer.ggml.model"))


def test_llama_cpp_gives_the_same_ids_from_our_file(folder):
    metadata = export_tokenizer(folder)
    tokenizer = Tokenizer(metadata)
    with llama_cpp_vocabulary(metadata, folder) as (encode, is_end):
        assert tokenizer.end_ids == set(filter(is_end, range(len(tokenizer)))) == {0, id_of("\n\n")}
        for text in texts(300, (*HARD, "<s>")):
            assert tokenizer.encode(text) == encode(text), repr(text)


def test_a_checkpoint_may_name_token_0_and_bring_a_template(folder):
    def prompt(**files):
        metadata = export_tokenizer(save(folder, **files))
        ids = ChatTemplate(Tokenizer(metadata), metadata).encode([{"role": "user", "content": "Hi"}])
        return ids.count(0), Tokenizer(metadata).decode(ids)

    assert prompt() == (0, "User: Hi\n\nAssistant:")
    config = {"chat_template": "<|start|>{{ messages[0].content }}"}
    assert prompt(added_tokens={"<|start|>": 0, "\n\n": 65530}, tokenizer_config=config) == (1, "Hi")


@pytest.mark.parametrize("text", ["", "1 'a' 1\n", "1 'a 1\n", "1 'ab' 1\n", "1 print(1) 1\n", "<html>"])
def test_a_damaged_file_is_refused(text, tmp_path):
    (tmp_path / FILE).write_text(text)
    with pytest.raises(QcandleError, match="not a valid tokenizer file"):
        export_tokenizer(tmp_path)
