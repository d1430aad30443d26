"""`pull`, `list`, `rm`, and `inspect` on a name from the Hub."""

import json
import os
import shutil

import numpy as np
import pytest
from huggingface_hub import constants

import qcandle
from qcandle.api import library, resolve
from qcandle.base import system
from qcandle.cli import main
from qcandle.measure import estimate
from qcandle.quant.tensor import Tensor
from tests.support import files, ollama_store
from tests.support.mock_hub import MockHub

COMMANDS = """
import shlex, sys
from qcandle.cli import main
sys.exit(max(main(shlex.split(command)) for command in sys.argv[1:]))
"""


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Downloading takes a process of its own. The rest runs here, on the same folders, and with no network."""
    kernels = os.path.join(os.environ["QCANDLE_CACHE"], "kernels")
    os.makedirs(kernels, exist_ok=True)
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache" / "kernels").symlink_to(kernels)
    monkeypatch.setenv("QCANDLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "ollama"))
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "home" / "hub"))
    with MockHub(tmp_path / "hub") as server:
        (folder := server.root / "me" / "m-GGUF").mkdir(parents=True)
        for name, format in (("m-Q4_0", "Q4_0"), ("m-Q8_0", "Q8_0"), ("other-Q8_0", "Q8_0")):
            files.saved(folder / f"{name}.gguf", files.small_model(format=format))
        files.checkpoint(server.root / "me" / "plain", shards=2)
        server.run = lambda *commands: server.python("-c", COMMANDS, *commands)
        yield server


@pytest.fixture
def command(capsys):
    def command(*arguments):
        code, captured = main(list(map(str, arguments))), capsys.readouterr()
        return captured.err if code else json.loads(captured.out) if "--json" in arguments else captured.out

    return command


def held(*folders):
    paths = (path for folder in folders for path in folder.rglob("*") if path.is_file() and not path.is_symlink())
    return sum(path.stat().st_size for path in paths if path.stat().st_size != 40)  # a branch's commit


def test_downloads_and_conversions_are_listed_under_names_that_work_and_removed_whole(hub, command, tmp_path):
    pulled = hub.run("pull me/m-GGUF me/m-GGUF:m-Q8_0.gguf me/plain me/plain:q4_0")
    assert pulled.stdout.split() == ["me/m-GGUF:Q4_0", "me/m-GGUF:Q8_0", "me/plain:Q8_0", "me/plain:Q4_0"]
    assert "Using m-Q4_0.gguf of me/m-GGUF: the nearest to Q4_K_M" in pulled.stderr
    assert "Using Q8_0, which is nearly lossless" in pulled.stderr
    listed = {row["name"]: row for row in command("list", "--json")}
    assert listed.keys() == {*pulled.stdout.split(), "me/plain"}
    assert [row["quant"] for row in listed.values()] == ["Q4_0", "Q8_0", "BF16", "Q4_0", "Q8_0"]
    assert all(row["family"] == "llama" and row["last_use"] for row in listed.values())
    assert [row["task"] for row in listed.values()] == ["complete"] * 2 + ["chat"] * 3
    downloads = len(hub.downloads)
    assert hub.run(*(f"run {name} -p a -n 1 --device cpu" for name in listed)).returncode == 0
    assert len(hub.downloads) == downloads

    qcandle.load(listed["me/plain:Q4_0"]["path"], "cpu", mmap=True).close()
    folders = [tmp_path / "home" / "hub", tmp_path / "cache" / "models", tmp_path / "cache" / "repacked"]
    for name, gone in (("me/plain:q4_0", 1), ("me/m-GGUF:Q8_0", 1), ("hf.co/me/plain", 2), ("me/m-GGUF", 1)):
        before, size = command("list", "--json"), held(*folders)
        assert command("rm", name).count("Removed") == gone
        after = command("list", "--json")
        assert len(after) == len(before) - gone
        freed = size - held(*folders)
        assert 0 <= freed - sum(row["size"] for row in before) + sum(row["size"] for row in after) < 3000  # listings
    assert not list(folders[0].glob("models--*"))


def test_rm_keeps_what_is_the_users_own(hub, command, tmp_path):
    hub.run("pull me/m-GGUF")
    (snapshot,) = tmp_path.glob("home/hub/*/snapshots/*")
    own = files.saved(snapshot / "mine-F32.gguf", files.small_model())
    outside = files.saved(tmp_path / "outside.gguf", files.small_model())
    (snapshot / "linked-F16.gguf").symlink_to(outside)
    folder = files.checkpoint(tmp_path / "my checkpoint")
    assert command("pull", f"{folder}:Q4_0") == f"{folder}:Q4_0\n"
    assert "is your own" in command("rm", outside) and "nothing to pull" in command("pull", own)
    assert "closest are me/m-GGUF:Q4_0" in command("rm", folder, "me/m-GUFF:Q4_0")
    assert command("rm", folder, "me/m-GGUF").count("Removed") == 3
    assert own.exists() and outside.exists() and (folder / "model.safetensors").exists()
    assert command("list", "--json") == []


def test_a_conversion_outlives_its_source_under_its_own_path(hub, command, tmp_path):
    command("pull", files.checkpoint(tmp_path / "gone"))
    shutil.rmtree(tmp_path / "gone")
    (row,) = command("list", "--json")
    assert resolve.open_model(row["name"]).tensors and "Removed" in command("rm", row["name"])


def test_ollamas_models_run_in_place_with_their_parameters(hub, command, tmp_path):
    folder, weights = tmp_path / "ollama", (hub.root / "me/m-GGUF/m-Q8_0.gguf").read_bytes()
    parameters = {"temperature": 0, "num_ctx": 99, "num_predict": 3, "stop": ["zz"], "mirostat": 1, "top_p": "bad"}
    ollama_store.add(
        folder, "registry.ollama.ai/library/tiny/latest", model=weights, params=parameters, system=b"Be brief."
    )
    ollama_store.add(folder, "hf.co/me/m/Q8_0", model=weights)
    ollama_store.add(folder, "registry.ollama.ai/library/far/cloud")
    ollama_store.add(folder, "registry.ollama.ai/library/cut/1b", model=weights[:99])
    before, listed = held(folder), {entry.name: entry.task for entry in library.entries()}
    assert listed == {"cut:1b": None, "ollama:hf.co/me/m:Q8_0": "complete", "tiny:latest": "complete"}
    assert qcandle.load("ollama:hf.co/me/m:Q8_0", "cpu").context == 512
    model, user = qcandle.load("Tiny", "cpu", chat_template="chatml"), {"role": "user", "content": "a"}
    assert model.context == 99 and qcandle.load("tiny", "cpu", context=50).context == 50
    assert model.generate("a").tokens == model.generate("a", temperature=0, max_tokens=3).tokens
    stated = model.chat([{"role": "system", "content": "Be brief."}, user], max_tokens=0).prompt_tokens
    assert model.chat([user], max_tokens=0).prompt_tokens == stated
    assert "`ollama rm tiny:latest`" in command("rm", "tiny") and "cloud model" in command(
        "run", "far:cloud", "-p", "a"
    )
    assert held(folder) == before


def test_inspect_reads_only_the_headers_from_the_hub(hub, command):
    model = files.small_model(format="Q8_0", hidden=1 << 14)
    model.metadata["long"] = "x" * (1 << 20)  # beyond the first request
    model.tensors["rope_freqs.weight"] = Tensor.from_floats(np.full(4, 2.0))
    path = files.saved(hub.root / "me" / "m-GGUF" / "m-Q6_K.gguf", model)
    for name, local in (("me/m-GGUF:Q6_K", path), ("me/plain:Q4_0", f"{hub.root}/me/plain:Q4_0")):
        remote, expected = json.loads(hub.run(f"inspect {name} --json").stdout), command("inspect", local, "--json")
        assert remote == expected | {"file": name} and remote["memory"]
    assert not hub.downloads and hub.ranged_bytes < path.stat().st_size


def test_inspect_says_whether_a_context_fits(command, tmp_path, monkeypatch):
    path = files.saved(tmp_path / "m.gguf", files.small_model(format="Q8_0"))
    monkeypatch.setattr(estimate, "_ceilings", lambda threads: [1e10, 1e11, 1e10])
    short, long = (command("inspect", path, "-c", context, "--json") for context in (256, 512))
    assert long["estimate"]["peak_bytes"] - short["estimate"]["peak_bytes"] == long["memory"]["kv_cache"] // 2
    rates = [facts["estimate"]["tokens_per_second"] for facts in (short, long)]
    assert rates[0]["decode"] > rates[0]["decode_at_end"] > rates[1]["decode_at_end"]
    peak = long["estimate"]["peak_bytes"]
    for free, verdict in ((peak, "yes"), (peak - 1, "no, but the weights do"), (9, "mapped pages")):
        monkeypatch.setattr(system, "available_memory", lambda free=free: free)
        assert verdict in command("inspect", path, "-c", 512)
