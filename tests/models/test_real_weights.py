"""Small models from the Hub, against transformers in float32. `pytest -s` prints the divergences."""

from pathlib import Path

import gguf
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

import qcandle
from qcandle.loaders.gguf import read_gguf
from tests.support import tiny
from tests.support.oracles import SMOL, llama_cpp_logits, llama_cpp_module, mean_divergence

GPT2 = "openai-community/gpt2"
GRANITE = "ibm-granite/granite-4.0-350m"


def prose(repository):
    text = Path(__file__).with_name("prose.txt").read_text()
    tokens = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json")).encode(text).ids
    assert len(tokens) >= 384
    return tokens[:384]


def in_float32(repository):
    return transformers.AutoModelForCausalLM.from_pretrained(repository, dtype=torch.float32)


@pytest.mark.parametrize(("repository", "quant"), [(SMOL, "BF16"), (GPT2, "F16"), (GRANITE, "BF16")])
def test_divergence_from_transformers(tmp_path, repository, quant):
    file = read_gguf(qcandle.convert(repository, tmp_path / "model.gguf", quant=quant))
    tokens = prose(repository)
    expected = tiny.transformers_logits(in_float32(repository), tokens)
    for device in tiny.NATIVE:
        divergence = mean_divergence(expected, tiny.logits(file, tokens, device))
        print(f"{repository} {quant} on {device}: {divergence:.2g}")
        assert divergence <= 1e-3


def test_gpt2_writes_sensible_text_in_q8_0(tmp_path):
    with qcandle.load(qcandle.convert(GPT2, tmp_path / "gpt2.gguf", quant="Q8_0")) as model:
        days = model.generate("Monday, Tuesday, Wednesday,", temperature=0, max_tokens=4).text
        place = model.generate("The Eiffel Tower is in the French capital,", temperature=0, max_tokens=1).text
    assert (days, place) == (" Thursday, Friday,", " Paris")


def dequantized(path):
    """SmolLM2 in transformers, with the file's weights as the gguf package reads them."""
    model = in_float32(SMOL)
    stored = {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, model.config.num_hidden_layers)
    for name, parameter in model.named_parameters():
        tensor = stored.pop(names.get_name(name, [".weight"]))
        values = torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
        if "q_proj" in name or "k_proj" in name:
            values = values.unflatten(0, (-1, model.config.head_dim // 2, 2)).transpose(1, 2).flatten(0, 2)
        parameter.data = values
    assert not stored
    return model


def test_q4_k_m_strays_from_its_own_weights_no_more_than_in_llama_cpp(tmp_path):
    llama_cpp_module()
    path, tokens = qcandle.convert(SMOL, tmp_path / "smol.gguf", quant="Q4_K_M"), prose(SMOL)
    expected = tiny.transformers_logits(dequantized(path), tokens)
    theirs = mean_divergence(expected, llama_cpp_logits(path, tokens))
    assert theirs < 0.01  # so the reference does hold the same weights
    for device in tiny.NATIVE:
        ours = mean_divergence(expected, tiny.logits(read_gguf(path), tokens, device))
        print(f"{SMOL} Q4_K_M on {device}: {ours:.2g}, llama.cpp: {theirs:.2g}")
        assert ours <= 1.25 * theirs
