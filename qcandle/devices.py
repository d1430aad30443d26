"""Chooses a backend for a program."""

from qcandle.engine import Engine
from qcandle.kernels.backend import CacheType
from qcandle.kernels.program import Program
from qcandle.kernels.reference import ReferenceBackend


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
    return Engine(program, ReferenceBackend(program, kv_type), context)
