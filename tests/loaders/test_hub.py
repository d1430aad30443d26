"""Each step is a new process, since huggingface_hub reads its settings when it is imported."""

import os

import huggingface_hub
import pytest

import qcandle
from tests.support import files
from tests.support.mock_hub import MockHub

OPEN = """
import sys
from qcandle import QcandleError
from qcandle.api import resolve
for name in sys.argv[1:]:
    try:
        print(resolve.open_model(name).tensors["blk.0.attn_q.weight"].format)
    except QcandleError as error:
        print(error)
"""


@pytest.fixture
def hub(tmp_path):
    with MockHub(tmp_path / "hub") as server:
        server.open = lambda *names, **more: server.python("-c", OPEN, *names, **more).stdout.splitlines()
        yield server


def test_only_the_quant_asked_for_is_downloaded_and_then_works_offline(hub, tmp_path):
    source, folder = files.saved(tmp_path / "m.gguf", files.small_model()), hub.root / "me" / "m-GGUF"
    qcandle.convert(source, folder / "m.Q4_0.gguf", "Q4_0")
    qcandle.convert(source, folder / "m.Q5_0.gguf", "Q5_0")
    qcandle.convert(source, folder / "big" / "m-f16.gguf", "F16", split_size=150_000)
    *found, absent, misspelt = hub.open("me/m-GGUF:f16", "hf.co/me/m-GGUF", "me/m-GGUF:Q6_K", "me/m-GUFF")
    assert found == ["F16", "Q4_0"]
    assert hub.downloads == ["big/m-f16-00001-of-00002.gguf", "big/m-f16-00002-of-00002.gguf", "m.Q4_0.gguf"]
    assert "has no Q6_K" in absent and "F16, Q4_0, Q5_0" in absent
    assert "Check the spelling" in misspelt

    hub.commit = "2" * 40  # the files above stay in the older commit's folder
    assert hub.open("me/m-GGUF:Q5_0") == ["Q5_0"]
    hub.down = True
    for settings in ({}, {"HF_HUB_OFFLINE": "1"}):
        old, new, *others = hub.open("me/m-GGUF:F16", "me/m-GGUF:Q5_0", "me/m-GGUF:Q6_K", "me/other", **settings)
        assert (old, new) == ("F16", "Q5_0") and all("Check the connection" in message for message in others)


def test_checkpoints_download_what_conversion_reads(hub):
    folder = files.checkpoint(hub.root / "me" / "m", shards=2)
    needed = sorted(os.listdir(folder))
    for name in ("pytorch_model.bin", "consolidated.safetensors", "modeling_m.py"):
        (folder / name).write_text("never read")
    assert hub.open("me/m", "me/m:q4_0") == ["Q8_0", "Q4_0"]
    hub.commit = "2" * 40  # a new commit with the same files
    assert hub.open("me/m") == ["Q8_0"]
    assert sorted(hub.downloads) == needed
    hub.down = True
    assert hub.open("me/m:Q5_0") == ["Q5_0"]


def test_refusals_come_before_any_weights_are_downloaded(hub):
    owner = hub.root / "me"
    files.checkpoint(owner / "gated")
    files.checkpoint(owner / "awq", edit=lambda _, config: config.update(quantization_config={"quant_method": "awq"}))
    files.checkpoint(owner / "mamba", edit=lambda _, config: config.update(model_type="mamba"))
    (files.checkpoint(owner / "pickle") / "model.safetensors").rename(owner / "pickle" / "pytorch_model.bin")
    (files.checkpoint(owner / "part", shards=2) / "model-00002-of-00002.safetensors").unlink()
    (files.checkpoint(owner / "own") / "model.safetensors").rename(owner / "own" / "consolidated.safetensors")
    (owner / "own" / "config.json").rename(owner / "own" / "params.json")
    causes = {
        "own": "Mistral's own format",
        "gated": "hf auth login",
        "awq": "AWQ",
        "mamba": "'mamba'",
        "pickle": "pickled",
        "part": "lacks model-00002",
    }
    for message, cause in zip(hub.open(*(f"me/{name}" for name in causes)), causes.values(), strict=True):
        assert cause in message
    assert all(name.endswith(".json") for name in hub.downloads)
    assert hub.open("me/gated", HF_TOKEN="let-me-in") == ["Q8_0"]


def test_all_files_come_from_the_commit_that_was_listed(hub, tmp_path):
    files.checkpoint(hub.root / "me" / "m", shards=2)
    hub.moved = "2" * 40
    assert hub.open("me/m") == ["Q8_0"]
    (repository,) = huggingface_hub.scan_cache_dir(tmp_path / "home" / "hub").repos
    assert [(revision.commit_hash, revision.refs) for revision in repository.revisions] == [(hub.commit, {"main"})]


def test_a_deleted_download_leaves_the_others_usable_offline(hub, tmp_path):
    for quant in ("Q4_0", "Q8_0"):
        (hub.root / "me" / "m").mkdir(parents=True, exist_ok=True)
        files.saved(hub.root / "me" / "m" / f"m-{quant}.gguf", files.small_model(format=quant))
    assert hub.open("me/m:Q4_0", "me/m:Q8_0") == ["Q4_0", "Q8_0"]
    next(tmp_path.glob("home/hub/*/snapshots/*/m-Q8_0.gguf")).resolve().unlink()
    assert hub.open("me/m:Q4_0", HF_HUB_OFFLINE="1") == ["Q4_0"]
