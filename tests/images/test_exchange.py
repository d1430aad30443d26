"""llama.cpp runs our mmproj files, and we run its converter's."""

import contextlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

import qcandle
from qcandle.converter.writer import write_gguf
from qcandle.loaders.gguf import read_gguf
from qcandle.runtime.embedded import runs
from tests.support import peer_converter
from tests.support.oracles import llama_cpp_folder, llama_cpp_module, relative_error
from tests.support.towers import FAMILIES, picture, user

SIZES = {"smolvlm": (96, 64), "gemma3": (48, 48), "qwen3.5": (64, 40)}  # that neither engine has to scale
GEMMA4_SIZE = (120, 84)


def embeddings(model, image):
    prompt = model.generator.template.encode([user(image, "What is it?")])
    return np.vstack([run.source.rows() for run in runs(prompt, model.engine)]), prompt


@pytest.mark.parametrize(
    ("name", "quant"), [*((name, "F32") for name in FAMILIES), ("gemma3", "Q4_0"), ("qwen3.5", "Q8_0")]
)
def test_llama_cpp_runs_our_files(checkpoint, load, tmp_path, name, quant):
    llama_cpp_module()
    from bench import mtmd

    path = qcandle.convert(checkpoint(name).folder, tmp_path / "m.gguf", "F32", mmproj_type=quant)
    model, image = load(path), picture(*SIZES.get(name, GEMMA4_SIZE))
    ours, prompt = embeddings(model, image)
    marker = f"\n\n{mtmd.MARKER}\n\n" if name == "gemma3" else mtmd.MARKER
    text = model.generator.template.render([user(image, "What is it?")]).replace(FAMILIES[name].placeholder, marker)
    limits = None if name in SIZES else (70, 70)
    with contextlib.closing(mtmd.Peer(path, tmp_path / "mmproj-m.gguf", flash=False, image_tokens=limits)) as peer:
        chunks = peer.chunks(text, image)
        assert peer.length(chunks) == len(prompt)
        assert relative_error(peer.embeddings(chunks), ours) < (0.01 if quant == "F32" else 0.05)
        if quant == "F32" and name not in ("gemma4", "gemma4-small"):  # it guesses their masks from their widths
            assert relative_error(peer.logits(chunks), model.engine.logits(prompt)[-1]) < 0.02


@pytest.fixture(scope="module")
def peer_files(checkpoint, tmp_path_factory):
    safetensors = pytest.importorskip("safetensors.numpy")
    source, root, paths = llama_cpp_folder(), tmp_path_factory.mktemp("peer"), []
    for name in FAMILIES:
        paths += [folder := shutil.copytree(checkpoint(name).folder, root / name), root / f"mmproj-{name}.gguf"]
        if name == "gemma3":  # as published; transformers 5 saves one level fewer
            tensors = safetensors.load_file(folder / "model.safetensors")
            renamed = {name.replace("vision_tower.", "vision_tower.vision_model."): t for name, t in tensors.items()}
            safetensors.save_file(renamed, folder / "model.safetensors")
        if name == "gemma4-unified":  # the converter insists on its audio part
            config = json.loads((folder / "config.json").read_text())
            (folder / "config.json").write_text(json.dumps(config | {"audio_config": {"audio_embed_dim": 8}}))
    done = subprocess.run([sys.executable, peer_converter.__file__, source, *paths], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return root


@pytest.mark.parametrize("name", FAMILIES)
def test_we_run_the_file_of_its_converter(peer_files, load, tmp_path, name):
    file, image = read_gguf(peer_files / f"mmproj-{name}.gguf"), picture(*SIZES.get(name, GEMMA4_SIZE))
    sizes = {"image_max_tokens": 70, "image_min_pixels": 512} | (
        {"projector.scale_factor": 2} if name == "gemma3" else {}
    )  # which it leaves out
    tensors = file.tensors | {
        "a.conv1d.0.weight": file.tensors["v.position_embd.weight"]
    }  # as if it had an audio tower
    write_gguf(tmp_path / "t.gguf", file.metadata | {f"clip.vision.{k}": v for k, v in sizes.items()}, tensors)
    theirs, ours = (
        embeddings(load(name, "numpy", mmproj=mmproj), image)[0] for mmproj in (tmp_path / "t.gguf", peer_files / name)
    )
    assert 0 < relative_error(theirs, ours) < 0.01


def test_early_files_that_swap_up_and_down(checkpoint, load, tmp_path):
    qcandle.convert(checkpoint("gemma3").folder, tmp_path / "m.gguf", "F32")
    file, image = read_gguf(tmp_path / "mmproj-m.gguf"), picture(30, 30)
    swapped = {
        n.replace("_up", "_UP").replace("_down", "_up").replace("_UP", "_down"): t for n, t in file.tensors.items()
    }
    write_gguf(tmp_path / "old.gguf", file.metadata, swapped)
    old, new = (
        embeddings(load("gemma3", "numpy", mmproj=mmproj), image)[0] for mmproj in (tmp_path / "old.gguf", None)
    )
    np.testing.assert_array_equal(old, new)
