"""Divides a program between a GPU and the CPU: by layers, and by leaving experts on the CPU."""

import bisect
import functools
from collections.abc import Callable

from qcandle.base import report
from qcandle.kernels.backend import Backend
from qcandle.kernels.cpu import CpuBackend
from qcandle.kernels.gpu.backend import GpuBackend
from qcandle.kernels.gpu.device import Gpu, GpuMemoryError
from qcandle.kernels.host_experts import HostExpertsBackend, expert_layers, without_experts
from qcandle.kernels.offload import SplitBackend
from qcandle.program.program import Program
from qcandle.program.state import KVType

_RESERVED_POSITIONS = 4096  # of KV cache that must fit on a GPU beside its layers


def gpu_counts(program: Program) -> list[int]:
    """The numbers of last layers that a GPU can take, from all to none. Layers that share a cache stay together."""
    total = max(program.layers, 1)
    return [total, *(total - layer for layer in program.split_points()), 0]


def on_gpu(
    program: Program, kind: type[GpuBackend], gpu: Gpu, on_cpu: Callable[..., CpuBackend], *, layers: int | None,
    cpu_experts: int | None, context: int, kv_type: KVType, batch: int, headroom: int,
) -> Backend:  # fmt: skip
    """The last `layers` layers and the output matrix go to the GPU, but for the experts of the first `cpu_experts`.

    With neither given, a model that does not fit leaves as few experts on the CPU as it must, and only then layers: a
    token reads little of the experts, and all of the rest.
    """
    counts, free = gpu_counts(program), gpu.free_memory()
    total = counts[0]

    def needed(count: int, experts: int) -> int:
        part = without_experts(program if count >= total else program.split(total - count)[1], experts)
        return kind.memory_needed(part, min(context, _RESERVED_POSITIONS), kv_type, batch) + headroom

    experts = cpu_experts or 0
    if layers is not None:
        if (layers := next(count for count in counts if count <= layers)) and needed(layers, experts) > free:
            raise GpuMemoryError(needed(layers, experts), free)
    elif (whole := needed(total, experts)) <= free:
        layers = total
    else:
        if cpu_experts is None and (choices := [layer + 1 for layer in expert_layers(program)]):
            experts = choices[bisect.bisect_left(choices[:-1], True, key=lambda each: needed(total, each) <= free)]
        layers = next(count for count in counts if not count or needed(count, experts) <= free)
        left = f", without the experts of the first {experts}" if layers and experts else ""
        report.log.warning(
            "The model needs %s and the GPU has %s free: %d of %d layers go to it%s.", report.size(whole),
            report.size(free), layers, total, left,
        )  # fmt: skip
    if layers == 0:
        return on_cpu(program)

    def load(part: Program) -> Backend:
        create = functools.partial(kind, device=gpu, kv_type=kv_type, max_tokens=batch)
        if any(layer < experts for layer in expert_layers(part)):
            return HostExpertsBackend(part, experts, create, functools.partial(on_cpu, batch=batch))
        return create(part)

    if layers >= total:
        return load(program)
    head, tail = program.split(total - layers)
    return SplitBackend(program, [on_cpu(head), load(tail)])
