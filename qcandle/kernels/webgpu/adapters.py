"""Finds the adapters that wgpu can use."""

import contextlib
import os
from typing import Any

import wgpu
from wgpu.backends.wgpu_native.extras import set_instance_extras

REMEDY = "Install a Vulkan or DirectX 12 driver for the GPU."

_KINDS = {"DiscreteGPU": "discrete", "IntegratedGPU": "integrated", "Unknown": "of unknown kind", "CPU": "software"}
_APIS = ("Metal", "Vulkan", "D3D12")  # OpenGL lacks what the kernels need


def list_adapters() -> list[Any]:
    """The best first. A card that two APIs reach is listed twice."""
    if "XDG_RUNTIME_DIR" not in os.environ:  # Mesa would ask Wayland for the default GPU, and print an error
        os.environ.setdefault("NODEVICE_SELECT", "1")
    with contextlib.suppress(RuntimeError):  # it can be set only once in a process
        set_instance_extras(backends=["Primary"])
    usable = [each for each in wgpu.gpu.enumerate_adapters_sync() if each.info["backend_type"] in _APIS]
    return sorted(usable, key=lambda each: (list(_KINDS).index(_kind(each)), _APIS.index(each.info["backend_type"])))


def describe(adapter: Any) -> str:
    info = adapter.info
    parts = info["device"], _KINDS[_kind(adapter)], f"{info['backend_type']} {info['description']}".strip()
    return ", ".join([*parts, f"wgpu {wgpu.__version__}"])


def _kind(adapter: Any) -> str:
    return kind if (kind := adapter.info["adapter_type"]) in _KINDS else "Unknown"
