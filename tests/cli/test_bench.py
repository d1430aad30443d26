import json

import pytest

from qcandle.cli import main
from qcandle.converter.writer import write_gguf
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
    assert (
        main(
            [
                "bench",
                path,
                "-p",
                "20",
                "-n",
                "2",
                "-d",
                "7",
                "-b",
                "3",
                "-r",
                "2",
                "-t",
                "1",
                "--device",
                "cpu",
                "--json",
            ]
        )
        == 0
    )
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
    header, row, *profile = capsys.readouterr().out.splitlines()
    assert "GB/s" in header and "decode 4" in row
    assert any("matmul Q8_0" in line and "ceiling" in line for line in profile)


@pytest.mark.parametrize(
    ("flags", "message"), [("-p 0 -n 0", "nothing"), ("-r 0", "--repetitions"), ("-p 600", "600 tokens")]
)
def test_bad_flags(path, capsys, flags, message):
    assert main(["bench", path, *flags.split()]) == 1
    assert message in capsys.readouterr().err


def test_info_shows_a_forced_instruction_set(capsys, monkeypatch):
    monkeypatch.setenv("QCANDLE_ISA", "generic")
    assert main(["info"]) == 0
    assert "Instruction set  generic" in capsys.readouterr().out
