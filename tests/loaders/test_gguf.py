import random
import struct
import sys
from pathlib import Path

import gguf
import numpy as np
import pytest

import qcandle
from qcandle import QcandleError, models
from qcandle.loaders import open_file
from qcandle.loaders.gguf import read_gguf
from qcandle.quant.tensor import Tensor
from tests.support import files
from tests.support.files import raw_gguf

VECTOR = ("v", (8,), 0, bytes(32))


@pytest.fixture
def read(tmp_path):
    def read(data):
        (tmp_path / "m.gguf").write_bytes(data)
        return open_file(tmp_path / "m.gguf")

    return read


def test_every_value_type_survives_reading_and_writing(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    for kind in gguf.GGUFValueType:
        if kind != gguf.GGUFValueType.ARRAY:
            value = {"STRING": "é\0", "BOOL": True}.get(kind.name, -3 if kind.name[0] in "IF" else 3)
            writer.add_key_value(kind.name, value, kind)
            writer.add_key_value(f"{kind.name}.array", [value] * 3, gguf.GGUFValueType.ARRAY, kind)
    writer.add_array("nested", [[1, 2], [3]])
    values = np.arange(3 * 2 * 5, dtype=np.float16).reshape(3, 2, 5)
    writer.add_tensor("t", values)
    for step in (writer.write_header_to_file, writer.write_kv_data_to_file, writer.write_tensors_to_file, writer.close):
        step()
    file = read_gguf(tmp_path / "theirs.gguf")
    assert [file.metadata[key] for key in ("UINT32", "INT64", "FLOAT32", "STRING")] == [3, -3, -3.0, "é\0"]
    np.testing.assert_array_equal(file.tensors["t"].dequantize(), values)
    assert files.saved(tmp_path / "ours.gguf", file).read_bytes() == (tmp_path / "theirs.gguf").read_bytes()


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("alignment", [8, 32, 4096])
def test_versions_and_alignments(read, tmp_path, version, alignment):
    model = files.small_model(format="Q4_0")
    file = read(
        raw_gguf(model.metadata | {"general.alignment": alignment}, files.raw_tensors(model), version, alignment)
    )
    assert file.metadata["tokenizer.ggml.tokens"] == files.PIECES
    assert files.contents(file) == files.contents(model)
    assert files.contents(read_gguf(files.saved(tmp_path / "again.gguf", file))) == files.contents(model)


@pytest.mark.parametrize("odd_share", [0, 0.01, 0.5])
def test_strings_that_look_like_lengths(read, odd_share):
    rng = random.Random(0)
    odd = ["", "\0", "\0" * 7, "a\1" + "\0" * 7 + "b", "x" * 255, "x" * 256, "x" * 257, "\udcc3", "\udca9", "x" * 40000]
    strings = [rng.choice(odd if rng.random() < odd_share else ["a", "▁word", "\1"]) for _ in range(3000)]
    assert read(raw_gguf({"a": strings, "b": strings[:5], "c": []})).metadata == {
        "a": strings,
        "b": strings[:5],
        "c": [],
    }


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"PK\x03\x04" + bytes(60), "pickled"),
        (struct.pack("<Q", 2) + b"{}", "one safetensors file"),
        (b"just some text, long enough for a header", "not a model file"),
        (b"GGUF" + struct.pack(">IQQ", 3, 0, 0), "big-endian"),
        (b"GGUF" + struct.pack("<IQQ", 9, 0, 0), "version 9"),
        (b"GGUF" + struct.pack("<IQQ", 3, 0, 1 << 60), "number of keys"),
        (b"GGUF" + struct.pack("<IQQ", 3, 1 << 60, 0), "number of tensors"),
        (raw_gguf({}, [VECTOR])[:-1], "cut off.* has 95 bytes.* needs 96"),
        (raw_gguf({"general.alignment": 0}), "general.alignment is 0"),
        (raw_gguf({"k": (8, struct.pack("<Q", 1 << 40))}), "length of key 'k'"),
        (raw_gguf({"k": (9, struct.pack("<IQ", 6, 1 << 62))}), "cut off"),
        (raw_gguf({"k": (9, struct.pack("<IQ", 8, 1 << 23))}), "cut off"),
        (raw_gguf({"k": (9, struct.pack("<IQ", 9, 1) * 2000)}), "nesting"),
        (raw_gguf({"k": (99, b"")}), "value type 99"),
        (raw_gguf({"k1": 1, "k2": 1}).replace(b"k2", b"k1"), "appears twice"),
        (raw_gguf({}, [VECTOR, VECTOR]), "appears twice"),
        (raw_gguf({}, [("a", (16,), 0, bytes(32)), VECTOR]), "overlap"),
        (raw_gguf({}, [("a", (1 << 63, 1 << 63), 0, b"")]), "cut off"),
        (raw_gguf({}, [("a", (1 << 63, 0), 0, b"")]), "shape"),
        (raw_gguf({}, [("a", (2, 33), 8, bytes(99))]), "Q8_0 cannot have"),
        (raw_gguf({}, [("a", (1,) * 5, 0, bytes(4))]), "rank"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named(read, data, message):
    with pytest.raises(QcandleError, match=message):
        read(data)


@pytest.mark.parametrize(("id", "name"), [(31, "Q4_0_4_4"), (15, "Q8_K"), (200, "#200")])
def test_unknown_types_are_listed_but_neither_run_nor_quantized(read, tmp_path, id, name):
    model = files.small_model(hidden=256)
    tensors = [(n, shape, id if "ffn_down" in n else kind, data) for n, shape, kind, data in files.raw_tensors(model)]
    file = read(raw_gguf(model.metadata, tensors))
    assert file.tensors["blk.0.ffn_down.weight"].format.name == name
    for action in (lambda: models.build(file), lambda: qcandle.convert(file.name, tmp_path / "out.gguf")):
        with pytest.raises(QcandleError, match=name):
            action()


def test_split_files(tmp_path):
    model = files.small_model()
    qcandle.convert(files.saved(tmp_path / "whole.gguf", model), tmp_path / "m.gguf", "F32", split_size=200_000)
    parts = sorted(tmp_path.glob("m-*"))
    assert [part.name for part in parts] == [f"m-0000{number}-of-00003.gguf" for number in (1, 2, 3)]
    for part in parts:
        assert files.contents(read_gguf(part)) == files.contents(model)
        assert read_gguf(part).metadata["llama.block_count"] == 2
    with pytest.raises(QcandleError, match="one of 3 parts"):
        read_gguf(parts[1].rename(tmp_path / "renamed.gguf"))
    with pytest.raises(QcandleError, match=r"lacks its part .*m-00002-of-00003\.gguf"):
        read_gguf(parts[2])
    parts[1].write_bytes(parts[2].read_bytes())
    with pytest.raises(QcandleError, match="is not part 2"):
        read_gguf(parts[0])


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_released_rows_leave_memory_and_can_be_read_again(tmp_path):
    def resident():
        return int(Path("/proc/self/smaps").read_text().partition("big.gguf")[2].partition("Rss:")[2].split()[0]) << 10

    model = files.ModelFile("big", {}, {"t": Tensor.from_floats(np.ones((2048, 2048)))})
    tensor = read_gguf(files.saved(tmp_path / "big.gguf", model)).tensors["t"]
    assert tensor.dequantize().all() and resident() >= tensor.nbytes
    for start, stop in tensor.slabs(1 << 16):
        assert tensor.floats(start, stop).all()
        tensor.release(start, stop)
    assert resident() < tensor.nbytes / 8
