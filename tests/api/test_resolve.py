import json
import subprocess
import sys

import pytest

from qcandle import QcandleError
from qcandle.api import resolve
from qcandle.base import sources
from qcandle.cli import main
from tests.support import files, tiny


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("QCANDLE_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_a_checkpoint_is_converted_once_and_again_when_it_changes(tmp_path, cache):
    folder = files.checkpoint(tmp_path / "m")
    files.saved(folder / "stray-Q4_0.gguf", files.small_model(format="Q4_0"))
    expected = files.contents(resolve.open_model(folder))
    assert expected["output.weight"][0] == "Q8_0"
    (converted,) = cache.glob("models/*")
    written = converted.stat().st_mtime_ns
    assert files.contents(resolve.open_model(folder / "model.safetensors")) == expected
    assert converted.stat().st_mtime_ns == written

    converted.write_bytes(converted.read_bytes()[:-100])
    assert files.contents(resolve.open_model(folder)) == expected

    (folder / "generation_config.json").write_text(json.dumps({"temperature": 0.25, "top_k": "many"}))
    metadata = resolve.open_model(folder).metadata
    assert metadata["general.sampling.temp"] == 0.25 and "general.sampling.top_k" not in metadata
    assert len(list(cache.glob("models/*"))) == 1 and not converted.exists()


def test_an_edited_template_or_tokenizer_is_converted_again(tmp_path, cache):
    folder, other = files.checkpoint(tmp_path / "m"), files.checkpoint(tmp_path / "other")
    (folder / "additional_chat_templates").mkdir()
    for text in ("{{ messages }}", "{{ messages }} again"):
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text(text)
        assert resolve.open_model(folder).metadata["tokenizer.chat_template.tool_use"] == text
    for text in ("{{ messages }}", "{{ messages }} again"):
        (other / "chat_template.jinja").write_text(text)
        model = files.small_model()
        model.metadata["tokenizer.chat_template"] = text
        for tokenizer in (other / "tokenizer.json", files.saved(tmp_path / "vocabulary.gguf", model)):
            assert resolve.open_model(folder, tokenizer).metadata["tokenizer.chat_template"] == text


@pytest.mark.parametrize(
    ("changed", "again"),
    [
        *(
            (name, True)
            for name in ("api/conversion", "models/rope", "text/export", "quant/search", "loaders/__init__")
        ),
        ("cli/chat", False),
    ],
)
def test_a_changed_converter_converts_again(tmp_path, cache, monkeypatch, changed, again):
    folder, digest = files.checkpoint(tmp_path / "m"), sources.digest
    resolve.open_model(folder)
    (before,) = cache.glob("models/*")
    monkeypatch.setattr(sources, "digest", lambda path: "new" if path.match(f"qcandle/{changed}.py") else digest(path))
    resolve.open_model(folder)
    (after,) = cache.glob("models/*")
    assert (after != before) == again


def test_an_unwritable_cache_only_costs_time(tmp_path, cache, caplog):
    cache.write_text("a file where the folder should be")
    assert tiny.logits(resolve.open_model(f"{files.checkpoint(tmp_path / 'm')}:f16")).shape == (100, 265)
    assert "Converting in memory" in caplog.text


def test_tokenizers_come_from_any_source(tmp_path):
    folder, model = files.checkpoint(tmp_path / "m"), files.small_model()
    for source in (folder, folder / "tokenizer.json"):
        assert resolve.tokenizer_metadata(source)["tokenizer.ggml.tokens"][256] == "ab"
    (tmp_path / "old.bin").write_bytes(files.ggml_file(model))
    for source in (tmp_path / "old.bin", files.saved(tmp_path / "m.gguf", model)):
        assert resolve.tokenizer_metadata(source)["tokenizer.ggml.tokens"] == files.PIECES
    bare = files.saved(tmp_path / "bare.gguf", tiny.tiny_model(vocabulary=265))
    assert resolve.open_model(bare, tokenizer=tmp_path / "m.gguf").metadata["tokenizer.ggml.tokens"] == files.PIECES
    with pytest.raises(QcandleError, match="holds no tokenizer"):
        resolve.tokenizer_metadata(bare)


def test_a_local_file_imports_nothing_heavy(tmp_path):
    script = "import sys; from qcandle.api import resolve; resolve.open_model(sys.argv[1]); print(*sys.modules)"
    path = files.saved(tmp_path / "m.gguf", files.small_model())
    modules = subprocess.check_output([sys.executable, "-c", script, path], text=True).split()
    assert not {"gguf", "huggingface_hub", "ml_dtypes", "rich"} & set(modules)


def test_the_cache_command_lists_and_removes_only_what_is_ours(tmp_path, cache, capsys):
    for name in ("first", "second"):
        resolve.open_model(f"{files.checkpoint(tmp_path / name)}:Q8_0")
    (cache / "kernels").mkdir(exist_ok=True)
    (cache / "kernels" / f"matmul_{'0' * 32}").write_bytes(bytes(9))
    (cache / "models" / "mine.gguf").write_text("not from a conversion")

    def listed():
        capsys.readouterr()
        assert main(["cache"]) == 0
        return [line.split()[0].split("-")[0] for line in capsys.readouterr().out.splitlines()]

    assert listed() == ["kernels", "models/first", "models/second", "usage"]
    assert main(["cache", "remove", "first", "absent"]) == main(["cache", "remove"]) == 1
    assert main(["cache", "remove", "first"]) == 0 and listed() == ["kernels", "models/second", "usage"]
    assert main(["cache", "clear"]) == 0 and listed() == []
    assert [path.name for path in cache.glob("*/*")] == ["mine.gguf"]
