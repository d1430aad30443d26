"""Checkpoints as people have them: older configs, other layouts, and those that cannot be converted."""

import json
import math
import tracemalloc

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.quant.formats import BF16, F32
from tests.support import tiny
from tests.support.oracles import relative_error
from tests.support.variants import VARIANTS


def saved(folder, name="llama", **config):
    return tiny.tiny_checkpoint(folder, VARIANTS[name].model_type, **VARIANTS[name].config | config)


def edit_config(folder, *removed, **changes):
    config = json.loads((folder / "config.json").read_text()) | changes
    (folder / "config.json").write_text(json.dumps({key: config[key] for key in config if key not in removed}))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    save_file(change(tensors), folder / "model.safetensors", {"format": "pt"})


def assert_matches(folder, model, tokens=tiny.TOKENS, context=128):
    file, expected = from_checkpoint(folder), tiny.transformers_logits(model, tokens)
    for device in tiny.BACKENDS:
        assert relative_error(tiny.logits(file, tokens, device, context), expected) < 1e-2


@pytest.mark.parametrize("key", ["type", "rope_type"])
@pytest.mark.parametrize("name", ["llama-linear", "llama-3", "llama-yarn", "phi4-mini"])
def test_rope_under_rope_scaling(tmp_path, name, key):
    model = saved(tmp_path, name)
    rope = dict(model.config.rope_parameters)
    outside = {setting: rope.pop(setting) for setting in ("rope_theta", "partial_rotary_factor") if setting in rope}
    rope[key] = rope.pop("rope_type").replace("longrope", "su" if key == "type" else "yarn")
    edit_config(tmp_path, "rope_parameters", rope_scaling=rope, **outside)
    assert_matches(tmp_path, model)


def test_yarn_with_two_strengths(tmp_path):
    rope = VARIANTS["llama-yarn"].config["rope_parameters"] | {"mscale": 3.0, "mscale_all_dim": 0.5}
    assert_matches(tmp_path, saved(tmp_path, rope_parameters=rope))


def test_longrope_takes_its_short_factors_until_a_longer_context_is_asked_for(tmp_path):
    model = saved(tmp_path, "phi3-longrope")
    assert models.build(from_checkpoint(tmp_path))[1] == 32
    assert_matches(tmp_path, model, tiny.TOKENS[:32], context=None)
    assert_matches(tmp_path, model, tiny.TOKENS[:33], context=33)


def test_gemma3_as_published(tmp_path):
    """Its text config leaves out whatever is the default, and has the RoPE keys of transformers 4."""
    sparse = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "vocab_size": 256}
    sparse |= {"sliding_window": 24, "sliding_window_pattern": 3, "rope_local_base_freq": 100.0}
    sparse |= {"rope_scaling": {"factor": 8.0, "rope_type": "linear"}}
    model = tiny.tiny_checkpoint(tmp_path, "gemma3", **sparse, head_dim=256, num_key_value_heads=4)
    edit_config(tmp_path, text_config=sparse | {"model_type": "gemma3_text"})
    assert any("vision_tower" in name for name in load_file(tmp_path / "model.safetensors"))
    assert_matches(tmp_path, model)


def test_lfm2_as_first_published(tmp_path):
    model = saved(tmp_path, "lfm2")
    modern = "layer_types", "intermediate_size", "rope_parameters", "tie_word_embeddings"
    edit_config(tmp_path, *modern, full_attn_idxs=[1], block_ff_dim=192, rope_theta=1e6, tie_embedding=True)
    assert_matches(tmp_path, model)


def test_qwen3_next_as_published(tmp_path):
    model = saved(tmp_path, "qwen3-next")
    older = {"full_attention_interval": 2, "rope_theta": 1000, "partial_rotary_factor": 0.25, "rope_scaling": None}
    edit_config(tmp_path, "layer_types", "rope_parameters", **older)
    edit_tensors(tmp_path, lambda tensors: tensors | {"mtp.fc.weight": torch.ones(128, 256)})
    assert_matches(tmp_path, model)


def test_falcon_as_first_published(tmp_path):
    model = saved(tmp_path, "falcon-40b")
    modern = "num_hidden_layers", "num_attention_heads", "num_kv_heads", "new_decoder_architecture", "rope_parameters"
    edit_config(tmp_path, *modern, model_type="RefinedWeb", n_layer=2, n_head=8, n_head_kv=2)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize(
    ("name", "config"),
    [
        ("falcon-7b", {"num_kv_heads": 8}),  # as transformers saves it: multi_query overrides the count
        ("falcon-7b", {"num_kv_heads": 8, "multi_query": False, "bias": True}),
        ("falcon-40b", {"num_ln_in_parallel_attn": 1, "ffn_hidden_size": 96}),
        ("gemma2", {"layer_types": ["full_attention", "sliding_attention"], "attn_logit_softcapping": None}),
        ("gpt2", {"n_inner": 96, "tie_word_embeddings": False}),
        ("lfm2", {"block_auto_adjust_ff_dim": False}),
        ("llama", {"head_dim": 24}),
        ("mistral", {"sliding_window": None}),
        ("mixtral", {"sliding_window": 24}),
        ("qwen2", {"sliding_window": 24, "use_sliding_window": False}),
        ("qwen3", {"attention_bias": True}),
        ("smollm3", {"no_rope_layers": [0, 1, 1, 0, 1], "use_sliding_window": True, "sliding_window": 24}),
    ],
)
def test_less_usual_configs(tmp_path, name, config):
    assert_matches(tmp_path, saved(tmp_path, name, **config))


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe"])
def test_experts_fused_as_transformers_holds_them(tmp_path, name):
    model = saved(tmp_path, name)
    save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert "model.layers.0.mlp.experts.gate_up_proj" in model.state_dict()
    assert_matches(tmp_path, model)


def test_a_tied_output_is_dropped_unless_it_differs(tmp_path):
    model = saved(tmp_path, "llama-tied")
    assert "output.weight" not in from_checkpoint(tmp_path).tensors
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"].clone()})
    assert "output.weight" not in from_checkpoint(tmp_path).tensors
    assert_matches(tmp_path, model)
    edit_tensors(tmp_path, lambda tensors: tensors | {"lm_head.weight": -tensors["lm_head.weight"]})
    assert_matches(tmp_path, transformers.AutoModelForCausalLM.from_pretrained(tmp_path))


def test_buffers_that_old_checkpoints_store_are_skipped(tmp_path):
    model = saved(tmp_path, "gpt2")
    extras = {"h.0.attn.bias": torch.ones(1, 1, 4, 4, dtype=torch.bool), "h.0.attn.masked_bias": torch.tensor(-1e4)}
    extras["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    edit_tensors(tmp_path, lambda tensors: {k.removeprefix("transformer."): v for k, v in tensors.items()} | extras)
    assert_matches(tmp_path, model)


@pytest.mark.parametrize("name", ["llama-biases", "gemma2", "falcon-40b", "gpt2", "mixtral"])
def test_any_range_of_rows_reads_the_same_in_the_stored_type(tmp_path, name):
    model = saved(tmp_path, name).bfloat16()
    model.save_pretrained(tmp_path)
    assert_matches(tmp_path, _widened(tmp_path))
    for tensor in from_checkpoint(tmp_path).tensors.values():
        assert tensor.format is (BF16 if len(tensor.shape) > 1 else F32)
        pieces = []
        for start, stop in tensor.slabs(7 * tensor.columns):
            pieces.append(tensor.floats(start, stop))
            tensor.release(start, stop)
        np.testing.assert_array_equal(np.concatenate(pieces), tensor.floats(0, tensor.rows))


def _widened(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


@pytest.mark.parametrize("name", ["llama", "falcon-40b", "gpt2", "mixtral"])
def test_no_matrix_is_held_whole(tmp_path, name):
    saved(tmp_path, name, hidden_size=512, num_hidden_layers=1)
    tracemalloc.start()
    try:
        file = from_checkpoint(tmp_path)
        tracemalloc.reset_peak()
        for tensor in file.tensors.values():
            for start, stop in tensor.slabs(4096):
                tensor.read(start, stop)
        assert tracemalloc.get_traced_memory()[1] < 512 * 512 * 4 / 2
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llama", {"model_type": "mamba"}, "'mamba', which is not supported.*llama, mistral"),
        ("llama", {"model_type": None}, "model_type is missing"),
        ("llama", {"quantization_config": {"quant_method": "gptq", "bits": 4}}, "GPTQ.*safetensors"),
        ("llama", {"quantization_config": {"quant_method": "awq", "bits": 4}}, "AWQ.*safetensors"),
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "rope_scaling.type is 'dynamic'.*'yarn'"),
        ("llama", {"rope_parameters": {"rope_type": "spiral"}}, "rope_parameters.rope_type is 'spiral'"),
        ("llama", {"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ("llama", {"rope_scaling": {"factor": 4.0}}, "rope_scaling.type is missing"),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"hidden_size": None}, "hidden_size is missing"),
        ("llama", {"intermediate_size": 200}, r"gate_proj.weight has shape \[192, 128\].*\[200, 128\]"),
        ("llama", {"num_hidden_layers": 10**9}, "num_hidden_layers should be a whole number from 1 to 4096"),
        ("llama", {"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ("llama", {"num_hidden_layers": 1}, "no place for the tensor layers.1"),
        ("llama-tied", {"tie_word_embeddings": False}, "lm_head.weight is missing"),
        (
            "phi3-longrope",
            {"rope_scaling": {"type": "su", "short_factor": [1.0]}},
            "short_factor should be a list of 8",
        ),
        ("falcon-7b", {"alibi": True}, "alibi is True"),
        ("gemma2", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("qwen3-moe", {"mlp_only_layers": [0]}, r"mlp_only_layers is \[0\]"),
    ],
)
def test_refusals(tmp_path, name, changes, message):
    saved(tmp_path, name)
    edit_config(tmp_path, **changes)
    with pytest.raises(QcandleError, match=message):
        from_checkpoint(tmp_path)


def test_a_lora_adapter_and_a_folder_with_no_config(tmp_path):
    saved(tmp_path)
    (tmp_path / "config.json").rename(tmp_path / "adapter_config.json")
    with pytest.raises(QcandleError, match=r"no config\.json"):
        from_checkpoint(tmp_path)
    (tmp_path / "model.safetensors").rename(tmp_path / "adapter_model.safetensors")
    with pytest.raises(QcandleError, match=r"LoRA adapter.*--lora"):
        from_checkpoint(tmp_path)


def _damaged(config):
    """The config with each value in turn, at any depth, replaced."""
    for key, value in config.items():
        inner = _damaged(value) if isinstance(value, dict) else ()
        for wrong in (None, 0, -1, 0.5, 10**30, math.nan, True, "x", [[]], {"a": 1}, *inner):
            yield config | {key: wrong}


@pytest.mark.parametrize(
    "name", ["llama-3", "llama-yarn-tuned", "gemma3", "phi4-mini", "qwen3-moe", "smollm3", "falcon-40b", "gpt2"]
)
def test_any_config_converts_or_is_refused_clearly(tmp_path, name):
    saved(tmp_path, name, num_hidden_layers=1)
    refused = 0
    for config in _damaged(json.loads((tmp_path / "config.json").read_text())):
        (tmp_path / "config.json").write_text(json.dumps(config))
        try:
            from_checkpoint(tmp_path)
        except QcandleError:
            refused += 1
    assert refused > 50
