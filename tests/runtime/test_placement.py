"""Experts on the CPU beside a GPU, and layers over several GPUs. The GPUs are emulated."""

import threading

import numpy as np
import pytest

import qcandle
from qcandle import QcandleError, models
from qcandle.cli import main
from qcandle.kernels.cpu.workers import Workers
from qcandle.kernels.cuda import CudaBackend
from qcandle.kernels.host_experts import without_experts
from qcandle.runtime import devices
from qcandle.runtime.stages import balanced_cuts
from tests.support import programs, tiny
from tests.support.cuda_host.device import HostDevice
from tests.support.oracles import relative_error
from tests.support.scripted import random_model

SIZES = {"layers": 4, "width": 32, "hidden": 32, "heads": 2}


@pytest.fixture
def gpus(monkeypatch):
    cards = [HostDevice(index=index) for index in range(2)]
    monkeypatch.setattr(devices, "open_gpu", lambda index: cards[index])
    monkeypatch.setattr(Workers, "shared", None)
    return cards


@pytest.fixture(scope="module")
def program():
    return models.build(tiny.tiny_model("qwen3moe", **SIZES))[0]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return random_model(tmp_path_factory.mktemp("placement") / "model.gguf", "qwen3moe", **SIZES)


def room_for(program):
    return CudaBackend.memory_needed(program, 100, "f16") + devices.HEADROOM


@pytest.mark.parametrize(
    ("placement", "where", "layers_with_experts"),
    [
        ({"device": "cuda", "cpu_experts": True}, "cpu+cuda:0", [0, 0]),
        ({"device": "cuda", "cpu_experts": 3, "gpu_layers": 3}, "cpu+cuda:0", [1, 0]),
        ({"device": "cuda:1,cuda:0"}, "cuda:1+cuda:0", [2, 2]),
        ({"device": "cuda:0,cuda:1", "gpu_layers": 2}, "cpu+cuda:0+cuda:1", [1, 1]),
        ({"device": "cuda:0,cuda:1", "cpu_experts": 3}, "cpu+cuda:0+cuda:1", [0, 1]),
    ],
)
def test_logits_and_what_each_gpu_runs(gpus, program, placement, where, layers_with_experts):
    engine, free = devices.create_engine(program, 100, **placement), 1 << 40
    assert engine.backend.device == where
    assert relative_error(engine.logits(programs.TOKENS[:3]), programs.expected(program, 3)) < 3e-3
    assert [gpu.launched.count("mix_experts") for gpu in gpus] == layers_with_experts
    engine.close()
    assert [gpu.free for gpu in gpus] == [free, free]
    assert not any(thread.name.startswith("qcandle-stage") for thread in threading.enumerate())


def test_experts_on_the_cpu_take_a_whole_batch_of_the_gpus(gpus):
    program = programs.experts("softmax")
    backend = devices.create_engine(program, 400, device="cuda", cpu_experts=True).backend
    assert relative_error(programs.run(program, backend, [260, 1]), programs.expected(program, 261)) < 1e-5
    assert "mix_experts" not in gpus[0].launched


def test_a_model_that_does_not_fit_gives_up_experts_first(gpus, program, caplog):
    for room, placement, outcome in [
        (without_experts(program, 2), {}, "4 of 4 layers go to it, without the experts of the first 2."),
        (without_experts(program.split(1)[1], 4), {}, "3 of 4 layers go to it, without the experts of the first 4."),
        (program.split(1)[1], {"cpu_experts": 0}, "3 of 4 layers go to it."),
    ]:
        gpus[0].free = room_for(room)
        devices.create_engine(program, 100, device="cuda", **placement).close()
        assert caplog.messages[-1].endswith(outcome)


def test_layers_follow_the_free_memory(gpus, program):
    assert [balanced_cuts(program, 2, room) for room in ([1, 1], [3, 1], [1, 3])] == [[2], [3], [1]]
    gpus[1].free //= 3
    engine = devices.create_engine(program, 100, device="cuda:0,cuda:1")
    first, second = engine.pipeline.stages
    assert first.weight_bytes > 2 * second.weight_bytes
    engine.close()


def test_text_is_the_same_on_two_gpus_as_on_one(gpus, path):
    texts = []
    for device in ("cuda", "cuda:0,cuda:1"):
        with qcandle.load(path, device) as model:
            texts.append([each.tokens for each in model.generate_batch(["Hi", "Ho!"], max_tokens=3, temperature=0)])
    assert texts[0] == texts[1] and gpus[1].replays


@pytest.mark.parametrize("link", ["sound", "missing", "wrong", "switched off"])
def test_a_prompt_goes_from_gpu_to_gpu_only_by_a_link_that_passes(gpus, program, monkeypatch, caplog, link):
    if link == "switched off":
        monkeypatch.setenv("QCANDLE_CUDA_PATHS", "top-k")
    elif link != "sound":
        monkeypatch.setattr(gpus[1], "link_from", lambda source: (lambda *_: None) if link == "wrong" else None)
    engine = devices.create_engine(program, 100, device="cuda:0,cuda:1")
    gpus[1].fetched = 0
    assert relative_error(engine.logits(programs.TOKENS[:17]), programs.expected(program, 17)) < 3e-3
    assert gpus[1].fetched == (link == "sound") and ("NCCL failed" in caplog.text) == (link == "wrong")
    engine.close()


def test_stages_start_again_after_a_gpu_fails(gpus, program, monkeypatch):
    def fail(*arguments):
        monkeypatch.setattr(gpus[1], "download", download)
        raise RuntimeError("gone")

    engine, download = devices.create_engine(program, 100, device="cuda:0,cuda:1"), gpus[1].download
    expected = engine.logits([1])
    monkeypatch.setattr(gpus[1], "download", fail)
    np.testing.assert_array_equal(engine.logits([1]), expected)
    assert gpus[1].download == download
    engine.close()


def test_the_flag(gpus, path):
    assert not main(["run", str(path), "-p", "Hi", "-n", "1", "--device", "cuda", "--cpu-experts"])
    assert "route" in gpus[0].launched and "mix_experts" not in gpus[0].launched


@pytest.mark.parametrize(
    ("placement", "message"),
    [
        ({"device": "cuda:0,cuda:00"}, "names a GPU twice"),
        ({"device": "cuda:0,cpu"}, "Unknown device"),
        ({"device": "cuda:0,"}, "Unknown device"),
        ({"device": "cuda:0,cuda:1", "cpu_experts": -1}, "cpu_experts"),
        ({"cpu_experts": "all"}, "cpu_experts"),
    ],
)
def test_mistakes(program, placement, message):
    with pytest.raises(QcandleError, match=message):
        devices.create_engine(program, 100, **placement)
