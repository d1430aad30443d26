import struct

import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.loaders import open_file
from qcandle.quant.formats import Format
from qcandle.quant.tensor import Tensor
from qcandle.text.tokenizer import Tokenizer
from tests.support import files, tiny

LAYOUTS = [("ggml", 0), ("ggmf", 1), ("ggjt", 1), ("ggjt", 2), ("ggjt", 3)]


@pytest.fixture
def stored(tmp_path):
    def store(data):
        (tmp_path / "old.ggmlv3.q4_0.bin").write_bytes(data)
        return tmp_path / "old.ggmlv3.q4_0.bin"

    return store


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("format", ["F32", "F16", "Q4_0", "Q4_1", "Q5_0", "Q5_1", "Q8_0"])
def test_every_layout_gives_todays_blocks(stored, layout, format):
    model = files.small_model(format=format)
    assert files.contents(open_file(stored(files.ggml_file(model, *layout)))) == files.contents(model)


@pytest.mark.parametrize(("layout", "format"), [(("ggmf", 1), "Q4_1"), (("ggjt", 3), "Q4_K")])
def test_runs_and_converts_to_the_same_logits(stored, tmp_path, layout, format):
    model = files.small_model(format=format, width=256, hidden=512)
    path = stored(files.ggml_file(model, *layout))
    converted = qcandle.convert(path, tmp_path, "copy", norm_eps=1e-5, context=4096)
    assert converted.name == "old.ggmlv3-COPY.gguf"
    assert open_file(converted).metadata["llama.context_length"] == 4096
    for file in (open_file(path, norm_eps=1e-5), open_file(converted)):
        np.testing.assert_array_equal(tiny.logits(file), tiny.logits(model))


def test_vocabulary_and_settings(stored, caplog):
    path = stored(files.ggml_file(files.small_model()))
    metadata = open_file(path, rope_base=1e6).metadata
    assert "--norm-eps" in caplog.text
    assert (metadata["llama.attention.head_count_kv"], metadata["llama.rope.freq_base"]) == (2, 1e6)
    for key, value in files.VOCABULARY.items():
        np.testing.assert_array_equal(metadata[key], value)
    assert Tokenizer(metadata).encode("ab é\n") == [1, 263, 259, 264, 13]
    with pytest.raises(QcandleError, match=r"--norm-eps must be .* not nan"):
        open_file(path, norm_eps=float("nan"))


def _with_embedding(format, shape, data):
    model = files.small_model()
    model.tensors["token_embd.weight"] = Tensor.from_bytes(format, shape, data)
    return files.ggml_file(model, "ggjt", 1)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda good: good[:4] + struct.pack("<I", 4) + good[8:], "GGJT v4"),
        (lambda good: good[:-100], "cut off"),
        (lambda good: good.replace(b"attention.wq", b"attention.xx"), "other than Llama"),
        (lambda good: b"lmgg" + struct.pack("<7I", 50400, 2048, 4096, 0, 28, 64, 1), "other than Llama"),
        (lambda good: _with_embedding(Format("Q4_2", 4, 16, 10), (265, 64), np.zeros(10600, np.uint8)), "type Q4_2"),
        (lambda good: _with_embedding(Format("F16", 1, 1, 2), (265, 32), np.zeros(16960, np.uint8)), "multi-part"),
    ],
)
def test_what_cannot_be_read_is_named(stored, make, message):
    with pytest.raises(QcandleError, match=message):
        open_file(stored(make(files.ggml_file(files.small_model()))))


def test_scales_that_float16_cannot_hold_are_refused(stored):
    data = files.ggml_file(files.small_model(format="Q4_0"), "ggjt", 2)
    file = open_file(stored(data[:-20] + struct.pack("<f", 1e9) + data[-16:]))
    with pytest.raises(QcandleError, match=r"scales of tensor .* out of range"):
        files.contents(file)
