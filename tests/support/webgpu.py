"""WebGPU devices for tests. They are kept, and their compiled kernels with them."""

import functools

import pytest

from qcandle.runtime import devices

MINIMAL = {"max-storage-buffers-per-shader-stage": 8, "max-storage-buffer-binding-size": 4 << 20}
"""The bindings that WebGPU guarantees, and a 32nd of their size, so that small models have to be split."""


def new_device(**settings):
    pytest.importorskip("wgpu")
    from qcandle.kernels.webgpu import adapters, device

    if not adapters.list_adapters():
        pytest.skip("there is no WebGPU adapter; Debian's mesa-vulkan-drivers has one")
    return device.Device(**settings)


@functools.cache
def device(minimal=False):
    """A `minimal` one has no optional feature either."""
    return new_device(features=(), limits=MINIMAL) if minimal else new_device()


def use(monkeypatch):
    """Makes `device="webgpu"` take the kept device."""
    monkeypatch.setattr(devices, "open_webgpu", lambda index: device())
    return device()
