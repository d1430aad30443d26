import io

import pytest

from qcandle import QcandleError
from qcandle.base import text_files

TEXT = "Un café\n\n日本語 😀 text\nend\n" * 5


def read(data):
    return text_files.read_stream(io.BytesIO(data), "It")


@pytest.mark.parametrize("block", [5, 7, 1 << 16])  # characters and line ends that span two blocks
@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_every_unicode_form_gives_the_same_text(monkeypatch, encoding, line_end, block):
    monkeypatch.setattr(text_files, "_BLOCK", block)
    assert read(TEXT.replace("\n", line_end).encode(encoding)) == TEXT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ("one\ncafé noir".encode("cp1252"), "not UTF-8 text: line 2 has the byte 0xE9.*Windows-1252"),
        ("café".encode("cp1252"), "not UTF-8 text: line 1"),
        (b"a\n" * 50_000 + "日本語".encode("shift_jis"), "line 50001"),
        ("Привет мир".encode("utf-16-le"), "UTF-16 with no byte-order mark"),
        (b"GGUF\3\0\0\0", "not text"),
    ],
    ids=["1252", "1252 at the end", "far in", "unmarked", "binary"],
)
def test_other_encodings_are_named_and_never_guessed(data, message):
    with pytest.raises(QcandleError, match=message):
        read(data)


def test_a_cut_character_and_a_stray_nul_are_no_reason_to_refuse(caplog):
    assert read("日本語".encode()[:-1]) == "日本" and "middle of a character" in caplog.text
    assert read((TEXT + "\0").encode()) == TEXT + "\0"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" \n", "is empty"),
        ("[\n{},\n]", "trailing comma"),
        ('{"a": 1,}', "trailing comma"),
        ("[1\n2]", "line 2"),
        ("// a note\n{}", "where it has '// a note'"),
    ],
)
def test_bad_json_gets_its_cause(text, cause):
    with pytest.raises(QcandleError, match=cause):
        text_files.json_value(text, "It")
