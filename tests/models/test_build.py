"""What `build` makes of a file's metadata and tensors, and what it refuses."""

import math
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest

from qcandle import models
from qcandle.base.errors import QcandleError
from qcandle.models.architecture import tensor_rows
from qcandle.models.config_reader import ConfigReader
from qcandle.program.ops import Attention, Linear
from qcandle.quant import formats
from qcandle.quant.tensor import Tensor
from tests.support import tiny
from tests.support.oracles import relative_error
from tests.support.tiny import tiny_model

EVERY = pytest.mark.parametrize("architecture", tiny.DECODERS)


def edited(file, settings=None, tensors=None):
    """None removes a setting or a tensor."""
    prefix = file.metadata["general.architecture"]
    metadata = file.metadata | {f"{prefix}.{key}": value for key, value in (settings or {}).items()}
    tensors = {name: tensor for name, tensor in (file.tensors | (tensors or {})).items() if tensor is not None}
    return replace(file, metadata={key: value for key, value in metadata.items() if value is not None}, tensors=tensors)


def ones(*shape):
    return Tensor.from_floats(np.ones(shape))


@EVERY
def test_a_tied_embedding_is_held_once(architecture):
    file = tiny_model(architecture, tied=True)
    program, _ = models.build(file)
    assert program.ops[-1].matrices == (file.tensors["token_embd.weight"],)
    rows = (row for table in models.identify(file).tables() for row in tensor_rows(*table))
    matrices = {row.name for row in rows if not row.is_array and "per_layer_token" not in row.name}
    matrices -= {"blk.0.time_mix_v1.weight", "blk.0.time_mix_v2.weight"}  # in RWKV-7's files only for llama.cpp
    assert program.weight_bytes == sum(t.nbytes for name, t in file.tensors.items() if name in matrices)


def test_a_llama_layer_is_five_ops():
    short, long = (models.build(tiny_model(layers=layers))[0].ops for layers in (2, 3))
    assert len(long) - len(short) == 5
    assert sum(isinstance(op, Linear) and op.norm is not None for op in short) == 5


def test_layers_share_their_rope_tables():
    program, _ = models.build(tiny_model("gemma3", layers=12, window=8))
    attentions = [op for op in program.ops if isinstance(op, Attention)]
    assert len({op.rope for op in attentions}) == 2
    assert [op.cache.window for op in attentions] == [8, 8, 8, 8, 8, None] * 2


@EVERY
def test_each_missing_or_misshapen_tensor_is_named(architecture):
    file = tiny_model(architecture, layers=1, tied=True, experts=4 if architecture == "llama" else None)
    for name, tensor in file.tensors.items():
        with pytest.raises(QcandleError, match=f"{file.name}: the tensor {name} is missing"):
            models.build(edited(file, tensors={name: None}))
        for shape in ((*tensor.shape[:-1], tensor.columns + 1), (1, *tensor.shape)):
            with pytest.raises(QcandleError, match=rf"{name} has shape \[{shape[0]}.* imply \[{tensor.shape[0]}"):
                models.build(edited(file, tensors={name: ones(*shape)}))


@EVERY
def test_each_missing_setting_is_named(architecture):
    file = tiny_model(architecture)
    size = "feed_forward_length" if architecture.startswith("rwkv") else "attention.head_count"
    size = "ssm.time_step_rank" if architecture == "mamba2" else size
    for key in ("block_count", "context_length", "embedding_length", size):
        with pytest.raises(QcandleError, match=f"{architecture}.{key} is missing"):
            models.build(edited(file, {key: None}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embedding_length": 64}, r"token_embd.weight has shape \[256, 128\], but the settings imply \[256, 64\]"),
        ({"vocab_size": 300}, r"token_embd.weight has shape \[256, 128\]"),
        ({"attention.head_count_kv": 4}, r"attn_k.weight has shape \[32, 128\]"),
        ({"attention.head_count_kv": 3}, "8 attention heads cannot share 3"),
        ({"attention.value_length": 8}, "value_length is 8, which is not supported"),
        ({"attention.causal": False}, "causal is False"),
        ({"block_count": 1}, "no place for the tensor blk.1.attn_k.weight and 8 more"),
        ({"block_count": 3}, "blk.2.attn_norm.weight is missing"),
        ({"expert_count": 4, "expert_used_count": 5}, "expert_used_count should be a whole number from 1 to 4"),
        ({"rope.dimension_count": 18}, "from 1 to 16, but is 18"),
        ({"rope.dimension_count": 7}, "pairs"),
        ({"rope.scaling.type": "dynamic"}, "'dynamic', which is not supported.*'yarn'"),
        ({"attention.sliding_window_pattern": np.ones(3, bool)}, "a list of 2 values"),
        ({"attention.layer_norm_rms_epsilon": None}, "layer_norm_rms_epsilon is missing"),
    ],
)
def test_settings_that_contradict_the_file(settings, message):
    with pytest.raises(QcandleError, match=message):
        models.build(edited(tiny_model(), settings))


_KEYS = """vocab_size context_length block_count embedding_length feed_forward_length expert_count expert_used_count
rescale_every_n_layers wkv.head_size time_mix_extra_dim time_decay_extra_dim attention.decay_lora_rank
expert_feed_forward_length expert_weights_norm attn_logit_softcapping final_logit_softcapping attention.head_count
attention.head_count_kv attention.key_length attention.value_length attention.causal attention.scale
attention.layer_norm_epsilon attention.layer_norm_rms_epsilon attention.sliding_window attention.sliding_window_pattern
attention.rope_pattern rope.dimension_count rope.freq_base rope.freq_base_swa rope.scale_linear rope.scaling.type
rope.scaling.factor rope.scaling.attn_factor rope.scaling.original_context_length rope.scaling.yarn_beta_fast
rope.scaling.yarn_beta_slow rope.scaling.yarn_truncate rope.scaling.yarn_attn_factor rope.scaling.yarn_log_multiplier
nextn_predict_layers full_attention_interval attention.recurrent_layers ssm.conv_kernel ssm.state_size ssm.group_count
attention.shared_kv_layers attention.key_length_swa rope.dimension_count_swa attention.k_eq_v
embedding_length_per_layer_input attention.temperature_scale ssm.time_step_rank ssm.inner_size
embedding_scale residual_scale logit_scale rope.scaling.finetuned moe_latent_size
shortconv.l_cache leading_dense_block_count expert_gating_func expert_weights_scale
expert_group_count expert_group_used_count expert_shared_count expert_shared_feed_forward_length"""
_NUMBERS = [0, 1, 3, -1, 0.5, 1e-40, 1e38, math.nan, math.inf, np.uint32(2**32 - 1), np.uint64(2**63), 2**31 - 1]


@EVERY
def test_any_value_of_any_setting_is_refused_or_gives_finite_logits(architecture, monkeypatch):
    settings = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0}
    file = tiny_model(architecture, layers=1, width=16, hidden=8, vocabulary=8, window=2, settings=settings)
    refused, read, contains = 0, set(), ConfigReader.__contains__
    with monkeypatch.context() as patch:
        patch.setattr(ConfigReader, "__contains__", lambda reader, key: read.add(key) or contains(reader, key))
        models.build(file)
    for key in filter(read.__contains__, _KEYS.split()):
        for value in [*_NUMBERS, True, "8", ["a"], np.arange(2), np.zeros(0)]:
            broken = edited(file, {key: value})
            try:
                _, context = models.build(broken)
            except QcandleError:
                refused += 1
            else:
                assert np.isfinite(tiny.logits(broken, [1, 2, 3][:context])).all(), (key, value)
    assert refused > 100


@pytest.mark.parametrize("key", ["block_count", "expert_count", "attention.key_length", "embedding_length"])
@pytest.mark.parametrize("count", [4096, 2**31 - 1])
def test_a_huge_count_is_refused_without_a_large_allocation(key, count):
    file = edited(tiny_model("qwen3moe"), {key: count})
    tracemalloc.start()
    try:
        with pytest.raises(QcandleError):
            models.build(file)
        assert tracemalloc.get_traced_memory()[1] < 2e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("device", tiny.BACKENDS)
@pytest.mark.parametrize("declared", [10_000_000, 2**32 - 1, 2**40])
def test_a_huge_declared_context_runs(device, declared):
    file = tiny_model(context=declared)
    assert models.build(file)[1] == min(declared, 2**31 - 1)
    np.testing.assert_array_equal(tiny.logits(file, device=device), tiny.logits(tiny_model(), device=device))


def test_the_context_in_force(caplog):
    assert models.build(tiny_model(), 100)[1] == 100
    assert not caplog.text
    assert models.build(tiny_model(), 1000)[1] == 1000
    assert "exceeds the model's 512" in caplog.text
    assert models.build(tiny_model("gpt2"), 1000)[1] == 512
    assert "only 512 positions" in caplog.text
    for context in (0, -1, 2**31, 1.5, "8", True):
        with pytest.raises(QcandleError, match="context must be an integer"):
            models.build(tiny_model(), context)


@pytest.mark.parametrize("value", [0, -1, math.nan])
def test_rope_divisors_must_be_positive(value):
    with pytest.raises(QcandleError, match=r"rope_freqs\.weight should hold positive numbers"):
        models.build(edited(tiny_model(), tensors={"rope_freqs.weight": Tensor.from_floats(np.full(8, value))}))


def test_the_old_key_for_linear_scaling():
    old, new = (tiny.logits(tiny_model(settings={key: 4.0})) for key in ("rope.scale_linear", "rope.scaling.factor"))
    np.testing.assert_array_equal(old, new)
    assert relative_error(old, tiny.logits(tiny_model())) > 0.1


@pytest.mark.parametrize("device", tiny.BACKENDS)
def test_old_files_have_a_tensor_for_each_expert(device):
    file, tensors = tiny_model(experts=4), {}
    for name, stacked in file.tensors.items():
        if "_exps" in name:
            tensors[name] = None
            for expert, values in enumerate(stacked.dequantize()):
                tensors[name.replace("_exps", f".{expert}")] = Tensor.from_floats(values)
    old = edited(file, tensors=tensors)
    np.testing.assert_array_equal(tiny.logits(old, device=device), tiny.logits(file, device=device))
    with pytest.raises(QcandleError, match=r"blk\.1\.ffn_up\.2\.weight is missing"):
        models.build(edited(old, tensors={"blk.1.ffn_up.2.weight": None}))
    half = Tensor.from_bytes(formats.F16, (256, 128), np.zeros(256 * 256, np.uint8))
    with pytest.raises(QcandleError, match="not all of one type"):
        models.build(edited(old, tensors={"blk.1.ffn_up.2.weight": half}))


def test_old_qwen2moe_files_state_no_sizes_for_the_experts():
    sizes = {"expert_feed_forward_length": 128, "expert_shared_feed_forward_length": 256}
    file = tiny_model("qwen2moe", hidden=256, settings=sizes)
    np.testing.assert_array_equal(tiny.logits(edited(file, dict.fromkeys(sizes))), tiny.logits(file))


def test_extra_tensors_are_refused_unless_known():
    file = tiny_model("gemma3")
    assert models.build(edited(file, tensors={"v.blk.0.attn_q.weight": ones(2, 2), "mm.input.weight": ones(2)}))
    with pytest.raises(QcandleError, match=r"no place for the tensor blk\.0\.attn_sinks\.weight"):
        models.build(edited(file, tensors={"blk.0.attn_sinks.weight": ones(8)}))


def test_more_tokens_than_embedding_rows():
    file = tiny_model()
    file.metadata["tokenizer.ggml.tokens"] = ["a"] * 257
    with pytest.raises(QcandleError, match="257 tokens, but the embedding has only 256 rows"):
        models.build(file)


def test_a_tensor_type_that_cannot_run_is_named():
    file = tiny_model()
    integers = replace(file.tensors["blk.0.attn_q.weight"], format=formats.Format("I32", 26, 1, 4))
    with pytest.raises(QcandleError, match=r"blk\.0\.attn_q\.weight.*I32"):
        models.build(edited(file, tensors={"blk.0.attn_q.weight": integers}))


@pytest.mark.parametrize(
    ("metadata", "message"),
    [
        ({}, "not a model"),
        ({"general.architecture": "mamba"}, "'mamba', which is not supported.*llama, qwen2"),
        ({"general.architecture": 3}, "should be text"),
        ({"general.architecture": "llama", "general.type": "adapter"}, "LoRA adapter"),
    ],
)
def test_files_that_are_not_supported_models(metadata, message):
    with pytest.raises(QcandleError, match=message):
        models.build(replace(tiny_model(), metadata=metadata))


def test_tensor_shapes_of_llama_3_8b():
    sizes = {"vocab_size": 128256, "block_count": 32, "embedding_length": 4096, "feed_forward_length": 14336}
    shapes = models.tensor_shapes(
        edited(tiny_model(), sizes | {"attention.head_count": 32, "attention.head_count_kv": 8}).metadata
    )
    assert sum(map(math.prod, shapes.values())) == 8_030_261_248


def test_a_vocabulary_is_not_a_model():
    file = tiny.tiny_model()
    file.tensors.clear()
    with pytest.raises(QcandleError, match="no weights"):
        models.build(file)
