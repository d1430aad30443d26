"""Writing a model's vision tower, and finding it again: beside the model, on the Hub and in the cache."""

import json
import runpy
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

import qcandle
from qcandle import Model, QcandleError
from qcandle.api import library, mmproj
from qcandle.cli import main
from qcandle.converter.writer import write_gguf
from qcandle.loaders.gguf import read_gguf
from qcandle.quant.tensor import Tensor
from tests.support import ollama_store
from tests.support.mock_hub import MockHub
from tests.support.towers import as_file, picture, user


def names(folder):
    return sorted(path.name for path in folder.iterdir())


def answer(model):
    return Model(model).chat([user(picture(20, 20), "What?")], temperature=0, max_tokens=4).tokens


@pytest.fixture
def source(checkpoint, tmp_path):
    return shutil.copytree(checkpoint("gemma3").folder, tmp_path / "g")


def test_quants_share_a_tower(source, tmp_path, capsys):
    main(["convert", str(source), "-q", "Q4_0,Q5_0", "-o", f"{tmp_path}/out/"])
    assert names(tmp_path / "out") == ["g-Q4_0.gguf", "g-Q5_0.gguf", "mmproj-g-Q8_0.gguf"]
    assert len(capsys.readouterr().out.splitlines()) == 2
    types = {name: t.format.name for name, t in read_gguf(tmp_path / "out" / "mmproj-g-Q8_0.gguf").tensors.items()}
    assert types["v.blk.0.attn_q.weight"] == "Q8_0" and types["mm.input_projection.weight"] == "F32"


def test_a_tower_can_be_left_out_or_quantized_later(source, tmp_path, load, caplog):
    path = qcandle.convert(source, tmp_path / "a" / "m.gguf", "F16", mmproj_type="none")
    with pytest.raises(QcandleError, match="no vision tower"):
        answer(load(path, "numpy"))
    qcandle.convert(source, tmp_path / "b" / "m.gguf", "F16")
    caplog.clear()
    small = qcandle.convert(tmp_path / "b" / "mmproj-m.gguf", tmp_path / "small.gguf", "Q5_1")
    assert not [record for record in caplog.records if record.levelname == "WARNING"]
    assert read_gguf(small).tensors["v.blk.0.attn_q.weight"].format.name == "Q5_1"
    assert answer(load(path, "numpy", mmproj=small))
    with pytest.raises(QcandleError, match=r"vision tower.*--mmproj"):
        load(small)


def test_a_tower_that_cannot_be_converted_does_not_stop_the_text_model(source, tmp_path, caplog):
    config = json.loads((source / "config.json").read_text())
    config["vision_config"]["hidden_act"] = "quick_gelu"
    (source / "config.json").write_text(json.dumps(config))
    qcandle.convert(source, tmp_path / "out" / "m.gguf", "F16")
    assert names(tmp_path / "out") == ["m.gguf"] and "quick_gelu" in caplog.text
    with pytest.raises(QcandleError, match="quick_gelu"):
        qcandle.convert(source, tmp_path / "other.gguf", "F16", mmproj_type="F16")


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["mmproj-F32.gguf", "mmproj-BF16.gguf", "mmproj-F16.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16.gguf", "mmproj-gemma-3-4b-it-f32.gguf"], "mmproj-gemma-3-4b-it-f32.gguf"),
        (["gemma-3-4b-it.mmproj-Q8_0.gguf", "medgemma-4b.mmproj-Q8_0.gguf"], "gemma-3-4b-it.mmproj-Q8_0.gguf"),
        (["mmproj-google_gemma-3-4b-it-f16.gguf", "._mmproj-f16.gguf"], "mmproj-google_gemma-3-4b-it-f16.gguf"),
    ],
)
def test_published_names(files, chosen):
    assert mmproj._named_for("gemma-3-4b-it-Q4_K_M.gguf", mmproj._listed(files))[0] == chosen


def test_the_towers_of_other_models_are_passed_over(checkpoint, source, tmp_path, load):
    path = qcandle.convert(source, tmp_path / "all" / "m.gguf", "F32")
    expected, own = answer(load(path, "numpy")), path.with_name("mmproj-m.gguf").rename(tmp_path / "own.gguf")
    qcandle.convert(checkpoint("qwen3.5").folder, tmp_path / "all" / "q.gguf", "F16")
    with pytest.raises(QcandleError, match="not the vision tower of m"):
        answer(load(path, "numpy"))
    shutil.copy(own, path.with_name("mmproj-x.gguf"))
    assert answer(load(path, "numpy")) == expected
    shutil.copy(own, path.with_name("mmproj-y.gguf"))
    with pytest.raises(QcandleError, match="Several towers"):
        answer(load(path, "numpy"))
    with pytest.raises(QcandleError, match="does not exist"):
        load(path, mmproj=tmp_path / "absent.gguf")


@pytest.mark.parametrize(
    ("metadata", "tensors", "problem"),
    [
        ({"clip.projector_type": "pixtral"}, {}, "pixtral"),
        ({"clip.vision.projection_dim": 64}, {}, "64 values"),
        ({"clip.vision.image_size": 50}, {}, "cannot be cut"),
        ({"clip.vision.image_size": 4096}, {}, "at most 256"),
        ({"clip.vision.attention.head_count": 3}, {}, "shapes disagree"),
        ({"clip.vision.image_std": [0.0, 1.0, 1.0]}, {}, "image_std"),
        ({}, {"v.blk.1.ln2.bias": None}, "missing"),
        ({}, {"v.deepstack.0.fc1.weight": np.ones(3)}, "no place"),
        ({}, {"mm.0.weight": np.ones(3)}, "no place"),
    ],
)
def test_a_wrong_file_is_refused(source, tmp_path, load, metadata, tensors, problem):
    path = qcandle.convert(source, tmp_path / "m.gguf", "F32")
    file = read_gguf(tmp_path / "mmproj-m.gguf")
    kept = {name: tensor for name, tensor in file.tensors.items() if name not in tensors}
    kept |= {name: Tensor.from_floats(values) for name, values in tensors.items() if values is not None}
    write_gguf(tmp_path / "bad.gguf", file.metadata | metadata, kept)
    with pytest.raises(QcandleError, match=problem):
        answer(load(path, "numpy", mmproj=tmp_path / "bad.gguf"))


def test_a_cached_tower_is_made_once_and_removed_with_its_model(source, tmp_path, monkeypatch):
    monkeypatch.setenv("QCANDLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(library.hub_cache, "repositories", list)
    folder = tmp_path / "cache" / "models"
    with qcandle.load(f"{source}:F16", "numpy") as model:
        assert len(names(folder)) == 1
        model.chat([user(picture(9, 9))], max_tokens=1)
    made = {path: path.stat().st_mtime_ns for path in folder.iterdir()}
    entry = library.pull(f"{source}:F16")
    assert made == {path: path.stat().st_mtime_ns for path in folder.iterdir()} and len(made) == 2
    library.remove(entry)
    assert not names(folder)


def test_an_ollama_model_has_its_projector_layer(source, tmp_path, load, monkeypatch):
    path = qcandle.convert(source, tmp_path / "m.gguf", "F32")
    layers = {"model": path.read_bytes(), "projector": path.with_name("mmproj-m.gguf").read_bytes()}
    ollama_store.add(tmp_path / "ollama", "registry.ollama.ai/library/g/latest", **layers)
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    assert answer(load(f"{library.ollama_store.PREFIX}g", "numpy")) == answer(load(path, "numpy"))


def test_the_script_with_llama_cpps_arguments(source, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["hf_to_gguf.py", str(source), "--mmproj", "--outtype", "f16"])
    runpy.run_path(str(Path(__file__).parents[2] / "convert" / "hf_to_gguf.py"))["main"]()
    assert [path.name for path in source.glob("*.gguf")] == ["mmproj-g-F16.gguf"]


def test_a_tower_is_downloaded_for_the_first_image_and_then_works_offline(source, tmp_path):
    program = """
import sys, qcandle
model = qcandle.load("me/g-GGUF", "numpy")
print(model.chat([dict(role="user", content=[dict(type="image", image=p) for p in sys.argv[1:]] or "Hi")], max_tokens=1)
      .prompt_tokens)
"""
    (tmp_path / "a.png").write_bytes(as_file(picture(9, 9)))
    with MockHub(tmp_path / "hub") as hub:
        for quant in ("F32", "F16"):
            qcandle.convert(source, f"{hub.root}/me/g-GGUF/", quant)
        assert int(hub.python("-c", program).stdout) < 36 and hub.downloads == ["g-F16.gguf"]
        assert int(hub.python("-c", program, "a.png").stdout) > 36 and hub.downloads[1:] == ["mmproj-g-F16.gguf"]
        assert int(hub.python("-c", program, "a.png", HF_HUB_OFFLINE="1").stdout) > 36
