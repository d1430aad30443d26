"""The source's card and the user's edits, as the gguf package and llama.cpp read them."""

import os

import gguf
import numpy as np
import pytest

import qcandle
from qcandle import QcandleError
from qcandle.cli import main
from tests.support import files, oracles
from tests.support.mock_hub import MockHub

CARD = """---
license: other
license_name: acme-1.0
license_link: LICENSE
base_model:
- acme/Small-1B
- https://huggingface.co/acme/Other-1B
datasets: acme/tales
language:
- en
- no
pipeline_tag: text-generation
tags: [onnx, "café: au lait"]
---
# A model

---
license: not this
---
"""
TEMPLATE = "{% for m in messages %}[{{ m.role }}]\n{{ m.content }}{% endfor %}"


@pytest.fixture
def source(tmp_path):
    (files.checkpoint(tmp_path / "m") / "README.md").write_text(CARD, "utf-8")
    return tmp_path / "m"


def fields(path):
    return {key: field.contents() for key, field in gguf.GGUFReader(path).fields.items()}


def converted(source, *flags):
    assert main(["convert", str(source), "-qF16", f"-o{source}.gguf", "--force", *flags]) == 0
    return f"{source}.gguf"


def test_the_card_gives_what_llama_cpps_converter_takes_from_it(source):
    ours, theirs = fields(converted(source)), gguf.Metadata.load(model_path=source)
    licence = [ours[f"general.license{key}"] for key in ("", ".name", ".link")]
    assert licence == [theirs.license, theirs.license_name, theirs.license_link] == ["other", "acme-1.0", "LICENSE"]
    assert (ours["general.tags"], ours["general.languages"]) == (theirs.tags, theirs.languages)
    addresses = [ours[f"general.base_model.{index}.repo_url"] for index in range(ours["general.base_model.count"])]
    assert addresses == [model["repo_url"] for model in theirs.base_models]
    assert ours["general.dataset.0.repo_url"] == "https://huggingface.co/datasets/acme/tales"
    assert fields(qcandle.convert(f"{source}.gguf", source.parent, "Q8_0"))["general.tags"] == theirs.tags


@pytest.mark.parametrize(
    "content",
    [
        CARD.replace("\n", "\r\n").encode("utf-8-sig"),
        CARD.encode("utf-16"),
        ("\n" + CARD.replace("---\n", "--- \n").replace("\n- ", "\n\t- ")).encode(),
        CARD.encode() + "Café".encode("cp1252"),
    ],
    ids=["mark and CRLF", "UTF-16", "tabs and spaces", "a code page below the fields"],
)
def test_a_card_as_editors_save_it(source, content):
    clean = fields(converted(source))
    (source / "README.md").write_bytes(content)
    assert fields(converted(source)) == clean


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (b"---\nlicense: mit\ntags: a: b\n---\n", "not valid YAML at line 3"),
        (b"---\nlicense: caf\xe9\n---\n", "is not UTF-8"),
        (b"---\n- mit\n---\n", "has no fields"),
        (b"---\nlicense: mit\n# A model\n", "no closing ---"),
        (b"---\nlicense:\ntags: [{a: b}]\nbase_model: /home/me/model\n---\n", ""),
        (b"# A model\nlicense: mit\n", ""),
    ],
)
def test_a_useless_card_does_not_stop_a_conversion(source, capsys, content, warning):
    (source / "README.md").write_bytes(content)
    assert not [key for key in fields(converted(source)) if key.startswith(("general.li", "general.ta", "general.ba"))]
    notes = capsys.readouterr().err
    assert warning in notes and ("warning" in notes) == bool(warning)


def test_only_converting_downloads_the_card_and_rm_removes_it(tmp_path):
    with MockHub(tmp_path / "hub") as hub:
        (files.checkpoint(hub.root / "me" / "m") / "README.md").write_text(CARD, "utf-8")
        assert hub.python("-m", "qcandle", "pull", "me/m").returncode == 0 and "README.md" not in hub.downloads
        offline = hub.python("-m", "qcandle", "convert", "me/m", "-qF16", "-oa.gguf", HF_HUB_OFFLINE="1")
        assert offline.returncode == 0 and "card of me/m could not be downloaded" in offline.stderr
        assert hub.python("-m", "qcandle", "convert", "me/m", "-qF16", "-ob.gguf").returncode == 0
        assert hub.python("-m", "qcandle", "rm", "me/m").returncode == 0
    keys = fields(tmp_path / "b.gguf")
    assert keys["general.source.repo_url"] == "https://huggingface.co/me/m"
    assert keys["general.license.link"] == "https://huggingface.co/me/m/blob/main/LICENSE"
    assert not list(tmp_path.glob("home/hub/models--*"))


def test_each_key_gets_the_type_that_readers_expect(source, capsys):
    expected = {
        "general.version=1.10": ("1.10", "STRING"),
        "general.url=https://example.org/?a=b": ("https://example.org/?a=b", "STRING"),
        "general.tags=a, b c": (["a", "b c"], "ARRAY STRING"),
        'general.languages=["fr"]': (["fr"], "ARRAY STRING"),
        "general.sampling.top_k=7": (7, "INT32"),
        "general.sampling.min_p=0": (0, "FLOAT32"),
        "llama.rope.freq_base=500000": (500000, "FLOAT32"),
        "llama.context_length=256": (256, "UINT32"),
        "tokenizer.ggml.add_bos_token=False": (False, "BOOL"),
        "acme.count=-3": (-3, "INT32"),
        "acme.rates=[1, 0.5]": ([1, 0.5], "ARRAY FLOAT32"),
        "acme.build=str:12": ("12", "STRING"),
        "acme.gain=float:2": (2, "FLOAT32"),
        "acme.note=007": ("007", "STRING"),
    }
    path = converted(source, *(f"--metadata={edit}" for edit in [*expected, "general.license.link="]))
    found = gguf.GGUFReader(path).fields
    for edit, (value, types) in expected.items():
        field = found[edit.partition("=")[0]]
        assert (field.contents(), " ".join(kind.name for kind in field.types)) == (value, types), edit
    assert "general.license.link" not in found and "warning" not in capsys.readouterr().err
    converted(source, "--metadata=llama.context_lenght=256")
    assert "new key llama.context_lenght as an integer" in capsys.readouterr().err


def test_llama_cpp_reads_the_edits(source, tmp_path):
    (tmp_path / "t.jinja").write_bytes(TEMPLATE.replace("\n", "\r\n").encode("utf-8-sig"))
    metadata = {"llama.context_length": np.int64(96), "llama.rope.freq_base": 5000, "general.author": "12"}
    path = qcandle.convert(source, tmp_path, name="Acme/Mini 1B", chat_template=tmp_path / "t.jinja", metadata=metadata)
    assert path.name == "Acme-Mini-1B-Q4_K_M.gguf"
    model = oracles.llama_cpp_module().Llama(str(path), n_ctx=0, verbose=False)
    keys = [model.metadata[key] for key in ("general.name", "general.author", "general.license")]
    assert keys == ["Acme/Mini 1B", "12", "other"] and model.metadata["tokenizer.chat_template"] == TEMPLATE
    assert (model._model.n_ctx_train(), float(model.metadata["llama.rope.freq_base"])) == (96, 5000)
    model.close()


def test_a_new_template_replaces_the_one_for_tools_too(source):
    (source / "additional_chat_templates").mkdir()
    (source / "additional_chat_templates" / "tool_use.jinja").write_text(TEMPLATE)
    assert fields(converted(source))["tokenizer.chat_templates"] == ["tool_use"]
    templates = [value for key, value in fields(converted(source, "--chat-template=chatml")).items() if "chat_" in key]
    assert len(templates) == 1 and "<|im_start|>" in templates[0]


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--metadata=llama.context_length=4k", "takes an integer, and cannot hold '4k'"),
        ("--metadata=llama.context_length=-1", "cannot hold '-1'"),
        ("--metadata=llama.context_length=1.5", "cannot hold '1.5'"),
        ("--metadata=llama.rope.freq_base=1e99", "takes a float"),
        ("--metadata=llama.rope.freq_base=NaN", "takes a float"),
        ("--metadata=general.tags=[1]", "takes a list of strings"),
        ("--metadata=llama.block_count=3", "With --metadata"),
        ("--metadata=tokenizer.ggml.model=", "With --metadata"),
        ("--metadata=general.architecture=qwen2", "follows from the model"),
        ("--metadata=general author=Ada", "not a GGUF key"),
        ("--name=..", "no letter or digit"),
        ("--chat-template=chatlm", "neither built in nor a file"),
        ("--chat-template=broken.jinja", "broken.jinja: The chat template is broken at line 2"),
    ],
)
def test_bad_edits_write_nothing(source, tmp_path, monkeypatch, capsys, flag, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jinja").write_text("{{ messages }}\n{% endfor %}")
    assert main(["convert", "m", "-qF16", flag]) == 1
    assert message in capsys.readouterr().err and sorted(os.listdir()) == ["broken.jinja", "m"]


@pytest.mark.parametrize("metadata", ["a=b", {"a.b": {"c": 1}}, {"a.b": ["c", 1]}, {"llama.context_length": "64"}])
def test_bad_metadata_in_python(source, tmp_path, metadata):
    with pytest.raises(QcandleError, match="metadata"):
        qcandle.convert(source, tmp_path, "F16", metadata=metadata)
