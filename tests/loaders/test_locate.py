from pathlib import Path

import pytest

from qcandle import QcandleError
from qcandle.loaders.locate import choose, locate

LISTING = [
    "README.md",
    "mmproj-F16.gguf",
    "imatrix.gguf",
    "Qwen3-4B-Q4_K_M.gguf",
    "Qwen3-4B-IQ4_XS.gguf",
    "Qwen3-4B-Q4_0.gguf",
    "Qwen3-4B-Q4_0_4_4.gguf",
    "Qwen3-4B-UD-Q4_K_XL.gguf",
    "Qwen3-4B-Q6_K_L.gguf",
    "qwen3-4b-fp16.gguf",
    "BF16/Qwen3-4B-BF16-00002-of-00002.gguf",
    "BF16/Qwen3-4B-BF16-00001-of-00002.gguf",
    "llama-2-7b.ggmlv3.q3_K_S.bin",
]


@pytest.mark.parametrize(
    ("quant", "index"),
    [(None, 3), ("q4k", 3), ("iq4xs", 4), ("Q4_0", 5), ("UD-Q4_K_XL", 7), ("F16", 9), ("bf16", 11), ("Q3_K_S", 12)],
)
def test_quants_are_found_in_file_names(quant, index):
    assert choose("me/m", LISTING, quant, converting=False) == LISTING[index]


def test_choices_without_a_quant():
    assert choose("me/m", LISTING, None, converting=True) == LISTING[11]
    assert choose("me/m", ["model.gguf"], None, converting=False) == "model.gguf"
    both = ["config.json", "model.safetensors", "m-Q8_0.gguf"]
    assert choose("me/m", both, None, converting=False) == "m-Q8_0.gguf"
    assert choose("me/m", both, None, converting=True) is choose("me/m", both, "Q4_0", converting=False) is None


def test_nothing_is_guessed():
    with pytest.raises(QcandleError, match=r"has no Q6_K\. .*Q6_K_L"):
        choose("me/m", LISTING, "Q6_K", converting=False)
    two = ["a-1B-Q4_0.gguf", "a-3B-Q4_0.gguf"]
    with pytest.raises(QcandleError, match="several Q4_0 files"):
        choose("me/m", two, None, converting=False)
    assert choose("me/m", two, two[1], converting=False) == two[1]


@pytest.mark.parametrize("name", ["models/absent.gguf", "./a/b", "absent", "a/b/c", Path("a/b"), "nul\0"])
def test_a_missing_path_is_not_taken_for_a_repository(name):
    with pytest.raises(QcandleError, match="does not exist"):
        locate(name)


@pytest.mark.parametrize(
    ("names", "chosen", "level"),
    [
        (["a-Q8_0.gguf", "b-Q4_0.gguf"], "b-Q4_0.gguf", "WARNING"),
        (["a-Q8_0.gguf", "a-Q4_0.gguf"], "a-Q4_0.gguf", "INFO"),
        (["a-Q8_0.gguf", "config.json", "model.safetensors"], "", "INFO"),
    ],
)
def test_a_choice_among_a_folders_models_is_said(tmp_path, caplog, names, chosen, level):
    caplog.set_level("INFO", "qcandle")
    for name in names:
        (tmp_path / name).touch()
    assert locate(tmp_path)[0] == tmp_path / chosen
    assert locate(f"{tmp_path}:a-Q8_0.gguf")[0] == tmp_path / "a-Q8_0.gguf"
    (record,) = caplog.records
    assert record.levelname == level and f"Using {chosen or 'the safetensors'}" in record.message
