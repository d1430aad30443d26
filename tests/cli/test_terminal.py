"""Interactive chat, through a real pseudo-terminal."""

import contextlib
import json
import os
import re
import sys

import pytest

from qcandle.cli.markdown import split_blocks, write_markdown
from tests.support.scripted import scripted_model

pexpect = pytest.importorskip("pexpect")
pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="no pseudo-terminals")

READY = "\x1b[?2004h"  # the editor turns on bracketed paste
PIECES = ["<think>", "Pondering", "</think>", "**Bold** and ", "`code`."]
ANSWER = {"role": "assistant", "content": "**Bold** and `code`."}
COLOUR = r"\x1b\[(\d+;)*(3[0-8]|9[0-7])(;\d+)*m"


class Terminal:
    def __init__(self, child, folder):
        self.child, self._saved = child, folder / "saved chat.json"
        child.delaybeforesend = None
        child.expect_exact(READY)

    def type(self, keys):
        """What is shown until the next prompt."""
        self.child.send(keys)
        self.child.expect_exact(READY)
        return self.child.before

    def messages(self):
        assert "Saved" in self.type(f"/save {self._saved}\r")
        return json.loads(self._saved.read_text())


@contextlib.contextmanager
def terminal(path, *flags, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"}
    environment |= {"TERM": "xterm", "PROMPT_TOOLKIT_NO_CPR": "1", "PYTHONUTF8": "1"} | variables
    arguments = ["-m", "qcandle", "chat", *[str(path)][: "--resume" not in flags], "-t", "1", *flags]
    with pexpect.spawn(sys.executable, arguments, env=environment, encoding="utf-8", dimensions=(24, 200)) as child:
        yield Terminal(child, path.parent)
        child.sendeof()
        child.expect(pexpect.EOF)
        assert child.wait() == 0


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return scripted_model(tmp_path_factory.mktemp("chat") / "model.gguf", PIECES, context=1000)


@pytest.fixture(scope="module")
def running(path):
    with terminal(path) as chat:
        yield chat


@pytest.fixture
def chat(running):
    running.type("/clear\r")
    return running


def test_markdown_is_rendered_and_thinking_is_dimmed(chat):
    shown = chat.type("Hello\r")
    assert "\x1b[2mPondering" in shown
    assert "\x1b[1mBold\x1b[0m" in shown
    assert re.search(COLOUR + "code", shown)
    assert chat.messages() == [user("Hello"), ANSWER]


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ("wörld\x01hello \r", "hello wörld"),
        ("one\x1b\rtwo\r", "one\ntwo"),
        ("one\\\rtwo\r", "one\ntwo"),
        ('"""\rone\r\rtwo\r"""\r', "one\n\ntwo"),
        ("\x1b[200~one\rtwo\r\x1b[201~three\r", "one\ntwo\nthree"),
        ("/etc/hosts is what?\r", "/etc/hosts is what?"),
    ],
)
def test_editing_several_lines_and_paste(chat, keys, text):
    chat.type(keys)
    assert chat.messages() == [user(text), ANSWER]


def test_commands(chat, tmp_path):
    assert all(name in chat.type("/help\r") for name in ("/retry", "/stats"))
    chat.type("/system Be brief.\r")
    chat.type("First\r")
    system, saved = {"role": "system", "content": "Be brief."}, tmp_path / "first.json"
    chat.type(f"/save {saved}\r")
    chat.type("/set max-tokens 4\r")
    chat.type("/retry\r")
    assert chat.messages() == [system, user("First"), {"role": "assistant", "content": "**Bold** and "}]
    assert re.search(r"Prompt: 1 tokens.*after 42 cached.*Context: 47 of 1000", chat.type("/stats\r"), re.DOTALL)
    chat.type("/set max_tokens default\r")
    chat.type("/clear\r")
    assert chat.messages() == [system]
    chat.type(f"/load {saved}\r")
    chat.type("/system off\r")
    chat.type("Second\r")
    assert chat.messages() == [user("First"), ANSWER, user("Second"), ANSWER]


def test_mistakes_lose_nothing(chat, tmp_path):
    chat.type("Hello\r")
    (notes := tmp_path / "notes.txt").write_text("Precious")
    for line, message in [
        ("/what", "no command /what"),
        ("/set temperature hot", "temperature must be"),
        ("/set colour red", "one of"),
        (f"/load {notes}", "not valid JSON"),
        (f"/load {tmp_path}/absent", "does not exist"),
        (f"/save {notes}", "not a saved conversation"),
        (f"/save {tmp_path}/absent/chat.json", "Cannot write"),
        (f"\x1b[200~{'x' * 1000}\x1b[201~", "1019 tokens but the context holds 1000"),
    ]:
        assert message in chat.type(line + "\r")
    assert "Ctrl-D" in chat.type("half a thought\x03")
    assert chat.messages() == [user("Hello"), ANSWER]
    assert notes.read_text() == "Precious"


def test_history_outlives_a_chat_and_no_color_is_honoured(chat, path):
    chat.type("Remember me\r")
    with terminal(path, NO_COLOR="1") as second:
        second.child.expect_exact(">>>")
        second.child.send("\x12Remem")  # Ctrl-R
        second.child.expect_exact("search")
        second.child.send("\r")
        shown = second.type("\r")
        assert "code" in shown
        assert not re.search(COLOUR, shown)
        assert second.messages()[0] == user("Remember me")


def test_ctrl_c_stops_the_answer_and_keeps_the_conversation(tmp_path):
    with terminal(scripted_model(tmp_path / "loop.gguf", ["tick ", "tock "], True, 10**6)) as chat:
        chat.child.send("Go\r")
        chat.child.expect_exact("tock tick")
        chat.child.sendintr()
        assert "Stopped." in chat.type("")
        chat.type("/set max_tokens 1\r")
        chat.type("Again\r")
        first, partial, *rest = chat.messages()
    assert (first, rest) == (user("Go"), [user("Again"), {"role": "assistant", "content": "tick "}])
    assert partial["content"].startswith("tick tock tick ")


@pytest.mark.parametrize("markdown", [True, False])
def test_typing_during_an_answer_waits_for_the_next_prompt(tmp_path, markdown):
    (schema := tmp_path / "schema.json").write_text('{"type": "string"}')
    flags = [] if markdown else ["--json-schema", str(schema)]
    with terminal(scripted_model(tmp_path / "loop.gguf", ["tick ", "tock "], True, 10**6), "-n1500", *flags) as chat:
        chat.child.send("Go\r")
        chat.child.expect_exact("tock tick")
        assert "Zebra" not in chat.type("\rZebra\r")
        chat.type("")  # the empty line
        chat.type("")  # the second answer
        assert chat.messages()[::2] == [user("Go"), user("Zebra")]


def test_the_terminal_echoes_again_after_an_interrupted_answer(tmp_path):
    path = scripted_model(tmp_path / "loop.gguf", ["tick ", "tock "], True, 10**6)
    script = 'trap : INT; "$0" -m qcandle chat "$1" -t 1 -p Go; echo "Status $?"; read line'
    with pexpect.spawn("sh", ["-c", script, sys.executable, str(path)], env=os.environ | {"TERM": "xterm"}) as child:
        child.expect_exact("tock tick")
        assert not child.getecho()
        child.sendintr()
        child.expect_exact("Status 130")
        assert child.getecho()


def test_blocks_are_finished_only_once_nothing_can_change_them():
    assert split_blocks("One\n\nTwo\nmore") == ("One\n", "Two\nmore")
    for text in ("```\ncode\n\nmore\n", "1. a\n\n2. b\n", "1. a\n\n2"):
        assert split_blocks(text) == ("", text)


def test_rendering_keeps_what_markdown_would_swallow(capsys):
    write_markdown(("", piece) for piece in ["A vector<int>\n", "next\x1b[2J line"])
    assert [line.strip() for line in capsys.readouterr().out.strip().splitlines()] == ["A vector<int>", "next[2J line"]


def test_attaching_and_undoing(chat, tmp_path):
    (notes := tmp_path / "my notes.md").write_bytes("caf\u00e9\r\n```\r\n".encode("utf-8-sig"))
    (long := tmp_path / "long.txt").write_text("x" * 2000)
    assert "context holds 1000" in chat.type(f"/attach {long}\r") and "not a file" in chat.type("/attach absent\r")
    chat.type(f"/attach '{notes}'\r")
    chat.type("First\r")
    chat.type(f"/attach {notes}\r")
    assert "attachments" in chat.type("/undo\r")
    chat.type("Second\r")
    texts = ["my notes.md:\n````\ncaf\u00e9\n```\n````\n", "First"]
    first = user([{"type": "text", "text": text} for text in texts])
    assert chat.messages()[-4:] == [first, ANSWER, user("Second"), ANSWER]
    chat.type("/undo\r")
    assert chat.messages()[-2:] == [first, ANSWER]


def test_another_model_goes_on_and_the_conversation_is_resumed_with_it(path, tmp_path):
    other = scripted_model(tmp_path / "other.gguf", ["Different."])
    bare = scripted_model(tmp_path / "bare.gguf", ["x"], metadata={"tokenizer.chat_template": None})
    with terminal(path) as chat:
        chat.type("One\r")
        assert "does not exist" in chat.type("/model absent\r") and "no chat template" in chat.type(f"/model {bare}\r")
        assert "Chatting with model" in chat.type("/model\r") and "Bold" in chat.type("/retry\r")
        chat.type(f"/model {other}\r")
        assert "Different." in chat.type("Two\r")
    with terminal(path, "--resume") as chat:
        assert re.search(r"(?s)with other.*>>> One.*Bold.*>>> Two.*Different", chat.child.before)
        assert [message["content"] for message in chat.messages()] == ["One", ANSWER["content"], "Two", "Different."]
