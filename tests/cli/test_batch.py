"""`qcandle batch` in one process. tests/cluster has it on Ray."""

import json
import sys

import pytest

import qcandle
from qcandle.batch import answering, rows
from qcandle.batch.output import open_output
from qcandle.cli import main
from tests.support.batches import EMBEDS, answers, batch_lines, killed_batch, read_rows, request
from tests.support.scripted import HELLO, random_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("batch") / "model.gguf", metadata=EMBEDS)


@pytest.fixture
def run(model, tmp_path, capsys):
    """Writes any `lines` as the input, and returns the exit code and the messages."""

    def run(lines=None, *flags, encoding="utf-8", end="\n", model=model):
        if lines is not None:
            run.source.write_bytes("".join(line + end for line in lines).encode(encoding, "surrogateescape"))
        return main(
            ["batch", str(model), "-i", str(run.source), "-o", str(run.target), *flags]
        ), capsys.readouterr().err

    run.source, run.target = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    return run


def test_each_kind_of_request_gets_the_answer_of_the_python_api(run, model):
    from openai.types import Completion, CreateEmbeddingResponse
    from openai.types.chat import ChatCompletion

    settings = {"max_tokens": 9, "seed": 3}
    lines = [
        request("chat", "/v1/chat/completions", messages=HELLO, stream=True, **settings),
        request("text", "/v1/completions", prompt="Once", **settings),
        request("vectors", "/v1/embeddings", input=["one", "two"]),
    ]
    assert run(lines)[0] == 0
    found = read_rows(run.target)
    assert [(row["custom_id"], row["error"], row["response"]["status_code"]) for row in found] == [
        (name, None, 200) for name in ("chat", "text", "vectors")
    ]
    kinds = ChatCompletion, Completion, CreateEmbeddingResponse
    chat, text, vectors = (kind.model_validate(row["response"]["body"]) for kind, row in zip(kinds, found, strict=True))
    with qcandle.load(model) as loaded:
        assert chat.choices[0].message.content == loaded.chat(HELLO, **settings).content
        assert text.choices[0].text == loaded.generate("Once", **settings).text
        assert vectors.data[1].embedding == pytest.approx(loaded.embed(["two"])[0].tolist(), abs=1e-6)


def test_a_bad_line_gets_an_error_row_and_spoils_no_other(run, monkeypatch):
    monkeypatch.setattr(rows, "LONGEST_LINE", 2000)
    good = request("good", "/v1/completions", prompt="a", max_tokens=2)
    bad = {
        good[:-5]: "invalid_json_line",
        "[1]": "invalid_json_line",
        "[" * 1500: "invalid_json_line",
        good.replace('"a"', '"caf\udce9"'): "invalid_encoding",
        good.replace("POST", "GET"): "invalid_method",
        good.replace("completions", "files"): "invalid_url",
        good.replace('"good"', "[NaN]"): "invalid_custom_id",
        json.dumps({"custom_id": "x", "url": "/v1/completions"}): "invalid_body",
        good.replace('"a"', f'"{"a" * 3000}"'): "line_too_long",
        good.replace('"a"', f'"{"a" * 600}"'): "context_length_exceeded",
        good.replace('"a"', '"\\ud800"'): "invalid_request_error",
        good.replace("2", '"two"'): "invalid_request_error",
    }
    code, messages = run([good, "", *bad, good])
    assert code == 0 and f"2 answers and {len(bad)} error rows" in messages
    first, *errors, last = read_rows(run.target)
    assert [(row["error"]["line"], row["error"]["code"]) for row in errors] == list(enumerate(bad.values(), 3))
    assert errors[-1]["custom_id"] == "good" and errors[-1]["response"]["status_code"] == 400
    assert first["error"] is last["error"] is None


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_as_windows_saves_it_gives_the_same_rows(run, encoding):
    run(batch_lines(4))
    clean = answers(run.target)
    run.target.unlink()
    run(batch_lines(4), encoding=encoding, end="\r\n")
    assert answers(run.target) == clean


def test_it_resumes_from_any_byte(run):
    run(batch_lines(5))
    whole, expected = run.target.read_bytes(), answers(run.target)
    second = whole.index(b"\n") + 1
    for length in (0, 3, second - 1, second, second + 12, second + 90, len(whole)):
        run.target.write_bytes(whole[:length])
        assert run()[0] == 0
        assert answers(run.target) == expected
        assert run.target.read_bytes().startswith(whole[: whole.rfind(b"\n", 0, length) + 1])
    assert run(batch_lines(7))[0] == 0  # lines were added
    assert answers(run.target)[:5] == expected and len(answers(run.target)) == 7


def test_it_resumes_after_a_kill(run, model):
    run(batch_lines(100))
    expected = answers(run.target)
    run.target.unlink()
    killed_batch(model, run.source, run.target)
    assert 0 < run.target.read_bytes().count(b"\n") < 100
    assert "already has" in run()[1]
    assert answers(run.target) == expected


@pytest.mark.parametrize("content", [b"notes", b"notes\n", b"\n", b'{"id":"batch_req_1_other","error":null}\n'])
def test_an_unrelated_file_is_left_alone(run, content):
    run.target.write_bytes(content)
    code, messages = run(batch_lines(2))
    assert code == 1 and "is not the output of this batch" in messages
    assert run.target.read_bytes() == content


def test_the_output_of_another_batch_is_left_alone(run, tmp_path):
    lines = batch_lines(3)
    run(lines)
    before = run.target.read_bytes()
    assert "another model" in run(lines, model=random_model(tmp_path / "other.gguf", seed=1))[1]
    assert "other sampling" in run(lines, "--temperature", "0.1")[1]
    assert "row 2 does not answer line 2" in run([lines[0], lines[2], lines[1]])[1]
    assert "more rows" in run(lines[:2])[1]
    assert run.target.read_bytes() == before
    run.target = run.source
    assert "also the input" in run()[1]


@pytest.mark.skipif(sys.platform == "win32", reason="it has no flock")
def test_two_batches_do_not_write_one_file(run):
    with open_output(run.target):
        assert "Another batch is writing" in run(batch_lines(2))[1]


@pytest.mark.parametrize("text", ["", "a,b\n1,2", json.dumps([json.loads(line) for line in batch_lines(2)], indent=1)])
def test_a_file_of_another_kind_is_refused(run, text):
    code, messages = run([text])
    assert code == 1 and "has no requests in JSON Lines" in messages
    assert not run.target.exists()


def test_only_a_window_of_the_input_is_read_ahead(model):
    taken = []

    def endless():
        while True:
            taken.append(None)
            yield rows.Line(len(taken), request("a", "/v1/completions", prompt="a", max_tokens=1), "")

    with qcandle.load(model) as loaded:
        answerer = answering.Answerer(loaded._loaded, {}, 2)
        results = answerer.answer(endless())
        for done in range(50):
            next(results)
            assert len(taken) - done <= 32
        results.close()
        answerer.close()
