import functools
from pathlib import Path

import gguf
import numpy as np
import pytest
from huggingface_hub import hf_hub_download

import qcandle
from bench.quantizers import ggml_quantize
from qcandle import QcandleError
from qcandle.loaders.safetensors import read_safetensors
from qcandle.quant import codec
from qcandle.quant.formats import BF16, F16, IQ1_M, IQ2_XXS, IQ3_S, Q4_K, WRITABLE, BlockFormat, QuantizedFormat
from qcandle.quant.quantizer import quantize_rows
from tests.support.oracles import SMOL, llama_cpp_module, relative_error

# Relative error on normally distributed values.
BUDGETS = {
    "Q2_K": 0.28, "Q3_K": 0.15, "Q4_0": 0.084, "Q4_1": 0.073, "Q4_K": 0.072, "IQ4_NL": 0.076, "IQ4_XS": 0.077,
    "MXFP4": 0.115, "Q5_0": 0.042, "Q5_1": 0.035, "Q5_K": 0.036, "Q6_K": 0.0175, "Q8_0": 0.0053,
    "IQ1_M": 0.42, "IQ2_XXS": 0.34, "IQ3_S": 0.137,
}  # fmt: skip
QUANTIZED = [format for format in WRITABLE.values() if isinstance(format, QuantizedFormat)]
SCALAR = [format for format in QUANTIZED if isinstance(format, BlockFormat)]
each_format, each_scalar_format = (pytest.mark.parametrize("format", some, ids=str) for some in (QUANTIZED, SCALAR))
NORMAL = np.random.default_rng(0).standard_normal((67, 512), np.float32)


def round_trip(values, format, importance=None):
    """Read back by the gguf package, not by us."""
    return gguf.dequantize(quantize_rows(values, format, importance), gguf.GGMLQuantizationType(format.id))


@functools.cache
def real_weights():
    tensors = read_safetensors(Path(hf_hub_download(SMOL, "model.safetensors")).parent)
    return np.concatenate([t.floats(0, 4).reshape(-1, 256) for t in tensors.values() if t.rows > 1])


@pytest.mark.parametrize("format", [*SCALAR, IQ1_M, IQ2_XXS, IQ3_S], ids=str)  # a grid for each kind of signs
def test_error_is_within_its_budget(format, instruction_set):
    assert relative_error(round_trip(NORMAL, format), NORMAL) < BUDGETS[format.name]


@each_scalar_format
def test_error_on_real_weights_is_no_higher_than_ggmls(format):
    llama_cpp_module()
    values = real_weights()
    assert relative_error(round_trip(values, format), values) <= relative_error(
        codec.dequantize(format, ggml_quantize(values, format)), values
    )


@each_format
def test_a_row_does_not_depend_on_its_neighbours(format):
    assert np.array_equal(quantize_rows(NORMAL, format)[13:16], quantize_rows(NORMAL[13:16], format))


@each_format
def test_important_columns_get_less_error(format):
    importance = np.where(np.arange(512) % 8, 1, 100).astype(np.float32)
    plain, weighted = (
        relative_error(round_trip(NORMAL, format, w)[:, ::8], NORMAL[:, ::8]) for w in (None, importance)
    )
    assert weighted < plain


@each_scalar_format
def test_degenerate_blocks(format):
    values = np.zeros((6, 256), np.float32)
    values[1], values[2], values[3], values[4, 77], values[5, ::2] = 1e-30, 3.0, -3.0, 1000, 1e-42
    result = round_trip(values, format)
    assert np.abs(result[[0, 1, 5]]).max() < 1e-20
    assert all(relative_error(result[row], values[row]) < 0.05 for row in (2, 3, 4))


@pytest.mark.parametrize("format", WRITABLE.values(), ids=str)
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_refused(format, bad):
    with pytest.raises(QcandleError, match="NaN or infinity"):
        quantize_rows(np.where(NORMAL[5, 5] == NORMAL, bad, NORMAL), format)


@pytest.mark.parametrize(("format", "scale"), [(F16, 1e5), (Q4_K, 1e9), (Q4_K, 1e30), (IQ3_S, 1e9)])
def test_values_that_overflow_are_refused(format, scale):
    with pytest.raises(QcandleError, match=f"{format.name} cannot hold"):
        quantize_rows(NORMAL * np.float32(scale), format)


def test_bf16_rounds_as_the_gguf_package_does():
    assert np.array_equal(quantize_rows(NORMAL, BF16), gguf.quantize(NORMAL, gguf.GGMLQuantizationType.BF16))


def test_the_public_function():
    weights = qcandle.quantize(NORMAL.astype(float), "q4k")
    assert weights.shape == NORMAL.shape
    assert np.array_equal(weights.dequantize(), gguf.dequantize(weights.data, gguf.GGMLQuantizationType.Q4_K))
    for shape in ((512,), (0, 512), (3, 100, 512)):
        x = np.random.default_rng(1).standard_normal(shape)
        expected, actual = x @ weights.dequantize().T, weights.matmul(x)
        assert actual.shape == expected.shape and np.linalg.norm(actual - expected) <= 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: qcandle.quantize(NORMAL[:, :100], "Q4_K"), "multiple of 256"),
        (lambda: qcandle.quantize([], "Q8_0"), "at least one row"),
        (lambda: qcandle.quantize(["a"], "Q8_0"), "real numbers"),
        (lambda: qcandle.quantize(NORMAL, "Q9"), "Q9"),
        (lambda: qcandle.quantize(NORMAL, "Q8_0").matmul(NORMAL.T), "Cannot multiply"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(QcandleError, match=message):
        call()
