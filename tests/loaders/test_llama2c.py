import numpy as np
import pytest

from qcandle import QcandleError
from qcandle.api import resolve
from qcandle.loaders import open_file
from tests.support import files, tiny
from tests.support.oracles import relative_error


@pytest.fixture
def path(tmp_path):
    (tmp_path / "tokenizer.bin").write_bytes(files.llama2c_tokenizer())
    return tmp_path / "stories.bin"


@pytest.mark.parametrize("version", [0, 1])
@pytest.mark.parametrize("tied", [True, False])
def test_float_checkpoints(path, version, tied):
    model = files.small_model(tied=tied)
    path.write_bytes(files.llama2c_file(model, version))
    file = open_file(path)
    assert files.contents(file) == files.contents(model)
    np.testing.assert_array_equal(tiny.logits(file), tiny.logits(model))
    for key, value in files.VOCABULARY.items():
        np.testing.assert_array_equal(file.metadata[key], value)
        np.testing.assert_array_equal(resolve.tokenizer_metadata(path.with_name("tokenizer.bin"))[key], value)


@pytest.mark.parametrize(("group", "width", "format"), [(32, 64, "Q8_0"), (64, 96, "Q8_0"), (16, 48, "F32")])
def test_int8_checkpoints(path, group, width, format):
    model = files.small_model(width=width, vocabulary=266)
    path.write_bytes(files.llama2c_file(model, 2, group))
    tensors = open_file(path).tensors
    assert tensors["output.weight"].format.name == format
    for name, tensor in model.tensors.items():
        assert relative_error(tensors[name].dequantize(), tensor.dequantize()) < 0.01
    np.testing.assert_array_equal(tensors["output.weight"].floats(3, 6), tensors["output.weight"].dequantize()[3:6])


def test_another_models_tokenizer_is_not_used(path, caplog):
    path.write_bytes(files.llama2c_file(files.small_model(vocabulary=300)))
    assert "tokenizer.ggml.tokens" not in open_file(path).metadata
    assert "it has 265 tokens" in caplog.text


def test_size_must_match_the_header(path):
    data = files.llama2c_file(files.small_model())
    for changed, message in ((data[:-4], "cut off"), (data + bytes(4), "4 bytes more")):
        path.write_bytes(changed)
        with pytest.raises(QcandleError, match=message):
            open_file(path)
