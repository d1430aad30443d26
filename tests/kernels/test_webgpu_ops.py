"""Every WebGPU kernel against the numpy backend, on the first adapter: in CI, lavapipe."""

import pytest

from qcandle.kernels.webgpu import WebGpuBackend
from qcandle.quant.formats import BF16, F16, IQ4_XS, Q4_K
from tests.kernels.gpu_cases import *  # noqa: F403
from tests.kernels.gpu_cases import Target, each_format
from tests.support import programs, webgpu

# tests/models/test_webgpu_models.py runs every family.
del test_hybrids_with_experts, test_whole_family, test_encoder_decoder_family  # noqa: F821


@pytest.fixture
def gpu(monkeypatch):
    device = webgpu.use(monkeypatch)
    return Target(WebGpuBackend, device, real=not device.software)


@each_format
def test_fused_product(gpu, format):
    """Every kernel expands a format with the same function, and lavapipe compiles slowly, so a few get the others."""
    gpu.check(programs.product(format), [1] * 6, 1e-5, tokens=list(range(6)))


@pytest.mark.parametrize(("format", "tolerance"), [(Q4_K, 6e-4), (IQ4_XS, 6e-4), (F16, 1e-5), (BF16, 1e-5)], ids=str)
def test_product_of_a_prompt(gpu, format, tolerance):
    gpu.check(programs.product(format), [2, 5, 17, 70, 47], tolerance, tokens=list(range(71)) * 2)
