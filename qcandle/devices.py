"""Chooses a backend for a program."""

from typing import Any

from qcandle import report, system
from qcandle.engine import Engine
from qcandle.errors import QcandleError
from qcandle.kernels.backend import CACHE_BITS, Backend, CacheType
from qcandle.kernels.program import Program

MAX_THREADS = 1024


def _check_count(name: str, value: Any, least: int, most: int) -> None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, int) or not least <= value <= most):
        raise QcandleError(f"{name} must be a whole number from {least} to {most}, not {value!r}.")


def _on_cpu(program: Program, kv_type: CacheType, threads: int | None) -> Backend:
    from qcandle.kernels.cpu import CpuBackend

    needed, free = program.weight_bytes, system.available_memory()
    if needed > free:
        raise QcandleError(
            f"The model needs {report.size(needed)} of memory but only {report.size(free)} is free. "
            "Close other programs, or use a smaller model or quantization."
        )
    return CpuBackend(program, kv_type, threads)


def create_engine(
    program: Program,
    context: int,
    *,
    device: str = "auto",
    threads: int | None = None,
    kv_type: CacheType = "f16",
    gpu_layers: int | None = None,
) -> Engine:
    """`device` is auto, cpu, cuda[:N], or numpy for the reference backend."""
    _check_count("threads", threads, 1, MAX_THREADS)
    if kv_type not in CACHE_BITS:
        raise QcandleError(f"Unknown KV cache type {kv_type!r}. Use {' or '.join(CACHE_BITS)}.")
    if device == "numpy":
        from qcandle.kernels.reference import ReferenceBackend

        return Engine(program, ReferenceBackend(program, kv_type), context)
    if device not in ("auto", "cpu"):
        raise QcandleError(f"Unknown device {device!r}. Use auto, cpu, cuda or cuda:N.")
    return Engine(program, _on_cpu(program, kv_type, threads), context)
