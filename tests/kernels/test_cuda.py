"""The CUDA backend without a GPU: NVIDIA's compiler takes every kernel, and the kernels run on the host."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from qcandle import QcandleError
from qcandle.kernels.cuda import CudaBackend, lowering, tensor_cores
from qcandle.kernels.cuda.fusion import FusedSource
from qcandle.kernels.cuda.sources import OPTIONS, Source
from qcandle.kernels.gpu import self_check
from qcandle.program import functions
from qcandle.program.expression import IDENTITY
from qcandle.quant.formats import F16, FORMATS, Q4_K, Q6_K, Q8_0, running_form
from qcandle.runtime import devices
from tests.support import programs
from tests.support.cuda_host.device import HostDevice, compiler

ARCHITECTURES = (75, 80, 89, 90)
SWIGLU = programs.experts("softmax").ops[-1].up.epilogue


def specializations():
    """Each format in each of its kernels, each way to combine matrices, and the shapes of attention."""
    for format in dict.fromkeys(map(running_form, FORMATS.values())):
        yield Source("matrix.cu", (format,))
        yield from (lowering.matvec_source((format,), (IDENTITY,), tile) for tile in (1, 4))
    for formats, epilogues in (
        ((Q4_K, Q4_K), (SWIGLU,)),
        ((Q8_0, F16), (SWIGLU,)),
        ((Q4_K, Q4_K, Q6_K), (IDENTITY,) * 3),
    ):
        yield from (lowering.matvec_source(formats, epilogues, tile) for tile in (1, 4))
    for size, share in ((64, 1), (64, 3), (96, 1), (128, 1), (128, 4), (256, 4)):
        yield from (lowering.attention_source(size, size, share, q8) for q8 in (False, True))
    yield lowering.attention_source(576, 512, 1, False, latent=True)
    yield Source.elementwise(programs.elementwise(functions.softplus).ops[-1].expression)
    yield from (Source.route(256, groups) for groups in (1, 8))
    yield from map(Source.recurrent, (4, 128))
    yield Source.recurrent(64, by_key=True, removal=True, bonus=True)
    yield Source.recurrent(64, by_key=True, delayed=True, bonus=True)
    yield Source("rows.cu")


def fast_paths():
    """Each kernel of them, in its forms that differ most."""
    yield tensor_cores.matmul_source(Q4_K, (SWIGLU,), True, 128)
    yield tensor_cores.matmul_source(Q6_K, (IDENTITY,), False, 8)
    yield tensor_cores.flash_source(128, 128, 4, False)
    yield from (tensor_cores.group_source(128), Source("shortlist.cu"))
    steps = (("mix_experts", False, IDENTITY), ("elementwise", True, SWIGLU), ("normalize", True, IDENTITY))
    yield FusedSource("fused.cu", expressions=(IDENTITY,), steps=steps)


def nvrtc_library():
    folders = getattr(importlib.util.find_spec("nvidia"), "submodule_search_locations", ())
    paths = [path for folder in folders for path in sorted(Path(folder).glob("*/lib/libnvrtc.so.*"))]
    if not paths:
        pytest.skip("NVIDIA's NVRTC wheel is not installed")
    ctypes.CDLL(str(next(paths[0].parent.glob("libnvrtc-builtins.so.*"))))
    return ctypes.CDLL(str(paths[0]))


def compile_log(nvrtc, source, architecture):
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    options = [option.encode() for option in (*OPTIONS, f"-arch=sm_{architecture}", "--ptxas-options=-v")]
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.text().encode(), b"qcandle.cu", 0, None, None)
    status = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
    nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
    log = ctypes.create_string_buffer(size.value)
    nvrtc.nvrtcGetProgramLog(program, log)
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    assert status == 0, f"{source}: {log.value.decode()}"
    return log.value.decode()


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_nvrtc_compiles_every_kernel(architecture, record_property):
    nvrtc, sources = nvrtc_library(), list(specializations())
    sources += fast_paths() if architecture in (75, 90) else []  # from 80 on they have the same instructions
    with ThreadPoolExecutor(os.cpu_count()) as executor:
        logs = list(executor.map(lambda source: compile_log(nvrtc, source, architecture), sources))
    registers = [int(count) for log in logs for count in re.findall(r"Used (\d+) registers", log)]
    spills = {
        source: sum(map(int, re.findall(r"(\d+) bytes spill stores", log)))
        for source, log in zip(sources, logs, strict=True)
    }
    report = [f"sm_{architecture}: {len(registers)} kernels, {min(registers)} to {max(registers)} registers"]
    report += [f"  {s.file} {s.formats} {dict(s.constants)} spills {size} B" for s, size in spills.items() if size]
    record_property("report", "\n".join(report))
    assert len(registers) >= len(sources)
    assert not spills[lowering.matvec_source((Q4_K, Q4_K), (SWIGLU,), 1)]


def test_kernels_match_numpy_under_address_sanitizer():
    library = subprocess.run([compiler(), "-print-file-name=libasan.so"], capture_output=True, text=True).stdout.strip()
    if not os.path.isabs(library):
        pytest.skip("the C++ compiler has no AddressSanitizer")
    settings = {
        "LD_PRELOAD": f"{library} libstdc++.so.6",
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }

    def run(selection):
        cases = [Path(__file__).with_name(name) for name in ("cuda_cases.py", "cuda_path_cases.py")]
        command = [sys.executable, "-m", "pytest", "-qs", *cases, "-k", selection]
        return subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)

    with ThreadPoolExecutor() as executor:
        for result in executor.map(run, ("product or embedding", "not (product or embedding)")):
            assert result.returncode == 0 and " passed" in result.stdout, result.stdout[-3000:] + result.stderr[-3000:]


@pytest.fixture
def gpu(monkeypatch, tmp_path):
    """CuPy seems to be installed, and gives the host's device."""
    device, find = HostDevice(), importlib.util.find_spec
    monkeypatch.setattr(devices, "open_gpu", lambda index=0: device)
    monkeypatch.setattr(importlib.util, "find_spec", lambda name, *more: name == "cupy" or find(name, *more))
    device.description = str(tmp_path)  # no earlier self-check counts
    return device


def test_a_decode_step_is_one_replay_and_closing_frees_everything(gpu):
    program, free = programs.model(format=F16), gpu.free
    backend = CudaBackend(program, gpu)
    programs.run(program, backend, [17, 1, 1])
    assert gpu.replays == 2
    assert free - gpu.free <= CudaBackend.memory_needed(program, 0, "f16")
    backend.close()
    assert gpu.free == free


def test_as_many_layers_as_fit_go_to_the_gpu(gpu, caplog):
    program = programs.model(3, format=F16)
    gpu.free = CudaBackend.memory_needed(program.split(1)[1], 100, "f16") + devices.HEADROOM
    with pytest.raises(QcandleError, match=r"needs [\d.]+ MB of GPU memory but only [\d.]+ MB is free.*--gpu-layers"):
        devices.create_engine(program, 100, device="cuda", gpu_layers=3)
    assert devices.create_engine(program, 100, device="cuda").backend.device == "cpu+cuda:0"
    assert "2 of 3 layers" in caplog.text


def test_auto_takes_a_gpu_that_passes_and_remembers_it(gpu, monkeypatch):
    assert devices.create_engine(programs.model(), 100).backend.device == "cuda:0"
    monkeypatch.setattr(self_check, "_program", None)
    assert devices.create_engine(programs.model(), 100).backend.device == "cuda:0"


def test_auto_leaves_a_gpu_that_computes_wrongly(gpu, monkeypatch, caplog):
    monkeypatch.setattr(gpu, "multiply", lambda *arguments: None)
    assert devices.create_engine(programs.model(), 100).backend.device == "cpu"
    assert "differ from the numpy backend" in caplog.text


@pytest.mark.skipif(importlib.util.find_spec("cupy") is not None, reason="CuPy is installed")
def test_cuda_without_cupy_names_the_remedy():
    with pytest.raises(QcandleError, match=r"pip install.*cuda12"):
        devices.create_engine(programs.model(), 100, device="cuda")
