"""Encodings of the standard streams, and the files that flags name."""

import argparse
import io
import json
import os
import subprocess
import sys

import pytest

from qcandle import QcandleError
from qcandle.cli import guarded, main, options
from tests.support.scripted import scripted_model

SCHEMA = {"type": "object", "properties": {"schema": {"type": "string"}}}


def schema_in(path, text):
    path.write_text(text)
    flags = dict.fromkeys(["max_tokens", "stop", *options.SAMPLING])
    return options.setting_changes(argparse.Namespace(**flags, json_schema=path))["json_schema"]


@pytest.mark.parametrize(
    "document",
    [
        SCHEMA,
        {"name": "a", "strict": True, "schema": SCHEMA},
        {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}},
        {"model": "m", "response_format": {"type": "json_object", "schema": SCHEMA}},
        {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}},
        {"type": "function", "function": {"name": "f", "parameters": SCHEMA}},
        {"name": "f", "input_schema": SCHEMA},
    ],
)
def test_a_schema_is_taken_out_of_its_wrapper(tmp_path, document):
    assert schema_in(tmp_path / "s.json", json.dumps(document)) == SCHEMA


def test_a_schema_with_a_wrappers_key_stays_whole(tmp_path):
    schema = {"$ref": "#/schema", "schema": SCHEMA}
    assert schema_in(tmp_path / "s.json", json.dumps(schema)) == schema


@pytest.mark.parametrize(
    ("text", "cause"), [("", "is empty"), ('{"a": 1,}', "trailing comma"), ("[]", "not a JSON Schema")]
)
def test_a_bad_schema_file_gets_its_cause(tmp_path, text, cause):
    with pytest.raises(QcandleError, match=cause) as error:
        schema_in(tmp_path / "s.json", text)
    assert "ownload" not in str(error.value)


def test_a_missing_schema_file(capsys):
    assert main(["run", "m.gguf", "--json-schema", "absent.json"]) == 1
    assert "absent.json does not exist" in capsys.readouterr().err


def test_a_prompt_in_a_code_page_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO("café noir".encode("cp1252"))))
    assert main(["run", "m.gguf"]) == 1 and "Windows-1252" in capsys.readouterr().err
    assert main(["chat", "m.gguf", "-p", "caf\udce9 noir"]) == 1 and "Windows-1252" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("encoding", "terminal", "chosen", "written"),
    [
        ("cp1252", False, "", "é日".encode()),
        ("ascii", True, "", "é日".encode()),
        ("latin-1", True, "", b"\xe9?"),
        ("latin-1", False, "latin-1", b"\xe9?"),
    ],
    ids=["a pipe on Windows", "an ASCII locale", "a Latin-1 terminal", "PYTHONIOENCODING"],
)
def test_output_is_utf8_unless_something_else_is_asked_for(monkeypatch, encoding, terminal, chosen, written):
    stream = io.TextIOWrapper(io.BytesIO(), encoding)
    monkeypatch.setattr(stream, "isatty", lambda: terminal)
    monkeypatch.setattr(sys, "stdout", stream)
    monkeypatch.setenv("PYTHONIOENCODING", chosen)
    assert guarded(lambda: print("é日", end="")) == 0 and stream.buffer.getvalue() == written


def test_an_ascii_locale(tmp_path):
    settings = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "PYTHONIOENCODING": ""}
    command = [sys.executable, "-m", "qcandle", "run", scripted_model(tmp_path / "m.gguf", ["日本"]), "-t1"]
    result = subprocess.run([*command, "-p", "é", "--temperature=0"], env=os.environ | settings, capture_output=True)
    assert result.stdout.strip() == "日本".encode() and b"Prompt: 2 tokens" in result.stderr
