"""The scripts take the command lines of llama.cpp's recipes."""

import runpy
import sys
from pathlib import Path

import pytest

from qcandle.loaders.gguf import read_gguf
from tests.support import files

SCRIPTS = Path(__file__).parents[2] / "convert"


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(line):
        monkeypatch.setattr(sys, "argv", line.split())
        with pytest.raises(SystemExit) as exit:
            runpy.run_path(str(SCRIPTS / sys.argv[0]), run_name="__main__")
        return exit.value.code

    monkeypatch.chdir(tmp_path)
    return run


def types(path, *roles):
    return [read_gguf(path).tensors[f"{role}.weight"].format.name for role in roles]


def test_hf_to_gguf(run):
    files.checkpoint(Path("m"))
    assert run("hf_to_gguf.py m") == 0 and types("m/m-BF16.gguf", "output", "output_norm") == ["BF16", "F32"]
    assert run("hf_to_gguf.py m --outtype q8_0 --outfile x-{ftype}.gguf --model-name Mine --verbose") == 0
    assert types("x-q8_0.gguf", "output") == ["Q8_0"] and read_gguf("x-q8_0.gguf").metadata["general.name"] == "Mine"
    assert run("hf_to_gguf.py m --vocab-only --outfile v.gguf") == 0 and not read_gguf("v.gguf").tensors


def test_quantize(run):
    files.saved(Path("f.gguf"), files.small_model(format="F16"))
    roles = "output", "token_embd", "blk.0.attn_q", "blk.0.attn_v"
    assert run("quantize.py f.gguf a.gguf Q4_0 2") == 0 and types("a.gguf", *roles) == ["Q8_0", "Q4_0", "Q4_0", "Q4_0"]
    assert run("quantize.py --pure f.gguf 2") == 0 and set(types("ggml-model-Q4_0.gguf", *roles)) == {"Q4_0"}
    options = "--leave-output-tensor --token-embedding-type f32 --tensor-type attn_v=q8_0 --override-kv k=int:7"
    assert run(f"quantize.py {options} f.gguf a.gguf q4_0") == 0
    assert types("a.gguf", *roles) == ["F16", "F32", "Q4_0", "Q8_0"] and read_gguf("a.gguf").metadata["k"] == 7
    assert run("quantize.py a.gguf b.gguf Q8_0") == 1 and not Path("b.gguf").exists()
    assert run("quantize.py --allow-requantize a.gguf b.gguf Q8_0") == 0


def test_quantize_keeps_a_split(run):
    files.checkpoint(Path("m"))
    assert run("hf_to_gguf.py m --outfile f.gguf --split-max-size 100K") == 0
    assert run("quantize.py --keep-split f-00001-of-00003.gguf q.gguf Q8_0") == 0
    assert types("q-00003-of-00003.gguf", "output") == ["Q8_0"]


def test_ggml_to_gguf(run):
    model = files.small_model(format="Q4_0")
    Path("old.bin").write_bytes(files.ggml_file(model))
    assert run("ggml_to_gguf.py -i old.bin -o new.gguf --eps 0.25 -c 4096 --gqa 4 --name Old") == 0
    file = read_gguf("new.gguf")
    keys = "llama.attention.layer_norm_rms_epsilon", "llama.context_length", "general.name"
    assert [file.metadata[key] for key in keys] == [0.25, 4096, "Old"] and files.contents(file) == files.contents(model)
