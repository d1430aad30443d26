import json
import os
import shlex

import pytest
from markdown_it import MarkdownIt

from qcandle.base import system
from qcandle.cli import main
from qcandle.converter.writer import write_gguf
from qcandle.jit import isa
from qcandle.kernels.cpu import ceilings
from qcandle.runtime.engine import Engine
from tests.support.tiny import tiny_model


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    file, path = tiny_model(format="Q8_0"), tmp_path_factory.mktemp("bench") / "tiny.gguf"
    write_gguf(path, file.metadata, file.tensors)
    return str(path)


def test_the_work_is_what_the_flags_say(path, capsys, monkeypatch):
    steps, step = [], Engine.step
    monkeypatch.setattr(
        Engine,
        "step",
        lambda self, feeds: steps.append([(len(f.sequence.tokens), len(f.tokens)) for f in feeds]) or step(self, feeds),
    )
    assert main(["bench", path, *shlex.split("-p 20 -n 2 -d 7 -b 3 -r 2 -t 1 --device cpu --json")]) == 0
    assert steps.count([(7, 20)]) == steps.count([(7, 1)] * 3) == 3 and steps.count([(8, 1)] * 3) == 2
    prefill, decode = json.loads(capsys.readouterr().out)
    assert (prefill["test"], decode["test"], decode["model"], decode["threads"], decode["device"]) == (
        "prefill",
        "decode",
        path,
        1,
        "cpu",
    )
    assert min(prefill["tokens_per_second"], decode["stddev"], decode["gigabytes_per_second"]) > 0


def test_the_table_and_the_profile(path, capsys, monkeypatch):
    read = ceilings.read_rate
    monkeypatch.setattr(ceilings, "read_rate", lambda threads: read(threads, 1 << 22))
    assert main(["bench", path, "-p", "0", "-n", "4", "-r", "1", "--device", "cpu", "--profile"]) == 0
    html = MarkdownIt().enable("table").render(capsys.readouterr().out)
    assert system.cpu_name() in html and html.count("<table>") == 2
    assert all(part in html for part in ("<th>GB/s</th>", "<td>decode 4</td>", "<td>matmul Q8_0</td>", "% of "))


def test_lists_are_swept(path, capsys):
    assert main(["bench", path, *shlex.split("-p 0,3 -n 1 -d 0,5 -b 1,2 -t 1,2 -r 1 --device cpu --json")]) == 0
    rows = json.loads(capsys.readouterr().out)
    tests = [("prefill", 1), ("decode", 1), ("decode", 2)]
    expected = [(threads, depth, *test) for threads in (1, 2) for depth in (0, 5) for test in tests]
    assert [(row["threads"], row["depth"], row["test"], row["sequences"]) for row in rows] == expected
    assert (rows[0]["file_bytes"], rows[0]["isa"]) == (os.path.getsize(path), isa.current().name)


@pytest.mark.parametrize(
    ("flags", "message"),
    [("-p 0 -n 0", "nothing"), ("-r 0", "--repetitions"), ("-b 1,0", "--batch"), ("-p 600", "600 tokens")],
)
def test_bad_flags(path, capsys, flags, message):
    assert main(["bench", path, *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_info_shows_a_forced_instruction_set(capsys, monkeypatch):
    monkeypatch.setenv("QCANDLE_ISA", "generic")
    assert main(["info"]) == 0
    assert "Instruction set  generic" in capsys.readouterr().out
