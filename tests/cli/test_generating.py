"""`run`, and `chat` for one answer."""

import io
import json
import signal
import subprocess
import sys

import pytest

import qcandle
from qcandle.cli import COMMANDS, main
from tests.support.scripted import random_model, scripted_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("cli") / "random.gguf", context=2048)


@pytest.fixture(scope="module")
def model(path):
    with qcandle.load(path, threads=1) as model:
        yield model


@pytest.fixture
def command(capsys, monkeypatch):
    """The exit code, standard output and standard error."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main([*map(str, arguments), "-t", "1"]), *capsys.readouterr()

    return run


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([name, "--help"])
    assert f"usage: qcandle {name}" in capsys.readouterr().out


def test_run_prints_only_the_continuation(command, path, model):
    settings = {"max_tokens": 20, "seed": 3, "temperature": 0.9, "top_k": 9, "top_p": 0.8, "min_p": 0.2}
    settings |= {"repeat_penalty": 1.5, "repeat_last_n": 3, "stop": "never"}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    code, out, err = command("run", path, "-p", "Once", "--lookup", *flags)
    assert (code, out) == (0, model.generate("Once", **settings).text + "\n")
    assert "Generated: 20 tokens" in err
    assert command("run", path, *flags, stdin=b"Once")[1] == out


def test_chat_answers_a_question_about_piped_text_and_shows_progress(command, path, model, monkeypatch):
    monkeypatch.setattr("qcandle.base.report._NOTICEABLE", 0)
    notes = "Noté.\r\n" * 150
    flags = ("--system", "Be brief.", "-p", "Summarize", "-n", 9, "--seed", 1)
    code, out, err = command("chat", path, *flags, stdin=notes.encode("utf-8-sig"))
    question = "Summarize\n\n" + "\n".join(["Noté."] * 150)
    messages = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": question}]
    assert (code, out) == (0, model.chat(messages, max_tokens=9, seed=1).text + "\n")
    assert err.count("Reading 1098 tokens") == 2


def test_a_pipe_gets_plain_text_and_no_thinking(command, tmp_path):
    path = scripted_model(tmp_path / "m.gguf", ["<think>", "Hm.", "</think>", "**Yes**"])
    _, out, err = command("chat", path, stdin=b"Well?")
    assert out == "**Yes**\n"
    assert "Hm.\n" in err
    _, out, err = command("chat", path, "--reasoning", "off", "--regex", "[*a-zA-Z]{7}", stdin=b"Well?")
    assert (len(out), "Hm." in err) == (8, False)


def test_a_template_and_its_arguments(command, path, model, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}{{ word }}{{ '!' if loud }}")
    flags = ("--chat-template", tmp_path / "t.jinja", "--template-arg", "word=b=c", "--template-arg", "loud=false")
    out = command("chat", path, "-p", "a", "-n", 9, "--seed", 1, *flags)[1]
    assert out == model.generate("ab=c", max_tokens=9, seed=1).text + "\n"


def test_json_schema(command, path, tmp_path):
    (tmp_path / "s.json").write_text('{"enum": [["a", 1], {"b": null}]}', encoding="utf-8-sig")
    out = command("chat", path, "-p", "Pick", "--json-schema", tmp_path / "s.json")[1]
    assert json.loads(out) in (["a", 1], {"b": None})


def test_sampling_defaults_come_from_the_model(command, model, tmp_path):
    greedy = random_model(tmp_path / "greedy.gguf", metadata={"general.sampling.temp": 0.0})
    expected = model.generate("x", max_tokens=30, temperature=0).text + "\n"
    assert command("run", greedy, "-p", "x", "-n", 30)[1] == expected
    assert command("run", greedy, "-p", "x", "-n", 30, "--temperature", 1, "--seed", 1)[1] != expected


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("run", "-p", "x" * 20, "-c", 10), "20 tokens but the context holds 10"),
        (("run", "-p", "x", "--top-p", "nan"), "--top-p must be"),
        (("run", "-p", "x", "--json-schema", "absent.json"), "absent.json"),
        (("chat",), "nothing to answer"),
        (("chat", "-p", "x", "--template-arg", "thinking"), "KEY=VALUE"),
        (("chat", "-p", "x", "--chat-template", "absent"), "absent"),
    ],
)
def test_a_failure_is_one_line(command, path, arguments, message):
    code, out, err = command(arguments[0], path, *arguments[1:])
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.skipif(sys.platform == "win32", reason="no signals")
@pytest.mark.parametrize(("event", "code", "message"), [("head", 141, b""), ("ctrl-c", 130, b"Interrupted.")])
def test_a_closed_pipe_and_ctrl_c_end_quietly(tmp_path, event, code, message):
    path = scripted_model(tmp_path / "loop.gguf", "ab", loop=True, context=10**6)
    arguments = [sys.executable, "-m", "qcandle", "run", path, "-p", "x"]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            assert process.stdout.read(4) == b"abab"
            process.stdout.close() if event == "head" else process.send_signal(signal.SIGINT)
            assert (process.wait(30), process.stderr.read().strip()) == (code, message)
        finally:
            process.kill()


def test_a_question_is_a_plain_argument(command, path, monkeypatch):
    expected = command("chat", path, "-p", "Why so?", "-n", 5, "--seed", 1)[:2]
    assert command("chat", path, "-n", 5, "Why so?", "--seed", 1)[:2] == expected
    monkeypatch.setattr("qcandle.cli.chat.DEFAULT_MODEL", str(path))
    assert command("chat", "Why so?", "-n", 5, "--seed", 1)[:2] == expected
    assert "does not exist" in command("chat", "my model.gguf", "-p", "Why?")[2]


@pytest.mark.parametrize(
    ("flags", "drafts"), [((), True), (("--no-speculation",), False), (("--no-speculation", "--lookup"), True)]
)
def test_lookup_is_the_default_unless_it_is_turned_off(command, path, monkeypatch, flags, drafts):
    asked = []
    monkeypatch.setattr("qcandle.tasks.generation.drafters.Lookup.draft", lambda _, job: iter(asked.append(job) or ()))
    assert command("run", path, "-p", "Once", "-n", 9, "--device", "cpu", *flags)[0] == 0
    assert bool(asked) == drafts
