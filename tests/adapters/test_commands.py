"""Adapters as users give them: to the commands and the API, from files and the Hub, and with mistakes."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import qcandle
from qcandle import QcandleError
from qcandle.api import offers, resolve
from qcandle.cli import main
from qcandle.kernels.cpu.workers import Workers
from qcandle.loaders.gguf import read_gguf
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import Q4_0, Q8_0
from tests.support import files, oracles, tiny
from tests.support.adapters import saved_adapter
from tests.support.mock_hub import MockHub
from tests.support.oracles import relative_error
from tests.support.serving import serving

SIZES = {"vocab_size": len(files.PIECES), "tie_word_embeddings": False}


def saved_base(path, model_type="llama", **config):
    """A GGUF with a vocabulary, and the same model in transformers."""
    from qcandle.converter.checkpoint import from_checkpoint

    model = tiny.tiny_checkpoint(path.with_suffix(""), model_type, **SIZES | config)
    file = from_checkpoint(path.with_suffix(""))
    return files.saved(path, ModelFile(file.name, file.metadata | files.VOCABULARY, file.tensors)), model


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """The base's file, the adapter's folder and PEFT's logits. Tests must not change them."""
    root = tmp_path_factory.mktemp("adapters")
    base, model = saved_base(root / "base.gguf")
    targets = r".*_proj|.*embed_tokens|lm_head"
    save = {"save_embedding_layers": False}
    return (
        base,
        root / "tuned",
        saved_adapter(root / "tuned", model, save=save, target_modules=targets, use_rslora=True),
    )


@pytest.fixture
def text(tmp_path):
    (tmp_path / "text.txt").write_text("".join(np.random.default_rng(0).choice(list("ab cdefghijkl"), 1500)))
    return tmp_path / "text.txt"


def logits(model, lora=None):
    return tiny.logits(resolve.open_model(model, lora=lora))


def command(*arguments):
    assert not main(list(map(str, arguments)))


def test_load(made):
    base, adapter, expected = made
    with qcandle.load(base, lora=adapter) as model:
        assert relative_error(model.logits(tiny.TOKENS), expected) < 5e-3


def test_adapters_that_are_offered_share_the_weights_of_their_base(made, monkeypatch):
    monkeypatch.setattr(Workers, "shared", None)
    base, tuned = offers.of_models([str(made[0])], {"tuned": f"{made[1]}:0.5"}, {"threads": 1, "device": "cpu"})
    with tuned.load(None) as first:
        second = base.load(first)
        assert {*second.engine.backend.matrices.values()} < {*first.engine.backend.matrices.values()}
    with second, tuned.load(second) as third:
        for loaded, lora in ((second, None), (third, (made[1], 0.5))):
            with qcandle.load(made[0], "cpu", 1, lora=lora) as alone:
                np.testing.assert_array_equal(loaded.engine.logits(tiny.TOKENS), alone.logits(tiny.TOKENS))


def test_a_server_offers_adapters_as_models(made):
    with serving(made[0], "--adapter", f"tuned={made[1]}", "-t", 1, "--device", "cpu") as server:
        assert [(model.id, model.loaded) for model in server.client().models.list()] == [
            ("base", True),
            ("tuned", False),
        ]
        for name, lora in (("tuned", made[1]), ("base", None)):
            answer = server.post("/v1/completions", model=name, prompt=[5, 6], max_tokens=1, temperature=0, logprobs=0)[
                1
            ]
            with qcandle.load(made[0], "cpu", 1, lora=lora) as alone:
                (expected,) = alone.generate([5, 6], max_tokens=1, temperature=0, logprobs=0).logprobs
            assert answer["choices"][0]["logprobs"]["token_logprobs"] == [expected.logprob]
        assert server.post("/v1/completions", model="tunde", prompt=[5])[0] == 404


def test_the_ways_to_name_an_adapter(made, tmp_path):
    base, adapter, _ = made
    odd = shutil.copytree(adapter, tmp_path / ("é 1" if os.name == "nt" else "é:0.5"))
    whole = logits(base, adapter)
    for same in (str(odd), f"{adapter}:1", adapter / "adapter_model.safetensors", (f"{adapter}:.5", [adapter, 0.5])):
        assert relative_error(logits(base, same), whole) < 1e-3
    assert np.array_equal(logits(base, []), logits(base))


def test_merging_equals_applying_and_comes_before_quantizing(made, tmp_path):
    base, adapter, expected = made
    command("convert", base, "--lora", adapter, "-q", "F32", "-o", tmp_path / "exact.gguf")
    assert relative_error(logits(tmp_path / "exact.gguf"), expected) < 5e-3
    at_once = qcandle.convert(base, tmp_path / "once.gguf", "Q4_0", lora=adapter)
    in_turn = qcandle.convert(tmp_path / "exact.gguf", tmp_path / "turn.gguf", "Q4_0")
    assert files.contents(read_gguf(at_once)) == files.contents(read_gguf(in_turn))


def test_merging_into_a_quantized_file_warns_and_can_keep_its_types(made, tmp_path, caplog):
    small = qcandle.convert(made[0], tmp_path / "small.gguf", "Q8_0")
    merged = qcandle.convert(small, tmp_path / "merged.gguf", "COPY", lora=made[1])
    assert "requantizing" in caplog.text and read_gguf(merged).tensors["blk.0.attn_q.weight"].format is Q8_0
    assert relative_error(logits(merged), made[2]) < 0.06


def test_perplexity_and_imatrix_take_one(made, tmp_path, text, capsys):
    base, adapter, _ = made
    merged = qcandle.convert(base, tmp_path / "merged.gguf", "F32", lora=adapter)
    command("perplexity", base, "--lora", adapter, "--reference", merged, "-f", text, "--chunks", 1, "--json")
    assert json.loads(capsys.readouterr().out)["kl_divergence"] < 1e-4
    command("imatrix", base, "--lora", adapter, "-f", text, "--chunks", 1, "-o", tmp_path / "applied")
    command("imatrix", merged, "-f", text, "--chunks", 1, "-o", tmp_path / "merged")
    applied, merged = (read_gguf(tmp_path / name).tensors for name in ("applied", "merged"))
    assert max(relative_error(applied[name].dequantize(), merged[name].dequantize()) for name in merged) < 1e-3


def test_an_adapter_that_adds_tokens_brings_its_tokenizer(tmp_path):
    files.checkpoint(tmp_path / "larger", vocabulary=400)
    base, model = saved_base(tmp_path / "base.gguf")
    model.resize_token_embeddings(400, mean_resizing=False)
    saved_adapter(tmp_path / "lora", model, modules_to_save=["embed_tokens", "lm_head"])
    shutil.copy(tmp_path / "larger" / "tokenizer.json", tmp_path / "lora")
    small = qcandle.convert(base, tmp_path / "small.gguf", "Q4_0")
    file = resolve.open_model(small, lora=tmp_path / "lora")
    assert len(file.metadata["tokenizer.ggml.tokens"]) == 400 and file.tensors["output.weight"].format is Q8_0
    own = resolve.open_model(small, base, lora=tmp_path / "lora")
    assert own.metadata["tokenizer.ggml.tokens"] == files.PIECES
    with pytest.raises(QcandleError, match="a GGUF adapter cannot hold"):
        qcandle.convert(tmp_path / "lora", tmp_path / "lora.gguf", base=base)


@pytest.mark.parametrize("model_type", ["llama", "phi3"])
def test_a_calibrated_file_takes_an_adapter_through_its_scales(tmp_path, text, model_type):
    base, model = saved_base(tmp_path / "base.gguf", model_type)
    expected = saved_adapter(tmp_path / "lora", model, modules_to_save=["input_layernorm"])
    path = qcandle.convert(base, tmp_path / "calibrated.gguf", "Q8_0", calibration_text=text)
    file = read_gguf(path)
    forgotten = {key: value for key, value in file.metadata.items() if "channel_scales" not in key}
    old = files.saved(tmp_path / "old.gguf", ModelFile("", forgotten, file.tensors))
    merged = qcandle.convert(path, tmp_path / "merged.gguf", "F32", lora=tmp_path / "lora")
    assert relative_error(logits(path, tmp_path / "lora"), expected) < 0.04
    assert relative_error(logits(merged), expected) < 0.04
    assert relative_error(logits(old, tmp_path / "lora"), expected) > 0.1


def test_scales_add_up_over_two_calibrations_and_are_checked(made, tmp_path, text):
    base, adapter, expected = made
    once = qcandle.convert(base, tmp_path / "once.gguf", "Q8_0", calibration_text=text)
    wide = qcandle.convert(once, tmp_path / "wide.gguf", "F32")
    twice = qcandle.convert(wide, tmp_path / "twice.gguf", "Q8_0", calibration_text=text)
    assert relative_error(logits(twice, adapter), expected) < 0.05
    file = read_gguf(twice)
    file.metadata["qcandle.channel_scales.exponents"] = np.zeros(5, np.int8)
    with pytest.raises(QcandleError, match="does not fit the tensors"):
        logits(files.saved(tmp_path / "damaged.gguf", file), adapter)


def test_llama_cpp_loads_a_calibrated_file(made, tmp_path, text):
    oracles.llama_cpp_module()
    path = qcandle.convert(made[0], tmp_path / "calibrated.gguf", "Q4_0", calibration_text=text)
    assert read_gguf(path).tensors["blk.0.attn_q.weight"].format is Q4_0
    assert relative_error(oracles.llama_cpp_logits(path, tiny.TOKENS), logits(path)) < 0.05


@pytest.mark.parametrize("quant", ["F32", "F16"])
def test_llama_cpp_applies_our_gguf_adapter(made, tmp_path, quant):
    base, adapter, expected = made
    command("convert", adapter, "--base", base, "-q", quant, "-o", tmp_path)
    path = tmp_path / f"tuned-{quant}.gguf"
    assert relative_error(logits(base, path), expected) < 5e-3
    assert relative_error(oracles.llama_cpp_logits(base, tiny.TOKENS, lora_path=str(path)), expected) < 1e-2


def test_we_apply_the_adapter_of_its_converter(tmp_path):
    script = oracles.llama_cpp_folder() / "convert_lora_to_gguf.py"
    base, model = saved_base(tmp_path / "base.gguf")
    expected = saved_adapter(tmp_path / "lora", model, target_modules=["q_proj", "k_proj", "down_proj", "embed_tokens"])
    arguments = [tmp_path / "lora", "--base", tmp_path / "base", "--outfile", tmp_path / "peer.gguf"]
    done = subprocess.run([sys.executable, script, *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    assert relative_error(logits(base, tmp_path / "peer.gguf"), expected) < 5e-3


def test_from_the_hub_and_then_offline(made, tmp_path):
    base, adapter, expected = made
    folder = shutil.copytree(adapter, tmp_path / "hub" / "me" / "tuned")
    (folder / "optimizer.pt").write_bytes(b"large")
    shutil.copytree(base.with_suffix(""), tmp_path / "hub" / "me" / "base")
    edit_config(folder, base_model_name_or_path="me/base")
    hub = MockHub(tmp_path / "hub")
    settings = {name: value for name, value in os.environ.items() if not name.startswith(("HF_", "HUGGING"))}
    settings |= {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path / "home"), "no_proxy": "127.0.0.1"}

    def convert(*arguments, **more):
        subprocess.run([sys.executable, "-m", "qcandle", "convert", *arguments], env=settings | more, check=True)

    try:
        convert("me/tuned", "-o", tmp_path / "adapter.gguf")
    finally:
        hub.shutdown()
        hub.server_close()
    convert(base, "--lora", "me/tuned:1", "-q", "F32", "-o", tmp_path / "merged.gguf", HF_HUB_OFFLINE="1")
    assert not {"optimizer.pt", "model.safetensors"} & set(hub.downloads)
    assert relative_error(logits(tmp_path / "merged.gguf"), expected) < 5e-3
    assert relative_error(logits(base, tmp_path / "adapter.gguf"), expected) < 5e-3


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"use_dora": True}, "DoRA"),
        ({"peft_type": "IA3"}, "the method IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, "changes the base model.*pissa"),
        ({"alora_invocation_tokens": [1]}, "activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "replicated layers"),
        ({"lora_alpha": "big"}, "lora_alpha"),
        ({"alpha_pattern": {"(": 1}}, "regular expression"),
    ],
)
def test_what_is_not_supported_is_named(made, tmp_path, changes, message):
    edit_config(folder := shutil.copytree(made[1], tmp_path / "lora"), **changes)
    with pytest.raises(QcandleError, match=message):
        logits(made[0], folder)


Q = "base_model.model.model.layers.0.self_attn.q_proj.lora_"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop(Q + "B.weight"), "lacks the tensor"),
        (lambda tensors: tensors[Q + "A.weight"].fill(np.nan), "finite"),
        (lambda tensors: tensors.update({Q + "A.weight": np.ones((3, 128), np.float32)}), "cannot be multiplied"),
        (lambda tensors: tensors.update({Q + "magnitude_vector": np.ones(128, np.float32)}), "magnitude_vector"),
        (lambda tensors: tensors.update({"score.weight": np.ones((2, 128), np.float32)}), "no place for score"),
        (lambda tensors: tensors.clear(), "none of its tensors"),
    ],
)
def test_damaged_tensors(made, tmp_path, edit, message):
    path = shutil.copytree(made[1], tmp_path / "lora") / "adapter_model.safetensors"
    edit(tensors := {name: array.copy() for name, array in load_file(path).items()})
    save_file(tensors, path)
    with pytest.raises(QcandleError, match=message):
        logits(made[0], path.parent)


@pytest.mark.parametrize(
    "other",
    [{"width": 64}, {"layers": 1}, {"layers": 3}, {"kv_heads": 4}, {"hidden": 64}, {"architecture": "phi3"}],
    ids=str,
)
def test_an_adapter_for_another_base_is_an_error(tmp_path, made, other):
    saved_adapter(tmp_path / "lora", tiny.tiny_transformer(**SIZES), target_modules=["k_proj", "up_proj"])
    converted = qcandle.convert(tmp_path / "lora", tmp_path / "lora.gguf", base=made[0])
    model = files.saved(tmp_path / "other.gguf", files.small_model(**{"width": 128} | other))
    for adapter in [tmp_path / "lora", converted][: 1 if other == {"layers": 3} else 2]:  # GGUF lists no targets
        with pytest.raises(QcandleError, match="does not fit this model"):
            logits(model, adapter)


def test_a_base_of_another_name_is_a_warning(made, tmp_path, caplog):
    folder = shutil.copytree(made[1], tmp_path / "lora")
    for name, warns in (("me/Base", False), ("me/Chat-7B", True)):
        edit_config(folder, base_model_name_or_path=name)
        logits(made[0], folder)
        assert ("was trained on" in caplog.text) == warns


def test_mistakes_in_the_arguments(made, tmp_path):
    base, adapter, _ = made
    pickled = shutil.copytree(adapter, tmp_path / "pickled")
    (pickled / "adapter_model.safetensors").rename(pickled / "adapter_model.bin")
    cases = [
        (base, "not a LoRA adapter"),
        (base.with_suffix(""), "no adapter_config"),
        (pickled, "pickled"),
        (3, "is 3"),
    ]
    cases += [(f"{adapter}:half", "a scale"), (f"{adapter}:1e9", "scale must"), ((adapter, np.nan), "scale must")]
    for lora, message in [*cases, (tmp_path / "absent", "does not exist"), ("", "Give a PEFT folder")]:
        with pytest.raises(QcandleError, match=message):
            logits(base, lora)
    with pytest.raises(QcandleError, match="this with --lora"):
        qcandle.load(adapter)
    for options, message in [
        ({}, "--base"),
        ({"quant": "Q4_0", "base": base}, "F32, F16"),
        ({"calibrate": True}, "only"),
    ]:
        with pytest.raises(QcandleError, match=message):
            qcandle.convert(adapter, tmp_path / "out.gguf", **options)
    with pytest.raises(QcandleError, match="is the input"):
        qcandle.convert(base, adapter / "adapter_model.safetensors", lora=adapter, overwrite=True)
