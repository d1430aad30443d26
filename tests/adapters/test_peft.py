"""Logits are PEFT's, whether an adapter is applied, merged or converted."""

import numpy as np
import pytest

from qcandle import models
from qcandle.api import lora
from qcandle.converter.checkpoint import from_checkpoint
from qcandle.converter.encode import encode
from qcandle.converter.writer import write_gguf
from qcandle.kernels.cpu import CpuBackend
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import F16, Q4_0, Q8_0
from qcandle.quant.tensor import Tensor
from qcandle.runtime.devices import create_engine
from qcandle.runtime.engine import Feed
from qcandle.runtime.sequence import Sequence
from tests.support import tiny
from tests.support.adapters import peft_model, saved_adapter
from tests.support.oracles import relative_error
from tests.support.variants import VARIANTS

LIMIT = 5e-3  # the KV cache is F16
FAMILIES = {variant.model_type: variant for variant in reversed(VARIANTS.values()) if not variant.save}
"""One variant of each model type that `tiny_transformer` builds. For others it would build the full-size default."""
FAMILIES |= {"gemma4_text": VARIANTS["gemma4-experts"], "gpt_oss": VARIANTS["gpt-oss"]}


def applied(file, adapters, running=True):
    return lora.with_adapters(file, lora.open_adapters(adapters), False, running)


def merged(file, adapters):
    tensors = applied(file, adapters, running=False).tensors
    plain = {name: Tensor.from_floats(tensor.dequantize()) for name, tensor in tensors.items()}
    return ModelFile(file.name, applied(file, adapters).metadata, plain)


def quantized(file, format):
    tensors = {name: encode(name, t, format) if len(t.shape) > 1 else t for name, t in file.tensors.items()}
    return ModelFile(file.name, file.metadata, tensors)


def base(tmp_path, model_type="llama", **config):
    model = tiny.tiny_checkpoint(tmp_path / "base", model_type, **config)
    return model, from_checkpoint(tmp_path / "base")


def check(file, adapters, expected):
    assert relative_error(tiny.logits(applied(file, adapters)), expected) < LIMIT
    assert relative_error(tiny.logits(merged(file, adapters)), expected) < LIMIT


@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_family_with_an_adapter_on_all_its_linear_layers(tmp_path, model_type):
    # Out of training, transformers halves some of RWKV-4's matrices against overflow, but not an adapter's.
    config = FAMILIES[model_type].config | ({"rescale_every": 0} if model_type == "rwkv" else {})
    model, file = base(tmp_path, model_type, **config)
    stacked = [name for name, values in model.named_parameters() if ".experts." in name and values.ndim == 3]
    # PEFT's "all-linear" leaves out the experts of gpt-oss, and is refused for Mamba-2.
    targets = {"gpt_oss": {"target_parameters": stacked}, "mamba2": {"target_modules": ["in_proj"]}}
    expected = saved_adapter(tmp_path / "lora", model, **targets.get(model_type, {}))
    assert relative_error(tiny.logits(file), expected) > 20 * LIMIT
    check(file, tmp_path / "lora", expected)


CASES = {
    "rsLoRA": {"use_rslora": True},
    "patterns": {
        "rank_pattern": {"k_proj": 7, "1.mlp.up_proj": 40},
        "alpha_pattern": {"v_proj": 20, r"0\..*wn_proj": 1},
    },
    "some layers": {"target_modules": ["k_proj", "up_proj"], "layers_to_transform": [0]},
    "embedding": {"target_modules": ["embed_tokens"]},
    "output": {"target_modules": ["lm_head"]},
    "both": {"target_modules": ["embed_tokens", "lm_head"]},
    "saved embedding": {"modules_to_save": ["embed_tokens"]},
    "saved embedding and output": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "saved and kept tied": {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    "saved norms and matrices": {"target_modules": ["v_proj"], "modules_to_save": ["input_layernorm", "q_proj"]},
    "trained biases": {"bias": "all"},
}


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("case", CASES)
def test_peft_s_options(tmp_path, case, tied):
    model, file = base(tmp_path, tie_word_embeddings=tied, attention_bias=True)
    expected = saved_adapter(tmp_path / "lora", model, **CASES[case])
    assert relative_error(tiny.logits(file), expected) > 4 * LIMIT
    check(file, tmp_path / "lora", expected)


def test_gemma_scales_an_adapted_embedding_and_offsets_a_saved_norm(tmp_path):
    model, file = base(tmp_path, "gemma2")
    config = {"target_modules": ["embed_tokens"], "modules_to_save": ["post_feedforward_layernorm"]}
    check(file, tmp_path / "lora", saved_adapter(tmp_path / "lora", model, **config))


@pytest.mark.parametrize("tied", [False, True])
@pytest.mark.parametrize("targets", [["q_proj"], ["embed_tokens", "lm_head"]])
def test_embeddings_that_were_resized_for_new_tokens(tmp_path, tied, targets):
    model, file = base(tmp_path, tie_word_embeddings=tied)
    model.resize_token_embeddings(259, mean_resizing=False)
    tokens, save = [*tiny.TOKENS, 258, 257], {"save_embedding_layers": True}
    expected = saved_adapter(tmp_path / "lora", model, tokens=tokens, save=save, target_modules=targets)
    assert relative_error(tiny.logits(applied(file, tmp_path / "lora"), tokens), expected) < LIMIT


def test_several_adapters_with_scales(tmp_path):
    import peft

    model, file = base(tmp_path)
    saved_adapter(tmp_path / "one", tiny.tiny_transformer())
    saved_adapter(tmp_path / "two", tiny.tiny_transformer(), seed=2, r=9, target_modules=["q_proj", "down_proj"])
    both = peft.PeftModel.from_pretrained(model, tmp_path / "one", "one")
    both.load_adapter(tmp_path / "two", "two")
    both.base_model.set_adapter(["one", "two"])
    for layer in both.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.set_scale("one", 0.5)
            layer.set_scale("two", -2)
    check(file, [f"{tmp_path / 'one'}:0.5", (tmp_path / "two", -2)], tiny.transformers_logits(both.eval()))
    assert relative_error(tiny.logits(applied(file, (tmp_path / "one", 0))), tiny.logits(file)) < 1e-6


def test_an_untrained_adapter_changes_nothing(tmp_path):
    model, file = base(tmp_path)
    adapted = peft_model(model)
    for name, parameter in adapted.named_parameters():
        parameter.data *= "lora_B" not in name
    adapted.save_pretrained(tmp_path / "lora")
    file = quantized(file, Q8_0)
    assert np.array_equal(tiny.logits(applied(file, tmp_path / "lora")), tiny.logits(file))


def test_a_file_with_fused_matrices(tmp_path):
    model, file = base(tmp_path)
    for layer in range(2):
        parts = [file.tensors.pop(f"blk.{layer}.attn_{part}.weight").dequantize() for part in "qkv"]
        file.tensors[f"blk.{layer}.attn_qkv.weight"] = Tensor.from_floats(np.vstack(parts))
    check(file, tmp_path / "lora", saved_adapter(tmp_path / "lora", model))


@pytest.mark.parametrize("device", tiny.BACKENDS)
@pytest.mark.parametrize("format", [F16, Q4_0], ids=str)
def test_a_quantized_base_is_kept_and_gives_the_logits_of_the_exact_sum(tmp_path, format, device):
    model, file = base(tmp_path, tie_word_embeddings=True)
    saved_adapter(
        tmp_path / "lora", model, target_modules=r".*_proj|.*embed_tokens", save={"save_embedding_layers": False}
    )
    file = quantized(file, format)
    running = applied(file, tmp_path / "lora")
    held = set(models.build(running)[0].matrices)
    assert {tensor for tensor in file.tensors.values() if tensor.format is format} <= held
    error = relative_error(tiny.logits(running, device=device), tiny.logits(merged(file, tmp_path / "lora")))
    assert error < (LIMIT if format is F16 else 2 * relative_error(tiny.logits(file, device="cpu"), tiny.logits(file)))


def test_the_steps_that_an_adapter_adds_and_its_bits_for_any_split(tmp_path):
    model, file = base(tmp_path)
    saved_adapter(tmp_path / "lora", model, r=16)
    files = quantized(file, Q8_0), applied(quantized(file, Q8_0), tmp_path / "lora")
    plain, adapted = (CpuBackend(models.build(each)[0])._plan.steps for each in files)
    assert sum(step.waits for step in adapted) - sum(step.waits for step in plain) == 2 * 8  # 4 ops in each of 2 layers
    engine, sequence = create_engine(*models.build(files[1]), device="cpu", threads=2), Sequence()
    stepped = [engine.step([Feed(sequence, [token])])[0][-1] for token in tiny.TOKENS[:20]]
    assert np.array_equal(stepped, tiny.logits(files[1], tiny.TOKENS[:20], "cpu"))


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "qwen3_5_text"])
def test_a_converted_adapter(tmp_path, model_type):
    model, file = base(tmp_path, model_type, **FAMILIES[model_type].config)
    expected = saved_adapter(tmp_path / "lora", model, use_rslora=True, rank_pattern={"up_proj": 3, "c_fc": 3})
    converted = lora.as_gguf(lora.open_adapters(tmp_path / "lora")[0][0], tmp_path / "base")
    write_gguf(tmp_path / "lora.gguf", converted.metadata, converted.tensors)
    check(file, tmp_path / "lora.gguf", expected)
