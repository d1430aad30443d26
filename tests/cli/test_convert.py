import argparse
import os

import pytest

from qcandle.base.report import size
from qcandle.cli import main
from qcandle.cli.convert import byte_count
from qcandle.loaders.gguf import read_gguf
from tests.support import files


def test_a_dry_run_prints_what_a_real_one_writes(tmp_path, capsys):
    output = tmp_path / "out.gguf"
    command = [
        "convert",
        str(files.checkpoint(tmp_path / "m")),
        "-q",
        "q4_0",
        "--tensor-type=attn_v=F16",
        f"-o{output}",
    ]
    assert main([*command, "--dry-run"]) == 0 and os.listdir(tmp_path) == ["m"]
    _, *rows, total = capsys.readouterr().out.splitlines()
    assert main(command) == 0 and capsys.readouterr().out == f"{output}\n"
    written = {name: tensor.format.name for name, tensor in read_gguf(output).tensors.items()}
    assert {row.split()[0]: row.split()[-3] for row in rows} == written
    assert written["blk.0.attn_v.weight"] == "F16" and size(output.stat().st_size) in total


def test_sizes():
    sizes = ["2GB", "2g", "1.5 GiB", "500", "10 kB"]
    assert list(map(byte_count, sizes)) == [2 * 10**9, 2 * 10**9, 3 << 29, 500, 10_000]
    with pytest.raises(argparse.ArgumentTypeError):
        byte_count("1,5GB")


@pytest.mark.parametrize("flags", [["-q", "Q4_0", "-q", "q8_0"], ["-q", "Q4_0, Q8_0,q40"]])
def test_each_quant_gets_a_file(tmp_path, capsys, flags):
    command = ["convert", str(files.checkpoint(tmp_path / "m")), *flags, "-o", f"{tmp_path}/out/"]
    assert main(command) == 0
    first, second = capsys.readouterr().out.splitlines()
    assert [read_gguf(path).tensors["blk.0.attn_q.weight"].format.name for path in (first, second)] == ["Q4_0", "Q8_0"]
    os.remove(first)
    assert main(command) == 1 and os.listdir(tmp_path / "out") == ["m-Q8_0.gguf"]  # refused before any work


def test_where_only_one_quant_can_be_written_it_is_named(tmp_path, capsys):
    folder, output = files.checkpoint(tmp_path / "m"), tmp_path / "one.gguf"
    assert main(["convert", f"{folder}:Q5_0", "-q", "Q4_0", "-q", "Q8_0", "-o", str(output)]) == 0
    notes = capsys.readouterr().err
    assert "only Q8_0 is written" in notes and "not to the Q5_0" in notes
    assert read_gguf(output).tensors["blk.0.attn_q.weight"].format.name == "Q8_0"
