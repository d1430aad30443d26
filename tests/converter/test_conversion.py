import os

import gguf
import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.api.conversion import Conversion
from qcandle.converter import mixes
from qcandle.converter.encode import encode
from qcandle.loaders.gguf import read_gguf
from qcandle.quant.formats import Q4_0
from qcandle.quant.quantizer import quantize_rows
from qcandle.quant.tensor import Tensor
from tests.support import files, tiny
from tests.support.oracles import llama_cpp_logits, relative_error

UP = "model.layers.1.mlp.up_proj.weight"


def planted(*values):
    def edit(arrays, config):
        arrays[UP][-1, -len(values) :] = values

    return edit


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return files.checkpoint(tmp_path_factory.mktemp("source") / "mon modèle", shards=2, tied=True, hidden=256)


def test_the_file_is_self_contained(source, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    path = qcandle.convert(source)
    assert path.name == "mon modèle-Q4_K_M.gguf" and os.listdir() == [path.name]
    reader = gguf.GGUFReader(path)
    fields = {key: field.contents() for key, field in reader.fields.items()}
    assert (fields["general.name"], fields["general.file_type"]) == ("mon modèle", gguf.LlamaFileType.MOSTLY_Q4_K_M)
    assert (fields["tokenizer.chat_template"], fields["tokenizer.ggml.eos_token_id"]) == (
        "{{ messages[0].content }}",
        257,
    )
    assert len(fields["tokenizer.ggml.tokens"]) == 265  # padded to the embedding's rows
    sampling = {key.removeprefix("general.sampling."): value for key, value in fields.items() if "sampling" in key}
    assert sampling == {"temp": 0.5, "top_k": 20, "top_p": 1.0, "penalty_repeat": 1.25}
    assert "output.weight" not in [tensor.name for tensor in reader.tensors]


def test_weights_are_as_close_as_their_bits_allow(source, tmp_path):
    exact = read_gguf(qcandle.convert(source, tmp_path / "exact.gguf", "F32")).tensors
    for mix in ("Q4_K_M", "Q4_0", "Q8_0", "F16", "BF16"):
        for tensor in gguf.GGUFReader(qcandle.convert(source, tmp_path, mix)).tensors:
            error = relative_error(gguf.dequantize(tensor.data, tensor.tensor_type), exact[tensor.name].dequantize())
            assert error < 2.5 * 2 ** -min(8 * tensor.n_bytes / tensor.n_elements, 11), (mix, tensor.name)


@pytest.mark.parametrize(("hidden", "split_size"), [(256, None), (288, 30_000), (201, None)])
def test_llama_cpp_runs_fallbacks_odd_rows_and_split_files(tmp_path, hidden, split_size):
    path = qcandle.convert(files.checkpoint(tmp_path / "m", hidden=hidden), tmp_path, split_size=split_size)
    assert relative_error(llama_cpp_logits(path, tiny.TOKENS), tiny.logits(read_gguf(path))) < 0.05


def test_threads_and_slabs_do_not_change_the_bytes(source, tmp_path, monkeypatch):
    one = qcandle.convert(source, tmp_path / "1.gguf", threads=1)
    monkeypatch.setattr("qcandle.converter.writer.SLAB", 1500)
    assert qcandle.convert(source, tmp_path / "5.gguf", threads=5).read_bytes() == one.read_bytes()


def test_json_with_a_byte_order_mark_and_crlf(source, tmp_path):
    folder = files.checkpoint(tmp_path / source.name, shards=2, tied=True, hidden=256)
    for path in folder.glob("*.json"):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert qcandle.convert(folder, tmp_path / "a").read_bytes() == qcandle.convert(source, tmp_path / "b").read_bytes()


def test_extreme_bf16_values_are_exact_or_refused(tmp_path):
    folder = files.checkpoint(tmp_path / "m", edit=planted(99840, 2.0**-33))
    for mix in ("BF16", "F32"):
        values = read_gguf(qcandle.convert(folder, tmp_path, mix)).tensors["blk.1.ffn_up.weight"].dequantize()
        assert values[-1, -2:].tolist() == [99840, 2.0**-33]
    with pytest.raises(QcandleError, match=r"blk\.1\.ffn_up\.weight: F16 cannot hold"):
        qcandle.convert(folder, tmp_path, "F16")


@pytest.mark.parametrize("mix", ["Q4_0", "BF16", "F32", mixes.COPY])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_weights_are_refused_by_name(tmp_path, mix, value):
    with pytest.raises(QcandleError, match=r"blk\.1\.ffn_up\.weight.*NaN or infinity"):
        qcandle.convert(files.checkpoint(tmp_path / "m", edit=planted(value)), tmp_path, mix)
    assert os.listdir(tmp_path) == ["m"]


def test_requantizing_warns_and_dequantizing_is_exact(source, tmp_path, caplog):
    first = qcandle.convert(source, tmp_path / "first.gguf", "Q8_0")
    assert qcandle.convert(first, tmp_path / "copy.gguf", "COPY").read_bytes() == first.read_bytes()
    floats = read_gguf(qcandle.convert(first, tmp_path / "floats.gguf", "F32"))
    np.testing.assert_array_equal(tiny.logits(floats), tiny.logits(read_gguf(first)))
    assert "compounds the loss" not in caplog.text
    qcandle.convert(first, tmp_path / "second.gguf", "Q4_0")
    assert "compounds the loss" in caplog.text


def test_an_unknown_architecture_is_copied(tmp_path):
    model = files.small_model()
    model.metadata["general.architecture"] = "mamba"
    path = files.saved(tmp_path / "m.gguf", model)
    assert files.contents(read_gguf(qcandle.convert(path, tmp_path, "COPY"))) == files.contents(model)


def test_a_tokenizer_can_be_supplied_if_it_fits(source, tmp_path):
    bare = files.saved(tmp_path / "bare.gguf", tiny.tiny_model(vocabulary=260))
    tokens = read_gguf(qcandle.convert(bare, tmp_path, "F32", tokenizer=source)).metadata["tokenizer.ggml.tokens"]
    assert (len(tokens), tokens[257]) == (260, "<|im_end|>")
    with pytest.raises(QcandleError, match=r"265 tokens.*260 embedding rows"):
        qcandle.convert(bare, tmp_path, tokenizer=files.saved(tmp_path / "other.gguf", files.small_model()))


def test_importance_and_ready_tensors_can_be_supplied(source):
    conversion, rng = Conversion.prepare(source, "Q4_0"), np.random.default_rng(0)
    up, gate = (conversion.source.tensors[f"blk.0.ffn_{role}.weight"] for role in ("up", "gate"))
    weights = conversion.importance["blk.0.ffn_up.weight"] = rng.exponential(size=up.columns)
    ready = conversion.source.tensors["blk.0.ffn_gate.weight"] = encode("gate", up, Q4_0)
    result = files.contents(conversion.result())
    assert result["blk.0.ffn_up.weight"][2] == quantize_rows(up.dequantize(), Q4_0, weights).tobytes()
    assert result["blk.0.ffn_gate.weight"][2] == ready.read(0, up.rows).tobytes() != result["blk.0.ffn_up.weight"][2]

    each = rng.exponential(size=(2, up.columns))
    experts = encode("experts", Tensor.stack([up, gate]), Q4_0, each).read(3, 2 * up.rows)
    expected = [quantize_rows(part.dequantize(), Q4_0, row) for part, row in zip((up, gate), each, strict=True)]
    np.testing.assert_array_equal(experts, np.vstack(expected)[3:])
