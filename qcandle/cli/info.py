"""`qcandle info`"""

import argparse
import contextlib
import itertools
import platform

from qcandle.base import cache, report, system
from qcandle.base.errors import QcandleError
from qcandle.base.version import VERSION
from qcandle.jit import isa
from qcandle.runtime import devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def _gpus() -> list[str]:
    found = []
    try:
        for index in itertools.count():
            gpu = devices.open_gpu(index)
            found.append(f"{gpu.name} {gpu.description}, {report.size(gpu.free_memory())} free")
    except QcandleError as error:
        return found or [f"none. {error}"]
    return found


def _adapters() -> list[str]:
    try:
        devices.require_wgpu()
    except QcandleError as error:
        return [f"none. {error}"]
    from qcandle.kernels.webgpu import adapters

    found = [f"webgpu:{index} {adapters.describe(each)}" for index, each in enumerate(adapters.list_adapters())]
    return found or [f"none. {adapters.REMEDY}"]


def run(args: argparse.Namespace) -> None:
    size = 0
    for path in cache.folder().rglob("*"):
        with contextlib.suppress(OSError):
            size += path.stat().st_size if path.is_file() else 0
    lines = [
        ("qcandle", f"{VERSION}, Python {platform.python_version()}, {platform.system()} {platform.machine()}"),
        ("CPU", system.cpu_name()),
        ("Instruction set", f"{isa.current().name} (available: {', '.join(each.name for each in isa.available())})"),
        ("Threads", str(system.default_threads())),
        ("Free memory", report.size(system.available_memory())),
        *(("GPU", gpu) for gpu in _gpus()),
        *(("WebGPU", adapter) for adapter in _adapters()),
        ("Cache", f"{cache.folder()} ({report.size(size)})"),
    ]
    for name, value in lines:
        print(f"{name:16} {value}")
