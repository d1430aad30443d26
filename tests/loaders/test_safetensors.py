import json

import ml_dtypes
import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from qcandle import QcandleError, convert
from qcandle.loaders.json_file import read_json
from qcandle.loaders.safetensors import read_safetensors
from tests.support import files

QUERY = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shards", [1, 3])
def test_values_are_exact(tmp_path, dtype, shards):
    written = {}
    tensors = read_safetensors(files.checkpoint(tmp_path, dtype, shards, lambda arrays, _: written.update(arrays)))
    assert tensors.keys() == written.keys()
    for name, array in written.items():
        np.testing.assert_array_equal(tensors[name].dequantize(), array.astype(np.float32))


@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.float8_e5m2])
@pytest.mark.parametrize(
    ("suffix", "shape", "block"),
    [("scale", (), (40, 48)), ("scale", (40,), (1, 48)), ("scale", (40, 1), (1, 48)), ("scale_inv", (3, 2), (16, 32))],
)
def test_fp8_scales_are_applied(tmp_path, dtype, suffix, shape, block):
    torch.manual_seed(0)
    weight, scale = torch.randn(40, 48).to(dtype), torch.rand(shape)
    stored = {"a.weight": weight, f"a.weight_{suffix}": scale, "a.input_scale": torch.ones(1)}
    stored["a.activation_scale"] = torch.ones(())  # as Ministral 3 names it
    save_file(stored, tmp_path / "model.safetensors")
    settings = {"quant_method": "fp8", "weight_block_size": block if suffix == "scale_inv" else None}
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
    expected = weight.float() * torch.kron(scale.reshape(-(-40 // block[0]), -1), torch.ones(block))[:40, :48]
    ((name, tensor),) = read_safetensors(tmp_path).items()
    assert name == "a.weight"
    np.testing.assert_array_equal(tensor.floats(5, 40), expected[5:])
    for scales, message in (({}, "lacks the scales"), ({"a.weight_scale": torch.ones(7, 7)}, "does not fit")):
        save_file({"a.weight": weight, **scales}, tmp_path / "model.safetensors")
        with pytest.raises(QcandleError, match=message):
            read_safetensors(tmp_path)


def test_a_missing_or_cut_off_shard_is_named(tmp_path):
    shard = files.checkpoint(tmp_path, shards=3) / "model-00002-of-00003.safetensors"
    shard.write_bytes(shard.read_bytes()[:-9])
    with pytest.raises(QcandleError, match=f"{shard.name} is cut off"):
        read_safetensors(tmp_path)
    shard.unlink()
    with pytest.raises(QcandleError, match=f"lacks {shard.name}"):
        read_safetensors(tmp_path)


def test_an_index_cannot_point_outside_its_folder(tmp_path):
    files.checkpoint(tmp_path)
    folder = files.checkpoint(tmp_path / "inner", shards=2)
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../model.safetensors"}}')
    with pytest.raises(QcandleError, match="not a file of its folder"):
        read_safetensors(folder)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda _, config: config.update(quantization_config={"quant_method": "gptq"}), "GPTQ.*Supported"),
        (lambda _, config: config.update(quantization_config={"quant_method": "awq"}), "AWQ.*Supported"),
        (lambda arrays, _: arrays.update({"a.qweight": np.zeros((4, 4), np.int32)}), "integer weights"),
        (lambda arrays, _: arrays.update({QUERY: np.zeros((64, 64), np.int8)}), "integer weights"),
    ],
)
def test_quantized_checkpoints_are_named(tmp_path, edit, message):
    with pytest.raises(QcandleError, match=message):
        read_safetensors(files.checkpoint(tmp_path, edit=edit))


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["pytorch_model.bin"], "pickled"),
        (["adapter_config.json", "adapter_model.safetensors"], "LoRA adapter"),
        ([], "no model weights"),
    ],
)
def test_other_folders_are_named(tmp_path, names, message):
    for name in names:
        (tmp_path / name).write_text("never read")
    with pytest.raises(QcandleError, match=message):
        read_safetensors(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_json_as_editors_save_it(tmp_path, encoding):
    (tmp_path / "a.json").write_bytes('{\r\n"é": 1\r\n}\r\n'.encode(encoding))
    assert read_json(tmp_path / "a.json") == {"é": 1}


@pytest.mark.parametrize(
    ("data", "message"),
    [(b'{\n"a": 1,,}', "line 2"), (b"[]", "object"), (b'{"\xe9": 1}', "UTF-8"), (b"[" * 9999, "valid"), (b"", "empty")],
    ids=range(5),
)
def test_bad_json_is_named(tmp_path, data, message):
    (tmp_path / "a.json").write_bytes(data)
    with pytest.raises(QcandleError, match=f"a.json.*{message}"):
        read_json(tmp_path / "a.json")


def renamed(folder, rename):
    def edit(arrays, config):
        for name in list(arrays):
            arrays[rename(name)] = arrays.pop(name)

    return files.checkpoint(folder, edit=edit)


@pytest.mark.parametrize(
    "rename",
    [
        "_orig_mod.{}".format,
        "base_model.model.{}".format,
        "module._orig_mod.base_model.model.{}".format,
        lambda name: name.replace(".mlp.", "._fsdp_wrapped_module._checkpoint_wrapped_module.mlp."),
    ],
    ids=["compiled", "PEFT", "all", "inside"],
)
def test_names_from_training_convert_to_the_same_file(tmp_path, rename):
    plain, wrapped = files.checkpoint(tmp_path / "plain" / "m"), renamed(tmp_path / "wrapped" / "m", rename)
    assert convert(wrapped, wrapped.parent, "Q8_0").read_bytes() == convert(plain, plain.parent, "Q8_0").read_bytes()


def test_an_adapter_that_was_not_merged_is_named(tmp_path):
    renamed(tmp_path, lambda name: "base_model.model." + name.replace("q_proj.", "q_proj.base_layer."))
    with pytest.raises(QcandleError, match=r"LoRA.*merge_and_unload"):
        read_safetensors(tmp_path)


@pytest.mark.parametrize("beside", ["nothing", "config.json", "an index", "the usual weights"])
def test_mistrals_own_format_is_named(tmp_path, beside):
    files.checkpoint(tmp_path, shards=2)
    kept = {"config.json": "config.json", "an index": "*.json", "the usual weights": "*[0-9g].*"}.get(beside, "none")
    for path in set(tmp_path.iterdir()) - set(tmp_path.glob(kept)):
        path.unlink()
    (tmp_path / "params.json").write_text("{}")
    save_file({"layers.0.attention.wq.weight": torch.ones(2, 2)}, tmp_path / "consolidated.safetensors")
    if beside == "the usual weights":
        assert QUERY in read_safetensors(tmp_path)
    else:
        with pytest.raises(QcandleError, match="Mistral's own format"):
            convert(tmp_path, tmp_path / "out.gguf")
