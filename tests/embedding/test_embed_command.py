"""`qcandle embed`."""

import io
import json

import numpy as np
import pytest

from qcandle import cli
from qcandle.cli import embed, main
from tests.support.commands import attempt, succeed

LINES = ["The cat sat.", "", "Déjà vu,\u2028東京", "The last line has no end"]


def test_a_windows_file_gives_a_row_for_each_line(path, model, tmp_path):
    (tmp_path / "in.txt").write_bytes("\r\n".join(LINES).encode("utf-16"))
    succeed("embed", path, "--device", "cpu", "-p", "first", "-f", tmp_path / "in.txt", "-o", tmp_path / "out.npy")
    assert np.array_equal(np.load(tmp_path / "out.npy"), model.embed(["first", *LINES]))


def test_standard_input_gives_json_lines(path, model):
    output = succeed("embed", path, "--device", "cpu", "--pooling", "cls", stdin="\n".join([*LINES, ""]).encode())
    rows = [json.loads(line) for line in output.splitlines()]
    assert [row["index"] for row in rows] == [0, 1, 2, 3]
    assert np.array_equal([row["embedding"] for row in rows], model.embed(LINES, "cls"))


def test_a_large_file_shows_progress_and_a_bad_one_leaves_the_old_result(path, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("qcandle.base.report._NOTICEABLE", 0)
    source, out = tmp_path / "in.txt", tmp_path / "out.npy"
    source.write_bytes((b"a" + b" " * 1000 + b"\n") * 100)
    assert main(["embed", str(path), "-f", str(source), "-o", str(out)]) == 0
    assert "Embedding: done" in capsys.readouterr().err
    source.write_bytes(source.read_bytes() + b"caf\xe9 au lait\n")
    code, _, messages = attempt("embed", path, "-f", source, "-o", out)
    assert code == 1 and "line 101" in messages
    assert np.load(out).shape == (100, 384) and len(list(tmp_path.iterdir())) == 2


def test_a_stream_is_read_only_as_far_as_the_vectors_need(model):
    stream = io.BytesIO(b"a line\n" * 10**6)
    next(model._loaded.embedder.embed(embed._texts([], stream, "name", False)))
    assert stream.tell() < 10**5


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["-f", "absent.txt"], "Cannot read absent.txt"),
        (["-p", "a", "-o", "notes.txt"], "should end in .npy"),
        (["-p", "a", "-o", "absent/out.npy"], "a folder that exists"),
        (["-p", "a", "-o", "out.npy", "--pooling", "none"], "Leave out -o"),
        (["-p", "a", "--prompt-name", "query"], "--prompt-name is 'query'"),
    ],
)
def test_mistakes_are_named(path, flags, message, capsys):
    assert cli.main(["embed", str(path), *flags]) == 1 and message in capsys.readouterr().err


def test_the_wrong_command_names_the_right_one(path, reranker_path, capsys):
    assert "qcandle embed" in attempt("chat", path, "-p", "Hello")[2]
    for command in ("run", "embed"):
        assert cli.main([command, str(reranker_path), "-p", "a"]) == 1 and "/v1/rerank" in capsys.readouterr().err
    assert cli.main(["bench", str(reranker_path)]) == 1 and "/v1/rerank" in capsys.readouterr().err
