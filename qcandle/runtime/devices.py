"""Chooses a backend for a program."""

import functools
import importlib.util
import re
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from qcandle.base import report, system
from qcandle.base.checks import checked_number, checked_threads
from qcandle.base.errors import QcandleError
from qcandle.kernels.backend import Backend
from qcandle.program.program import Program
from qcandle.program.state import KV_TYPES, KVType
from qcandle.runtime.engine import Engine

if TYPE_CHECKING:
    from qcandle.kernels.cpu import CpuBackend
    from qcandle.kernels.cuda.device import Device
    from qcandle.kernels.gpu.device import Gpu
    from qcandle.kernels.webgpu.device import Device as WebGpuDevice

HEADROOM = 256 << 20  # for cuBLAS, kernels and graphs; or for the state of a model whose companion is loaded


def _batch_size(program: Program, context: int, usual: int) -> int:
    """A bidirectional model takes each sequence in one step, and some others each image."""
    return max(usual, program.lookahead) if program.causal else max(usual, context)


def share_cpu_threads() -> None:
    """The engines that start from now on take turns on one set of threads, a step at a time."""
    from qcandle.kernels.cpu.workers import Workers

    Workers.shared = Workers.shared or Workers()


def _on_cpu(
    program: Program, context: int, kv_type: KVType, threads: int | None, mmap: bool | None, lender: Engine | None,
    whole: Program | None = None, batch: int | None = None,
) -> "CpuBackend":  # fmt: skip
    """By default the weights are mapped only if they do not fit."""
    from qcandle.jit import isa
    from qcandle.kernels.cpu import MAX_TOKENS, CpuBackend, uses_words

    holder = lender.backend if lender and isinstance(lender.backend, CpuBackend) else None
    lent = sum(matrix.nbytes for matrix in holder.lend(program)) if holder else 0
    needed, free = program.weight_bytes - lent, system.available_memory()
    private = needed if mmap is False else sum(each.nbytes for each in program.matrices if not each.origin)
    shortage = f"The model needs {report.size(needed)} of memory but only {report.size(free)} is free."
    if private > free:
        remedy = "Allow --mmap, close" if mmap is False else "Close"
        raise QcandleError(f"{shortage} {remedy} other programs, or use a smaller model or quantization.")
    if mmap is None and needed > free:
        report.log.warning("%s It runs from mapped pages, and waits for the disk where they were evicted.", shortage)
    batch = batch or _batch_size(whole or program, context, MAX_TOKENS)
    words = uses_words(whole, isa.current()) if whole else None
    return CpuBackend(program, kv_type, threads, batch, mapped=mmap or needed > free, words=words, lender=holder)


def open_gpu(index: int = 0) -> "Device":
    if not importlib.util.find_spec("cupy"):
        raise QcandleError(
            'CuPy is not installed. In a checkout of qcandle, run `pip install ".[cuda12]"` or `".[cuda13]"`, '
            "for the CUDA version that nvidia-smi shows."
        )
    from qcandle.kernels.cuda import paths

    allowed = paths.allowed()
    try:
        from qcandle.kernels.cuda.cupy_device import CupyDevice

        gpu = CupyDevice(index)
    except (ImportError, OSError, RuntimeError, AttributeError, QcandleError) as error:
        raise QcandleError(
            f"CUDA is not usable ({str(error).strip().splitlines()[0]}). It needs an NVIDIA GPU, its driver, and "
            "the cuda12 or cuda13 extra that matches the version in nvidia-smi."
        ) from None
    gpu.paths = paths.verified(gpu, allowed)
    return gpu


def require_wgpu() -> None:
    if not importlib.util.find_spec("wgpu"):
        raise QcandleError('wgpu is not installed. In a checkout of qcandle, run `pip install ".[webgpu]"`.')


def open_webgpu(index: int = 0) -> "WebGpuDevice":
    """Drivers differ, so an adapter must pass the self-check even when it is asked for by name."""
    require_wgpu()
    from qcandle.kernels.gpu import self_check
    from qcandle.kernels.webgpu import WebGpuBackend
    from qcandle.kernels.webgpu.device import Device

    gpu = Device(index)
    try:
        self_check.check(WebGpuBackend, gpu)
    except QcandleError as error:
        problem = str(error).removesuffix(" Use --device cpu.").rstrip(".")
        raise QcandleError(f"{gpu.name} failed its check: {problem}. Use --device cpu.") from None
    if gpu.software:
        report.log.warning("%s is a software adapter. --device cpu is many times faster.", gpu.name)
    return gpu


def _checked_gpu() -> "Device | None":
    """The GPU that `auto` may use. Without CuPy nobody has asked for one, so nothing is said."""
    if not importlib.util.find_spec("cupy"):
        return None
    from qcandle.kernels.cuda import CudaBackend
    from qcandle.kernels.gpu import self_check

    try:
        gpu = open_gpu()
        self_check.check(CudaBackend, gpu)
    except (QcandleError, RuntimeError, OSError, ImportError) as error:
        report.log.warning("Using the CPU, because the GPU failed its check: %s", error)
        return None
    return gpu


def _on_gpu(
    program: Program, gpu: "Gpu", layers: int | None, cpu_experts: int | None, context: int, kv_type: KVType,
    on_cpu: Callable[..., "CpuBackend"],
) -> Backend:  # fmt: skip
    from qcandle.kernels.cuda import CudaBackend
    from qcandle.kernels.gpu.backend import MAX_TOKENS
    from qcandle.kernels.webgpu import WebGpuBackend
    from qcandle.runtime.placement import on_gpu

    kind = WebGpuBackend if gpu.name.startswith("webgpu") else CudaBackend
    return on_gpu(
        program, kind, gpu, on_cpu, layers=layers, cpu_experts=cpu_experts, context=context, kv_type=kv_type,
        batch=_batch_size(program, context, MAX_TOKENS), headroom=HEADROOM,
    )  # fmt: skip


def check_device(device: str, gpu_layers: int | None) -> None:
    pattern = r"auto|cpu|numpy|webgpu(:[0-9]{1,4})?|cuda|cuda:[0-9]{1,4}(,cuda:[0-9]{1,4})*"
    if not isinstance(device, str) or not re.fullmatch(pattern, device):
        raise QcandleError(
            f"Unknown device {device!r}. Use auto, cpu, cuda[:N], webgpu[:N], or a list such as cuda:0,cuda:1."
        )
    if len(numbers := re.findall("[0-9]+", device)) > len(set(map(int, numbers))):
        raise QcandleError(f"The device {device!r} names a GPU twice.")
    if device == "cpu" and gpu_layers:
        raise QcandleError("--gpu-layers needs a GPU, but the device is cpu. Use --device cuda.")


def checked_cpu_experts(cpu_experts: int | None) -> int | None:
    """As a number of layers. True is all of them."""
    if isinstance(cpu_experts, bool):
        return sys.maxsize * cpu_experts
    return checked_number("cpu_experts", cpu_experts, int, 0, optional=True)


def first_device(device: str) -> str:
    """For a model's small companions, such as a vision tower."""
    return str(device).partition(",")[0]


def create_engine(program: Program, context: int, **placement: Any) -> Engine:
    """`placement` is for `create_backend`, but its `device` may be a list of GPUs."""
    if isinstance(device := placement.get("device"), str) and "," in device:
        return _over_gpus(program, context, **placement)
    backend = create_backend(program, context, **placement)
    return Engine(backend.program, backend, context)


def _over_gpus(
    program: Program, context: int, device: str, gpu_layers: int | None = None, cpu_experts: int | None = None,
    **placement: Any,
) -> Engine:  # fmt: skip
    """A stage for each, with weights in proportion to its free memory. Any layers of the CPU's are a stage before."""
    from qcandle.kernels.cuda import paths
    from qcandle.kernels.host_experts import without_experts
    from qcandle.runtime.pipelining import StagedEngine
    from qcandle.runtime.placement import gpu_counts
    from qcandle.runtime.stage_threads import StageThreads
    from qcandle.runtime.stages import Pipeline, balanced_cuts, split_at

    check_device(device, checked_number("gpu_layers", gpu_layers, int, 0, optional=True))
    counts, cpu_experts = gpu_counts(program), checked_cpu_experts(cpu_experts)
    layers = next(count for count in counts if gpu_layers is None or count <= gpu_layers)
    if not layers:
        return create_engine(program, context, **placement, device="cpu")
    *head, tail = split_at(program, [counts[0] - layers] if layers < counts[0] else [])
    names = device.split(",")
    room = [max(open_gpu(int(name.partition(":")[2])).free_memory() - HEADROOM, 1) for name in names]
    stages = min(len(names), len(tail.split_points()) + 1)
    parts = split_at(tail, balanced_cuts(without_experts(tail, cpu_experts or 0), stages, room))
    settings: dict[str, Any] = placement | {"cpu_experts": cpu_experts, "cpu_program": None, "whole": program}
    loaders: list[Callable[[], Backend]] = [
        functools.partial(create_backend, part, context, device=name, **settings)
        for part, name in zip([*head, *parts], ["cpu"] * len(head) + names, strict=False)
    ]
    share_cpu_threads()  # several stages may have work for the CPU
    return StagedEngine(Pipeline(program, StageThreads(loaders, paths.connect)), context)


def create_backend(
    program: Program,
    context: int,
    *,
    device: str = "auto",
    threads: int | None = None,
    kv_type: KVType = "f16",
    gpu_layers: int | None = None,
    cpu_experts: int | None = None,
    mmap: bool | None = None,
    cpu_program: Program | None = None,
    lender: Engine | None = None,
    whole: Program | None = None,
) -> Backend:
    """`device` is auto, cpu, cuda[:N], webgpu[:N], or numpy for the reference. With no GPU, any `cpu_program` is run.

    On the CPU, the matrices that a `lender` holds are not loaded again. If `program` is a range of layers, it gets
    the arithmetic and the batch size that the `whole` would.
    """
    threads, gpu_layers = checked_threads(threads), checked_number("gpu_layers", gpu_layers, int, 0, optional=True)
    if kv_type not in KV_TYPES:
        raise QcandleError(f"Unknown KV cache type {kv_type!r}. Use {' or '.join(KV_TYPES)}.")
    if not isinstance(mmap, bool | None):
        raise QcandleError(f"mmap must be True, False or None, not {mmap!r}.")
    check_device(device, gpu_layers)
    cpu_experts = checked_cpu_experts(cpu_experts)
    if device == "numpy":
        from qcandle.kernels.reference import ReferenceBackend

        return ReferenceBackend(program, kv_type, _batch_size(whole or program, context, 512))
    gpu: Gpu | None
    if device == "cpu" or gpu_layers == 0:
        gpu = None
    elif device == "auto" and not gpu_layers:
        gpu = _checked_gpu()
    else:
        api, _, index = device.partition(":")
        gpu = open_webgpu(int(index or 0)) if api == "webgpu" else open_gpu(int(index or 0))
    on_cpu = functools.partial(
        _on_cpu, context=context, kv_type=kv_type, threads=threads, mmap=mmap, lender=lender, whole=whole
    )
    if gpu:
        return _on_gpu(program, gpu, gpu_layers, cpu_experts, context, kv_type, on_cpu)
    return on_cpu(cpu_program or program)


def create_companion(program: Program, model: Engine) -> Engine:
    """An engine beside one on the CPU, with its settings. The matrices that both use are held once."""
    from qcandle.kernels.cpu import CpuBackend

    lender = model.backend
    assert isinstance(lender, CpuBackend)
    needed = sum(matrix.nbytes for matrix in {*program.matrices} - {*model.program.matrices})
    if not lender.mapped and needed + HEADROOM > (free := system.available_memory()):
        raise QcandleError(f"It needs {report.size(needed)} of memory but only {report.size(free)} is free.")
    backend = CpuBackend(program, lender.layout.kv_type, lender.threads, mapped=lender.mapped, lender=lender)
    return Engine(program, backend, model.context)
