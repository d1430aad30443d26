"""llama.cpp computes our logits from our files, and we compute its logits from its converter's files."""

import shutil
import subprocess
import sys

import pytest

from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.writer import write_gguf
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.safetensors import read_safetensors
from tests.support import peer_converter, tiny
from tests.support.oracles import llama_cpp_folder, llama_cpp_logits, llama_cpp_module, relative_error
from tests.support.variants import DECODERS, VARIANTS

LIMIT = 1e-2
CONTEXT = 256
SHARED = [name for name in DECODERS if VARIANTS[name].in_llama_cpp]


@pytest.fixture(scope="module")
def peer_files(checkpoint, tmp_path_factory):
    source, root, paths = llama_cpp_folder(), tmp_path_factory.mktemp("peer"), []
    for name in SHARED:
        paths += [shutil.copytree(checkpoint(name)[0], root / name), root / f"{name}.gguf"]
    paths += [root / "qwen2", root / "fused.gguf"]
    done = subprocess.run([sys.executable, peer_converter.__file__, source, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", SHARED)
def test_llama_cpp_runs_our_file(checkpoint, tmp_path, name):
    llama_cpp_module()
    file = from_checkpoint(checkpoint(name)[0])
    write_gguf(tmp_path / "ours.gguf", file.metadata | peer_converter.VOCABULARY, file.tensors)
    theirs = llama_cpp_logits(tmp_path / "ours.gguf", tiny.TOKENS, CONTEXT)
    assert relative_error(theirs, tiny.logits(VARIANTS[name].assumed(file), context=CONTEXT)) < LIMIT


@pytest.mark.parametrize("name", SHARED)
def test_we_run_the_file_of_its_converter(peer_files, checkpoint, name):
    path = peer_files / f"{name}.gguf"
    file = read_gguf(path)
    if name in (
        "phi3",
        "llama-yarn-tuned",
        "gpt-oss",
    ):  # the file states settings that llama.cpp ignores, and we honour
        file = VARIANTS[name].assumed(file)
    theirs = llama_cpp_logits(path, tiny.TOKENS, CONTEXT)
    for device in tiny.BACKENDS:
        assert relative_error(tiny.logits(file, device=device, context=CONTEXT), theirs) < LIMIT


def test_we_honour_the_window_in_its_phi3_file(peer_files, checkpoint):
    assert relative_error(tiny.logits(read_gguf(peer_files / "phi3.gguf")), checkpoint("phi3")[1]) < LIMIT


def test_its_option_to_fuse_queries_keys_and_values(peer_files, checkpoint):
    file = read_gguf(peer_files / "fused.gguf")
    assert "blk.0.attn_qkv.bias" in file.tensors
    assert relative_error(tiny.logits(file), checkpoint("qwen2")[1]) < LIMIT


def test_early_qwen3_next_files_keep_the_checkpoints_fused_matrix(checkpoint, tmp_path):
    folder, expected = checkpoint("qwen3-next")
    file = from_checkpoint(folder)
    del file.tensors["blk.0.attn_qkv.weight"], file.tensors["blk.0.attn_gate.weight"]
    file.tensors["blk.0.ssm_in.weight"] = read_safetensors(folder)["model.layers.0.linear_attn.in_proj_qkvz.weight"]
    write_gguf(tmp_path / "early.gguf", file.metadata | peer_converter.VOCABULARY, file.tensors)
    assert relative_error(tiny.logits(read_gguf(tmp_path / "early.gguf")), expected) < LIMIT
    assert relative_error(llama_cpp_logits(tmp_path / "early.gguf", tiny.TOKENS, CONTEXT), expected) < LIMIT


def test_its_quantized_file_with_a_shared_expert_and_a_drafting_layer(peer_files, checkpoint, tmp_path):
    command = [llama_cpp_folder() / "build/bin/llama-quantize", peer_files / "qwen3.5-moe.gguf", tmp_path / "q", "F16"]
    subprocess.run(command, capture_output=True, check=True)
    file = read_gguf(tmp_path / "q")
    assert file.tensors["blk.0.ffn_gate_inp_shexp.weight"].shape == (128,)
    assert "blk.2.nextn.eh_proj.weight" in file.tensors
    assert relative_error(tiny.logits(file), checkpoint("qwen3.5-moe")[1]) < LIMIT
