"""Every CUDA kernel against the numpy backend.

test_cuda.py runs these on the host under AddressSanitizer. With QCANDLE_TEST_GPU=1 they run on a real GPU instead.
"""

import functools
import os

import pytest

from qcandle.kernels.cuda import CudaBackend, lowering
from qcandle.runtime import devices
from tests.kernels.gpu_cases import *  # noqa: F403
from tests.kernels.gpu_cases import Target, each_format
from tests.support import programs
from tests.support.cuda_host.device import HostDevice
from tests.support.oracles import relative_error

ON_GPU = bool(os.environ.get("QCANDLE_TEST_GPU"))
_open = devices.open_gpu if ON_GPU else HostDevice


@functools.cache
def device():
    """With none of the fast paths, which cuda_path_cases.py has."""
    opened = _open()
    opened.paths = frozenset()
    return opened


@pytest.fixture
def gpu(monkeypatch):
    monkeypatch.setattr(devices, "open_gpu", lambda index: device())
    return Target(CudaBackend, device(), ON_GPU)


@pytest.fixture(autouse=True)
def small_scratch(monkeypatch):
    """So that even these small matrices are dequantized in several pieces."""
    monkeypatch.setattr(lowering, "SCRATCH", 100_000)


@pytest.mark.skipif(not ON_GPU, reason="on the host, other tests cover each side")
@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@each_format
def test_offloaded_formats(format, kv_type):
    program = programs.model(2, format)
    backend = devices.create_engine(program, 400, device="cuda", gpu_layers=1, kv_type=kv_type).backend
    assert relative_error(programs.run(program, backend, [300, 1, 3]), programs.expected(program, 304, kv_type)) < 0.07
