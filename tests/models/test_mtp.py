"""Heads for multi-token prediction go both ways with llama.cpp, which is also the oracle: transformers runs none."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import qcandle
from qcandle import models
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.loaders.gguf import read_gguf
from qcandle.program.drafting import with_hidden
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from tests.support import files, peer_converter, tiny
from tests.support.oracles import llama_cpp_draft, llama_cpp_folder, relative_error

NAMES = ["qwen3.5", "qwen3.5-moe-text", "qwen3-next", "glm-4.5", "glm-4.7-flash"]
TOKENS = tiny.TOKENS[:70]


def add_head(folder):
    """As published. Its layer is the model's last with each tensor's values shuffled."""
    import torch
    from safetensors.torch import load_file, save_file

    random, config = torch.Generator().manual_seed(0), json.loads((folder / "config.json").read_text())
    tensors, text = load_file(folder / "model.safetensors"), config.get("text_config", config)
    layers, qwen = text["num_hidden_layers"], "qwen" in config["model_type"]
    own = "mtp.layers.0." if qwen else f"model.layers.{layers}."
    for name, tensor in list(tensors.items()):
        if (part := name.partition(f".layers.{layers - 1}.")[2]) and "visual" not in name:
            tensors[own + part] = tensor.flatten()[torch.randperm(tensor.numel(), generator=random)].view(tensor.shape)
    names = ("fc", "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
    names = names if qwen else ("eh_proj", "enorm", "hnorm", "shared_head.norm")
    values = [torch.randn(128, 256, generator=random) / 16]
    values += [0.3 * torch.randn(128, generator=random) + (not qwen) for _ in range(3)]
    tensors |= {f"{'mtp.' if qwen else own}{name}.weight": value for name, value in zip(names, values, strict=True)}
    if not qwen:  # a copy of the embedding, and an output matrix of its own
        tensors[own + "embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
        tensors[own + "shared_head.head.weight"] = tensors["lm_head.weight"].flip(0)
    text["mtp_num_hidden_layers" if qwen else "num_nextn_predict_layers"] = 1
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def folders(checkpoint, tmp_path_factory):
    root = tmp_path_factory.mktemp("mtp")
    for name in (*NAMES, "deepseek-v3"):
        add_head(shutil.copytree(checkpoint(name)[0], root / name))
    return root


@pytest.fixture(scope="module")
def peer_files(folders, tmp_path_factory):
    root = shutil.copytree(folders, tmp_path_factory.mktemp("peer") / "mtp")
    paths = [path for name in NAMES for path in (root / name, root / f"{name}.gguf")]
    done = subprocess.run([sys.executable, peer_converter.__file__, llama_cpp_folder(), *paths], capture_output=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


def our_draft(file, device):
    model = create_engine(with_hidden(models.build(file, 256)[0]), 256, device=device, threads=1)
    head = create_engine(with_hidden(models.build(file, 256, "draft")[0]), 256, device=device, threads=1)
    hidden = model.run([Feed(Sequence(), TOKENS[:-1], 1, extra=len(TOKENS))])[0]["hidden"]
    return head.run([Feed(Sequence(), TOKENS[1:], len(TOKENS), inputs={"hidden": hidden})])[0].values()


def assert_drafts_alike(path, limit=0.01):
    """The median leaves out the few tokens for which rounding chooses another expert."""
    theirs = llama_cpp_draft(path, TOKENS)
    for device in ("numpy", "cpu"):
        for actual, expected in zip(our_draft(read_gguf(path), device), theirs, strict=True):
            assert np.median(list(map(relative_error, actual, expected))) < limit


def with_vocabulary(file):
    return replace(file, metadata=file.metadata | peer_converter.VOCABULARY)


@pytest.mark.parametrize("name", [*NAMES, "deepseek-v3"])
def test_llama_cpp_drafts_with_our_file(folders, checkpoint, tmp_path, name):
    file = from_checkpoint(folders / name)
    assert relative_error(tiny.logits(file), checkpoint(name)[1]) < 0.01
    assert not any("nextn.embed_tokens" in tensor for tensor in file.tensors)
    assert_drafts_alike(files.saved(tmp_path / "ours.gguf", with_vocabulary(file)))


@pytest.mark.parametrize("name", NAMES)
def test_we_draft_with_its_file_as_with_our_own(folders, peer_files, name):
    assert_drafts_alike(peer_files / f"{name}.gguf")
    both = read_gguf(peer_files / f"{name}.gguf"), from_checkpoint(folders / name)
    assert relative_error(*(next(iter(our_draft(file, "numpy"))) for file in both)) < 1e-4


@pytest.mark.parametrize("name", ["qwen3.5", "glm-4.5"])
def test_a_mix_gives_the_head_the_types_of_llama_quantize(peer_files, tmp_path, name):
    source, tool = peer_files / f"{name}.gguf", llama_cpp_folder() / "build/bin/llama-quantize"
    subprocess.run([tool, source, tmp_path / "theirs.gguf", "Q5_K_M", "1"], capture_output=True, check=True)
    qcandle.convert(source, tmp_path / "ours.gguf", "Q5_K_M")
    ours, theirs = (read_gguf(tmp_path / f"{whose}.gguf").tensors for whose in ("ours", "theirs"))
    assert {name: each.format for name, each in ours.items()} == {name: each.format for name, each in theirs.items()}
    for whose in ("ours", "theirs"):
        assert_drafts_alike(tmp_path / f"{whose}.gguf", 0.08)


def test_an_incomplete_head_is_left_out(folders, tmp_path, caplog):
    from safetensors.torch import load_file, save_file

    path = shutil.copytree(folders / "qwen3.5", tmp_path / "cut") / "model.safetensors"
    save_file({name: each for name, each in load_file(path).items() if "pre_fc_norm_hidden" not in name}, path)
    file = from_checkpoint(path.parent)
    assert "pre_fc_norm_hidden.weight is missing" in caplog.text
    assert file.metadata["qwen35.block_count"] == 4 and not any(name.startswith("blk.4.") for name in file.tensors)
