import numpy as np
import pytest

from qcandle.calibration import balance, workers
from qcandle.calibration.samples import of_tokens
from qcandle.converter.encode import encode
from qcandle.loaders.model_file import ModelFile
from qcandle.quant.formats import Q6_K
from qcandle.quant.tensor import Tensor
from tests.support import oracles, tiny


def matrices(file):
    return {name for name, tensor in file.tensors.items() if len(tensor.shape) > 1}


def rescaled(file, names=None):
    with workers.start(2) as pool:
        return balance.scales(file, names or matrices(file), of_tokens([tiny.TOKENS[::-1]]), pool).rescaled(file)


def changed(file, tensors):
    return ModelFile(file.name, file.metadata, file.tensors | tensors)


@pytest.mark.parametrize("architecture", tiny.DECODERS)
def test_the_model_computes_what_it_did(architecture):
    file = tiny.tiny_model(architecture)
    tensors = rescaled(file)
    assert oracles.relative_error(tiny.logits(changed(file, tensors)), tiny.logits(file)) < 2e-3
    assert not {"token_embd.weight", "output_norm.weight", "output.weight"} & tensors.keys()
    if not architecture.startswith(("falcon", "rwkv", "nemotron_h_moe")):  # whose norms feed several ops
        name = "blk.1.attn_norm.weight"
        assert oracles.relative_error(tensors[name].dequantize(), file.tensors[name].dequantize()) > 0.03


def test_a_matrix_that_keeps_its_type_keeps_its_values_and_its_norm():
    file = tiny.tiny_model(layers=1)
    kept = {"blk.0.attn_k.weight", "blk.0.ffn_up.weight"}
    assert not rescaled(file, matrices(file) - kept)


@pytest.mark.parametrize("name", ["attn_norm", "attn_v", "ffn_up", "ffn_down"])
def test_a_tensor_of_zeros_is_survived(name):
    file, name = tiny.tiny_model(layers=1), f"blk.0.{name}.weight"
    file.tensors[name] = Tensor.from_floats(np.zeros(file.tensors[name].shape))
    assert oracles.relative_error(tiny.logits(changed(file, rescaled(file))), tiny.logits(file)) < 2e-3


def test_a_huge_channel_costs_less_in_an_engine_that_rounds_inputs():
    file = tiny.tiny_model(layers=1, width=256)
    for name, place, factor in (("ffn_up", np.s_[7], 300), ("ffn_down", np.s_[:, 7], 1 / 300)):
        values = file.tensors[f"blk.0.{name}.weight"].dequantize()
        values[place] *= factor
        file.tensors[f"blk.0.{name}.weight"] = Tensor.from_floats(values)

    def divergence(model, name="blk.0.ffn_down.weight"):
        logits = tiny.logits(changed(model, {name: encode(name, model.tensors[name], Q6_K)}), device="cpu")
        return oracles.mean_divergence(tiny.logits(file), logits)

    assert divergence(changed(file, rescaled(file))) < 0.1 * divergence(file)
