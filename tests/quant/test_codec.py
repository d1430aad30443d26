import os
import subprocess
import sys

import gguf
import numpy as np
import pytest

from qcandle.base.errors import QcandleError
from qcandle.quant import codec, formats, grids, packing
from qcandle.quant.formats import FORMATS, BlockFormat, CompactFormat, GridFormat
from qcandle.quant.tensor import Tensor
from tests.support.blocks import random_tensor
from tests.support.oracles import llama_cpp_folder


@pytest.mark.parametrize("format", [f for f in FORMATS.values() if f.name not in ("Q1_0", "Q2_0")], ids=str)
def test_dequantizing_is_bit_identical_to_the_gguf_package(format):
    kind = gguf.GGMLQuantizationType[format.name]
    assert (format.id, format.block, format.size) == (kind, *gguf.GGML_QUANT_SIZES[kind])
    data = np.random.default_rng(0).integers(0, 256, (600, format.row_bytes(512)), np.uint8)
    with np.errstate(all="ignore"):
        expected = gguf.dequantize(data, kind)
    actual, number = codec.dequantize(format, data), ~np.isnan(expected)
    assert number.mean() > 0.9 and np.isnan(actual[~number]).all()
    assert np.array_equal(actual.view(np.uint32)[number], expected.view(np.uint32)[number])


def test_one_bit_blocks_are_signs():
    """The gguf package knows Q1_0's size but cannot dequantize it."""
    block = np.array([[0x00, 0x40, 0b101] + [0] * 14 + [0x80]], np.uint8)
    assert codec.dequantize(formats.Q1_0, block)[0].tolist() == [2, -2, 2] + [-2] * 124 + [2]


@pytest.mark.parametrize("format", [formats.Q2_0, formats.NVFP4], ids=str)
def test_dequantizing_is_bit_identical_to_llama_cpps_own_package(tmp_path, format):
    data = np.random.default_rng(0).integers(0, 256, (600, format.row_bytes(512)), np.uint8)
    np.save(tmp_path / "data.npy", data)
    script = f"from numpy import load, save; import gguf; save('out', gguf.dequantize(load('data.npy'), {format.id}))"
    environment = os.environ | {"PYTHONPATH": str(llama_cpp_folder() / "gguf-py")}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=environment, check=True)
    np.testing.assert_array_equal(codec.dequantize(format, data), np.load(tmp_path / "out.npy"))


@pytest.mark.parametrize("format", [f for f in FORMATS.values() if isinstance(f, BlockFormat)], ids=str)
def test_packing_undoes_unpacking(format):
    data = random_tensor(format, (50, format.block)).read(0, 50)
    assert np.array_equal(packing.pack(format, packing.unpack(format, data)), data)


@pytest.mark.parametrize("format", [f for f in FORMATS.values() if isinstance(f, GridFormat)], ids=str)
def test_packing_undoes_widening(format):
    data = random_tensor(format, (600, format.block)).read(0, 600)
    assert np.array_equal(grids.pack(format, packing.unpack(format.wide, grids.widen(format, data))), data)


def test_widened_types_stay_small():
    assert max(f.wide.bits_per_weight for f in FORMATS.values() if isinstance(f, CompactFormat)) <= 4.75


def test_other_types_are_refused_by_name():
    assert formats.by_id(999) is None
    with pytest.raises(QcandleError, match="Q8_K"):
        formats.running_form(formats.by_id(gguf.GGMLQuantizationType.Q8_K))


def test_type_names_are_forgiving():
    assert formats.writable("q4k") is formats.writable("Q4_K") is formats.Q4_K
    with pytest.raises(QcandleError, match=r"TQ1_0.*Q8_0"):
        formats.writable("TQ1_0")


def test_slices_and_stacks_read_the_right_rows():
    values = np.arange(3 * 5 * 4, dtype=np.float32).reshape(3, 5, 4)
    stacked = Tensor.stack([Tensor.from_floats(part) for part in values])
    assert np.array_equal(stacked.dequantize(), values)
    assert np.array_equal(stacked.slice(3, 12).floats(1, 8), values.reshape(15, 4)[4:11])
