"""Quantizing to IQ1, IQ2 and IQ3. What they share with the other types is in test_quantizer.py."""

import gguf
import numpy as np
import pytest

from bench.quantizers import ggml_quantize
from qcandle.quant import codec, grids, packing
from qcandle.quant.formats import IQ1_M, IQ1_S, IQ2_S, IQ3_S, WRITABLE, GridFormat
from qcandle.quant.quantizer import fit, pack
from tests.quant.test_quantizer import NORMAL, real_weights, round_trip
from tests.support.oracles import llama_cpp_module, relative_error

each_grid = pytest.mark.parametrize("format", [f for f in WRITABLE.values() if isinstance(f, GridFormat)], ids=str)


@each_grid
def test_the_file_holds_what_the_search_chose(format):
    """Packing cannot store a vector that the grid lacks, or signs of odd parity."""
    fields = fit(NORMAL, format)
    stored = gguf.dequantize(pack(format, fields), gguf.GGMLQuantizationType(format.id))
    assert np.array_equal(stored, codec.dequantize(format.wide, packing.pack(format.wide, fields)))


@pytest.mark.parametrize("format", [IQ1_S, IQ1_M, IQ2_S, IQ3_S], ids=str)
def test_no_other_vector_of_the_grid_is_nearer(format):
    """The codes were chosen before `d` was refitted, so some `d` near the stored one must make them all the best."""
    values, weights = NORMAL[:1, :256], np.random.default_rng(1).lognormal(size=256).astype(np.float32)
    fields, grid, levels = fit(values, format, weights), grids.grid(format), np.array(format.wide.levels)
    x, w, codes = (array.reshape(-1, 1, grid.shape[1]) for array in (values, weights, fields.codes))
    steps = packing.steps_and_offsets(format.wide, fields)[0].repeat(format.group).reshape(x.shape)

    def excess(stretch):
        ours, others = (
            (w * np.square(x - stretch * steps * levels[each])).sum(-1) for each in (codes, grid | codes & 8)
        )
        return ours.sum() / others.min(1).sum()

    assert min(map(excess, np.linspace(0.96, 1.04, 33))) < 1.0001


@pytest.mark.parametrize("format", [WRITABLE[name] for name in ("IQ2_XXS", "IQ3_XXS", "IQ3_S")], ids=str)
def test_weighted_error_on_real_weights_is_below_ggmls(format):
    """ggml takes seconds to set up each of the larger grids, which bench/quantizers.py compares."""
    llama_cpp_module()
    values, importance = real_weights()[::8].copy(), np.random.default_rng(0).lognormal(size=256).astype(np.float32)
    peer = codec.dequantize(format, ggml_quantize(values, format, importance))
    results = round_trip(values, format, importance), peer
    ours, theirs = ((importance * np.square(result - values)).sum() for result in results)
    assert ours < 0.9 * theirs


@each_grid
def test_the_error_is_near_the_least_that_its_bits_allow(format):
    """No code of `bits` per value has less than 2 ** -bits on normally distributed values."""
    assert relative_error(round_trip(NORMAL, format), NORMAL) < 1.52 * 2**-format.bits_per_weight


@each_grid
def test_degenerate_blocks(format):
    values = np.zeros((6, 256), np.float32)
    values[1], values[2], values[3], values[4, 77], values[5, ::2] = 1e-30, 3.0, -3.0, 1000, 1e-42
    result = round_trip(values, format)
    assert np.abs(result[[0, 1, 5]]).max() < 1e-20
    assert all(relative_error(result[row], values[row]) < 1.52 * 2**-format.bits_per_weight for row in (2, 3))
    assert result[4].argmax() == 77 and relative_error(result[4], values[4]) < 0.8  # no grid has a zero
