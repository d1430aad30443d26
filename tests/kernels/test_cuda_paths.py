"""How CUDA's fast paths are chosen, and what they change for a caller. The GPU is emulated."""

import logging

import pytest

import qcandle
from qcandle import QcandleError
from qcandle.kernels.cuda import CudaBackend, paths
from qcandle.quant.formats import Q4_K
from qcandle.runtime import devices
from qcandle.runtime.engine import Engine, Feed
from qcandle.runtime.sequence import Sequence
from tests.support import programs
from tests.support.cuda_host.device import HostDevice
from tests.support.scripted import HELLO, random_model


class Faulty(HostDevice):
    """One kernel does nothing, or with an `error`, makes every later download fail as a fault does."""

    def __init__(self, description, kernel, error=None):
        super().__init__()
        self.description, self._kernel, self._error, self._faults = str(description), kernel, error, []

    def launcher(self, source, kernel, *rest):
        if kernel != self._kernel:
            return super().launcher(source, kernel, *rest)
        return lambda: self._faults.append(kernel)

    def download(self, address, array):
        if self._faults and self._error:
            raise self._error
        super().download(address, array)


def test_every_path_passes_its_check(tmp_path):
    assert paths.verified(Faulty(tmp_path, None), paths.allowed()) == set(paths.CHECKS)


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("batches", "matmul"), ("prompts", "matmul"), ("experts", "group"), ("attention", "flash"), ("fusion", "fused"),
     ("top-k", "shortlist")],
)  # fmt: skip
def test_a_path_that_computes_wrongly_stays_off(tmp_path, caplog, name, kernel):
    other = "fusion" if name == "top-k" else "top-k"
    for _ in range(2):
        assert paths.verified(Faulty(tmp_path, kernel), [name, other]) == {other}
    assert [f"for {name} failed" in each.message for each in caplog.records if each.levelno > logging.INFO] == [True]


def test_after_a_fault_the_next_start_does_without_that_path(tmp_path):
    names, error = ["fusion", "top-k"], RuntimeError("cudaErrorIllegalAddress")
    with pytest.raises(QcandleError, match=r"fusion has stopped CUDA.*Start again"):
        paths.verified(Faulty(tmp_path, "fused", error), names)
    assert paths.verified(Faulty(tmp_path, "fused", error), names) == {"top-k"}


def test_a_full_card_is_checked_another_time(tmp_path):
    device = HostDevice(memory=1000)
    device.description = str(tmp_path)
    assert not paths.verified(device, ["top-k"])
    device.free = 1 << 30
    assert paths.verified(device, ["top-k"])


def test_the_environment_limits_the_paths(monkeypatch):
    for setting, names in {"none": [], "experts, top-k": ["experts", "top-k"]}.items():
        monkeypatch.setenv(paths.VARIABLE, setting)
        assert paths.allowed() == names
    monkeypatch.setenv(paths.VARIABLE, "fast")
    with pytest.raises(QcandleError, match="must be all, none, or some of batches,"):
        paths.allowed()


def test_a_step_of_twenty_sequences_is_one_replay_within_the_memory_that_was_planned():
    gpu, program = HostDevice(paths=paths.CHECKS), programs.experts("normalized", (Q4_K, Q4_K), 256, 256)
    free, engine = gpu.free, Engine(program, CudaBackend(program, gpu), 10)
    engine.step([Feed(Sequence(), [token]) for token in range(20)])
    assert gpu.replays == 1 and "group" in gpu.launched
    assert free - gpu.free <= CudaBackend.memory_needed(program, 0, "f16")


def test_sampling_from_a_shortlist_changes_no_text(tmp_path, monkeypatch):
    path = random_model(tmp_path / "model.gguf", layers=1, width=32, hidden=32, heads=2, vocabulary=300)
    gpu, hot = HostDevice(), {"temperature": 9.0, "top_p": 1.0, "min_p": 0.0}
    monkeypatch.setattr(devices, "open_gpu", lambda index: gpu)
    enough = [{"temperature": 0}, hot | {"top_k": 100, "ignore_eos": True}, {"repeat_penalty": 9.0}]
    too_few = [hot | {"top_k": 0}, hot | {"top_k": 200}, {"logit_bias": {5: 9.0}}, {"presence_penalty": -2.0}]
    too_few += [{"logprobs": 1}, {"regex": "[0-3]+"}, {"allowed_token_ids": [7, 8]}]
    with qcandle.load(path, "cuda") as model:
        model.chat(HELLO, max_tokens=1)
        for settings in enough + too_few:
            texts = []
            for gpu.paths in (frozenset(), frozenset(["top-k"])):
                gpu.launched.clear()
                texts.append(model.chat(HELLO, max_tokens=3, seed=1, **settings).tokens)
            assert texts[0] == texts[1] and ("shortlist" in gpu.launched) == (settings in enough), settings
